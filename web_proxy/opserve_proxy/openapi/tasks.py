"""The routes that several models share, one for each task. The manual lists the rarer fields, which they also take."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from opserve_protos.metadata import ModelMetadata
from opserve_protos.validation import TEXT_INPUTS
from opserve_proxy.dialects.openai.embeddings import vector_output
from opserve_proxy.dialects.rerank import MAX_DOCUMENTS, reranks
from opserve_proxy.openapi.tensors import Schema


def _object(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _list(items: Schema, **limits: int) -> Schema:
    return {"type": "array", "items": items, **limits}


def _any(*forms: Schema) -> Schema:
    return {"anyOf": list(forms)}


def _choice(*values: str) -> Schema:
    return {"type": "string", "enum": list(values)}


def _number(low: float, high: float) -> Schema:
    return {"type": "number", "minimum": low, "maximum": high}


def _about(schema: Schema, description: str) -> Schema:
    return schema | {"description": description}


_TEXT, _SWITCH, _INTEGER, _NUMBER = ({"type": name} for name in ("string", "boolean", "integer", "number"))
_TEXT_OR_NULL, _COUNT = {"type": ["string", "null"]}, {"type": "integer", "minimum": 1}
_TEXTS = _any(_TEXT, _list(_TEXT, minItems=1))
_TRUNCATE = _about(_SWITCH, "Cut a text that is too long, instead of refusing it.")
_CUT = _about(_list(_INTEGER), "The places in the request of the texts that were cut, if any.")
_OPENAI_ERROR = _object("error", error=_object("message", message=_TEXT, type=_TEXT, param=_TEXT_OR_NULL, code=_TEXT))


@dataclass(frozen=True, kw_only=True)
class Route:
    path: str
    summary: str
    suits: Callable[[ModelMetadata], bool]
    # Both are without `model`. The example has just the fields that are required.
    fields: dict[str, Schema]
    example: dict[str, Any]
    reply: Schema
    # The media types that a request may ask for in place of JSON.
    other_replies: tuple[str, ...] = ()
    body_type: str = "application/json"
    error: Schema = field(default_factory=_OPENAI_ERROR.copy)


_EMBEDDINGS = Route(
    path="/v1/embeddings",
    summary="Embed texts, as OpenAI does",
    suits=lambda model: bool(vector_output(model)) and not model.inputs.keys().isdisjoint(TEXT_INPUTS),
    fields={
        "input": _TEXTS,
        "dimensions": _about(_COUNT, "How many of each vector's first values to keep."),
        "prompt_name": _about(_TEXT, "One of the model's prompts, to put before each text."),
        "prompt": _about(_TEXT, "A text to put before each, in place of a named prompt."),
        "encoding_format": _choice("float", "base64"),
        "truncate": _TRUNCATE,
    },
    example={"input": ["hello"]},
    reply=_object(
        "data",
        data=_list(_object("index", "embedding", index=_INTEGER, embedding=_any(_list(_NUMBER), _TEXT))),
        truncated_rows=_CUT,
    ),
)

_DOCUMENT = _object("text", text=_TEXT)
_RANKING = {
    "query": _TEXT,
    "top_n": _about(_COUNT, "How many of the best to give. Absent for all."),
    "raw_scores": _about(_SWITCH, "Give the model's logits, in place of scores from 0 to 1."),
    "max_tokens_per_doc": _about(_COUNT, "Cut each document to this many tokens."),
    "truncate": _TRUNCATE,
}
_QUERY, _DOCUMENTS = "Who loves London?", ["Paris is in France.", "Ada loves London."]
_RERANK = Route(
    path="/v1/rerank",
    summary="Rank documents for a query, as Cohere and Jina do",
    suits=reranks,
    fields=_RANKING
    | {"documents": _list(_any(_TEXT, _DOCUMENT), minItems=1, maxItems=MAX_DOCUMENTS), "return_documents": _SWITCH},
    example={"query": _QUERY, "documents": _DOCUMENTS},
    reply=_object(
        "results",
        results=_list(_object("index", "relevance_score", index=_INTEGER, relevance_score=_NUMBER, document=_DOCUMENT)),
        truncated_rows=_CUT,
    ),
)
_TEI_RERANK = Route(
    path="/rerank",
    summary="Rank texts for a query, as Text Embeddings Inference does",
    suits=reranks,
    fields=_RANKING | {"texts": _list(_TEXT, minItems=1, maxItems=MAX_DOCUMENTS), "return_text": _SWITCH},
    example={"query": _QUERY, "texts": _DOCUMENTS},
    reply=_list(_object("index", "score", index=_INTEGER, score=_NUMBER, text=_TEXT, truncated=_SWITCH)),
    error=_object("error", "error_type", error=_TEXT, error_type=_TEXT),
)

_SCHEMA = {"type": "object", "description": "A JSON Schema."}
_SAMPLING = {
    "max_tokens": _COUNT,
    "temperature": _number(0, 2),
    "top_p": _number(0, 1),
    "min_p": _number(0, 1),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "repetition_penalty": _number(0.001, 1000),
    "logit_bias": {"type": "object", "description": "By token id.", "additionalProperties": _number(-100, 100)},
    "seed": _INTEGER,
    "stop": _TEXTS,
    "stream": _about(_SWITCH, "Send server-sent events."),
    "response_format": _any(
        _object("type", type=_choice("text", "json_object")),
        _object(
            "type",
            "json_schema",
            type=_choice("json_schema"),
            json_schema=_object("schema", name=_TEXT, schema=_SCHEMA),
        ),
    ),
}
_FINISH = _about(_TEXT, "`length` means that the token limit cut the answer.")
_FUNCTION = _choice("function")
_CALL = _object("id", "function", id=_TEXT, type=_FUNCTION, function=_object("name", name=_TEXT, arguments=_TEXT))
_MESSAGE = _object(
    "role",
    role=_choice("system", "developer", "user", "assistant", "tool"),
    content=_any(_TEXT_OR_NULL, _list(_object("type", "text", type=_choice("text"), text=_TEXT))),
    tool_calls=_list(_CALL),
    tool_call_id=_TEXT,
)
_TOOL = _object(
    "type", "function", type=_FUNCTION, function=_object("name", name=_TEXT, description=_TEXT, parameters=_SCHEMA)
)
_CHAT = Route(
    path="/v1/chat/completions",
    summary="Continue a chat, as OpenAI does",
    suits=lambda model: bool(model.slots) and "messages" in model.inputs,
    fields={
        "messages": _list(_MESSAGE, minItems=1),
        "tools": _list(_TOOL),
        "tool_choice": _any(_choice("auto", "none", "required"), _object("type", type=_TEXT)),
        "parallel_tool_calls": _SWITCH,
        **_SAMPLING,
    },
    example={"messages": [{"role": "user", "content": "What is the capital of France?"}]},
    reply=_object(
        "choices", choices=_list(_object("message", index=_INTEGER, message=_MESSAGE, finish_reason=_FINISH))
    ),
    other_replies=("text/event-stream",),
)
_COMPLETIONS = Route(
    path="/v1/completions",
    summary="Continue a text, as OpenAI does",
    suits=lambda model: bool(model.slots) and "words" in model.inputs,
    fields={"prompt": _TEXTS, **_SAMPLING},
    example={"prompt": "Once upon a time"},
    reply=_object("choices", choices=_list(_object("text", index=_INTEGER, text=_TEXT, finish_reason=_FINISH))),
    other_replies=("text/event-stream",),
)

_SEGMENT = _object("start", "end", "text", start=_NUMBER, end=_NUMBER, text=_TEXT)
_TRANSCRIPTIONS = Route(
    path="/v1/audio/transcriptions",
    summary="Write down speech, as OpenAI does",
    suits=lambda model: "audio" in model.inputs and model.inputs["audio"].base64 and "text" in model.outputs,
    fields={
        "file": {"type": "string", "format": "binary", "description": "Audio, such as wav, flac, mp3 or ogg."},
        "language": _about(_TEXT, "A code such as `en`. Absent to detect it."),
        "prompt": _TEXT,
        "temperature": _number(0, 1),
        "response_format": _choice("json", "text", "verbose_json", "srt", "vtt"),
    },
    example={"file": "speech.wav"},
    reply=_object("text", text=_TEXT, language=_TEXT, duration=_NUMBER, segments=_list(_SEGMENT)),
    other_replies=("text/plain", "text/vtt"),
    body_type="multipart/form-data",
)
_TRANSLATIONS = replace(_TRANSCRIPTIONS, path="/v1/audio/translations", summary="Write down speech in English")

ROUTES = (_EMBEDDINGS, _RERANK, _TEI_RERANK, _CHAT, _COMPLETIONS, _TRANSCRIPTIONS, _TRANSLATIONS)
