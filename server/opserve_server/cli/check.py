"""The `opserve check` command."""

import itertools
from typing import Any

import click

from opserve_client.feed import feed_to_tensors
from opserve_common.examples import example_body
from opserve_common.logs import start_logging
from opserve_protos.dtypes import FROM_NUMPY, Array
from opserve_protos.errors import InvalidArgument, ServingError, TooLarge, Unimplemented
from opserve_protos.messages import Request, SequenceStep
from opserve_protos.metadata import Step, TensorSpec
from opserve_protos.wording import counted, shown, sized
from opserve_server.base.config.schema import Config, ModelConfig
from opserve_server.base.errors import StartupError
from opserve_server.cli.int8_speed import compare_with_fp32
from opserve_server.cli.wiring import open_manager
from opserve_server.serving.models.manager import ModelManager
from opserve_server.serving.models.version import Version


async def check_models(config: Config, feed: Any = None) -> None:
    """Load and try every model. Raises StartupError if anything is wrong, even with an optional one."""
    start_logging("server", config.server.log_format, "error")
    async with open_manager(config) as manager:
        await manager.loader.try_all()
        await _report(manager, feed)


async def _report(manager: ModelManager, feed: Any) -> None:
    faults, answered = 0, False
    for model in manager.models.values():
        serving = {str(version.number): version for version in model.serving}
        for status in model.statuses(in_full=True):
            title = f"model {shown(model.name)}" + (f" version {status.version}" if status.version else "")
            version = None if status.error else serving[status.version]
            rows = _describe(version) if version else [("fault", status.error)]
            if version:
                rows += [await _try_a_request(manager, version)] if feed is None else _trace(version.model, feed)
            answered |= rows[-1][0] == "request"
            faults += rows[-1][0] == "fault"
            if version and version.model.precision == "int8" and rows[-1][0] == "request":
                rows += _time_int8(version, feed)
            rows += [("warning", model.warning)] if model.warning else []
            click.echo("\n".join([title, *(f"  {key:<9} {text}" for key, text in rows)]))
    if manager.loader.outage or faults:
        raise StartupError(manager.loader.outage or f"found {counted(faults, 'fault')}")
    if feed is not None and not answered:
        raise StartupError("no model answered the request in --feed")


def _trace(config: ModelConfig, feed: Any) -> list[tuple[str, str]]:
    """Runs the request in this process, so that a breakpoint in an op works."""
    # Imported here, since `serve` must not load the runtime.
    from opserve.testing import LocalPipeline

    with LocalPipeline(config) as model:
        try:
            model.predict(feed, sequence=SequenceStep(1, start=True, end=True) if model.metadata.stateful else None)
            verdict = "request", "it was answered"
        except (InvalidArgument, TooLarge, Unimplemented) as refusal:
            verdict = "refused", str(refusal)
        except ServingError as failure:
            verdict = "fault", f"the request failed: {failure}"
    lines = (
        f"{step} gave {shown(name)} ({FROM_NUMPY[array.dtype]} {list(array.shape)}): {_first_values(array)}"
        for step, tensors in model.steps
        for name, array in tensors.items()
    )
    return [*(("step", line) for line in lines), verdict]


def _time_int8(version: Version, feed: Any) -> list[tuple[str, str]]:
    from opserve.testing import LocalPipeline

    if feed is None:
        feed = (example_body(version.metadata) or {}).get("feed")
    if feed is None or not version.metadata.idempotent:
        return []
    return [compare_with_fp32(LocalPipeline, version.model, feed)]


def _first_values(array: Array) -> str:
    values = (shown(value) if isinstance(value, str) else str(value) for value in array.flat[:8])
    return ", ".join([*values, *["..."] * (array.size > 8)])


async def _try_a_request(manager: ModelManager, version: Version) -> tuple[str, str]:
    model = version.metadata
    if not model.idempotent:
        return "request", "none was sent, since an op is not idempotent"
    if (body := example_body(model)) is None:
        return "request", "none was sent, since its inputs are too large to make up, or only its own code knows them"
    try:
        inputs, fetch = feed_to_tensors(body["feed"], model), tuple(body.get("fetch", ()))
        await manager.predict(Request(model.name, model.version, inputs, fetch, body.get("parameters", {}), "check"))
    except (InvalidArgument, TooLarge, Unimplemented) as refusal:
        # A sound model may well refuse made-up values.
        return "request", f"a made-up one was refused: {refusal}"
    except ServingError as failure:
        return "fault", f"a made-up request failed: {failure}"
    return "request", "a made-up one was answered"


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
