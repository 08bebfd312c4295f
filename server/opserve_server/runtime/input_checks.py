"""The last checks before tensors reach a device: what only the graph knows."""

from collections.abc import Mapping

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import shown, subscript
from opserve_server.base.config.schema import TensorConfig
from opserve_server.runtime.embedding_bounds import id_ranges, position_limit
from opserve_server.runtime.graph import Graph
from opserve_server.runtime.input_roles import input_roles
from opserve_server.runtime.ports import input_ports


class InputChecks:
    def __init__(self, graph: Graph, specs: Mapping[str, TensorSpec], configs: Mapping[str, TensorConfig]) -> None:
        self._specs = specs
        self._ranges = [
            (name, found)
            for name, spec in specs.items()
            if configs.get(name, TensorConfig()).check_ids and spec.dtype not in ("string", "bool")
            for found in id_ranges(graph, name)
        ]
        roles = input_roles(specs)
        self._tokens = next((name for name, role in roles.items() if role == "ids"), None)
        self._longest = position_limit(graph) if configs.get(self._tokens or "", TensorConfig()).check_ids else None
        # Token inputs whose axes share a name must agree on them, or the runtime would broadcast one.
        groups: dict[tuple[int, str], list[str]] = {}
        for port in input_ports(graph):
            if port.spec.name in roles:
                for axis, label in enumerate(port.axis_names):
                    if axis and label.isidentifier() and label != "None":
                        groups.setdefault((axis, label), []).append(port.spec.name)
        self._shared_axes = {key: names for key, names in groups.items() if len(names) > 1}

    def check(self, tensors: Mapping[str, Array]) -> None:
        """`tensors` have the graph's names, and fit their specs. Raises InvalidArgument."""
        for (axis, label), names in self._shared_axes.items():
            sizes = {tensors[name].shape[axis]: name for name in names[::-1] if name in tensors}
            if len(sizes) > 1:
                first, second = (f"{self._label(name)} has {size}" for size, name in sorted(sizes.items())[::-1][:2])
                raise InvalidArgument(f"on axis {axis} ({label}), {first} but {second}; they must be equal")
        for name, found in self._ranges:
            if name in tensors and (place := found.first_outside(tensors[name])) is not None:
                raise InvalidArgument(
                    f"{self._label(name)} has the id {tensors[name][place]} at "
                    f"{subscript(place) or 'its one place'}; the model's table takes ids from 0 to {found.rows - 1}"
                )
        tokens = tensors.get(self._tokens or "")
        if tokens is not None and tokens.ndim > 1 and self._longest and tokens.shape[1] > self._longest:
            raise InvalidArgument(
                f"{self._label(self._tokens or '')} has {tokens.shape[1]} tokens in a row; "
                f"the model takes at most {self._longest}"
            )

    def _label(self, name: str) -> str:
        return f"input {shown(self._specs[name].name)}"
