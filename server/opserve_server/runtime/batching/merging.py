"""Runs many requests' rows through a model whose rows are independent, and gives each its own answer."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import shown
from opserve_server.runtime.batching.costs import Costs, padded_lengths, rows_per_run
from opserve_server.runtime.batching.padding import Padding, with_length
from opserve_server.runtime.batching.row_independence import Run


@dataclass(eq=False, slots=True)
class Rows:
    """One request's inputs, with at least one row."""

    tensors: Mapping[str, Array]
    count: int
    # Whether nothing reads its outputs where its mask is 0, so that its own padding need not be computed.
    may_trim: bool = False
    outputs: dict[str, Array] = field(default_factory=dict)


@dataclass(slots=True)
class _Piece:
    """Rows of one request that have one length. `picked` is None for all of them."""

    owner: Rows
    picked: Array | None
    count: int
    # In tokens; 0 if the rows cannot be padded.
    length: int

    def part(self, start: int, stop: int) -> "_Piece":
        picked = np.arange(start, stop) if self.picked is None else self.picked[start:stop]
        return _Piece(self.owner, picked, stop - start, self.length)


@dataclass(frozen=True)
class Merger:
    batched: Collection[str]
    per_row: Collection[str]
    # The input that holds token ids, if there is one.
    tokens: str | None
    padding: Padding | None
    costs: Costs
    max_batch_size: int | None
    # The rows that the model insists on, or 0. A shorter run is filled with copies of its last row.
    fixed_rows: int

    def run(self, requests: Sequence[Rows], run: Run) -> None:
        """Fills in each request's `outputs`."""
        alike: defaultdict[Hashable, list[_Piece]] = defaultdict(list)
        for rows in requests:
            pieces = self._pieces(rows)
            alike[self._kind(rows, bool(pieces[0].length))] += pieces
        for pieces in alike.values():
            for length, group in self._by_padded_length(pieces).items():
                tensors = group[0].owner.tensors
                row_bytes = sum(tensors[name][:1].nbytes for name in self.batched if name in tensors)
                row_tokens = length or (tensors[self.tokens][:1].size if self.tokens and self.tokens in tensors else 0)
                most = self.fixed_rows or rows_per_run(row_bytes, row_tokens, self.max_batch_size, self.costs)
                for batch in _batches(group, most):
                    self._split(run(self._joined(batch, length)), batch)

    def _pieces(self, rows: Rows) -> list[_Piece]:
        padding, tensors = self.padding, rows.tensors
        aligned = padding and len({tensors[name].shape[1] for name in padding.inputs if name in tensors}) == 1
        mask = tensors.get(padding.mask) if padding and aligned else None
        # Where a row attends to nothing, as under padding on the left, its answer depends on its length.
        if mask is None or not mask.size or not mask[:, 0].all():
            return [_Piece(rows, None, rows.count, 0)]
        if not rows.may_trim or mask[:, -1].all():
            return [_Piece(rows, None, rows.count, mask.shape[1])]
        seen: Any = mask.reshape(*mask.shape[:2], -1).any(2)
        lengths = mask.shape[1] - seen[:, ::-1].argmax(1)
        groups = ((length, np.flatnonzero(lengths == length)) for length in np.unique(lengths).tolist())
        return [_Piece(rows, picked, len(picked), length) for length, picked in groups]

    def _kind(self, rows: Rows, padded: bool) -> Hashable:
        """Equal for requests whose rows can be stacked."""
        free = self.padding.inputs if self.padding and padded else ()
        return padded, *(
            (name, array.shape[2 if name in free else 1 :])
            if name in self.batched
            else (name, array.shape, tuple(array.flat) if array.dtype.hasobject else array.tobytes())
            for name, array in rows.tensors.items()
        )

    def _by_padded_length(self, pieces: list[_Piece]) -> Mapping[int, list[_Piece]]:
        if len(pieces) == 1 or not pieces[0].length:
            return {pieces[0].length: pieces}
        counts: Counter[int] = Counter()
        for piece in pieces:
            counts[piece.length] += piece.count
        padded, groups = padded_lengths(counts, self.costs.call_tokens), defaultdict(list)
        for piece in pieces:
            groups[padded[piece.length]].append(piece)
        return groups

    def _joined(self, batch: list[_Piece], length: int) -> dict[str, Array]:
        joined = dict(batch[0].owner.tensors)
        for name in joined.keys() & self.batched:
            parts = [
                piece.owner.tensors[name] if piece.picked is None else piece.owner.tensors[name][piece.picked]
                for piece in batch
            ]
            if length and self.padding and name in self.padding.inputs:
                parts = [with_length(part, length) for part in parts]
            if self.fixed_rows:
                parts += [parts[-1][-1:]] * (self.fixed_rows - sum(map(len, parts)))
            joined[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return joined

    def _split(self, outputs: Mapping[str, Array], batch: list[_Piece]) -> None:
        total = self.fixed_rows or sum(piece.count for piece in batch)
        for name, output in outputs.items():
            if name not in self.per_row:
                for piece in batch:
                    piece.owner.outputs[name] = output
                continue
            if output.shape[:1] != (total,):
                raise Unsplittable(name)
            start = 0
            for piece in batch:
                part, start = output[start : start + piece.count], start + piece.count
                if piece.length and self.padding:
                    part = self.padding.cut(name, part, piece.length)
                self._deliver(name, part, piece)

    def _deliver(self, name: str, part: Array, piece: _Piece) -> None:
        owner, padding = piece.owner, self.padding if piece.length else None
        axes = padding.token_axes.get(name, ()) if padding else ()
        length = owner.tensors[padding.mask].shape[1] if padding else 0
        if piece.picked is None:
            owner.outputs[name] = part
            return
        shape = (owner.count, *(length if axis in axes else size for axis, size in enumerate(part.shape) if axis))
        if name not in owner.outputs:
            owner.outputs[name] = np.zeros(shape, part.dtype)
        if owner.outputs[name].shape != shape:
            raise Unsplittable(name)
        place: Any = (piece.picked, *map(slice, part.shape[1:]))
        owner.outputs[name][place] = part


class Unsplittable(InvalidArgument):
    """With this data, an output does not have one entry of one shape for each row."""

    def __init__(self, output: str) -> None:
        super().__init__(f"output {shown(output)} has another shape for each row; send one row per request")


def _batches(pieces: list[_Piece], most: int) -> Iterator[list[_Piece]]:
    """Every batch but the last has exactly `most` rows."""
    batch: list[_Piece] = []
    room = most
    for piece in pieces:
        start = 0
        while start < piece.count:
            taken = min(room, piece.count - start)
            batch.append(piece if taken == piece.count else piece.part(start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield batch
                batch, room = [], most
    if batch:
        yield batch
