"""The dialect of PaddleNLP's SimpleServer: POST /<name>, for any model that takes text."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from flask import Blueprint, Response, g, request
from werkzeug import exceptions

from opserve_common.json_text import json_tensor
from opserve_common.paddle.relay import SIMPLE_SERVER
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, NotFound, ServingError
from opserve_protos.messages import Request
from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_protos.ragged import OFFSETS
from opserve_protos.validation import TEXT_INPUTS, check_rows, text_hint, what_it_takes
from opserve_protos.values import to_array
from opserve_protos.wording import shown
from opserve_proxy.bodies import check_keys, off_loop_if_large, parse_object
from opserve_proxy.dialect import Dialect
from opserve_proxy.replies import json_reply, model_reply
from opserve_proxy.upstream import Upstream, quick_deadline

_EXAMPLE = '{"data": {"text": ["a", "b"]}, "parameters": {"max_seq_len": 128}}'
_CLASSES = ("label_ids", "scores")
_SPANS = ("spans", "labels", "scores", "starts", "ends")
_ANSWERS = ("answers", "scores", "starts", "ends")
# With any of these, `classify` may give a row any number of labels.
_WIDENING = ("activation", "top_k", "threshold")


def add_routes(routes: Blueprint, upstream: Upstream) -> None:
    @routes.route("/<path:name>", build_only=True)
    async def own_route() -> Response:
        name = request.path[1:]
        if name and request.method == "POST":
            try:
                return await _answer(upstream, name)
            except NotFound:
                # The name is a model's, so the fault is not the path's.
                if "model" in g:
                    raise
        elif name:
            with contextlib.suppress(ServingError):
                model = await upstream.router.metadata(name, "", quick_deadline())
                if _text_input(model) or SIMPLE_SERVER.serves(model):
                    raise exceptions.MethodNotAllowed(["POST"])
        raise exceptions.NotFound


async def _answer(upstream: Upstream, name: str) -> Response:
    body, request_id, as_lists = g.body, g.request_id, False

    async def translate(model: ModelMetadata) -> Request:
        nonlocal as_lists
        # From here on, the application counts a refusal as this model's.
        g.model = name
        if SIMPLE_SERVER.serves(model):
            await off_loop_if_large(len(body), _read_body, body)
            return SIMPLE_SERVER.request(model, body, request_id)
        inputs, given = await off_loop_if_large(len(body), _read, body, model)
        as_lists = "label_counts" in model.outputs or any(given.get(key) is not None for key in _WIDENING)
        fetch = next((names for names in (_CLASSES, _SPANS, _ANSWERS) if model.outputs.keys() >= set(names)), ())
        parameters = _parameters(given, multi_label=as_lists)
        if fetch == _ANSWERS:
            # The worker would take it for a misspelt max_answer_len.
            parameters.pop("max_seq_len", None)
        return Request(name, "", inputs, fetch, parameters, request_id)

    response = await upstream.router.predict(name, "", translate, g.deadline)
    cut = {"truncated_rows": response.truncated_rows} if response.truncated_rows else {}
    own = SIMPLE_SERVER.json_in(response)
    return await model_reply(
        response, lambda _: json_reply(own or {"result": _result(response.outputs, as_lists)} | cut)
    )


def _text_input(model: ModelMetadata) -> TensorSpec | None:
    texts = {name: spec for name, spec in model.inputs.items() if spec.dtype == "string" and not spec.base64}
    usual = next((texts[name] for name in TEXT_INPUTS if name in texts), None)
    return usual or (texts.popitem()[1] if len(texts) == 1 else None)


def _read(body: bytes, model: ModelMetadata) -> tuple[dict[str, Array], dict[str, Any]]:
    """The model's inputs, and the parameters as they were sent."""
    if (text := _text_input(model)) is None:
        raise InvalidArgument(
            f"this route takes one text for each row; try POST /<model>/prediction, since {what_it_takes(model)}"
            f"{text_hint(model)}"
        )
    data, parameters = _read_body(body)
    if model.inputs.keys() >= {"question", "context"} and not (isinstance(data, dict) and "text" in data):
        specs = {key: model.inputs[key] for key in ("question", "context")}
    else:
        specs = {"text": text} | ({"text_pair": model.inputs["text_pair"]} if "text_pair" in model.inputs else {})
    data = _read_object(data, "data", list(specs))
    if not isinstance(is_split := parameters.get("is_split_into_words"), bool | None):
        raise InvalidArgument(f"parameters.is_split_into_words is {shown(is_split)}; expected true or false")
    if is_split:
        data = {key: _rejoined(value, specs[key], f"data.{key}") for key, value in data.items()}
    columns = {key: _texts(value, specs[key], f"data.{key}") for key, value in data.items()}
    check_rows(columns, "in data, ")
    return {specs[key].name: column for key, column in columns.items()}, parameters


