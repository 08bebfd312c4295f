"""/v1/embeddings, to and from a request for a model's vectors."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve_common.json_text import json_tensor
from opserve_common.vectors import shortened
from opserve_protos import dtypes, ragged
from opserve_protos.dtypes import Array
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata
from opserve_protos.validation import TEXT_INPUTS, text_hint, what_it_takes
from opserve_protos.values import to_array
from opserve_protos.wording import listed, shown
from opserve_proxy.dialects.openai.errors import BadParameter
from opserve_proxy.dialects.openai.fields import Fields

# Best first: an embedding that the model itself gives comes before the one that the pool op makes.
_VECTORS = ("sentence_embedding", "text_embeds", "embeddings", "embedding", "pooled_output")
_COUNTS = "prompt_tokens"
# OpenAI's limit.
_MAX_ROWS = 2048


class Embedding:
    EXAMPLE = '{"model": "bert", "input": ["hello"]}'

    def __init__(self, body: Fields) -> None:
        self._rows = body.rows("input", _MAX_ROWS)
        self._is_text = isinstance(self._rows[0], str)
        self._in_base64 = body.choice("encoding_format", ("float", "base64"), "float") == "base64"
        self._dimensions = body.integer("dimensions", 1, 2**31)
        # Our own additions, which OpenAI's clients send through extra_body.
        self._parameters: dict[str, Any] = {}
        if body.get("truncate") is not None:
            self._parameters["truncate"] = body.switch("truncate")
        for key in ("prompt_name", "prompt"):
            if (text := body.get(key)) is not None:
                self._parameters[key] = text if isinstance(text, str) else body.refuse(key, "a text")
        for key in () if self._is_text else filter(self._parameters.get, self._parameters):
            raise BadParameter(key, f"{key} applies to text, but input is token ids")
        body.finish({"user": [...]})

    def request(self, model: ModelMetadata, request_id: str) -> Request:
        if not (name := vector_output(model)):
            raise BadParameter(
                "model",
                f"model {shown(model.name)} gives no embedding; its outputs are {listed(model.outputs)}. If one is a "
                'vector for each row, give it the alias "embedding"',
            )
        fetch = (name, _COUNTS) if self._is_text and _COUNTS in model.outputs else (name,)
        inputs = self._texts(model) if self._is_text else self._tokens(model)
        return Request(model.name, "", inputs, fetch, self._parameters, request_id)

    def reply(self, response: Response) -> dict[str, Any]:
        name = next(name for name in _VECTORS if name in response.outputs)
        vectors = response.outputs[name]
        if (self._dimensions or 0) > (width := vectors.shape[1]):
            raise BadParameter(
                "dimensions", f"dimensions is {self._dimensions}, but model {shown(response.model)} gives only {width}"
            )
        vectors = shortened(vectors, self._dimensions or width)
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(name, vector)}
            for index, vector in enumerate(vectors)
        ]
        reply = {"object": "list", "data": data, "model": response.model, "usage": self._usage(response.outputs)}
        return reply | {"truncated_rows": response.truncated_rows} if response.truncated_rows else reply

    def _texts(self, model: ModelMetadata) -> dict[str, Array]:
        for name in TEXT_INPUTS:
            if (spec := model.inputs.get(name)) and spec.dtype == "string":
                return {name: np.array(self._rows, object).reshape(-1, *[1] * (len(spec.shape or ()) - 1))}
        raise BadParameter("input", f"input is text, but {what_it_takes(model)}{text_hint(model)}")

    def _tokens(self, model: ModelMetadata) -> dict[str, Array]:
        """Sent with their offsets, from which the server makes the mask and the like."""
        specs = [spec for spec in model.inputs.values() if dtypes.is_integer(spec.dtype) and spec.batch_axis]
        if not specs:
            raise BadParameter("input", f"input is token ids, but {what_it_takes(model)}")
        if not model.allow_token_ids:
            raise BadParameter(
                "input",
                f"input is token ids, which may come from another tokenizer than that of model {shown(model.name)}; "
                "send text, as LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False. If the ids "
                "are this model's own, serve it with --allow-token-ids",
            )
        ids = max(specs, key=lambda spec: (not spec.from_offsets, spec.id_limit or 0))
        return ragged.join(ids.name, [to_array(row, ids, f"input[{n}]") for n, row in enumerate(self._rows)])

    def _written(self, name: str, vector: Array) -> Any:
        if self._in_base64:
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return json_tensor(name, vector)

    def _usage(self, outputs: Mapping[str, Array]) -> dict[str, int] | None:
        if self._is_text and _COUNTS not in outputs:
            return None
        count = int(outputs[_COUNTS].sum()) if self._is_text else sum(map(len, self._rows))
        return {"prompt_tokens": count, "total_tokens": count}


def vector_output(model: ModelMetadata) -> str | None:
    specs = (model.outputs[name] for name in _VECTORS if name in model.outputs)
    return next((spec.name for spec in specs if dtypes.is_float(spec.dtype) and len(spec.shape or ()) == 2), None)
