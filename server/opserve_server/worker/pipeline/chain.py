"""The steps for models that run one after another, each on the outputs of the one before."""

from collections.abc import Mapping

from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_server.base.config.schema import ModelConfig, StepConfig
from opserve_server.base.errors import StartupError
from opserve_server.runtime.files import Files
from opserve_server.runtime.signature import input_specs, output_specs
from opserve_server.worker.pipeline.validation import can_cast


def chained(steps: list[StepConfig], model: ModelConfig, files: Files) -> list[StepConfig]:
    """`steps` end with the one that runs the model's source. Callers get the outputs of the last in its chain."""
    if files.model(model.source or "").generates:
        raise StartupError("a model that generates cannot start a chain; give each model its own --model")
    before = model.source or ""
    given = output_specs(files.model(before), model.outputs)
    for source in model.chain:
        taken = input_specs(files.model(source), {})
        links = _links(given, taken)
        if links is None:
            gives, takes = (", ".join(map(str, specs.values())) for specs in (given, taken))
            raise StartupError(
                f"cannot chain {source} after {before}: it takes {takes}, but gets {gives}. "
                "To serve them side by side, give each its own --model"
            )
        inputs = {key: {"alias": name} for key, name in links.items()}
        steps.append(StepConfig(op=steps[-1].op, options={"source": source, "inputs": inputs}))
        before, given = source, output_specs(files.model(source), {})
    return [*steps, StepConfig(op="response", options={"outputs": [spec.name for spec in given.values()]})]


def _links(given: Mapping[str, TensorSpec], taken: Mapping[str, TensorSpec]) -> dict[str, str] | None:
    """The output that feeds each input: the one of its name or alias, else the next in order. None if they misfit."""
    by_name = dict(given) | {spec.name: spec for spec in given.values()}
    links = {key: found for key, spec in taken.items() if (found := by_name.get(spec.name) or by_name.get(key))}
    unfed = [key for key, spec in taken.items() if key not in links and not spec.optional]
    unused = [spec for spec in given.values() if spec not in links.values()]
    if unfed and len(unfed) != len(unused):
        return None
    links |= dict(zip(unfed, unused, strict=False))
    if not all(
        can_cast(spec.dtype, taken[key].dtype) and shapes_agree(spec.shape, taken[key].shape)
        for key, spec in links.items()
    ):
        return None
    return {key: spec.name for key, spec in links.items()}
