"""/v1/completions."""

from collections.abc import Iterator
from typing import Any

from opserve_proxy.dialects.openai.fields import Fields
from opserve_proxy.dialects.openai.generation import MAX_CHOICES, MAX_LOGPROBS, MAX_TOKENS, NO_OPS, Generation, Piece

# OpenAI's.
_DEFAULT_MAX_TOKENS = 16


class Completion(Generation):
    EXAMPLE = '{"model": "smollm2", "prompt": "Once upon a time"}'
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Fields) -> None:
        prompts = body.rows("prompt", MAX_CHOICES)
        own = {
            "max_tokens": body.integer("max_tokens", 1, MAX_TOKENS) or _DEFAULT_MAX_TOKENS,
            # Some callers use chat's spelling for "none".
            "logprobs": None if body.get("logprobs") is False else body.integer("logprobs", 0, MAX_LOGPROBS),
        }
        super().__init__(body, "words" if isinstance(prompts[0], str) else "input_ids", prompts, own)
        body.finish({**NO_OPS, "best_of": sorted({1, self.n}), "echo": [False], "suffix": [""]})
        # Where each choice's next token starts, in characters from the start of its prompt.
        self._offsets = [len(prompt) if isinstance(prompt, str) else 0 for prompt in prompts for _ in range(self.n)]

    def _choice(self, piece: Piece) -> dict[str, Any]:
        logprobs = None if piece.tokens is None else self._logprobs(piece.index, piece.tokens)
        return {"index": piece.index, "text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _deltas(self, piece: Piece) -> Iterator[dict[str, Any]]:
        yield self._choice(piece)

    def _logprobs(self, index: int, tokens: list[dict[str, Any]]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            # In UTF-8, every byte but those from 0x80 to 0xBF starts a character.
            self._offsets[index] += sum(not 0x80 <= byte <= 0xBF for byte in token["bytes"])
        return {
            "tokens": list(map(_spelt, tokens)),
            "token_logprobs": [token["logprob"] for token in tokens],
            # The chosen token is always among them.
            "top_logprobs": [{_spelt(one): one["logprob"] for one in (*token["top"], token)} for token in tokens],
            "text_offset": offsets,
        }


def _spelt(token: dict[str, Any]) -> str:
    """A token that holds part of a character is written as its bytes, so that two of them stay apart as keys."""
    try:
        return bytes(token["bytes"]).decode() or str(token["token"])
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token["bytes"])
