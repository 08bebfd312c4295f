"""A Triton model, or an ensemble of them, as a pipeline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opserve_protos.limits import MAX_NESTING
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, numbered, shown, suggestion
from opserve_server.base.config.schema import StepConfig, VersionPolicy
from opserve_server.base.errors import StartupError, explaining
from opserve_server.base.storage import generates, graphs_in, model_folder, version_folders
from opserve_server.compat.triton.format.files import (
    CONFIG_FILE,
    find_op_library,
    inside,
    read_config,
    read_warmup_data,
)
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.format.sequences import sequence_options
from opserve_server.compat.triton.format.settings import version_policy
from opserve_server.compat.triton.format.support import check_for_kind, check_supported
from opserve_server.compat.triton.format.tensors import Declared, declared

_INFER = "opserve_server.compat.triton.ops.mapped_infer:MappedInfer"
_RAGGED = "opserve_server.compat.triton.ops.ragged_infer:RaggedInfer"
_PYTHON = "opserve_server.compat.triton.ops.python_backend.op:PythonModel"
_GENERATE = "opserve_server.compat.triton.ops.mapped_generate:MappedGenerate"
# What each op becomes under sequence_batching.
_SEQUENCED = {
    _INFER: "opserve_server.compat.triton.ops.sequenced:SequencedInfer",
    _PYTHON: "opserve_server.compat.triton.ops.sequenced:SequencedPython",
}
PYTHON_OPS = (_PYTHON, _SEQUENCED[_PYTHON])


def read_member(folder: Path, config: pb.ModelConfig) -> Member:
    inputs, outputs = declared(config, "input", folder), declared(config, "output", folder)
    return Member(folder, config, folder, inputs, outputs, read_warmup_data(folder, config))


def at_version(member: Member, version: Path) -> Member:
    libraries = (find_op_library(name, version) for name in member.config.model_operations.op_library_filename)
    return replace(member, source=_source(member.config, version), op_libraries=tuple(libraries))


def is_python(member: Member) -> bool:
    return member.config.backend == "python" or member.source.suffix == ".py"


def model_step(member: Member) -> StepConfig:
    config, options = member.config, {"member": member, "source": str(member.source)}
    kind = "python" if is_python(member) else "generate" if generates(member.source) else "infer"
    check_for_kind(config, kind)
    is_ragged = config.batch_input or config.batch_output or any(tensor.allow_ragged_batch for tensor in config.input)
    ops = {"python": _PYTHON, "generate": _GENERATE, "infer": _RAGGED if is_ragged else _INFER}
    if not config.HasField("sequence_batching"):
        return StepConfig(op=ops[kind], name=kind, options=options)
    if ops[kind] not in _SEQUENCED:
        raise StartupError("sequence_batching is not supported for a model that generates, or has ragged batches")
    options |= sequence_options(member, all_listed=kind == "python")
    return StepConfig(op=_SEQUENCED[ops[kind]], name=kind, options=options)


def _source(config: pb.ModelConfig, version: Path) -> Path:
    if config.default_model_filename:
        return inside(version, config.default_model_filename, "default_model_filename")
    # As in Triton, the files tell the backend if the configuration does not.
    guessed = (
        not (config.backend or config.platform) and (version / "model.py").is_file() and not graphs_in(version, ())
    )
    if config.backend == "python" or guessed:
        return version / "model.py"
    # A model with external weights is a folder of this name.
    return version / "model.onnx" if (version / "model.onnx").is_dir() else version


def ensemble_members(
    folder: Path, config: pb.ModelConfig, repositories: Sequence[Path], outer: tuple[str, ...] = ()
) -> Iterator[Member]:
    """The ensemble's models, with those of any ensemble in it. `outer` names the ensembles around it."""
    outer = (*outer, folder.name)
    check_for_kind(config, "ensemble")
    if len(outer) > MAX_NESTING:
        raise StartupError(f"ensembles nest too deep; the limit is {MAX_NESTING} levels")
    for index, step in enumerate(config.ensemble_scheduling.step):
        if step.model_name in outer:
            raise StartupError(f"ensembles form a cycle: {' -> '.join((*outer, step.model_name))}")
        with explaining(f"step {shown(step.model_name)}: "):
            yield from _members_of_step(step, index, repositories or [folder.parent], outer)


def ensemble_pipeline(folder: Path, config: pb.ModelConfig, members: list[Member]) -> tuple[StepConfig, ...]:
    inputs, outputs = declared(config, "input", folder), declared(config, "output", folder)
    _check_ends(inputs, outputs)
    names = numbered([member.folder.name for member in members], taken=("reader", "response", "queue"))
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
        with explaining(f"step {shown(name)}: "):
            step = model_step(replace(member, ends=outputs | inputs))
        steps.append(replace(step, name=name, after=tuple(sorted(after))))
    for tensor in outputs:
        giver(tensor, "the ensemble has the output")
    return (*steps, StepConfig(op="response", name="response", options={"outputs": tuple(outputs)}))


def _members_of_step(
    step: pb.Ensemble.Step, index: int, repositories: Sequence[Path], outer: tuple[str, ...]
) -> Iterator[Member]:
    if not (folder := model_folder(repositories, step.model_name)):
        raise StartupError("the repository has no such model")
    with explaining(f"its {CONFIG_FILE}: "):
        config = read_config(folder)
        check_supported(config)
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
        member = at_version(read_member(folder, config), _version(step, config, folder))
        yield replace(member, input_map=input_map, output_map=output_map)
        return

    _check_ends(declared(config, "input", folder), declared(config, "output", folder), nested=True)
    outside = input_map | output_map
    omitted = {tensor.name for tensor in config.input if tensor.optional} - outside.keys()

    def renamed(tensors: Mapping[str, str] | None) -> dict[str, str]:
        kept = {own: name for own, name in (tensors or {}).items() if name not in omitted}
        return {own: outside.get(name, f"{step.model_name}#{index}/{name}") for own, name in kept.items()}

    for member in ensemble_members(folder, config, repositories, outer):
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
        if tensor.reshaped and (nested or name in outputs):
            raise StartupError(
                f"reshape is not supported on the ensemble's {shown(name)}; put it in its step's own {CONFIG_FILE}"
            )
