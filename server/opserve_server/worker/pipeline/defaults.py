"""Fills in what a configuration leaves out: the pipeline itself, the links of a chain, and the steps' options."""

from collections.abc import Mapping
from dataclasses import replace

from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_server.base.config.schema import ModelConfig, StepConfig
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import ModelInfo, Neighbours, Op
from opserve_server.ops.registry import BUILT_IN, default_candidates
from opserve_server.runtime.files import Files
from opserve_server.runtime.signature import input_specs, output_specs
from opserve_server.worker.pipeline.op_loader import find_op, naming_errors
from opserve_server.worker.pipeline.order import ancestors
from opserve_server.worker.pipeline.wiring import can_cast


def default_steps(model: ModelConfig, files: Files) -> list[StepConfig]:
    local = files.model(model.source or "")
    inputs = {} if local.generates else input_specs(local, model.inputs)
    outputs = {} if local.generates else {spec.name: spec for spec in output_specs(local, model.outputs).values()}
    info = ModelInfo(model, local.folder, local.generates, inputs, outputs)
    offers = {}
    for name in default_candidates(info):
        with naming_errors("" if name in BUILT_IN else f'the installed op "{name}": '):
            offers[name] = find_op(name).default_step(info)
    replaced = {name for offer in offers.values() if offer for name in offer.replaces}
    steps = [
        StepConfig(op=offer.op or name, name=offer.op and f"no_{name}", options=dict(offer.options))
        for phase in ("preprocess", "model", *([] if model.chain else ["postprocess"]))
        for name, offer in offers.items()
        if offer and offer.phase == phase and name not in replaced
    ]
    return chained(steps, model, files) if model.chain else steps


def add_default_options(steps: list[StepConfig], classes: Mapping[str, type[Op]], model: ModelConfig) -> None:
    """`steps` are in running order. Those that run a model go first, since the others copy their options."""
    earlier, unused = ancestors(steps), bool(model.inputs or model.outputs)
    for index, step in sorted(enumerate(steps), key=lambda pair: not classes[pair[1].op].runs_model):
        before = [steps[other] for other in reversed(earlier[index])]
        after = [other for other, its in zip(steps, earlier, strict=True) if index in its]
        with naming_errors(f'step "{step.name}": ' if model.pipeline else ""):
            defaults = classes[step.op].default_options(Neighbours(model, step, before, after))
        steps[index] = replace(step, options={**defaults, **step.options})
        unused &= not (classes[step.op].runs_model and "inputs" in defaults)
    if unused:
        raise StartupError('"inputs" and "outputs" describe the model\'s own source, which no step runs')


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
