"""The operators that stand between a text model's sequence operators. Each treats every step or row by itself."""

from collections.abc import Callable

import numpy as np
import onnx

from opserve_server.compat.paddle.format.export import ELEMENT_TYPES
from opserve_server.compat.paddle.lod.graph import Call

_UNARY = {
    **{name.lower(): name for name in ("Abs", "Exp", "Log", "Relu", "Sigmoid", "Softsign", "Sqrt", "Tanh")},
    "assign": "Identity",
}
_BINARY = {f"elementwise_{name.lower()}": name for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")}


def _lookup(call: Call) -> str:
    table, ids = call.weight("W").copy(), call.input("Ids").name
    call.dtype = table.dtype.name
    if (padding := call.get("padding_idx", -1)) != -1:
        table[padding] = 0
    # The older operator wants a last axis of size 1, and drops it.
    return call.add("Gather", table, call.add("Squeeze", ids, [-1]) if call.type == "lookup_table" else ids)


def _mul(call: Call) -> str:
    """It flattens both operands to matrices first."""
    x, weight = call.input("X"), call.weight("Y")
    if weight.ndim != 2:
        call.refuse(f"a weight of rank {weight.ndim}")
    kept = call.axis(x, call.get("x_num_col_dims", 1))
    return call.add("MatMul", call.add("Reshape", x.name, [0] * kept + [len(weight)]), weight)


def _matmul(call: Call) -> str:
    x, weight = call.input("X"), call.weight("Y")
    if weight.ndim != 2 or len(x.shape) < 2 or call.get("transpose_X", False) or call.get("trans_x", False):
        call.refuse("operands other than rows and a matrix")
    weight = weight.T if call.get("transpose_Y", False) or call.get("trans_y", False) else weight
    return call.add("MatMul", x.name, weight * call.get("alpha", 1.0))


def _binary(call: Call) -> str:
    x, y, axis = call.input("X"), call.input("Y"), call.get("axis", -1)
    # Paddle lines Y up with X at `axis`, where ONNX lines up their ends.
    trailing = 0 if axis == -1 else len(x.shape) - axis - len(y.shape)
    first_axes_differ = "weight" not in (x.kind, y.kind) and len(y.shape) + trailing != len(x.shape)
    if trailing < 0 or first_axes_differ:
        call.refuse(f"inputs of shapes {list(x.shape)} and {list(y.shape)}")
    second = call.add("Unsqueeze", y.name, list(range(-trailing, 0))) if trailing else y.name
    return call.add(_BINARY[call.type], x.name, second)


def _scaled(call: Call, factor: float, bias: float = 0.0) -> str:
    x = call.input("X").name
    # Saving a model adds a scale of 1 to each output, whatever its type.
    if factor != 1:
        x = call.add("Mul", x, np.float32(factor))
    return call.add("Add", x, np.float32(bias)) if bias else x


def _scale(call: Call) -> str:
    factor, bias = call.get("scale", 1.0), call.get("bias", 0.0)
    return _scaled(call, factor, bias if call.get("bias_after_scale", True) else bias * factor)


def _dropout(call: Call) -> str:
    scales_now = call.get("dropout_implementation", "downgrade_in_infer") == "downgrade_in_infer"
    return _scaled(call, 1 - call.get("dropout_prob", 0.5) if scales_now else 1)


def _softmax(call: Call) -> str:
    x = call.input("X")
    return call.add("Softmax", x.name, axis=call.axis(x, call.get("axis", -1)))


def _concat(call: Call) -> str:
    parts = call.inputs("X")
    return call.add("Concat", *(part.name for part in parts), axis=call.axis(parts[0], call.get("axis", 0)))


def _arg_max(call: Call) -> str:
    x = call.input("X")
    axis = call.axis(x, 0 if call.get("flatten", False) else call.get("axis", 0))
    best = call.add("ArgMax", x.name, axis=axis, keepdims=int(call.get("keepdims", False)))
    call.dtype = "int32" if ELEMENT_TYPES.get(call.get("dtype", -1)) == "int32" else "int64"
    return call.add("Cast", best, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(call.dtype)))


OPERATORS: dict[str, Callable[[Call], str]] = {
    **dict.fromkeys(_UNARY, lambda call: call.add(_UNARY[call.type], call.input("X").name)),
    **dict.fromkeys(_BINARY, _binary),
    "arg_max": _arg_max,
    "concat": _concat,
    "dropout": _dropout,
    "lookup_table": _lookup,
    "lookup_table_v2": _lookup,
    "matmul": _matmul,
    "matmul_v2": _matmul,
    "mul": _mul,
    "scale": _scale,
    "softmax": _softmax,
    "sum": lambda call: call.add("Sum", *(part.name for part in call.inputs("X"))),
}
