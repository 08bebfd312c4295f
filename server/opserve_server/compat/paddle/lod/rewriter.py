"""The process that rewrites a program. It takes what the paddle2onnx process does, and also writes model.onnx."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx

from opserve_protos.dtypes import Array
from opserve_protos.paddle.model_files_pb2 import Program
from opserve_protos.wording import counted, listed, shown
from opserve_server.compat.paddle.format.export import ELEMENT_TYPES, stored_tensors, weight_shapes
from opserve_server.compat.paddle.lod import dense_operators, sequence_operators
from opserve_server.compat.paddle.lod.graph import Call, Nodes, Refusal, Value

_OPERATORS = dense_operators.OPERATORS | sequence_operators.OPERATORS
# The slots of an operator's main output. The others serve training.
_RESULTS = ("Out", "Y", "Hidden", "ViterbiPath")
_OPSET, _IR_VERSION = 13, 8


def rewrite(program: Program, weights: dict[str, Array], inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    operators = [each for block in program.blocks for each in block.operators if each.type not in ("feed", "fetch")]
    if unknown := sorted({operator.type for operator in operators} - _OPERATORS.keys()):
        raise Refusal(
            f"it reads offsets (LoD), and also uses {counted(len(unknown), 'operator')} that such a model cannot "
            f"have here: {listed(unknown)}. Export it again with padded inputs"
        )
    declared = {variable.name: variable.type.dense for variable in program.blocks[0].variables}
    graph, values = Nodes("lod"), dict[str, Value]()
    for name in inputs:
        if (levels := declared[name].offset_levels) > 1:
            raise Refusal(f"its input {shown(name)} has {levels} levels of offsets; only one is supported")
        header = declared[name].header
        values[name] = Value(name, (*header.shape,), "steps" if levels else "rows", ELEMENT_TYPES[header.element_type])

    def described(name: str) -> onnx.ValueInfoProto:
        value, dtype = values[name], np.dtype(values[name].dtype)
        first: dict[str, list[str | int | None]] = {"steps": ["rows", None], "rows": ["rows"]}
        shape = [*first.get(value.kind, value.shape[:1]), *(None if size < 0 else size for size in value.shape[1:])]
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)

    takes = [described(name) for name in inputs]
    for operator in operators:
        call = Call(operator, graph, values, weights)
        result = _OPERATORS[operator.type](call)
        name = next(operand.variables[0] for operand in operator.outputs if operand.slot in _RESULTS)
        values[name] = call.result(result, tuple(declared[name].header.shape))
    for name in outputs:
        if name not in values:
            raise Refusal(f"its output {shown(name)} is a side output of an operator, which is not supported")
        graph.nodes.append(onnx.helper.make_node("Identity", [values[name].name], [name]))
    whole = onnx.helper.make_graph(graph.nodes, "paddle", takes, [*map(described, outputs)], graph.constants)
    return onnx.helper.make_model(whole, opset_imports=[onnx.helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)


def main(program_file: str, weights_file: str, inputs: list[str], outputs: list[str]) -> None:
    program = Program.FromString(Path(program_file).read_bytes())
    with Path(weights_file).open("rb") as packed:
        stored = stored_tensors(packed, 0)
    weights: dict[str, Array] = {
        name: np.memmap(weights_file, ELEMENT_TYPES[header.element_type], "r", start, tuple(header.shape))
        for name, (header, start) in zip(weight_shapes(program), stored, strict=True)
    }
    try:
        model = rewrite(program, weights, inputs, outputs)
    except Refusal as refusal:
        sys.exit(str(refusal))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.onnx_data", size_threshold=2**20)
    # onnx makes that file readable only by its owner.
    for file in Path().glob("model.onnx_data"):
        shutil.copymode("model.onnx", file)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
