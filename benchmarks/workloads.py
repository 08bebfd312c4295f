"""The models and the requests that the benchmark sends."""

import random
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import tokenizers
from huggingface_hub import hf_hub_download

TEXT_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
IMAGE_SHAPE = (3, 224, 224)


@dataclass(frozen=True)
class Workload:
    """Each sample is one request's one row of the input `feed`. The reply holds the output `fetch`."""

    name: str
    model: Path
    feed: str
    fetch: str
    samples: list[Any]
    tokenizer: Path | None = None


def text(file: str = "onnx/model.onnx") -> Workload:
    """512 passages of Python's documentation, with log-normal lengths of 5 to 128 tokens and a median of 19."""
    model, tokenizer = (Path(hf_hub_download(TEXT_REPOSITORY, name)) for name in (file, "tokenizer.json"))
    editable = tokenizers.Tokenizer.from_file(str(tokenizer))
    editable.padding = editable.truncation = None
    encode, chance = editable.compile().encode, random.Random(0)
    words = [word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word))]
    passages = []
    for _ in range(512):
        length = min(max(round(chance.lognormvariate(np.log(19), 0.8)), 5), 128)
        start = end = chance.randrange(len(words) - 128)
        while len(encode(" ".join(words[start : end + 1]))) <= length:
            end += 1
        passages.append(" ".join(words[start:end]))
    return Workload("text", model, "words", "pooled_output", passages, tokenizer)


def tiny(folder: Path) -> Workload:
    """13 floats to 1."""
    chance = np.random.default_rng(0)
    model = save_model(folder / "tiny.onnx", "(float[N, 13] x) => (float[N, 1] y) { y = MatMul(x, w) }", (13, 1))
    return Workload("tiny", model, "x", "y", list(chance.standard_normal((64, 13), np.float32)))


def image(folder: Path) -> Workload:
    """A large tensor into a trivial model."""
    graph = """(float[N, 3, 224, 224] x) => (float[N, 10] y)
        { mean = GlobalAveragePool(x)  flat = Flatten(mean)  y = MatMul(flat, w) }"""
    samples = np.random.default_rng(0).standard_normal((2, *IMAGE_SHAPE), np.float32)
    return Workload("image", save_model(folder / "image.onnx", graph, (3, 10)), "x", "y", list(samples))


def save_model(file: Path, graph: str, weight_shape: tuple[int, ...]) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> model {graph}')
    weight = np.random.default_rng(1).standard_normal(weight_shape, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, file)
    return file
