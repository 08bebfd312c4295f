"""A tokenizer that handlers call as they do PaddleNLP's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opserve_protos.errors import InvalidArgument, TextTooLong
from opserve_protos.wording import listed, shown
from opserve_server.tokenization.offsets import Aligner
from opserve_server.tokenization.pairs import PairTemplate
from opserve_server.tokenization.text_tokenizer import load_text_tokenizer
from opserve_server.tokenization.tokenizer import load_tokenizer

# A request's own parameters can multiply its text, through a short stride or long padding.
_MAX_TOKENS = 2**22
_TRUNCATIONS = {False: "do_not_truncate", None: "do_not_truncate", True: "longest_first"}
_PADDINGS = {False: "do_not_pad", True: "longest"}
_NO_SPAN = (0, 0)


@dataclass(frozen=True)
class _Text:
    ids: list[int]
    spans: list[tuple[int, int]]

    def __len__(self) -> int:
        return len(self.ids)

    def part(self, start: int, length: int) -> "_Text":
        return _Text(self.ids[start : start + length], self.spans[start : start + length])


class Tokenizer:
    pad_token_type_id = 0

    def __init__(self, file: Path) -> None:
        # As in PaddleNLP, a text may spell special tokens: handlers write "[SEP]" and "[MASK]" into theirs.
        added = load_tokenizer(file).compiled.added_tokens.values()
        special = tuple(token.content for token in added if token.special and len(token.content) > 1)
        loaded = load_text_tokenizer(file, None, False, special, False)
        self._compiled, self._aligner, self._pairs = loaded.compiled, Aligner(loaded), PairTemplate(loaded.compiled)
        self.pad_token_id, self.model_max_length = loaded.pad_id, loaded.max_length
        self.vocab_size = self._compiled.get_vocab_size()
        for role in ("pad", "unk", "cls", "sep", "mask"):
            names = (f"[{role.upper()}]", {"cls": "<s>", "sep": "</s>"}.get(role, f"<{role}>"))
            if token := next((name for name in names if name in special), None):
                vars(self).update({f"{role}_token": token, f"{role}_token_id": self._compiled.token_to_id(token)})

    def tokenize(self, text: str) -> list[str]:
        return self._compiled.tokenize(text, add_special_tokens=False)

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        return vars(self).get("unk_token_id") if (id := self._compiled.token_to_id(tokens)) is None else id

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        tokens = self._compiled.decode_tokens(np.ravel(ids).tolist(), skip_special_tokens)
        return tokens if np.ndim(ids) else tokens[0]

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        return self._compiled.decode(np.ravel(token_ids).tolist(), skip_special_tokens)

    def __call__(
        self,
        text: Any,
        text_pair: Any = None,
        max_length: int | None = None,
        stride: int = 0,
        is_split_into_words: bool | str = False,
        padding: Any = False,
        truncation: Any = False,
        *,
        max_seq_len: int | None = None,
        pad_to_max_seq_len: bool = False,
        return_token_type_ids: bool | None = None,
        return_attention_mask: bool | None = None,
        return_position_ids: bool | None = None,
        return_offsets_mapping: bool = False,
        return_length: bool = False,
        return_dict: bool = True,
        return_tensors: str | None = None,
    ) -> Any:
        """With a `stride`, each pair of a batch gives a row for every window of its second text."""
        max_length = max_length or max_seq_len
        if max_length and padding is False and truncation is False:
            truncation = True
        if pad_to_max_seq_len and padding is False:
            padding = "max_length" if max_length else True
        truncation = _choice("truncation", truncation, _TRUNCATIONS, "only_first", "only_second")
        padding = _choice("padding", padding, _PADDINGS, "max_length")
        _choice("return_tensors", return_tensors, {None: "np"})
        limit = max_length or self.model_max_length

        in_batch = isinstance(text, list | tuple) and not (is_split_into_words and text and isinstance(text[0], str))
        in_windows = in_batch and stride > 0 and text_pair is not None
        with_spans = return_offsets_mapping or in_windows
        samples = zip(text, text_pair or [None] * len(text), strict=True) if in_batch else [(text, text_pair)]
        rows, total = list[dict[str, Any]](), 0
        for sample, (one, other) in enumerate(samples):
            first = self._read(one, is_split_into_words, with_spans)
            second = None if other is None else self._read(other, is_split_into_words, with_spans)
            if in_windows and limit and second is not None:
                joined = (self._joined(first, window) for window in self._windows(first, second, limit, stride))
            else:
                joined = (self._joined(*pair) for pair in [self._cut(first, second, limit, truncation)])
            for row in joined:
                rows.append(row | {"overflow_to_sample": sample})
                _check_total(total := total + len(row["input_ids"]))
        longest = max((len(row["input_ids"]) for row in rows), default=0)
        if width := {"longest": longest, "max_length": limit}.get(padding):
            _check_total(width * len(rows))
            rows = [self._padded(row, width) for row in rows]

        wanted = {
            "input_ids": True,
            "token_type_ids": return_token_type_ids is not False,
            "attention_mask": return_attention_mask,
            "position_ids": return_position_ids,
            "offset_mapping": with_spans,
            "overflow_to_sample": in_windows,
            "length": return_length,
            "seq_len": return_length,
        }
        keys = [key for key, is_wanted in wanted.items() if is_wanted]
        if in_batch and not return_dict:
            return [{key: row[key] for key in keys} for row in rows]
        if return_tensors:
            return {key: np.array([row[key] for row in rows]) for key in keys}
        return {key: [row[key] for row in rows] if in_batch else rows[0][key] for key in keys}

    encode = __call__

    def _read(self, text: Any, split: bool | str, with_spans: bool) -> _Text:
        words = text if split and isinstance(text, list | tuple) else [text]
        if not all(isinstance(word, str) for word in words):
            raise InvalidArgument(f"a text is {shown(text)}; expected {'a list of words' if split else 'a string'}")
        ids = [id for word in words for id in self._compiled.encode(word, add_special_tokens=False).ids]
        if not with_spans:
            return _Text(ids, [_NO_SPAN] * len(ids))
        return _Text(ids, [(token.start, token.end) for token in self._aligner.align(" ".join(words), ids)])

    def _room(self, limit: int, is_pair: bool) -> int:
        special = len(self._pairs.join([], [])) if is_pair else self._aligner.before + self._aligner.after
        if limit <= special:
            raise InvalidArgument(f"the limit is {limit} tokens, but the tokenizer adds {special} itself")
        return limit - special

    def _cut(self, first: _Text, second: _Text | None, limit: int | None, how: str) -> tuple[_Text, _Text | None]:
        if not limit or how == "do_not_truncate":
            return first, second
        room = self._room(limit, second is not None)
        if second is None:
            return first.part(0, room), None
        # `longest_first` takes from the longer text, and from the second if they are equal.
        kept = {"only_first": room - len(second), "only_second": len(first)}.get(
            how, min(len(first), max(room - len(second), (room + 1) // 2))
        )
        if not 0 <= kept <= room:
            raise TextTooLong(f"the text that may not be cut has more than the {room} tokens that there is room for")
        first = first.part(0, kept)
        return first, second.part(0, room - len(first))

    def _windows(self, first: _Text, second: _Text, limit: int, stride: int) -> Iterator[_Text]:
        """PaddleNLP's stride is the step between windows, where that of transformers is their overlap."""
        if (room := self._room(limit, True) - len(first)) < 1:
            raise TextTooLong(f"a question has {len(first)} tokens, which leaves none of {limit} for its context")
        step = min(room, stride)
        return (second.part(start, room) for start in range(0, max(len(second) - room, 0) + step, step))

    def _joined(self, first: _Text, second: _Text | None) -> dict[str, Any]:
        if second is None:
            whole, before = self._compiled.encode("").ids, self._aligner.before
            ids = [*whole[:before], *first.ids, *whole[before:]]
            types, spans = [0] * len(ids), [_NO_SPAN] * before + first.spans
        else:
            pair = self._pairs.join(first.ids, second.ids)
            ids, types = pair.ids, pair.type_ids
            spans = [_NO_SPAN] * self._pairs.before + first.spans + [_NO_SPAN] * self._pairs.between + second.spans
        return {
            "input_ids": ids,
            "token_type_ids": types,
            "attention_mask": [1] * len(ids),
            "position_ids": list(range(len(ids))),
            "offset_mapping": spans + [_NO_SPAN] * (len(ids) - len(spans)),
            "length": len(ids),
            "seq_len": len(ids),
        }

    def _padded(self, row: dict[str, Any], width: int) -> dict[str, Any]:
        fillers = {"input_ids": self.pad_token_id, "offset_mapping": _NO_SPAN}
        lists = {key: value for key, value in row.items() if isinstance(value, list)}
        padded = {key: value + [fillers.get(key, 0)] * (width - len(value)) for key, value in lists.items()}
        return row | padded | dict.fromkeys(("length", "seq_len"), len(padded["input_ids"]))


def _choice(name: str, value: Any, spellings: dict[Any, str], *others: str) -> str:
    choices = list(dict.fromkeys([*spellings.values(), *others]))
    if (choice := spellings.get(value, value)) not in choices:
        raise TypeError(f"the tokenizer's {name} is {shown(value)}; expected one of {listed(choices)}")
    return str(choice)


def _check_total(tokens: int) -> None:
    if tokens > _MAX_TOKENS:
        raise InvalidArgument(f"the texts make over {_MAX_TOKENS} tokens, with windows and padding; send fewer")
