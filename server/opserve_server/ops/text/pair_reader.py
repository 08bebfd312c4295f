"""What the readers share that make several pairs of texts, and so several rows, from each row of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_server.ops.interface import Context, Signature
from opserve_server.ops.labels.scores import parameter
from opserve_server.ops.text.text_reader import COUNTS, TextReader
from opserve_server.tokenization.pairs import Pair, PairTemplate

# For each of the model's rows, the row of the request that it was made from.
SOURCE_ROWS = TensorSpec("source_rows", "int64", (-1,), optional=True)
_MAX_PAIRS = 8192


class PairReader(TextReader):
    """A request for anything else gets what `text_reader` gives."""

    changes_rows = True

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        if not self._refusal:
            self._template = PairTemplate(self._tokenizer.compiled)
        signature = super().signature(incoming)
        return replace(signature, gives=[*signature.gives, SOURCE_ROWS])

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        """With no special tokens."""
        if self._refusal:
            raise InvalidArgument(self._refusal)
        return [row.ids for row in self._tokenizer.compiled.encode_batch(texts, add_special_tokens=False)]

    def _pair_tensors(self, pairs: Sequence[Pair], counts: Sequence[int], ctx: Context) -> dict[str, Array]:
        """Each row of the request has that many of the `pairs`, in order."""
        if parameter(self._options, "max_pair_length", ctx):
            raise InvalidArgument('max_pair_length cuts "text_pair", which the request lacks; leave it out')
        lengths, rows = np.array([len(pair) for pair in pairs]), np.repeat(np.arange(len(counts)), counts)
        tensors = self._to_tensors(pairs, lengths) | {SOURCE_ROWS.name: rows}
        return tensors | ({COUNTS: np.bincount(rows, lengths).astype(np.int64)} if COUNTS in ctx.fetch else {})


def check_pair_count(count: int, what: str) -> None:
    if not 0 < count <= _MAX_PAIRS:
        raise InvalidArgument(f"the request has {count} {what}; expected 1 to {_MAX_PAIRS} in one request")
