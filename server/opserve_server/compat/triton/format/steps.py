"""A Triton model, or an ensemble of them, as a pipeline."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opserve_protos.limits import MAX_NESTING
from opserve_protos.metadata import shapes_agree
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.schema import StepConfig, VersionPolicy
from opserve_server.base.errors import StartupError
from opserve_server.base.storage import generates, version_folders
from opserve_server.compat.triton.format.files import CONFIG_FILE, inside, read_config
from opserve_server.compat.triton.format.settings import generation_settings, version_policy
from opserve_server.compat.triton.format.support import check_parameters, check_supported
from opserve_server.compat.triton.format.tensors import Declared, declared, warmups

_INFER = "opserve_server.compat.triton.ops.mapped_infer:MappedInfer"
_GENERATE = "opserve_server.compat.triton.ops.mapped_generate:MappedGenerate"


@dataclass(frozen=True)
class Member:
    """An ONNX model in a pipeline. The maps go from its tensors' names to the pipeline's; None keeps them all."""

    folder: Path
    config: pb.ModelConfig
    source: Path
    input_map: Mapping[str, str] | None = None
    output_map: Mapping[str, str] | None = None


def model_source(config: pb.ModelConfig, version: Path) -> Path:
    if config.default_model_filename:
        return inside(version, config.default_model_filename, "default_model_filename")
    # A model with external weights is a folder of this name.
    return version / "model.onnx" if (version / "model.onnx").is_dir() else version


def model_pipelines(folder: Path, config: pb.ModelConfig, sources: Iterable[Path]) -> dict[Path, tuple[StepConfig]]:
    """One for each version's source. None if there is no file, and so the default pipeline applies."""
    if config == pb.ModelConfig():
        return {}
    options = _options(Member(folder, config, folder), {}, {})
    return {source: (_step(config, source, options),) for source in sources}


def ensemble_members(folder: Path, config: pb.ModelConfig, outer: tuple[str, ...] = ()) -> Iterator[Member]:
    """The ensemble's models, with those of any ensemble in it. `outer` names the ensembles around it."""
    outer = (*outer, folder.name)
    check_parameters(config, generates=False)
    if len(outer) > MAX_NESTING:
        raise StartupError(f"ensembles nest too deep; the limit is {MAX_NESTING} levels")
    for index, step in enumerate(config.ensemble_scheduling.step):
        if step.model_name in outer:
            raise StartupError(f"ensembles form a cycle: {' -> '.join((*outer, step.model_name))}")
        try:
            yield from _members_of_step(step, index, folder.parent, outer)
        except StartupError as fault:
            raise StartupError(f"step {shown(step.model_name)}: {fault}") from None


def ensemble_pipeline(folder: Path, config: pb.ModelConfig, members: list[Member]) -> tuple[StepConfig, ...]:
    inputs, outputs = declared(config, "input", folder), declared(config, "output", folder)
    _check_ends(inputs, outputs)
    names = _step_names(members)
    # The step that gives each tensor.
    givers = dict.fromkeys(inputs, "reader")
    for name, member in zip(names, members, strict=True):
        for tensor in (member.output_map or {}).values():
            if tensor in givers:
                raise StartupError(f"{shown(tensor)} comes from both {shown(givers[tensor])} and {shown(name)}")
            givers[tensor] = name

    def giver(tensor: str, taker: str) -> str:
        if tensor not in givers:
            raise StartupError(
                f"{taker} {shown(tensor)}{suggestion(tensor, givers)}, which is not an input of the ensemble and is in "
                f"no output_map; those have {listed(givers)}"
            )
        return givers[tensor]

    reader = {name: given.config(given.shape) | {"optional": given.optional} for name, given in inputs.items()}
    steps = [StepConfig(op="reader", name="reader", options={"inputs": reader})]
    for name, member in zip(names, members, strict=True):
        after = {giver(tensor, f"step {shown(name)} takes") for tensor in (member.input_map or {}).values()}
        try:
            step = _step(member.config, member.source, _options(member, inputs, outputs))
        except StartupError as fault:
            raise StartupError(f"step {shown(name)}: {fault}") from None
        steps.append(replace(step, name=name, after=tuple(sorted(after))))
    for tensor in outputs:
        giver(tensor, "the ensemble has the output")
    return (*steps, StepConfig(op="response", name="response", options={"outputs": tuple(outputs)}))