def _read_body(body: bytes) -> tuple[Any, dict[str, Any]]:
    """Its data and its parameters."""
    document = _read_object(parse_object(body, _EXAMPLE), "the body", ["data", "parameters"])
    if not isinstance(parameters := document.get("parameters", {}), dict):
        raise InvalidArgument(f"parameters is {shown(parameters)}; expected an object")
    return document["data"], parameters


def _read_object(value: Any, place: str, keys: list[str]) -> dict[str, Any]:
    """The first of `keys` is required. A null is a key left out."""
    if not isinstance(value, dict):
        raise InvalidArgument(f"{place} is {shown(value)}; expected an object, as in {_EXAMPLE}")
    given = {key: item for key, item in value.items() if item is not None}
    check_keys(given, keys, place, _EXAMPLE)
    return given


def _rejoined(value: Any, spec: TensorSpec, place: str) -> list[str]:
    """One text's words, or a list of such lists. Tokenizers split at the spaces again."""
    if isinstance(value, list) and value and isinstance(value[0], list):
        return [" ".join(_texts(words, spec, f"{place}[{row}]").ravel()) for row, words in enumerate(value)]
    return [" ".join(_texts(value, spec, place).ravel())]


def _texts(value: Any, spec: TensorSpec, place: str) -> Array:
    array = to_array(value, spec, place)
    if array.ndim > 1 or not array.size:
        raise InvalidArgument(f"{place} has shape {list(array.shape)}; expected a text, or a list of one or more")
    return array.reshape(-1, *[1] * (len(spec.shape or ()) - 1))


def _parameters(given: Mapping[str, Any], *, multi_label: bool) -> dict[str, Any]:
    """SimpleServer's parameters under our names. All reach the ops as they are, too."""
    ours: dict[str, Any] = {}
    if (length := given.get("max_seq_len")) is not None:
        if type(length) not in (int, float) or length < 1 or length % 1:
            raise InvalidArgument(f"parameters.max_seq_len is {shown(length)}; expected a number of tokens")
        ours |= {"max_length": int(length), "truncate": True}
    if multi_label and (limit := given.get("prob_limit")) is not None:
        if type(limit) not in (int, float) or not 0 <= limit <= 1:
            raise InvalidArgument(f"parameters.prob_limit is {shown(limit)}; expected a number from 0 to 1")
        ours["threshold"] = limit
    return ours | dict(given)


def _result(outputs: Mapping[str, Array], as_lists: bool) -> dict[str, Any]:
    if outputs.keys() == set(_CLASSES):
        ids, scores = (outputs[name] for name in _CLASSES)
        # By class, not by score. The padding's id is -1.
        places = [np.argsort(row)[np.sum(row < 0) :] if as_lists else 0 for row in ids]
        return {"label": _picked("label_ids", ids, places), "confidence": _picked("scores", scores, places)}
    if outputs.keys() in (set(_SPANS), set(_ANSWERS)):
        return {name: _picked(name, rows, list(outputs["starts"] >= 0)) for name, rows in outputs.items()}
    return {name: _by_row(outputs, name) for name in outputs if not name.endswith(OFFSETS)}


def _by_row(outputs: Mapping[str, Array], name: str) -> Any:
    """Rows that ran apart, and differ in length, come end to end with their offsets."""
    if (offsets := outputs.get(name + OFFSETS)) is None:
        return json_tensor(name, outputs[name])
    return [json_tensor(name, outputs[name][start:stop]) for start, stop in itertools.pairwise(offsets.tolist())]


def _picked(name: str, rows: Array, places: list[Any]) -> list[Any]:
    return [json_tensor(name, np.asarray(row[place])) for row, place in zip(rows, places, strict=True)]


# As a rule of its own, the view would also take the wrong methods of other routes.
DIALECT = Dialect("simple_server", add_routes, fallback="simple_server.own_route")
