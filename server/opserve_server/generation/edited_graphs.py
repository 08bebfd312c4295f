"""Loads a graph with changes, and leaves its files as they are."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import onnx

from opserve_server.base.errors import StartupError
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.session import Placement, open_plain


def open_rewired(graph: Graph, model: onnx.ModelProto, placement: Placement) -> Any:
    """As `open_edited`, for a change that adds no weights. Those that it has are not copied to another disk."""
    folder = graph.path.parent
    # For a graph in memory, the runtime refuses links that lead out of the folder, as those in the Hub's cache do.
    if all((folder / name).resolve().is_relative_to(folder.resolve()) for name in graph.weight_files()):
        return open_plain(graph.path, placement, edited=model.SerializeToString())
    return open_edited(graph, model, placement)


def open_edited(graph: Graph, model: onnx.ModelProto, placement: Placement, **options: Any) -> Any:
    """`model` is `graph.editable()`, changed. Raises StartupError or MemoryError."""
    # With the weights apart, the runtime maps them instead of reading them, and keeps them even once they are unlinked.
    with tempfile.TemporaryDirectory(dir=placement.scratch) as folder:
        for name in graph.weight_files():
            original, link = (graph.path.parent / name).resolve(), Path(folder, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(original, link)
            except OSError:
                shutil.copyfile(original, link)
        file = Path(folder, graph.path.name)
        onnx.save(model, file, save_as_external_data=True, location=f"{file.stem}.edited.weights")
        try:
            return open_plain(file, placement, **options)
        except StartupError as fault:
            raise StartupError(str(fault).replace(folder, str(graph.path.parent))) from None
