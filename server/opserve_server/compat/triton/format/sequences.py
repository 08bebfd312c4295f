"""A config.pbtxt's sequence_batching: the tensors that the server gives the model, and the bounds on its sequences."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opserve_protos import dtypes
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.compat.triton.format.files import read_state_data
from opserve_server.compat.triton.format.instance_groups import instance_count
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.format.tensors import Declared, dtype_of

_Kind = pb.SequenceBatching.Control.Kind
_FLAG_TYPES = {"int32_false_true": "int32", "fp32_false_true": "float32", "bool_false_true": "bool"}
_ID_TYPES = ("uint64", "int64", "uint32", "int32", "string")
_TRITONS_IDLE_US = 1_000_000
_MAX_STATE_ELEMENTS = 2**26


@dataclass(frozen=True)
class Control:
    """An input that tells the model about its request."""

    name: str
    kind: int
    dtype: str
    # The values of a flag, for false and for true.
    values: tuple[Any, ...]


@dataclass(frozen=True)
class State:
    """An output of each step that is an input of the next."""

    input_name: str
    output_name: str
    dtype: str
    dims: tuple[int, ...]
    first_dims: tuple[int, ...]
    # None for zeros.
    first_data: bytes | None


def sequence_options(member: Member, *, all_listed: bool) -> dict[str, Any]:
    """The options of a Sequenced op, whose member has the control and state tensors too. Raises StartupError.

    Unless the model's tensors are `all_listed` in its configuration, empty lists leave them to the model's file.
    """
    batching = member.config.sequence_batching
    controls = [_control(tensor.name, each) for tensor in batching.control_input for each in tensor.control]
    states = [_state(state, member) for state in batching.state]
    _check_once([control.name for control in controls] + [state.input_name for state in states], member.inputs)
    _check_once([_Kind.Name(control.kind) for control in controls], ())  # type: ignore[arg-type]
    _check_once([state.output_name for state in states], ())
    if states and member.config.model_transaction_policy.decoupled:
        raise StartupError("sequence_batching.state is not supported for a decoupled model; keep the state in its code")
    batch = (-1,) if member.config.max_batch_size else ()

    def declared(dtype: str, dims: tuple[int, ...]) -> Declared:
        return Declared(dtype, batch + dims, batch + dims, bool(batch))

    inputs = {control.name: declared(control.dtype, (1,)) for control in controls}
    inputs |= {state.input_name: declared(state.dtype, state.dims) for state in states}
    outputs = {state.output_name: declared(state.dtype, state.dims) for state in states}
    unlisted = {name: tensor for name, tensor in outputs.items() if name not in member.outputs}
    shown_outputs = member.outputs if member.output_map is None else member.output_map
    member = replace(
        member,
        inputs={**member.inputs, **inputs} if member.inputs or all_listed else {},
        outputs={**member.outputs, **unlisted} if member.outputs or all_listed else {},
        input_map=_with_private(member.input_map, inputs),
        output_map=_with_private(member.output_map, outputs),
    )
    hidden = tuple(name for name in outputs if name not in shown_outputs)
    return {"member": member, "controls": tuple(controls), "states": tuple(states), "hidden": hidden}


def sequence_settings(config: pb.ModelConfig) -> dict[str, tuple[str, Any]]:
    """Fields of ModelSettings, each with the file's name for it and its value."""
    batching, oldest = config.sequence_batching, config.sequence_batching.oldest
    idle_s = (batching.max_sequence_idle_microseconds or _TRITONS_IDLE_US) / 1e6
    given: dict[str, tuple[str, Any]] = {
        # Files give a huge value to mean no limit.
        "max_sequence_idle_s": ("max_sequence_idle_microseconds (as seconds)", min(idle_s, 1e6)),
        "max_wait_ms": ("max_queue_delay_microseconds (as ms)", oldest.max_queue_delay_microseconds / 1000),
    }
    if config.max_batch_size:
        given["max_request_rows"] = "sequence_batching", 1
    if oldest.max_candidate_sequences:
        given["max_open_sequences"] = "max_candidate_sequences", oldest.max_candidate_sequences * instance_count(config)
    elif (slots := direct_slots(config)) and _may_be_python(config):
        given["max_open_sequences"] = "max_batch_size times the instances", slots * instance_count(config)
    return given


def direct_slots(config: pb.ModelConfig) -> int:
    """Under the direct strategy, code may keep a sequence's state by its slot in an instance's batch. Otherwise 0."""
    return 0 if config.sequence_batching.HasField("oldest") else max(config.max_batch_size, 1)


def _may_be_python(config: pb.ModelConfig) -> bool:
    """A file may leave the backend to be guessed. Triton gives implicit state only to others than Python."""
    guessed = not (config.backend or config.platform or config.sequence_batching.state)
    return guessed or config.backend == "python" or config.default_model_filename.endswith(".py")


def _with_private(names: Mapping[str, str] | None, added: Iterable[str]) -> dict[str, str] | None:
    """In an ensemble, another tensor may have the same name as one of these."""
    return None if names is None else {name: f"sequence#{name}" for name in added} | dict(names)


def _check_once(names: list[str], inputs: Iterable[str]) -> None:
    for name in names:
        if not name:
            raise StartupError("sequence_batching has a control_input or a state that lacks a name")
        if names.count(name) > 1 or name in inputs:
            raise StartupError(f"sequence_batching has {shown(name)} twice, or as one of the inputs that callers send")


def _control(name: str, control: pb.SequenceBatching.Control) -> Control:
    label = f"control_input {shown(name)}"
    given = {dtype: tuple(values) for key, dtype in _FLAG_TYPES.items() if (values := getattr(control, key))}
    if control.kind not in _Kind.values():
        raise StartupError(f"{label} needs a kind, one of {listed(_Kind.keys())}")
    if control.kind == _Kind.CONTROL_SEQUENCE_CORRID:
        if given or (dtype := dtype_of(control.data_type, label)) not in _ID_TYPES:
            raise StartupError(f"{label} needs just a data_type: an integer of 32 or 64 bits, or TYPE_STRING")
        return Control(name, control.kind, dtype, ())
    if [len(values) for values in given.values()] != [2]:
        raise StartupError(f"{label} needs two values, in one of {listed(_FLAG_TYPES)}")
    return Control(name, control.kind, *given.popitem())


def _state(state: pb.SequenceBatching.State, member: Member) -> State:
    label = f"state {shown(state.input_name)}"
    dtype, dims = dtype_of(state.data_type, label), tuple(state.dims)
    if not dims or min(dims) < -1 or len(state.initial_state) > 1:
        raise StartupError(f"{label} needs dims of -1 or more, and at most one initial_state")
    first_dims, data = tuple(map(abs, dims)), None
    for first in state.initial_state:
        first_dims = tuple(first.dims)
        fits = len(first_dims) == len(dims) and all(
            a >= 0 and b in (a, -1) for a, b in zip(first_dims, dims, strict=True)
        )
        if first.data_type != state.data_type or not fits:
            raise StartupError(f"the initial_state of {label} needs its data_type, and real sizes for {list(dims)}")
        if first.data_file:
            data = read_state_data(member.folder, first.data_file)
            # Triton reads as much of the file as it needs.
            data = data if dtype == "string" else data[: math.prod(first_dims) * dtypes.TO_NUMPY[dtype].itemsize]
    if math.prod(first_dims) > _MAX_STATE_ELEMENTS:
        raise StartupError(
            f"{label} starts with the sizes {list(first_dims)}; the limit is {_MAX_STATE_ELEMENTS} values"
        )
    return State(state.input_name, state.output_name, dtype, dims, first_dims, data)
