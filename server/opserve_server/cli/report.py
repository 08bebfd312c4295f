"""What `opserve check` prints."""

import itertools

import click

from opserve_protos.metadata import Step, TensorSpec
from opserve_protos.wording import counted, shown, sized
from opserve_server.faults import StartupError
from opserve_server.repository.catalog import Catalog
from opserve_server.repository.version import Version


def report_models(catalog: Catalog) -> None:
    """Raises StartupError if anything is wrong, even with an optional model."""
    faults = 0
    for model in catalog.models.values():
        serving = {str(version.number): version for version in model.serving}
        for status in model.statuses(in_full=True):
            title = f"model {shown(model.name)}" + (f" version {status.version}" if status.version else "")
            faults += bool(status.error)
            rows = [("fault", status.error)] if status.error else _describe(serving[status.version])
            rows += [("warning", model.warning)] if model.warning else []
            click.echo("\n".join([title, *(f"  {key:<9} {text}" for key, text in rows)]))
    if catalog.outage or faults:
        raise StartupError(catalog.outage or f"found {counted(faults, 'fault')}")


def _describe(version: Version) -> list[tuple[str, str]]:
    model, limit = version.metadata, version.model.memory_limit
    memory = f"{sized(model.memory_bytes)} for the model, in a worker of {sized(version.levels().worker_memory_bytes)}"
    return [
        *(("input", _tensor(spec)) for spec in model.inputs.values()),
        *(("output", _tensor(spec)) for spec in model.outputs.values()),
        ("pipeline", _pipeline(model.pipeline)),
        ("device", f"{model.device}, at {model.precision}"),
        ("batching", f"callers are {'merged' if model.merges_callers else 'not merged'}: {model.batching}"),
        *([("cache", model.cache)] if model.cache else []),
        ("memory", f"{memory}; memory_limit is {sized(limit) if limit else 'not set'}"),
    ]


def _tensor(spec: TensorSpec) -> str:
    return f"{spec}, ids below {spec.id_limit}" if spec.id_limit else str(spec)


def _pipeline(steps: tuple[Step, ...]) -> str:
    text = steps[0].name
    for before, step in itertools.pairwise(steps):
        text += f" -> {step.name}" if step.after == (before.name,) else f"; {' + '.join(step.after)} -> {step.name}"
    return text
