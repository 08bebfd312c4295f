"""A request that suits a model, made from its metadata alone."""

import base64
import functools
import io
import json
import math
import wave
from typing import Any

import numpy as np

from opserve_common.paddle.relay import RELAYS
from opserve_protos import dtypes
from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_protos.validation import TEXT_INPUTS

# Short enough for any model, with a sentiment to classify and names to tag.
_TEXT = "Ada Lovelace loves London."
_QUESTION = "Who loves London?"
_CHAT = [{"role": "user", "content": "What is the capital of France?"}]
_LENGTH = 4
# The usual image networks halve each side five times.
_IMAGE_SIDE = 32
_MAX_VALUES = 2**20
# What a pipeline's last op makes of the model's own outputs, and parameters that show it well.
_ANSWERS: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "classify": (("labels", "scores"), {"top_k": 5}),
    "zero_shot": (("labels", "scores"), {"candidate_labels": ["travel", "food", "sport"]}),
    "tag": (("spans", "labels", "scores", "starts", "ends"), {}),
    "answer": (("answers", "scores", "starts", "ends"), {"top_k": 3}),
    "rerank": (("relevance",), {}),
    "detect": (("labels", "scores", "boxes"), {}),
    "transcribe": (("text", "language"), {}),
    "pool": (("pooled_output",), {}),
    "generate": (("text", "finish_reason"), {"max_tokens": 32}),
}
# For the outputs that need two texts, by the first that is fetched.
_PAIRS: dict[str, dict[str, Any]] = {
    "answers": {"question": _QUESTION, "context": _TEXT},
    "relevance": {"words": [_QUESTION] * 2, "text_pair": ["Paris is in France.", _TEXT]},
}


def example_body(model: ModelMetadata) -> dict[str, Any] | None:
    """A feed/fetch body, or None if the model's inputs are too large to write out, or only its own code knows them."""
    specs = _inputs_to_send(model)
    if sum(math.prod(_shape(spec)) for spec in specs) > _MAX_VALUES or any(each.serves(model) for each in RELAYS):
        return None
    fetch, parameters = _what_to_ask(model)
    feed = {spec.name: _value(spec, model) for spec in specs}
    if fetch and (pair := _PAIRS.get(fetch[0])) and model.inputs.keys() >= pair.keys():
        feed = {name: value for name, value in feed.items() if name not in TEXT_INPUTS} | pair
    body = {"feed": feed}
    return body | {key: value for key, value in {"fetch": fetch, "parameters": parameters}.items() if value}


def _inputs_to_send(model: ModelMetadata) -> list[TensorSpec]:
    """Text and files are optional only because the model's own tensors may stand in for them."""
    specs = list(model.inputs.values())
    strings = {spec.name for spec in specs if spec.dtype == "string"}
    text = next((name for name in (*["messages"] * bool(model.slots), *TEXT_INPUTS) if name in strings), None)
    return [spec for spec in specs if not spec.optional or spec.base64 or spec.name == text] or specs[:1]


def _what_to_ask(model: ModelMetadata) -> tuple[list[str], dict[str, Any]]:
    """An empty `fetch` is for all outputs."""
    for step in reversed(model.pipeline[-2:]):
        names, parameters = _ANSWERS.get(step.op, ((), {}))
        if names and model.outputs.keys() >= set(names):
            return list(names), parameters
    in_json = [name for name, spec in model.outputs.items() if not spec.dtype.startswith("complex")]
    return in_json if len(in_json) < len(model.outputs) else [], {}


def _shape(spec: TensorSpec) -> list[int]:
    """One row, unless the model insists on a number of them."""
    if spec.shape is None:
        return [_LENGTH]
    usual = [_LENGTH] * len(spec.shape)
    if len(spec.shape) == 4:
        usual = [1, _IMAGE_SIDE if spec.shape[3] in (1, 3) else 3, _IMAGE_SIDE, _IMAGE_SIDE]
    sizes = [free if size == -1 else size for size, free in zip(spec.shape, usual, strict=True)]
    return sizes[1:] if spec.batch_axis and spec.shape[0] in (-1, 1) else sizes


def _value(spec: TensorSpec, model: ModelMetadata) -> Any:
    elements: list[Any]
    if spec.base64:
        elements = [_tone() if spec.name == "audio" else _image()]
    elif spec.labels:
        elements = [spec.labels[0] if spec.dtype == "string" else float(spec.labels[0])]
    elif spec.dtype == "string":
        elements = [json.dumps(_CHAT) if model.slots and spec.name == "messages" else _TEXT]
    elif spec.dtype == "bool":
        elements = [True]
    elif spec.id_limit or dtypes.is_integer(spec.dtype):
        # 1 also suits a mask, a length and a divisor.
        elements = [0 if spec.id_limit == 1 else 1]
    else:
        elements = [tenths / 10 for tenths in range(1, 10)]
    return np.resize(np.array(elements, object), _shape(spec)).tolist()


@functools.cache
def _image() -> str:
    """A sun over a hill, as a PNG file in base64."""
    from PIL import Image, ImageDraw

    image = Image.new("P", (224, 224), "#a8d4f0")
    pen = ImageDraw.Draw(image)
    pen.ellipse((136, 36, 188, 88), "#ffd45e")
    pen.polygon([(0, 170), (72, 98), (198, 224), (0, 224)], "#3f8f6b")
    file = io.BytesIO()
    image.save(file, "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


@functools.cache
def _tone() -> str:
    """A short beep, as a WAV file in base64."""
    file, rate = io.BytesIO(), 8000
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 1, rate, 0, "NONE", ""))
        sound.writeframes((128 + 40 * np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate)).astype(np.uint8).tobytes())
    return base64.b64encode(file.getvalue()).decode()
