"""What chat and completions share: the translation to and from the `generate` op."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import numpy as np

from opserve_protos import ragged
from opserve_protos.errors import TooLarge
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata
from opserve_protos.wording import shown
from opserve_proxy.dialects.openai.errors import BadParameter
from opserve_proxy.dialects.openai.fields import Fields, NoOps

MAX_TOKENS = 2**31 - 1
MAX_LOGPROBS = 20
MAX_CHOICES = 2048
_MAX_N = 128
_MAX_STOPS = 16
_OUTPUTS = ("text", "finish_reason", "prompt_tokens", "completion_tokens")
_CACHED, _CALLS = "cached_tokens", "tool_calls"
NO_OPS: NoOps = {"user": [...]}


@dataclass(frozen=True)
class Piece:
    """What one part adds to a choice. An answer that is not streamed is one part."""

    index: int
    text: str
    # Each has a token, its bytes, its logprob, and the `top` tokens at its place.
    tokens: list[dict[str, Any]] | None
    finish_reason: str | None
    # Each has an index and arguments, and a name unless it continues a call.
    calls: list[dict[str, Any]]


class Generation(ABC):
    """One call. Each prompt is `n` rows, and a row's number is its choice's index."""

    EXAMPLE: ClassVar[str]
    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Fields, input_name: str, prompts: Sequence[Any], own: dict[str, Any]) -> None:
        """`own` has the op's parameters that each route spells in its own way."""
        self._input_name, self._prompts = input_name, prompts
        self.n = body.integer("n", 1, _MAX_N) or 1
        if len(prompts) * self.n > MAX_CHOICES:
            raise BadParameter("n", f"the request asks for {len(prompts) * self.n} choices; the limit is {MAX_CHOICES}")
        self._parameters = {key: value for key, value in (_sampling(body) | own).items() if value is not None}
        self.streams = body.switch("stream")
        options = Fields(body.get("stream_options", {}), "stream_options")
        self._include_usage = options.switch("include_usage")
        options.finish({"include_obfuscation": [False], "continuous_usage_stats": [False]})
        self._begun = False
        self._created = int(time.time())
        # For each choice: the prompt's tokens, the completion's so far, and those of the prompt that were cached.
        self._counts = np.zeros((len(prompts) * self.n, 3), np.int64)

    def request(self, model: ModelMetadata, request_id: str) -> Request:
        if not model.slots:
            raise BadParameter("model", f"model {shown(model.name)} does not generate text")
        if "tools" in self._parameters and _CALLS not in model.outputs:
            raise BadParameter("tools", f"tools is refused: model {shown(model.name)} has no output {shown(_CALLS)}")
        if self._input_name not in model.inputs:
            raise BadParameter("model", self._lack(model))
        prompts = self._prompts
        is_text = isinstance(prompts[0], str)
        # Before the copies are made.
        if self.n * sum(map(len, prompts)) * (1 if is_text else 8) > model.max_request_bytes:
            raise TooLarge(
                f"the prompts, n times each, pass the limit of {model.max_request_bytes} bytes for model "
                f"{shown(model.name)} (max_body_size)"
            )
        rows = [prompt for prompt in prompts for _ in range(self.n)]
        if is_text or len(set(map(len, prompts))) == 1:
            inputs = {self._input_name: np.array(rows, object if is_text else np.int64)}
        else:
            inputs = ragged.join(self._input_name, rows)
        fetch = (*_OUTPUTS, "logprobs") if "logprobs" in self._parameters else _OUTPUTS
        offered = tuple(name for name in (_CACHED, _CALLS) if name in model.outputs)
        return Request(model.name, "", inputs, fetch + offered, self._parameters, request_id)

    def reply(self, answer: Response) -> dict[str, Any]:
        choices = [self._choice(piece) for piece in self._pieces(answer)]
        return self._head(self._OBJECT, answer) | {"choices": choices, "usage": self._usage()}

    def chunks(self, part: Response) -> Iterator[dict[str, Any]]:
        head = self._head(self._CHUNK_OBJECT, part) | ({"usage": None} if self._include_usage else {})
        if not self._begun:
            self._begun = True
            yield from (head | {"choices": [choice]} for choice in self._openings(len(self._counts)))
        for piece in self._pieces(part):
            if piece.text or piece.tokens or piece.calls or piece.finish_reason:
                yield from (head | {"choices": [choice]} for choice in self._deltas(piece))

    def last_chunks(self, last_part: Response) -> Iterator[dict[str, Any]]:
        if self._include_usage:
            yield self._head(self._CHUNK_OBJECT, last_part) | {"choices": [], "usage": self._usage()}

    def _lack(self, model: ModelMetadata) -> str:
        return f"model {shown(model.name)} has no input {shown(self._input_name)}"

    def _openings(self, count: int) -> Iterable[dict[str, Any]]:
        """The choice in each chunk that comes before any text."""
        return ()

    @abstractmethod
    def _choice(self, piece: Piece) -> dict[str, Any]:
        """A whole choice."""

    @abstractmethod
    def _deltas(self, piece: Piece) -> Iterator[dict[str, Any]]:
        """The choice in each chunk that carries `piece`."""

    def _pieces(self, part: Response) -> Iterator[Piece]:
        outputs = part.outputs
        for row, (text, reason) in enumerate(zip(outputs["text"], outputs["finish_reason"], strict=True)):
            cached = outputs[_CACHED][row] if _CACHED in outputs else 0
            self._counts[row] = outputs["prompt_tokens"][row], outputs["completion_tokens"][row], cached
            tokens = msgspec.json.decode(outputs["logprobs"][row] or "[]") if "logprobs" in outputs else None
            calls = msgspec.json.decode(outputs[_CALLS][row]) if _CALLS in outputs else []
            yield Piece(row, text, tokens, reason or None, calls)

    def _head(self, kind: str, part: Response) -> dict[str, Any]:
        identity = f"{self._ID_PREFIX}-{part.request_id}"
        cut = {"truncated_rows": list(part.truncated_rows)} if part.truncated_rows else {}
        return {"id": identity, "object": kind, "created": self._created, "model": part.model, **cut}

    def _usage(self) -> dict[str, Any]:
        """As at OpenAI, a prompt counts once, however many choices it has."""
        prompt, completion = int(self._counts[:: self.n, 0].sum()), int(self._counts[:, 1].sum())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {_CACHED: int(self._counts[:: self.n, 2].sum())},
        }


