"""The ONNX graph that is being written, and one Paddle operator's view of it.

Paddle joins a batch's sequences into [steps, ...], beside their offsets. Here such a variable is [rows, length, ...],
so no operator needs offsets: the worker runs rows of different lengths apart, as it does for any model.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np
import onnx

from opserve_protos.dtypes import Array
from opserve_protos.paddle.model_files_pb2 import Program
from opserve_protos.wording import shown


class Refusal(Exception):
    """The program cannot be rewritten so that it gives Paddle's answers."""


@dataclass(frozen=True)
class Value:
    """A variable of the program. `name` is the graph's, and `shape` is Paddle's."""

    name: str
    shape: tuple[int, ...]
    # What Paddle's first axis counts.
    kind: Literal["steps", "rows", "weight"]
    # Paddle 1 declares integer outputs as floats, so this follows from the operators.
    dtype: str


@dataclass
class Nodes:
    prefix: str
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_many(kind, 1, *inputs, **attributes)[0]

    def add_many(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """An input that is not a name becomes a constant."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        outputs = [f"{self.prefix}/{len(self.nodes)}:{place}" for place in range(count)]
        self.nodes.append(onnx.helper.make_node(kind, names, outputs, **attributes))
        return outputs

    def constant(self, value: Any) -> str:
        name = f"{self.prefix}/constant_{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


class Call:
    """One operator of the program, with its inputs by Paddle's names for their slots."""

    def __init__(
        self, operator: Program.Operator, graph: Nodes, values: dict[str, Value], weights: dict[str, Array]
    ) -> None:
        self.type, self.add, self.add_many = operator.type, graph.add, graph.add_many
        self._graph, self._values, self._weights = graph, values, weights
        self._slots = {operand.slot: operand.variables[:] for operand in operator.inputs if operand.variables}
        self._attributes = {
            attribute.name: getattr(attribute, which)
            for attribute in operator.attributes
            if (which := attribute.WhichOneof("value"))
        }
        self._unread, self._read = set(self._slots), list[Value]()
        # The type of its result, if that is not its first input's.
        self.dtype = ""

    def get(self, attribute: str, default: Any) -> Any:
        return self._attributes.get(attribute, default)

    def has(self, slot: str) -> bool:
        return slot in self._slots

    def inputs(self, slot: str) -> list[Value]:
        self._unread.discard(slot)
        for name in self._slots.get(slot) or self.refuse(f"no input {slot}"):
            if name not in self._values:
                weight = self._weights.get(name)
                if weight is None:
                    self.refuse(f"the input {shown(name)}, which is a side output of another operator")
                self._values[name] = Value(self._graph.constant(weight), weight.shape, "weight", weight.dtype.name)
            self._read.append(self._values[name])
        return [self._values[name] for name in self._slots[slot]]

    def input(self, slot: str) -> Value:
        return self.inputs(slot)[0]

    def sequence(self, slot: str) -> Value:
        if (value := self.input(slot)).kind != "steps":
            self.refuse(f"an input {slot} that is not a sequence")
        return value

    def weight(self, slot: str) -> Array:
        self._unread.discard(slot)
        if (name := self._slots.get(slot, [""])[0]) not in self._weights:
            self.refuse(f"an input {slot} that is not a stored weight")
        return self._weights[name]

    def axis(self, value: Value, axis: int) -> int:
        """The graph's number for one of Paddle's axes."""
        if not (axis := axis % len(value.shape)) and value.kind != "weight":
            self.refuse("axis 0, along which it would mix the sequences of a request")
        return axis + (value.kind == "steps")

    def result(self, name: str, shape: tuple[int, ...]) -> Value:
        """Call it last: an input that was not read would have changed the answer."""
        if self._unread:
            self.refuse(f"the input {min(self._unread)}")
        first = next((value for value in self._read if value.kind != "weight"), self._read[0])
        if any(value.kind not in ("weight", first.kind) for value in self._read):
            self.refuse("both a sequence and a tensor with one row for each sequence")
        return Value(name, shape, "rows" if self.type == "sequence_pool" else first.kind, self.dtype or first.dtype)

    def refuse(self, what: str) -> NoReturn:
        raise Refusal(f"its operator {shown(self.type)} has {what}, which is not supported")
