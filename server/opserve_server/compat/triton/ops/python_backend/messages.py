"""The tensors, errors, requests and responses that a model.py handles. Their names and methods are Triton's."""

import asyncio
import json
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from opserve_common.open_inference.datatypes import TO_CONFIG_TYPE
from opserve_protos import dtypes, errors
from opserve_protos.dtypes import Array
from opserve_protos.messages import SequenceStep
from opserve_protos.tensors import text_or_bytes
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import shown
from opserve_server.ops.interface import Models, Parts, Reply, Tensors

SEQUENCE_START, SEQUENCE_END = 1, 2
RELEASE_ALL = 1


class TritonModelException(Exception):
    pass


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(8)

    def __init__(self, message: object, code: int = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


_KINDS = {
    TritonError.NOT_FOUND: errors.NotFound,
    TritonError.ALREADY_EXISTS: errors.InvalidArgument,
    TritonError.INVALID_ARG: errors.InvalidArgument,
    TritonError.UNAVAILABLE: errors.Unavailable,
    TritonError.UNSUPPORTED: errors.Unimplemented,
    TritonError.CANCELLED: errors.Cancelled,
}
_CODES = {kind.code: code for code, kind in _KINDS.items()} | {
    errors.TooLarge.code: TritonError.INVALID_ARG,
    errors.Overloaded.code: TritonError.UNAVAILABLE,
    errors.DeadlineExceeded.code: TritonError.UNAVAILABLE,
}


class Tensor:
    def __init__(self, name: str, array: Any) -> None:
        self._name, self._array = name, np.asarray(array)
        self._dtype = "string" if self._array.dtype.kind in "OSUT" else dtypes.FROM_NUMPY.get(self._array.dtype, "")
        if self._dtype not in TO_CONFIG_TYPE:
            raise TritonModelException(f"tensor {shown(name)} is {self._array.dtype}, which the protocol cannot carry")

    @classmethod
    def from_dlpack(cls, name: str, tensor: Any) -> Self:
        return cls(name, np.from_dlpack(tensor if hasattr(tensor, "__dlpack__") else _Capsule(tensor)))

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return pb.DataType.Value(TO_CONFIG_TYPE[self._dtype])

    def is_cpu(self) -> bool:
        return True

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    to_dlpack = __dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


class _Capsule:
    """NumPy takes an object that gives a DLPack capsule, and not the capsule itself."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


class InferenceResponse:
    def __init__(
        self, output_tensors: Iterable[Tensor] = (), error: TritonError | None = None, parameters: Any = None
    ) -> None:
        self._tensors, self._error = list(output_tensors), error
        if not all(isinstance(tensor, Tensor) for tensor in self._tensors):
            raise TritonModelException("output_tensors must be a list of pb_utils.Tensor")
        if not isinstance(error, TritonError | None):
            raise TritonModelException(f"error is {shown(error)}; expected a pb_utils.TritonError")
        self._parameters = dict(parameters or {})
        for key, value in self._parameters.items():
            if not isinstance(key, str) or not isinstance(value, str | int | float):
                raise TritonModelException(
                    f"the response's parameter {shown(key)} is {shown(value)}; expected a text, a number or a bool"
                )

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)


class InferenceRequest:
    """A model gets these in `execute`, and makes its own to call other models."""

    # Each model.py has a subclass that sets this.
    _models: ClassVar[Models]
    # Whether the model has sent a step of a sequence, which must not be sent twice.
    _sent_step: ClassVar[bool] = False
    # Only a request that a model is given has a sender.
    _sender: Any = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Collection[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: object = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        """Every tensor is on the CPU and nothing is traced, so `preferred_memory` and `trace` change nothing."""
        self._id, self._correlation_id, self._flags, self._timeout_us = request_id, correlation_id, flags, timeout
        self._inputs, self._outputs, self._parameters = list(inputs), set(requested_output_names), parameters or {}
        self._model, self._version = model_name, "" if model_version == -1 else str(model_version)

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def requested_output_names(self) -> set[str]:
        return self._outputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout_us

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def trace(self) -> "_NoTrace":
        return _NoTrace()

    def get_response_sender(self) -> Any:
        if self._sender is None:
            raise TritonModelException("only a request that was given to execute has a response sender")
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def set_release_flags(self, flags: int) -> None:
        if flags != RELEASE_ALL:
            raise TritonModelException("opserve does not reschedule a request; loop in execute instead")

    def exec(self, decoupled: bool = False) -> Any:
        """An InferenceResponse or, if `decoupled`, an iterator of them. A failure is a response with an error."""
        if not self._model:
            raise TritonModelException("the request needs a model_name")
        if step := self._step():
            type(self)._sent_step = True
        parts = self._models.call(
            self._model,
            as_arrays(self._inputs),
            version=self._version,
            fetch=sorted(self._outputs),
            parameters=self._parameters,
            request_id=self._id,
            deadline=time.monotonic() + self._timeout_us / 1e6 if self._timeout_us else None,
            stream=decoupled,
            sequence=step,
        )
        return ResponseIterator(parts) if decoupled else next(ResponseIterator(parts))

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[Any]:
        return asyncio.create_task(asyncio.to_thread(self.exec, decoupled))

    def _step(self) -> SequenceStep | None:
        # Models pass on the value of their CORRID tensor.
        given: Any = self._correlation_id
        given = given.item() if isinstance(given, np.ndarray | np.generic) else given
        if not (sequence_id := given.decode(errors="replace") if isinstance(given, bytes) else given):
            return None
        return SequenceStep(sequence_id, bool(self._flags & SEQUENCE_START), bool(self._flags & SEQUENCE_END))


class _NoTrace:
    def get_context(self) -> None:
        return None


class ResponseIterator(Iterator[InferenceResponse]):
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def __next__(self) -> InferenceResponse:
        try:
            reply = next(self._parts)
            return InferenceResponse(as_tensors(reply), parameters=reply.parameters)
        except errors.ServingError as error:
            return InferenceResponse(error=TritonError(error.message, _CODES.get(error.code, TritonError.INTERNAL)))

    def cancel(self) -> None:
        self._parts.close()


def as_tensors(arrays: Tensors) -> list[Tensor]:
    """Copies, since a model may write to them. Triton gives every string as bytes."""
    return [Tensor(name, _copy(array, as_bytes)) for name, array in arrays.items()]


def as_arrays(tensors: Iterable[Tensor]) -> dict[str, Array]:
    """Copies, since a model may use its arrays again."""
    return {each.name(): _copy(each.as_numpy(), lambda item: text_or_bytes(as_bytes(item))) for each in tensors}


def as_outcome(response: object) -> Reply | errors.ServingError:
    if not isinstance(response, InferenceResponse):
        return errors.Internal(f"model.py gave {shown(response)}; expected a pb_utils.InferenceResponse")
    if error := response.error():
        return _KINDS.get(error.code(), errors.Internal)(error.message())
    return Reply(as_arrays(response.output_tensors()), response._parameters)


def as_bytes(item: object) -> bytes:
    return bytes(item) if isinstance(item, bytes) else str(item).encode()


def _copy(array: Array, string: Any) -> Array:
    if array.dtype.kind not in "OSUT":
        return array.copy()
    return np.array([*map(string, array.flat)], object).reshape(array.shape)