def _logit_bias(body: Fields) -> dict[str, float | None] | None:
    if (ids := body.get("logit_bias")) is None:
        return None
    biases = body.object("logit_bias")
    if not all(map(str.isdecimal, ids)):
        body.refuse("logit_bias", 'token ids with their biases, such as {"50256": -100}')
    return {id: biases.number(id, -100, 100) for id in ids}


def _json_schema(body: Fields) -> dict[str, Any] | None:
    form = Fields(body.get("response_format", {"type": "text"}), "response_format")
    kind = form.choice("type", ("text", "json_object", "json_schema"))
    schema = None if kind == "text" else {"type": "object"}
    if kind == "json_schema":
        wrapper = form.object("json_schema")
        schema = wrapper.schema("schema")
        # Every schema is strict, and the model is not shown it.
        wrapper.finish({"name": [...], "description": [...], "strict": [True, False]})
    form.finish({})
    return schema


def _sampling(body: Fields) -> dict[str, Any]:
    """These routes always sample. A None leaves the setting to the model, and failing that it has OpenAI's default."""
    temperature, top_p = body.number("temperature", 0, 2), body.number("top_p", 0, 1)
    top_k = body.integer("top_k", -1, MAX_TOKENS)
    stop = body.get("stop", [])
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list) or len(stops) > _MAX_STOPS or not all(isinstance(one, str) for one in stops):
        body.refuse("stop", f"a text, or a list of up to {_MAX_STOPS}")
    if (salt := body.get("cache_salt")) is not None and not (isinstance(salt, str) and salt):
        body.refuse("cache_salt", "a text that is not empty")
    return {
        "sampling_method": "sample",
        # With a top_p of 0, only the likeliest token is left.
        "temperature": 0 if top_p == 0 else temperature,
        "topp": top_p,
        "seed": body.integer("seed", -(2**63), 2**64 - 1),
        "stop": list(filter(None, stops)) or None,
        "presence_penalty": body.number("presence_penalty", -2, 2),
        "frequency_penalty": body.number("frequency_penalty", -2, 2),
        "logit_bias": _logit_bias(body),
        "json_schema": _json_schema(body),
        # Other servers' additions.
        "topk": top_k and max(top_k, 0),
        "min_p": body.number("min_p", 0, 1),
        "min_tokens": body.integer("min_tokens", 0, MAX_TOKENS),
        "repetition_penalty": body.number("repetition_penalty", 0.001, 1000),
        "ignore_eos": None if body.get("ignore_eos") is None else body.switch("ignore_eos"),
        "truncate": None if body.get("truncate") is None else body.switch("truncate"),
        "cache_salt": salt,
    }
