"""Loads stages of a decoder, each as a model of its own, with one rank's share of their weights."""

import functools
import math
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo

from opserve_protos.dtypes import Array
from opserve_server.generation.half_attention import attend_at_half, needs_half
from opserve_server.generation.kv_cache import BoundSession, Cache
from opserve_server.generation.sharding.layout import Rank, length, share
from opserve_server.generation.sharding.plan import Plan, stored_bytes
from opserve_server.generation.sharding.stages import Stage
from opserve_server.runtime.graph import all_tensors
from opserve_server.runtime.session import Placement, open_plain
from opserve_server.runtime.weights import load_external

# A larger weight gets a file of its own, which the runtime lets go of once it has repacked the weight.
_INLINE_BYTES = 4096


class StageSession:
    # Empty for a stage with no attention.
    caches: Sequence[Cache] = ()

    def __init__(self, stage: Stage, session: Any, common: Mapping[str, Any]) -> None:
        self.stage, self._session, self._bound = stage, session, BoundSession(session, stage.gives, common)

    def run(self, values: Mapping[str, Array], first: int, count: int) -> dict[str, Array]:
        """On `count` slots from `first`. Raises Internal or MemoryError."""
        return self._bound.run({name: values[name] for name in self.stage.takes}, first, count, *self.caches)

    def bound_to(self, arrays: Mapping[str, Array], first: int, count: int) -> Callable[[], None]:
        """A run that reads and writes these arrays in place. The caller keeps them alive."""
        binding = self._bound.bind(first, count, *self.caches)
        for bind, names in ((binding.bind_input, self.stage.takes), (binding.bind_output, self.stage.gives)):
            for name in names:
                bind(name, "cpu", 0, arrays[name].dtype.type, arrays[name].shape, arrays[name].ctypes.data)
        return functools.partial(self._session.run_with_iobinding, binding)


class Loader:
    """Reads one weight at a time. The `common` weights are loaded once, and fed to each stage that has them."""

    def __init__(self, plan: Plan, rank: Rank, placement: Placement, common: Collection[str] = ()) -> None:
        self._plan, self._rank, self._placement = plan, rank, placement
        self._model = plan.graph.editable()
        self._weights = {tensor.name: tensor for tensor in self._model.graph.initializer}
        kind, _, index = placement.device.replace("gpu", "cuda").partition(":")
        self._common = {
            name: ort.OrtValue.ortvalue_from_numpy(numpy_helper.to_array(self._weight(name)), kind, int(index or 0))
            for name in common
        }

    def load(self, stage: Stage, *, own_threads: bool) -> StageSession:
        """Raises StartupError or MemoryError."""
        common = {name: self._common[name] for name in stage.weights if name in self._common}
        inputs = (*stage.takes, *common, *(past for past, _ in stage.planes))
        outputs = (*stage.gives, *(present for _, present in stage.planes))
        graph = helper.make_graph([], "stage", [*map(self._declared, inputs)], [*map(self._declared, outputs)])
        for node in self._model.graph.node:
            if node.output[0] in stage.nodes:
                graph.node.append(node)
                self._resize(graph.node[-1], graph)
        model = helper.make_model(graph, ir_version=self._model.ir_version, opset_imports=self._model.opset_import)
        if needs_half(self._plan.float_type, self._placement.device):
            attend_at_half(model)
        for tensor in all_tensors(model):
            load_external(tensor, self._plan.graph.path.parent)
        with tempfile.TemporaryDirectory(dir=self._placement.scratch) as folder:
            for place, name in enumerate(stage.weights):
                if name not in common:
                    model.graph.initializer.append(self._weight(name, Path(folder, f"{place}.data")))
            file = Path(folder, self._plan.graph.path.name)
            file.write_bytes(model.SerializeToString())
            # Threads that spun after the worker's stages would take the ranks' cores.
            session = open_plain(file, self._placement, own_threads=own_threads, spins=not own_threads)
            return StageSession(stage, session, common)

    def _declared(self, name: str) -> onnx.ValueInfoProto:
        graph = self._plan.graph
        if name in self._weights:
            return helper.make_tensor_value_info(name, self._weights[name].data_type, None)
        # ONNX cannot infer what the runtime's own operators give, which is the model's float type.
        known = name in graph.types and graph.types[name].tensor_type.elem_type
        return helper.make_tensor_value_info(name, known or self._plan.float_type, None)

    def _resize(self, node: onnx.NodeProto, graph: onnx.GraphProto) -> None:
        layouts = self._plan.attributes.get(node.output[0], {})
        for item in node.attribute:
            if item.name in layouts:
                item.i = length(layouts[item.name], self._rank)
        if argument := self._plan.arguments.get(node.output[0]):
            sizes = [size if isinstance(size, int) else length(size, self._rank) for size in argument]
            node.input[1] = f"{node.output[0]}/sizes on this rank"
            graph.initializer.append(numpy_helper.from_array(np.array(sizes, np.int64), node.input[1]))

    def _weight(self, name: str, file: Path | None = None) -> onnx.TensorProto:
        """This rank's share. If it is large, and there is a `file`, its data goes there."""
        whole, cut = self._weights[name], self._plan.cuts.get(name)
        data = self._bytes_of(whole)
        if cut:
            data = data.reshape(math.prod(cut.shape[: cut.axis]), cut.shape[cut.axis], -1)
            data = np.concatenate([data[:, part] for part in share(cut.layout, self._rank)], axis=1)
        dims = cut.shape_on(self._rank) if cut else whole.dims
        tensor = onnx.TensorProto(name=name, data_type=whole.data_type, dims=dims)
        if file and data.size > _INLINE_BYTES:
            file.write_bytes(data.data)
            tensor.data_location = tensor.EXTERNAL
            tensor.external_data.add(key="location", value=file.name)
        else:
            tensor.raw_data = data.tobytes()
        return tensor

    def _bytes_of(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location != tensor.EXTERNAL:
            return np.frombuffer(
                tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data, np.uint8
            )
        stored = ExternalDataInfo(tensor)
        file, size = self._plan.graph.path.parent / stored.location, stored.length or stored_bytes(tensor)
        return np.memmap(file, np.uint8, "r", stored.offset or 0, size)
