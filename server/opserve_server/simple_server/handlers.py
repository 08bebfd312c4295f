"""The stock handlers.

Two stock handlers together are served by built-in ops. These `process` methods run when one stands beside a user's
own handler, or is its base.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import counted, shown

_MAX_SEQ_LEN = 128
_MAX_COUNT = 2**16
# What a model's first inputs are, if their names do not say.
_BY_POSITION = ("input_ids", "token_type_ids")


class BaseModelHandler:
    """A subclass has the class method `process(predictor, tokenizer, data, parameters)`."""

    process: ClassVar[Callable[..., Any]]


class BasePostHandler:
    """A subclass has the class method `process(data, parameters)`, which gets the model handler's result."""

    process: ClassVar[Callable[..., Any]]


class CustomModelHandler(BaseModelHandler):
    """Tokenises `text` and `text_pair`, and runs the model."""

    @classmethod
    def process(cls, predictor: Any, tokenizer: Any, data: Any, parameters: Any) -> dict[str, Any]:
        tokens = tokenizer(*_texts(data, "text", "text_pair"), **_tokenizer_options(parameters))
        # One text at a time, as in PaddleNLP, so that none is padded.
        return _logits(predictor, tokens, 1) | {"data": data}


class ERNIEMHandler(CustomModelHandler):
    """The same, for a SentencePiece model. It needs a tokenizer.json."""


class TokenClsModelHandler(BaseModelHandler):
    """For a token classifier. With no post handler, the result is its labelled spans."""

    @classmethod
    def process(cls, predictor: Any, tokenizer: Any, data: Any, parameters: Any) -> dict[str, Any]:
        split = parameters.get("is_split_into_words", False)
        options = _tokenizer_options(parameters) | {"is_split_into_words": split, "truncation": True, "padding": True}
        tokens = tokenizer(*_texts(data, "text", "text_pair", split), **options)
        mask = {"attention_mask": tokens["attention_mask"]} if parameters.get("return_attention_mask") else {}
        return _logits(predictor, tokens, _count(parameters, "batch_size", 1)) | {"data": data} | mask


class QAModelHandler(BaseModelHandler):
    """Runs each `question` with each window of its `context`. With no post handler, the result is the answers."""

    @classmethod
    def process(cls, predictor: Any, tokenizer: Any, data: Any, parameters: Any) -> dict[str, Any]:
        questions, contexts = _texts(data, "question", "context")
        if contexts is None:
            raise InvalidArgument('data lacks "context"')
        options = _tokenizer_options(parameters) | {"stride": _count(parameters, "doc_stride", 128)}
        tokens = tokenizer(questions, contexts, return_offsets_mapping=True, padding="max_length", **options)
        added = {key: tokens[key] for key in ("offset_mapping", "overflow_to_sample")}
        return _logits(predictor, tokens, _count(parameters, "batch_size", 1)) | {"data": data | added}


class MultiClassificationPostHandler(BasePostHandler):
    """Each text's best class, by softmax."""

    @classmethod
    def process(cls, data: Any, parameters: Any) -> dict[str, Any]:
        logits = np.array(data["logits"])
        confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
        return {"label": logits.argmax(1).tolist(), "confidence": confidence.tolist()}


class MultiLabelClassificationPostHandler(BasePostHandler):
    """Each text's classes whose sigmoid is above `prob_limit`."""

    @classmethod
    def process(cls, data: Any, parameters: Any) -> dict[str, Any]:
        if type(limit := parameters.get("prob_limit", 0.5)) not in (int, float) or not 0 <= limit <= 1:
            raise InvalidArgument(f"parameters.prob_limit is {shown(limit)}; expected a number from 0 to 1")
        scores = np.exp(-np.logaddexp(0, -np.array(data["logits"])))
        return {
            "label": [np.flatnonzero(row > limit).tolist() for row in scores],
            "confidence": [row[row > limit].tolist() for row in scores],
        }


def _count(parameters: Mapping[str, Any], key: str, default: int) -> int:
    count = default if parameters.get(key) is None else parameters[key]
    if type(count) not in (int, float) or count % 1 or not 1 <= count <= _MAX_COUNT:
        raise InvalidArgument(f"parameters.{key} is {shown(count)}; expected a whole number from 1 to {_MAX_COUNT}")
    return int(count)


def _tokenizer_options(parameters: Mapping[str, Any]) -> dict[str, Any]:
    length = _count(parameters, "max_seq_len", _MAX_SEQ_LEN)
    return {"max_length": length, "return_attention_mask": True, "return_position_ids": True}


def _texts(data: Any, first: str, second: str, split: object = False) -> tuple[list[Any], list[Any] | None]:
    """Two lists of one length, of which the second is optional. If they are `split`, a text may be a list of words."""
    if not isinstance(data, dict) or data.get(first) is None:
        raise InvalidArgument(f"data is {shown(data)}; expected an object with {shown(first)}")
    columns = {
        key: [value] if isinstance(value, str) else value
        for key in (first, second)
        if (value := data.get(key)) is not None
    }
    for key, texts in columns.items():
        if not (isinstance(texts, list) and texts):
            raise InvalidArgument(f"data.{key} is {shown(texts)}; expected a text, or a list of one or more")
        if split and isinstance(texts[0], str):
            columns[key] = [texts]
    if len({len(texts) for texts in columns.values()}) > 1:
        counts = " but ".join(f"{shown(key)} has {counted(len(texts), 'text')}" for key, texts in columns.items())
        raise InvalidArgument(f"in data, {counts}")
    return columns[first], columns.get(second)


def _logits(predictor: Any, tokens: Mapping[str, Any], batch_size: int) -> dict[str, Any]:
    """The model's outputs in order, as logits, logits_1 and so on."""
    handles, outputs = predictor._input_handles, [list[Any]() for _ in predictor._output_handles]
    by_position = dict(zip(handles, _BY_POSITION, strict=False))
    keys = [handle.name if handle.name in tokens else by_position.get(handle) for handle in handles]
    for start in range(0, len(tokens["input_ids"]), batch_size):
        for handle, key in zip(handles, keys, strict=True):
            if key:
                handle.copy_from_cpu(np.array(tokens[key][start : start + batch_size], np.int64))
        predictor._predictor.run()
        for rows, handle in zip(outputs, predictor._output_handles, strict=True):
            rows += handle.copy_to_cpu().tolist()
    return {f"logits_{place}" if place else "logits": rows for place, rows in enumerate(outputs)}
