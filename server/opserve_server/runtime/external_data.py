"""Reads weights that lie beside a graph. onnx's own loader refuses the links that a Hugging Face cache is made of."""

from pathlib import Path

import onnx


def load_external(tensor: onnx.TensorProto, folder: Path) -> onnx.TensorProto:
    """Moves its values into `tensor`, if they are in a file, and returns it."""
    if entries := {entry.key: entry.value for entry in tensor.external_data}:
        with (folder / entries["location"]).open("rb") as file:
            file.seek(int(entries.get("offset", 0)))
            tensor.raw_data = file.read(int(entries.get("length", -1)))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return tensor
