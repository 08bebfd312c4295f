"""Builds an ONNX graph whose weights go to their file as they come, quantised if that is asked for."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

MICROSOFT = "com.microsoft"
BLOCK = 32
# The runtime may round activations to 8 bits, as it does for the other decoders.
INT8_ACTIVATIONS = 4
_PAGE_BYTES = 4096
# Quantising takes several times the memory of what it is given.
_ROWS_AT_ONCE = 1024


class GraphWriter:
    """`data` is the open file of weights. Each method gives the name of what it has added."""

    def __init__(self, data: BinaryIO, *, half: bool, bits: int | None) -> None:
        self._data, self.bits = data, bits
        self.float_type = onnx.TensorProto.FLOAT16 if half else onnx.TensorProto.FLOAT
        self._dtype = torch.float16 if half else torch.float32
        self.graph = onnx.GraphProto(name="decoder")
        # Begins the name of each node.
        self.scope = ""

    def node(self, kind: str, *inputs: str, width: int = 0, also: Sequence[str] = (), **attributes: Any) -> str:
        """ONNX cannot infer what the runtime's own operators give, so those state the `width` of each position."""
        name = f"{self.scope}/{kind}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(kind, inputs, [name, *also], name, **attributes))
        if width:
            self.graph.value_info.append(self.floats(name, ["batch", None, width]))
        return name

    def floats(self, name: str, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, self.float_type, shape)

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"{self.scope}/constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def weight(self, name: str, value: Any, dtype: Any = None) -> str:
        return self._store(name, value.shape, [value.to(dtype or self._dtype)])

    def stack(self, name: str, shape: Sequence[int], matrices: Iterable[Any]) -> list[str]:
        """Stores one matrix at a time. Gives the weight, and its scales if it is quantised."""
        if not self.bits:
            return [self._store(name, shape, (matrix.to(self._dtype) for matrix in matrices))]
        return self._quantised(name, shape, matrices, [shape[-1] * self.bits // 8])

    def linear(self, name: str, module: Any, x: str) -> str:
        weight = module.weight
        columns, rows = shape = weight.shape
        if self.bits:
            stored = self._quantised(
                f"{name}.weight", shape, weight.split(_ROWS_AT_ONCE), [rows // BLOCK, BLOCK * self.bits // 8]
            )
            form = {"K": rows, "N": columns, "bits": self.bits, "block_size": BLOCK, "accuracy_level": INT8_ACTIVATIONS}
            y = self.node("MatMulNBits", x, *stored, width=columns, domain=MICROSOFT, **form)
        else:
            y = self.node("MatMul", x, self.weight(f"{name}.weight", weight.T))
        return y if module.bias is None else self.node("Add", y, self.weight(f"{name}.bias", module.bias))

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(self.graph, ir_version=10, opset_imports=opsets, producer_name="opserve")

    def _quantised(self, name: str, shape: Sequence[int], parts: Iterable[Any], row: Sequence[int]) -> list[str]:
        """`row` is the shape that the operator wants for the bytes of one row."""
        if shape[-1] % BLOCK:
            sys.exit(f"--quantize needs rows in blocks of {BLOCK}, and those of {name} have {shape[-1]} values")
        scales = torch.empty(*shape[:-1], shape[-1] // BLOCK, dtype=self._dtype)

        def packed() -> Iterable[Any]:
            start = 0
            for part in parts:
                integers, scales.flatten(0, -2)[start : start + len(part)] = _quantise(part, self.bits or 0)
                start += len(part)
                yield integers

        return [self._store(name, [*shape[:-1], *row], packed()), self.weight(f"{name}.scales", scales)]

    def _store(self, name: str, shape: Sequence[int], parts: Iterable[Any]) -> str:
        # The runtime maps a weight into memory in place.
        self._data.write(bytes(-self._data.tell() % _PAGE_BYTES))
        offset = self._data.tell()
        tensor = self.graph.initializer.add(name=name, dims=shape, data_location=onnx.TensorProto.EXTERNAL)
        for part in parts:
            array = part.contiguous().numpy()
            self._data.write(array.data)
            tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        place = {"location": Path(self._data.name).name, "offset": offset, "length": self._data.tell() - offset}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return name


def _quantise(matrix: Any, bits: int) -> tuple[Any, Any]:
    """The bytes, and each block's scale. Its largest value takes the longer side of the range, whatever its sign."""
    blocks, zero = matrix.unflatten(1, (-1, BLOCK)), 2 ** (bits - 1)
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -zero
    integers = ((blocks / scales).nan_to_num().round() + zero).clamp(0, 2 * zero - 1).to(torch.uint8)
    return integers if bits == 8 else integers[..., ::2] | integers[..., 1::2] << 4, scales[..., 0]
