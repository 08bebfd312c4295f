"""Writes JSON replies, straight from NumPy where it can."""

from collections.abc import AsyncGenerator
from typing import Any

import numpy as np
import orjson
from flask import Response

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import Unimplemented
from opserve_protos.wording import shown


class StreamedReply(Response):
    """The gate sends each chunk as it comes, outside Flask's request context. It closes them if the caller leaves."""

    chunks: AsyncGenerator[bytes, None]


def streamed_reply(chunks: AsyncGenerator[bytes, None], content_type: str) -> Response:
    # The second header keeps nginx from holding chunks back.
    reply = StreamedReply(content_type=content_type, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
    reply.chunks = chunks
    return reply


def json_reply(document: object, status: int = 200) -> Response:
    body = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
    return Response(body, status, content_type="application/json")


def json_tensor(name: str, array: Array) -> Any:
    """`array` in a form that `json_reply` writes exactly, and as strictly valid JSON."""
    dtype = dtypes.FROM_NUMPY[array.dtype]
    if dtype.startswith("complex"):
        raise Unimplemented(f"output {shown(name)} is {dtype}, which JSON cannot carry; use gRPC")
    if dtypes.is_float(dtype):
        array = array.astype(np.float32) if array.itemsize < 4 else array
        if not np.isfinite(array).all():
            return _with_non_finite_as_text(array)
    if dtype == "string" or not array.size:
        return array.tolist()
    return array if array.ndim else array[()]


def _with_non_finite_as_text(array: Array) -> Any:
    values = array.astype(object)
    values[np.isnan(array)] = "NaN"
    values[array == np.inf] = "Infinity"
    values[array == -np.inf] = "-Infinity"
    return values.tolist()
