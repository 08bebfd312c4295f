"""The process that runs paddle2onnx, which aborts on a model that it cannot convert.

Its one argument is a JSON list: the program, the weights, and the names of the inputs and of the outputs. It writes
model.onnx in its working folder.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path

from opserve_server.convert.offline import leave_the_network

# The converter moves to a later one if an operator needs it.
_OPSET = 13


def main(program: str, weights: str, inputs: list[str], outputs: list[str]) -> None:
    # Before the imports, which start threads.
    leave_the_network()
    if not importlib.util.find_spec("paddle"):
        # paddle2onnx 1 imports Paddle, but converts files without it.
        sys.modules["paddle"] = types.ModuleType("paddle")
    import onnx
    import paddle2onnx

    _print_known_operators()
    # With no file to save to, it runs none of its optimisers, which can install packages.
    converted = paddle2onnx.export(
        program, weights, opset_version=_OPSET, verbose=True, external_file="model.onnx_data"
    )
    if not converted:
        sys.exit(1)
    model = onnx.load_model_from_string(converted)

    # paddle2onnx 2 reverses the inputs and renames the outputs.
    graph = model.graph
    graph.input.sort(key=lambda value: inputs.index(value.name) if value.name in inputs else len(inputs))
    taken = {value.name for value in graph.input} | {name for node in graph.node for name in node.output}
    for value, name in zip(graph.output, outputs, strict=False):
        if name not in taken:
            graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
            value.name = name
            taken.add(name)
    Path("model.onnx").write_bytes(model.SerializeToString())


def _print_known_operators() -> None:
    """paddle2onnx 2 prints the program, and that it lacks some of its operators, but not which."""
    native = sys.modules["paddle2onnx.paddle2onnx_cpp2py_export"]
    if hasattr(native, "get_all_supported_operators_pir"):
        known = native.get_all_supported_operators_pir()
        # It lists some under their older names.
        newer = map(sys.modules["paddle"].base.core._get_phi_kernel_name, known)
        print("Known operators:", *known, *newer, "data", "feed", "fetch", "if", "while", flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
