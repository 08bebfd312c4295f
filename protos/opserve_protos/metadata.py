"""What a server says about itself and its models."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self, TypeVar

from opserve_protos import dtypes
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.wording import listed, shown, suggestion

# A version that is "unloaded" can answer, and loads at its next request.
State = Literal["loading", "ready", "failed", "unloaded"]
_Made = TypeVar("_Made")


@dataclass(frozen=True)
class TensorSpec:
    """The name, type and shape of a tensor.

    In `shape`, -1 is any size; None is any rank. `batch_axis` says whether the first axis counts
    rows: by default it does when it is dynamic, or when the rank is 2 or more. With `id_limit`, the
    values are ids from 0 to `id_limit` - 1. An input that is `from_offsets`, such as a mask, may be left
    out of a request whose sequences come with their offsets. With `base64`, each string is a file's
    contents in base64, and the clients encode `bytes` for it. `labels` name the classes that an output scores,
    or an input's categories. A `nullable` input takes missing values, as NaN or as the empty string. A table's
    `column` of numbers takes true and false as 1 and 0, and a sample may name it with spaces for its underscores.
    """

    name: str
    dtype: str
    shape: tuple[int, ...] | None
    batch_axis: bool | None = None
    optional: bool = False
    id_limit: int | None = None
    from_offsets: bool = False
    base64: bool = False
    labels: tuple[str, ...] = ()
    nullable: bool = False
    column: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in dtypes.TO_WIRE:
            raise ValueError(
                f"tensor {shown(self.name)} has dtype {shown(self.dtype)}"
                f"{suggestion(str(self.dtype), dtypes.TO_WIRE)}; the dtypes are {listed(dtypes.TO_WIRE)}"
            )
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))
        if self.batch_axis is None:
            counts_rows = bool(self.shape and (self.shape[0] == -1 or len(self.shape) > 1))
            object.__setattr__(self, "batch_axis", counts_rows)
        if self.batch_axis and not self.shape:
            raise ValueError(f"tensor {shown(self.name)} needs a shape of rank 1 or more for a batch axis")

    def __str__(self) -> str:
        shape = "of any shape" if self.shape is None else list(self.shape)
        return f"{shown(self.name)} ({self.dtype} {shape}{', optional' if self.optional else ''})"


def shapes_agree(first: tuple[int, ...] | None, second: tuple[int, ...] | None) -> bool:
    """Whether one tensor could have both shapes."""
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(a == b or a == -1 or b == -1 for a, b in zip(first, second, strict=True))


@dataclass(frozen=True)
class Step:
    name: str
    op: str
    after: tuple[str, ...]


@dataclass(frozen=True)
class ModelMetadata:
    """One version of a model. The fields are those of the `ModelMetadata` message."""

    name: str
    version: str
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    undeclared_outputs: bool
    pipeline: tuple[Step, ...]
    device: str
    idempotent: bool
    signature_id: str
    max_request_bytes: int
    memory_bytes: int
    precision: str
    merges_callers: bool
    batching: str
    streams: bool
    slots: int
    cache: str
    allow_token_ids: bool = False
    stackable: bool = False
    decoupled: bool = False
    stateful: bool = False

    def _to_proto(self) -> pb.ModelMetadata:
        inputs, outputs = (map(_spec_to_proto, specs.values()) for specs in (self.inputs, self.outputs))
        return _copy(self, pb.ModelMetadata, inputs=inputs, outputs=outputs, pipeline=map(vars, self.pipeline))

    @classmethod
    def _from_proto(cls, message: pb.ModelMetadata) -> Self:
        inputs = {spec.name: _spec_from_proto(spec) for spec in message.inputs}
        outputs = {spec.name: _spec_from_proto(spec) for spec in message.outputs}
        pipeline = tuple(Step(step.name, step.op, tuple(step.after)) for step in message.pipeline)
        return _copy(message, cls, inputs=inputs, outputs=outputs, pipeline=pipeline)


@dataclass(frozen=True)
class Outcomes:
    """One version's latest requests. `median_ms` is of their time in the pipeline."""

    requests: int
    errors: int
    median_ms: float


@dataclass(frozen=True)
class CanaryReport:
    """A canary beside the stable version. Both answered `compared` requests, at a `mean_distance` from 0 to 2."""

    canary_percent: float
    shadow_percent: float
    stable: Outcomes
    canary: Outcomes
    compared: int
    mean_distance: float
    dropped_shadows: int


@dataclass(frozen=True)
class ModelStatus:
    name: str
    version: str
    state: State
    error: str
    optional: bool
    default: bool = False
    note: str = ""
    label: str = ""
    canary: CanaryReport | None = None


@dataclass(frozen=True)
class ServerStatus:
    """`ready` means that every model that is not optional can answer."""

    ready: bool
    models: tuple[ModelStatus, ...]

    def _to_proto(self) -> pb.ServerStatus:
        models = (
            _copy(model, pb.ModelStatus, state=model.state.upper(), canary=model.canary and asdict(model.canary))
            for model in self.models
        )
        return pb.ServerStatus(ready=self.ready, models=models)

    @classmethod
    def _from_proto(cls, message: pb.ServerStatus) -> Self:
        return cls(message.ready, tuple(map(_status_from_proto, message.models)))


def _status_from_proto(model: pb.ModelStatus) -> ModelStatus:
    sides = {side: _copy(getattr(model.canary, side), Outcomes) for side in ("stable", "canary")}
    report = _copy(model.canary, CanaryReport, **sides) if model.HasField("canary") else None
    return _copy(model, ModelStatus, state=model.State.Name(model.state).lower(), canary=report)


def _spec_to_proto(spec: TensorSpec) -> pb.TensorSpec:
    return _copy(spec, pb.TensorSpec, dtype=dtypes.TO_WIRE[spec.dtype], unknown_rank=spec.shape is None)


def _spec_from_proto(spec: pb.TensorSpec) -> TensorSpec:
    dtype, shape = dtypes.FROM_WIRE[spec.dtype], None if spec.unknown_rank else tuple(spec.shape)
    return _copy(spec, TensorSpec, dtype=dtype, shape=shape, id_limit=spec.id_limit or None, labels=tuple(spec.labels))


def _copy(source: Any, kind: Callable[..., _Made], **converted: Any) -> _Made:
    """Makes a message from its dataclass, or the reverse. Their fields have the same names."""
    names = getattr(kind, "__dataclass_fields__", None) or vars(source)
    return kind(**{name: getattr(source, name) for name in names} | converted)
