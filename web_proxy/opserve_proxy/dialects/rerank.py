"""Reranking: /v1/rerank and /v2/rerank as Cohere and Jina have them, and Text Embeddings Inference's /rerank."""

import re
from collections.abc import Awaitable
from typing import Any, ClassVar, cast

import numpy as np
from flask import Blueprint, Response, current_app, g

from opserve_protos import messages
from opserve_protos.errors import ServingError, TextTooLong, TooLarge
from opserve_protos.metadata import ModelMetadata
from opserve_protos.validation import TEXT_INPUTS
from opserve_protos.wording import listed, shown
from opserve_proxy.bodies import off_loop_if_large, parse_object
from opserve_proxy.dialect import Dialect
from opserve_proxy.dialects import simple_server
from opserve_proxy.dialects.openai.errors import BadParameter, error_body
from opserve_proxy.dialects.openai.fields import Fields, NoOps
from opserve_proxy.listing import ready_models
from opserve_proxy.replies import call_model, json_reply
from opserve_proxy.routes import ANY_METHOD, allow_only
from opserve_proxy.upstream import Upstream

# Cohere's limit.
MAX_DOCUMENTS = 10_000
_PAIR, _RELEVANCE, _COUNTS = "text_pair", "relevance", "prompt_tokens"


def reranks(model: ModelMetadata) -> bool:
    return _RELEVANCE in model.outputs and _PAIR in model.inputs and not model.inputs.keys().isdisjoint(TEXT_INPUTS)


class _Reranking:
    """What the two protocols share. They differ in some names, and in the shape of the reply."""

    DOCUMENTS: ClassVar[str]
    _ECHO: ClassVar[str]
    _NO_OPS: ClassVar[NoOps]

    def __init__(self, body: Fields) -> None:
        self.model = body.model()
        self._query, documents = body.get("query"), body.get(self.DOCUMENTS)
        if not isinstance(self._query, str) or not self._query.strip():
            body.refuse("query", "a text that is not blank")
        if not isinstance(documents, list) or not documents:
            body.refuse(self.DOCUMENTS, "a list of one or more texts")
        if len(documents) > MAX_DOCUMENTS:
            raise BadParameter(
                self.DOCUMENTS, f"{self.DOCUMENTS} has {len(documents)} texts; the limit is {MAX_DOCUMENTS}"
            )
        self._documents = [self._document(place, document) for place, document in enumerate(documents)]
        self._top_n, self._echoes = body.integer("top_n", 1, 2**31), body.switch(self._ECHO)
        self._parameters: dict[str, Any] = {"raw_scores": body.switch("raw_scores")}
        # Jina has the second name.
        for key in ("truncate", "truncation"):
            if body.get(key) is not None:
                self._parameters["truncate"] = body.switch(key)
        if longest := body.integer("max_tokens_per_doc", 1, 2**31):
            self._parameters = {"truncate": True, "max_pair_length": longest} | self._parameters
        body.finish(self._NO_OPS)

    def _document(self, place: int, document: Any) -> dict[str, Any]:
        whole = document if isinstance(document, dict) else {"text": document}
        if not isinstance(whole.get("text"), str):
            name = f"{self.DOCUMENTS}[{place}]"
            raise BadParameter(name, f'{name} is {shown(document)}; expected a text, or an object with a "text"')
        return whole

    def request(self, model: ModelMetadata, request_id: str) -> messages.Request:
        if not reranks(model):
            raise BadParameter(
                "model",
                f"model {shown(model.name)} does not rerank; its outputs are {listed(model.outputs)}. Expected a "
                "cross-encoder, which gives one score for a pair of texts, or a pipeline with a rerank step",
            )
        rows = len(self._documents)
        # Before the query is written out once for each document.
        if (size := len(self._query) * rows) > model.max_request_bytes:
            raise TooLarge(
                f"the query takes {size} bytes beside {rows} documents; the limit for model {shown(model.name)} is "
                f"{model.max_request_bytes} (max_body_size)"
            )
        first = next(name for name in TEXT_INPUTS if name in model.inputs)
        texts = {first: [self._query] * rows, _PAIR: [document["text"] for document in self._documents]}
        inputs = {name: np.array(column, object) for name, column in texts.items()}
        fetch = tuple(name for name in (_RELEVANCE, _COUNTS) if name in model.outputs)
        return messages.Request(model.name, "", inputs, fetch, self._parameters, request_id)

    def _ranked(self, response: messages.Response) -> list[tuple[int, float]]:
        """Each document's place in the request and its score, best first."""
        scores = response.outputs[_RELEVANCE].ravel().tolist()
        return sorted(enumerate(scores), key=lambda ranked: -ranked[1])[: self._top_n]

    def reply(self, response: messages.Response) -> object:
        raise NotImplementedError


