"""How an axis is dealt out among the ranks."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


class Rank(NamedTuple):
    number: int
    size: int

    def __str__(self) -> str:
        return f"rank {self.number} of {self.size}"


class Units(NamedTuple):
    """A stretch of an axis: `number` things, such as heads, that are each `width` wide and cannot be split."""

    number: int
    width: int


# An axis, from its start. Each rank takes a share of each stretch, as of the queries, keys and values in one matrix.
Layout: TypeAlias = tuple[Units, ...]
WHOLE = Rank(0, 1)


def share(layout: Layout, rank: Rank) -> list[slice]:
    """The first ranks take the units that are left over."""
    slices, start = [], 0
    for count, width in layout:
        each, over = divmod(count, rank.size)
        first, last = (number * each + min(number, over) for number in (rank.number, rank.number + 1))
        slices.append(slice(start + first * width, start + last * width))
        start += count * width
    return slices


def length(layout: Layout, rank: Rank = WHOLE) -> int:
    return sum(part.stop - part.start for part in share(layout, rank))


@dataclass(frozen=True)
class Cut:
    """A weight of this shape is divided along one axis."""

    shape: tuple[int, ...]
    axis: int
    layout: Layout

    def shape_on(self, rank: Rank) -> tuple[int, ...]:
        return (*self.shape[: self.axis], length(self.layout, rank), *self.shape[self.axis + 1 :])
