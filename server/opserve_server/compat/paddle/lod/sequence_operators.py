"""The operators that read offsets. In the graph they work along axis 1 of [rows, length, ...]."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx

from opserve_protos.dtypes import Array
from opserve_protos.wording import shown
from opserve_server.compat.paddle.lod.graph import Call, Nodes

_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}
_FLOAT, _INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


class _Steps:
    """A sequence input. Paddle takes empty sequences and ONNX's operators do not, so `filled` has at least one step."""

    def __init__(self, call: Call, slot: str) -> None:
        value = call.sequence(slot)
        self._add, self._rank = call.add, len(value.shape) + 1
        self.length = call.add("Gather", call.add("Shape", value.name), [1])
        self.is_empty = call.add("Equal", self.length, [0])
        extra = call.add("Cast", self.is_empty, to=_INT64)
        self.filled = call.add("Pad", value.name, call.add("Mul", extra, self.pads(0, 1)))

    def pads(self, before: int, after: int) -> Array:
        sizes = np.zeros((2, self._rank), np.int64)
        sizes[:, 1] = before, after
        return sizes.ravel()

    def cut(self, name: str, start: int = 0) -> str:
        """As many steps as the input has."""
        return self._add("Slice", name, [start], self._add("Add", self.length, [start]), [1])


def _pool(call: Call) -> str:
    steps, how = _Steps(call, "X"), call.get("pooltype", "AVERAGE")
    if how in ("FIRST", "LAST"):
        pooled = call.add("Gather", steps.filled, 0 if how == "FIRST" else -1, axis=1)
    elif how == "MAX":
        pooled = call.add("ReduceMax", steps.filled, axes=[1], keepdims=0)
    elif how in ("SUM", "AVERAGE", "SQRT"):
        pooled = call.add("ReduceSum", steps.filled, [1], keepdims=0)
        if how != "SUM":
            count = call.add("Cast", steps.length, to=_FLOAT)
            pooled = call.add("Div", pooled, call.add("Sqrt", count) if how == "SQRT" else count)
    else:
        call.refuse(f"the pooltype {shown(how)}")
    return call.add("Where", steps.is_empty, np.float32(call.get("pad_value", 0.0)), pooled)


def _conv(call: Call) -> str:
    """Each step's window of neighbours, side by side, times the filter. Past a sequence's ends lie zeros."""
    steps, start, size = _Steps(call, "X"), call.get("contextStart", 0), call.get("contextLength", 1)
    if call.get("contextStride", 1) != 1:
        call.refuse("a contextStride other than 1")
    before = max(-start, 0)
    padded = call.add("Pad", steps.filled, steps.pads(before, max(start + size - 1, 0)))
    window = call.add("Concat", *(steps.cut(padded, before + start + place) for place in range(size)), axis=2)
    return call.add("MatMul", window, call.weight("Filter"))


def _softmax(call: Call) -> str:
    steps = _Steps(call, "X")
    return steps.cut(call.add("Softmax", steps.filled, axis=1))


def _reverse(call: Call) -> str:
    steps = _Steps(call, "X")
    return steps.cut(call.add("Slice", steps.filled, [-1], [np.iinfo(np.int64).min], [1], [-1]))


def _reset(call: Call) -> str:
    """It gives X the offsets of Y, as after an operator that drops them. The run fails if their lengths differ."""
    if call.get("append", False) or not call.has("Y"):
        call.refuse("offsets that are not another sequence's")
    x, length = call.sequence("X"), _Steps(call, "Y").length
    return call.add("Reshape", x.name, call.add("Concat", [0], length, *([0] for _ in x.shape[1:]), axis=0))


def _activations(call: Call, **defaults: str) -> list[str]:
    names = [call.get(attribute, default) for attribute, default in defaults.items()]
    return [_ACTIVATIONS.get(name) or call.refuse(f"the activation {shown(name)}") for name in names]


def _recurrent(
    call: Call, kind: str, gates: Array, weight: Array, bias: Array, *rest: object, **options: object
) -> str:
    """Paddle's input is already multiplied by its weights. So ONNX's are only `gates`, which sorts the columns."""
    steps, bias = _Steps(call, "Input"), gates @ bias
    states = call.add(
        kind,
        call.add("Transpose", steps.filled, perm=[1, 0, 2]),
        gates[np.newaxis],
        (gates @ weight.T)[np.newaxis],
        np.concatenate([bias, np.zeros_like(bias)])[np.newaxis],
        *rest,
        hidden_size=len(weight),
        direction="reverse" if call.get("is_reverse", False) else "forward",
        **options,
    )
    return steps.cut(call.add("Transpose", call.add("Squeeze", states, [1]), perm=[1, 0, 2]))