class _Cohere(_Reranking):
    DOCUMENTS, _ECHO = "documents", "return_documents"
    _NO_OPS: ClassVar[NoOps] = {"rank_fields": [["text"]], "priority": [...], "return_embeddings": [False]}

    def reply(self, response: messages.Response) -> object:
        results = [
            {"index": index, "relevance_score": score} | ({"document": self._documents[index]} if self._echoes else {})
            for index, score in self._ranked(response)
        ]
        reply: dict[str, Any] = {"id": response.request_id, "model": response.model, "results": results}
        if _COUNTS in response.outputs:
            # Jina's clients read the first, and Cohere's the second.
            count = int(response.outputs[_COUNTS].sum())
            reply |= {"usage": {"total_tokens": count}, "meta": {"tokens": {"input_tokens": count}}}
        return reply | {"truncated_rows": response.truncated_rows} if response.truncated_rows else reply


class _Tei(_Reranking):
    DOCUMENTS, _ECHO = "texts", "return_text"
    _NO_OPS: ClassVar[NoOps] = {"truncation_direction": ["Right", "right"]}

    def reply(self, response: messages.Response) -> object:
        cut = set(response.truncated_rows)
        return [
            {"index": index, "score": score}
            | ({"text": self._documents[index]["text"]} if self._echoes else {})
            | ({"truncated": True} if index in cut else {})
            for index, score in self._ranked(response)
        ]


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    @routes.route("/v1/rerank", methods=ANY_METHOD)
    @routes.route("/v2/rerank", methods=ANY_METHOD)
    async def cohere() -> Response:
        g.error_body = error_body
        return await _answer(upstream, _Cohere, await _read(_Cohere))

    @routes.route("/rerank", methods=ANY_METHOD)
    async def tei() -> Response:
        g.error_body = _tei_error
        if "data" not in (document := await _read(_Tei)):
            return await _answer(upstream, _Tei, document)
        # This is also SimpleServer's route for a model of that name.
        del g.error_body
        return await cast(Awaitable[Response], current_app.view_functions[simple_server.DIALECT.fallback or ""]())


async def _read(kind: type[_Reranking]) -> dict[str, Any]:
    allow_only("POST")
    example = f'{{"query": "a question", "{kind.DOCUMENTS}": ["one", "two"]}}'
    return await off_loop_if_large(len(g.body), parse_object, g.body, example)


async def _answer(upstream: Upstream, kind: type[_Reranking], document: dict[str, Any]) -> Response:
    call = await off_loop_if_large(len(g.body), kind, Fields(document))
    g.model = call.model or await _only_reranker(upstream)
    try:
        return await call_model(upstream, g.model, call.request, lambda answer: json_reply(call.reply(answer)))
    except TextTooLong as error:
        as_sent = rf"{kind.DOCUMENTS}[\1] has \2 tokens with the query"
        error.message = re.sub(rf'row (\d+) of "\w+" has (\d+) tokens with its "{_PAIR}"', as_sent, error.message)
        raise


async def _only_reranker(upstream: Upstream) -> str:
    """Text Embeddings Inference serves one model, so its clients name none. Empty if no model reranks."""
    names = [model.name for model in await ready_models(upstream) if reranks(model)]
    if len(names) > 1:
        raise BadParameter("model", f"model is missing, and several rerank; expected one of {listed(names)}")
    return "".join(names)


def _tei_error(error: ServingError) -> object:
    kind = "Overloaded" if error.http_status in (429, 503) else "Validation" if error.http_status < 500 else "Backend"
    return {"error": error.message, "error_type": kind}


DIALECT = Dialect("rerank", add_routes)
