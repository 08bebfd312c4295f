"""Says whose fault an error of ONNX Runtime is. One that we do not recognise is never the caller's."""

import contextlib
import re
from collections.abc import Iterator

from opserve_protos.errors import Internal, InvalidArgument, ServingError
from opserve_server.base.errors import DeviceLost, without_folders
from opserve_server.runtime import devices

_NO_MEMORY = re.compile(r"(?i)failed to allocate|bad_alloc|out of memory|alloc_failed|available memory of")
_MACHINE = re.compile(r"(?i)\b(?:cuda|cublas|cudnn|cufft|curand)\b|not (?:implemented|supported)|unsupported")
# What operators say, under the general status FAIL, of shapes and values that they cannot work with.
_BAD_INPUT = re.compile(
    r"""(?ix) broadcast | cannot\ be\ reshaped | invalid\ (?:input\ shape|sequence\ length|expand\ shape)
    | (?:dimension|shape|size)s?\ (?:mismatch|must\ match) | mismatched\ dimensions | does\ not\ match\ input
    | dimension\ (?:cannot\ be\ less|is\ negative|of\ input\ \d+\ must) | should\ have\ same\ spatial
    | out\ of\ (?:data\ )?(?:range|bounds) | not\ in\ valid\ range | k\ argument | input\ channels
    | by\ zero | unknown\ category | must\ be\ >=\ 0 | scale\ value\ should | must\ be\ at\ least\ targets
    | should\ be\ (?:equal\ to|a\ scalar) | reduce\ on\ dim\ with\ value\ of\ 0 | \ sto(?:d|f|ll|ull)$"""
)
# The status prefix, and the C++ source line and function that the runtime puts in its messages.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|\S+\.(?:cc|h|cu):\d+ (?:[^(.]*::[^(.]*[\w>]\(.*?\)(?: const)?(?: \[with .*?\])?|\w+) "
)


def request_error(fault: Exception) -> ServingError:
    """For a run on a caller's input. Raises DeviceLost or MemoryError instead, if that is the cause."""
    raise_if_exhausted(fault)
    # The operator's own words, without the node's name, which could spell anything.
    words = " " + reason(fault).rpartition("Status Message:")[2]
    refused = ": INVALID_ARGUMENT :" in str(fault) or _BAD_INPUT.search(words)
    if refused and not _MACHINE.search(words):
        return InvalidArgument(f"the model rejected its input: {without_folders(reason(fault))}")
    return _internal(fault)


@contextlib.contextmanager
def own_faults() -> Iterator[None]:
    """For runs on input that we made, so that no caller is to blame. Raises Internal, DeviceLost or MemoryError."""
    try:
        yield
    except Exception as fault:
        raise_if_exhausted(fault)
        raise _internal(fault) from fault


def raise_if_exhausted(fault: Exception) -> None:
    """Raises DeviceLost or MemoryError if the fault is that there is no more GPU, or no more memory."""
    if lost := devices.lost_gpu():
        raise DeviceLost(f"{lost}, after: {without_folders(reason(fault))}") from fault
    if isinstance(fault, MemoryError) or _NO_MEMORY.search(str(fault)):
        raise MemoryError(reason(fault)) from None


def reason(fault: Exception) -> str:
    return _NOISE.sub("", " ".join(str(fault).split()))


def _internal(fault: Exception) -> Internal:
    return Internal(f"the runtime failed: {without_folders(reason(fault))}")
