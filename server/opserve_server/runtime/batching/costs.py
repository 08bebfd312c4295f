"""Decides which rows share a run of a model, from what a run costs on its device."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """What a device makes of a run. A run always takes one row, however large."""

    # What starting a run costs, in tokens' worth of work.
    call_tokens: int
    # Past these a run gets no more efficient, and only takes more memory.
    max_tokens: int
    max_bytes: int


CPU = Costs(call_tokens=12, max_tokens=1024, max_bytes=2**20)
# Its weights are a quarter of the size, so a run has less to read before it gains from more rows.
CPU_INT8 = Costs(call_tokens=4, max_tokens=1024, max_bytes=2**20)
GPU = Costs(call_tokens=2048, max_tokens=32_768, max_bytes=64 * 2**20)


def padded_lengths(rows_by_length: Mapping[int, int], call_tokens: int) -> dict[int, int]:
    """The length to which each is padded. Rows join longer ones only if the padding costs less than a call."""
    padded: dict[int, int] = {}
    target = None
    for length in sorted(rows_by_length, reverse=True):
        if target is None or (target - length) * rows_by_length[length] > call_tokens:
            target = length
        padded[length] = target
    return padded


def rows_per_run(row_bytes: int, row_tokens: int, max_batch_size: int | None, costs: Costs) -> int:
    if max_batch_size:
        return max_batch_size
    return max(1, costs.max_tokens // row_tokens if row_tokens else costs.max_bytes // max(row_bytes, 1))