def _gru(call: Call) -> str:
    stored = call.weight("Weight")
    size, activations = len(stored), _activations(call, gate_activation="sigmoid", activation="tanh")
    # Whatever its shape says, it holds a matrix for the update and reset gates, and then one for the candidate.
    weight = np.hstack([part.reshape(size, -1) for part in np.split(stored.ravel(), [2 * size * size])])
    bias = call.weight("Bias").ravel() if call.has("Bias") else np.zeros(3 * size, np.float32)
    # By default the update gate weighs the candidate, where ONNX's weighs the old state: 1 - sigmoid(x) = sigmoid(-x).
    sign = 1 if call.get("origin_mode", False) else -1
    if sign < 0 and activations[0] != "Sigmoid":
        call.refuse("a gate_activation other than sigmoid")
    gates = np.diag(np.repeat(np.array([sign, 1, 1], np.float32), size))
    return _recurrent(call, "GRU", gates, weight, bias, activations=activations)


def _lstm(call: Call) -> str:
    weight, bias = call.weight("Weight"), call.weight("Bias").ravel()
    size = len(weight)
    # Paddle's gates are candidate, input, forget, output; ONNX's are input, output, forget, candidate.
    gates = np.eye(4 * size, dtype=np.float32).reshape(4, size, -1)[[1, 3, 2, 0]].reshape(4 * size, -1)
    peepholes = bias[4 * size :].reshape(3, size)[[0, 2, 1]].reshape(1, -1) if call.get("use_peepholes", True) else ""
    activations = _activations(call, gate_activation="sigmoid", candidate_activation="tanh", cell_activation="tanh")
    return _recurrent(call, "LSTM", gates, weight, bias[: 4 * size], "", "", "", peepholes, activations=activations)


def _viterbi(call: Call) -> str:
    """The best path of tags through a linear-chain CRF."""
    steps, transitions = _Steps(call, "Emission"), call.weight("Transition")
    call.dtype = "int64"
    first, last, moves = transitions[0], transitions[1], transitions[2:]
    emissions = call.add("Transpose", steps.filled, perm=[1, 0, 2])
    entering = call.add("Expand", first, call.add("Shape", call.add("Gather", emissions, 0)))

    forward = Nodes(f"{emissions}/forward")
    scores = forward.add("Add", "entering", "emission")
    onward = forward.add("Add", forward.add("Unsqueeze", scores, [2]), moves)
    results = {
        forward.add("ReduceMax", onward, axes=[1], keepdims=0): _FLOAT,
        scores: _FLOAT,
        forward.add("ArgMax", onward, axis=1, keepdims=0): _INT64,
    }
    body = _body(forward, {"entering": _FLOAT, "emission": _FLOAT}, results)
    _, scores, origins = call.add_many("Scan", 3, entering, emissions, body=body, num_scan_inputs=1)

    # origins[t] gives the tag at t for each tag at t + 1. After the last step, every tag leads to the best ending.
    ending = call.add("ArgMax", call.add("Add", call.add("Gather", scores, -1), last), axis=1)
    endings = call.add("Expand", ending, [1, 1, len(moves)])
    origins = call.add("Concat", call.add("Slice", origins, [0], [-1], [0]), endings, axis=0)
    backward = Nodes(f"{emissions}/backward")
    tag = backward.add("GatherElements", "origin", "next_tag", axis=1)
    body = _body(backward, {"next_tag": _INT64, "origin": _INT64}, {tag: _INT64, backward.add("Identity", tag): _INT64})
    directions = {"scan_input_directions": [1], "scan_output_directions": [1]}
    _, path = call.add_many("Scan", 2, ending, origins, body=body, num_scan_inputs=1, **directions)
    return steps.cut(call.add("Transpose", path, perm=[1, 0, 2]))


def _body(nodes: Nodes, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> onnx.GraphProto:
    ends = (
        [onnx.helper.make_tensor_value_info(name, dtype, [None, None]) for name, dtype in side.items()]
        for side in (inputs, outputs)
    )
    return onnx.helper.make_graph(nodes.nodes, nodes.prefix, next(ends), next(ends), nodes.constants)


OPERATORS: dict[str, Callable[[Call], str]] = {
    "crf_decoding": _viterbi,
    "gru": _gru,
    "lod_reset": _reset,
    "lstm": _lstm,
    "sequence_conv": _conv,
    "sequence_pool": _pool,
    "sequence_reverse": _reverse,
    "sequence_softmax": _softmax,
}
