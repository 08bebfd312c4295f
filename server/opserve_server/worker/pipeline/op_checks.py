"""Finds the mistakes of users' ops that would otherwise give a wrong answer, or look like the caller's."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import counted, listed, shown, suggestion


def check_row_counts(
    returned: Mapping[str, Array], received: Mapping[str, Array], specs: Mapping[str, TensorSpec], step: str
) -> None:
    """`specs` describe those of the tensors that some signature declares."""
    rows = {
        len(array) for name, array in received.items() if array.ndim and (name not in specs or specs[name].batch_axis)
    }
    for name, array in returned.items() if rows else ():
        # Whatever a lone row gives is that row's, so an undeclared tensor may then have any shape.
        per_row = specs[name].batch_axis if name in specs else min(rows) > 1
        if per_row and not (array.ndim and len(array) in rows):
            raise Internal(
                f"step {shown(step)} got {counted(max(rows), 'row')}, but returned "
                f"{counted(len(array), 'row') if array.ndim else 'a scalar'} as {shown(name)}; if that is meant, set "
                "changes_rows = True in its class, or declare the tensor with batch_axis=False"
            )


def unused_tensor(name: str, step: str, used: Collection[str]) -> Internal:
    return Internal(
        f"step {shown(step)} returned {shown(name)}{suggestion(name, used)}, which no later step or reply uses; "
        f"they use {listed(used)}"
    )


class WatchedTensors(dict[str, Array]):
    """An op's inputs. It removes from `unread` each name that the op may have read."""

    def __init__(self, tensors: Mapping[str, Array], unread: dict[str, Any]) -> None:
        super().__init__(tensors)
        self._unread = unread

    def __getitem__(self, name: str) -> Array:
        self._unread.pop(name, None)
        return super().__getitem__(name)

    def __contains__(self, name: Any) -> bool:
        self._unread.pop(name, None)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.pop(name, None)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        # With this overridden, dict(inputs) and {**inputs} go through __getitem__.
        return super().__iter__()

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return [self[name] for name in self]