def _members_of_step(step: pb.Ensemble.Step, index: int, repository: Path, outer: tuple[str, ...]) -> Iterator[Member]:
    folder = inside(repository, step.model_name, "model_name")
    if folder.parent != repository or not folder.is_dir():
        raise StartupError("the repository has no such model")
    try:
        config = read_config(folder)
        check_supported(config)
    except StartupError as fault:
        raise StartupError(f"its {CONFIG_FILE}: {fault}") from None
    input_map, output_map = dict(sorted(step.input_map.items())), dict(sorted(step.output_map.items()))
    for role, mapped in (("input", input_map), ("output", output_map)):
        known = [tensor.name for tensor in getattr(config, role)]
        for name in mapped:
            if known and name not in known:
                raise StartupError(
                    f"{role}_map has the key {shown(name)}{suggestion(name, known)}, "
                    f"but the model's {role}s are {listed(known)}"
                )
    if not config.ensemble_scheduling.step:
        yield Member(folder, config, model_source(config, _version(step, config, folder)), input_map, output_map)
        return

    _check_ends(declared(config, "input", folder), declared(config, "output", folder), nested=True)
    outside = input_map | output_map
    omitted = {tensor.name for tensor in config.input if tensor.optional} - outside.keys()

    def renamed(tensors: Mapping[str, str] | None) -> dict[str, str]:
        kept = {own: name for own, name in (tensors or {}).items() if name not in omitted}
        return {own: outside.get(name, f"{step.model_name}#{index}/{name}") for own, name in kept.items()}

    for member in ensemble_members(folder, config, outer):
        yield replace(member, input_map=renamed(member.input_map), output_map=renamed(member.output_map))


def _version(step: pb.Ensemble.Step, config: pb.ModelConfig, folder: Path) -> Path:
    stored = version_folders(folder)
    if step.model_version > 0:
        wanted: tuple[int, ...] = (step.model_version,)
    else:
        wanted = (version_policy(config) or VersionPolicy()).listed or tuple(stored)
    if usable := stored.keys() & wanted:
        return stored[max(usable)]
    which = f"version {' or '.join(map(str, wanted))}" if wanted else "version folder"
    raise StartupError(f"the model has no {which}")


def _check_ends(inputs: dict[str, Declared], outputs: dict[str, Declared], nested: bool = False) -> None:
    if not inputs or not outputs:
        raise StartupError("an ensemble needs its input and output lists")
    for name, tensor in (*inputs.items(), *outputs.items()):
        if tensor.dtype is None or tensor.shape is None:
            raise StartupError(f"the ensemble's {shown(name)} needs a data_type and dims")
        if tensor.shape != tensor.model_shape and (nested or name in outputs):
            raise StartupError(
                f"reshape is not supported on the ensemble's {shown(name)}; put it in its step's own {CONFIG_FILE}"
            )


def _step_names(members: list[Member]) -> list[str]:
    names = ["reader", "response", "queue"]
    for member in members:
        base = member.folder.name
        candidates = (base if count == 1 else f"{base}_{count}" for count in range(1, len(names) + 2))
        names.append(next(name for name in candidates if name not in names))
    return names[3:]


def _step(config: pb.ModelConfig, source: Path, options: dict[str, Any]) -> StepConfig:
    options, generating = options | {"source": str(source)}, generates(source)
    check_parameters(config, generating)
    if not generating:
        return StepConfig(op=_INFER, name="infer", options=options)
    del options["warmups"]
    return StepConfig(op=_GENERATE, name="generate", options=options | generation_settings(config))


def _options(member: Member, ends_in: dict[str, Declared], ends_out: dict[str, Declared]) -> dict[str, Any]:
    """`ends_in` and `ends_out` are the inputs and outputs of the ensemble around it, if there is one."""
    config, folder = member.config, member.folder
    inputs, outputs = declared(config, "input", folder), declared(config, "output", folder)
    input_map = {name: name for name in inputs} or None if member.input_map is None else member.input_map
    output_map = {name: name for name in outputs} or None if member.output_map is None else member.output_map

    def taken(own: Declared, name: str) -> dict[str, Any]:
        end = ends_in.get(name, Declared())
        if end.shape != end.model_shape:
            if not shapes_agree(end.model_shape, own.shape) or own.shape is None:
                raise StartupError(
                    f"the ensemble reshapes {shown(name)} to other dims than the model's {CONFIG_FILE} has"
                )
            own = replace(own, shape=end.shape)
        return {"name": name, "shape": _if_reshaped(own), "optional": own.optional}

    def given(own: Declared, name: str) -> dict[str, Any]:
        end = ends_out.get(name, Declared())
        labels = end.labels or own.labels
        return {"name": name, "shape": _if_reshaped(own), "labels": labels, "promised": end.config(end.shape)}

    return {
        "inputs": {name: own.config(own.model_shape) for name, own in inputs.items()},
        "outputs": {name: own.config(own.model_shape) for name, own in outputs.items()},
        "takes": input_map and {own: taken(inputs.get(own, Declared()), name) for own, name in input_map.items()},
        "gives": output_map and {own: given(outputs.get(own, Declared()), name) for own, name in output_map.items()},
        "warmups": warmups(config, folder),
    }


def _if_reshaped(tensor: Declared) -> tuple[int, ...] | None:
    return None if tensor.shape == tensor.model_shape else tensor.shape
