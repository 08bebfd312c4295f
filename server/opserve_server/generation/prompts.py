"""Reads a request's prompts as ids that the model is sure to take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, TextTooLong
from opserve_protos.metadata import TensorSpec
from opserve_protos.ragged import OFFSETS
from opserve_protos.wording import listed, shown
from opserve_server.generation.chat import ChatTemplate
from opserve_server.generation.settings import Tool
from opserve_server.tokenization.tokenizer import Tokenizer
from opserve_server.tokenization.tokenizer_config import Side

WORDS, MESSAGES, INPUT_IDS = "words", "messages", "input_ids"
# A text past both of these is refused without the wait for its tokens.
_MANY_CHARS, _MANY_CHARS_PER_TOKEN = 2**20, 32
NO_CUT = (
    "truncate is refused: it cuts an encoder-decoder's source, but this model would continue from the wrong text, "
    "with no room to answer"
)


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocabulary: int
    pad: int | None
    max_model_len: int
    # Whether the output has to fit in max_model_len too.
    shares_room: bool
    # The end of a text that a cut drops.
    cut_side: Side

    @property
    def specs(self) -> list[TensorSpec]:
        texts = [WORDS, MESSAGES] if self.template else [WORDS]
        ids = TensorSpec(INPUT_IDS, "int64", (-1, -1), optional=True, id_limit=self.vocabulary)
        return [*(TensorSpec(name, "string", (-1,), optional=True) for name in texts), ids]

    def read(
        self, inputs: Mapping[str, Array], *, truncate: bool, tools: Sequence[Tool] = ()
    ) -> tuple[str, list[list[int]], list[int]]:
        """The input that the request uses, each row's ids, and the rows that were cut. Raises InvalidArgument."""
        names = [spec.name for spec in self.specs]
        given = [name for name in names if name in inputs]
        if len(given) != 1:
            raise InvalidArgument(f"the model takes one of {listed(names)}; the request has {listed(given)}")
        [name] = given
        if tools and name != MESSAGES:
            raise InvalidArgument(
                f'tools is refused with the input {shown(name)}: it needs "messages", and a model with a chat template'
            )
        offsets = inputs.get(name + OFFSETS)
        rows = inputs[name] if offsets is None else np.split(inputs[name].ravel(), offsets[1:-1])
        if not len(rows):
            raise InvalidArgument(f"input {shown(name)} has no rows")
        prompts, cut = [], []
        for number, row in enumerate(rows):
            place = f"row {number} of {shown(name)}"
            ids = self._encode(name, row, place, tools) if isinstance(row, str) else self._unpadded(row)
            if len(ids) > self.max_model_len - self.shares_room:
                if not (truncate and self._can_cut(name)):
                    raise self._too_long(name, place, f"{len(ids)} tokens")
                ids = self._cut(str(row))
                cut.append(number)
            prompts.append(self._checked(ids, place))
        return name, prompts, cut

    def _checked(self, ids: Array, place: str) -> list[int]:
        if not len(ids):
            raise InvalidArgument(f"{place} has no tokens; the model needs at least one")
        if (outside := (ids < 0) | (ids >= self.vocabulary)).any():
            raise InvalidArgument(
                f"{place} has the id {ids[outside][0]}; the model's table takes ids from 0 to {self.vocabulary - 1}"
            )
        return list(ids.tolist())

    def _encode(self, name: str, text: str, place: str, tools: Sequence[Tool]) -> Array:
        most = max(_MANY_CHARS, _MANY_CHARS_PER_TOKEN * self.max_model_len)
        if len(text) > most:
            raise self._too_long("", place, f"{len(text)} characters")
        if not self.template or name != MESSAGES:
            return np.array(self.tokenizer.compiled.encode(text).ids, np.int64)
        if len(text := self.template.render(text, place, most, tools)) > most:
            raise self._too_long(name, place, f"over {most} characters once the chat template has written it")
        return np.array(self.template.control_tokens.encode(text), np.int64)

    def _can_cut(self, name: str) -> bool:
        return name == WORDS and not self.shares_room

    def _cut(self, text: str) -> Array:
        """The tokenizer keeps the tokens that it puts around a text."""
        truncation = tokenizers.Truncation(self.max_model_len, direction=self.cut_side)
        return np.array(self.tokenizer.compiled.encode(text, truncation=truncation).ids, np.int64)

    def _unpadded(self, ids: Array) -> Array:
        if self.pad is None:
            return ids
        real = ids != self.pad
        return ids[real.argmax() : len(ids) - real[::-1].argmax()] if real.any() else ids[:0]

    def _too_long(self, name: str, place: str, size: str) -> TextTooLong:
        room = ", for the prompt and its output together" if self.shares_room else ""
        cut = 'send the parameter "truncate": true, or start the server with --truncate, to have it cut'
        advice = f"Shorten it, or {cut}" if self._can_cut(name) else "Shorten it; truncate does not cut such a prompt"
        return TextTooLong(
            f"the prompt in {place} is too long: it has {size}, and max_model_len is {self.max_model_len} tokens"
            f"{room}. {advice}"
        )
