"""/v1/chat/completions."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from opserve_protos import limits
from opserve_protos.metadata import ModelMetadata
from opserve_protos.wording import shown
from opserve_proxy.dialects.openai.errors import BadParameter
from opserve_proxy.dialects.openai.fields import Fields, NoOps
from opserve_proxy.dialects.openai.generation import MAX_LOGPROBS, MAX_TOKENS, NO_OPS, Generation, Piece
from opserve_proxy.dialects.openai.tools import as_call, earlier_call, tool_parameters

# Chat templates know OpenAI's "developer" by its older name.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_NO_OPS: NoOps = {
    **NO_OPS,
    **{key: [...] for key in ("metadata", "safety_identifier")},
    **{key: [...] for key in ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")},
    **{key: [] for key in ("audio", "moderation", "prediction", "web_search_options")},
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "store": [False],
    "service_tier": ["auto", "default"],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
}
# OpenAI's client adds `parsed` to a message whose content it has read.
_MESSAGE_NO_OPS: NoOps = {"parsed": [...], "tool_calls": [[]], "annotations": [[]], "refusal": [""]}


class Chat(Generation):
    EXAMPLE = '{"model": "smollm2", "messages": [{"role": "user", "content": "Hello"}]}'
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Fields) -> None:
        messages = body.get("messages")
        if not isinstance(messages, list) or not 0 < len(messages) <= limits.MAX_ROWS:
            body.refuse("messages", f'a list of 1 to {limits.MAX_ROWS} like {{"role": "user", "content": "Hello"}}')
        conversation = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        _check_results(conversation)
        newer, older = (body.integer(key, 1, MAX_TOKENS) for key in ("max_completion_tokens", "max_tokens"))
        logprobs, top = body.switch("logprobs"), body.integer("top_logprobs", 0, MAX_LOGPROBS) or 0
        if top and not logprobs:
            raise BadParameter("top_logprobs", 'top_logprobs needs "logprobs": true')
        own = {"max_tokens": newer or older, "logprobs": top if logprobs else None} | tool_parameters(body)
        super().__init__(body, "messages", [msgspec.json.encode(conversation).decode()], own)
        body.finish(_NO_OPS)

    def _lack(self, model: ModelMetadata) -> str:
        return f"model {shown(model.name)} has no chat template; use /v1/completions"

    def _choice(self, piece: Piece) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": piece.text, "refusal": None}
        if piece.calls:
            message |= {"content": piece.text or None, "tool_calls": list(map(as_call, piece.calls))}
        return _as_choice(piece.index, piece.tokens, piece.finish_reason, message=message)

    def _openings(self, count: int) -> Iterable[dict[str, Any]]:
        """OpenAI's client keeps choices in the order in which it first sees them."""
        return (_as_choice(index, delta={"role": "assistant", "content": ""}) for index in range(count))

    def _deltas(self, piece: Piece) -> Iterator[dict[str, Any]]:
        """As at OpenAI, the finish reason has a chunk of its own."""
        if piece.text or piece.tokens:
            yield _as_choice(piece.index, piece.tokens, delta={"content": piece.text})
        for entry in piece.calls:
            yield _as_choice(piece.index, delta={"tool_calls": [{"index": entry["index"], **as_call(entry)}]})
        if piece.finish_reason:
            yield _as_choice(piece.index, finish_reason=piece.finish_reason, delta={})


def _message(document: Any, place: str) -> dict[str, Any]:
    message = Fields(document, place)
    role = _ROLES[message.choice("role", _ROLES)]
    content = message.get("content", "" if role == "assistant" else None)
    extras = {
        "name": message.text("name", ""),
        "tool_calls": role == "assistant" and list(map(earlier_call, message.objects("tool_calls"))),
        "tool_call_id": role == "tool" and message.text("tool_call_id"),
    }
    message.finish(_MESSAGE_NO_OPS)
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{place}.content[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str):
        message.refuse("content", "a text, or a list of text parts")
    return {"role": role, "content": content} | {key: value for key, value in extras.items() if value}


def _check_results(conversation: list[dict[str, Any]]) -> None:
    called = set[str]()
    for index, message in enumerate(conversation):
        called.update(call["id"] for call in message.get("tool_calls", ()))
        if message["role"] == "tool" and (id := message.get("tool_call_id", "")) not in called:
            place = f"messages[{index}].tool_call_id"
            raise BadParameter(place, f"{place} is {shown(id)}; expected the id of a call in an earlier message")


def _text(document: Any, place: str) -> str:
    part = Fields(document, place)
    if part.get("type") != "text":
        part.refuse("type", '"text", the only kind of content that opserve supports')
    text = part.text("text")
    part.finish({"cache_control": [...], "prompt_cache_breakpoint": [...]})
    return text


def _as_choice(
    index: int, tokens: list[dict[str, Any]] | None = None, finish_reason: str | None = None, **content: Any
) -> dict[str, Any]:
    entries = [
        {key: token[key] for key in ("token", "bytes", "logprob")} | {"top_logprobs": token["top"]}
        for token in tokens or ()
    ]
    logprobs = None if tokens is None else {"content": entries, "refusal": None}
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}
