"""The model code that every peer runs, written as their users would write it."""

import os
from typing import Any

import numpy as np
import onnxruntime as ort
import tokenizers


class Model:
    """Takes a list of samples, and gives an array with a row for each."""

    def __init__(self, file: str, tokenizer: str, threads: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = ort.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        self._tokenizer = None
        if tokenizer:
            editable = tokenizers.Tokenizer.from_file(tokenizer)
            editable.padding = editable.truncation = None
            self._tokenizer = editable.compile()

    def __call__(self, samples: Any) -> Any:
        if self._tokenizer is None:
            return self._session.run(None, {"x": np.asarray(samples, np.float32)})[0]
        return self.embed(self.encode(samples))

    def encode(self, texts: list[str]) -> list[list[int]]:
        assert self._tokenizer is not None
        return [list(row.ids) for row in self._tokenizer.encode_batch(texts, truncation=tokenizers.Truncation(256))]

    def embed(self, rows: list[list[int]]) -> Any:
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        mask = np.zeros_like(ids)
        for place, row in enumerate(rows):
            ids[place, : len(row)], mask[place, : len(row)] = row, 1
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        total = (mask[:, np.newaxis].astype(np.float32) @ self._session.run(None, feed)[0])[:, 0]
        return total / np.linalg.norm(total, axis=1, keepdims=True)


def setting(name: str) -> str:
    return os.environ[f"PEER_{name.upper()}"]


def configured_model() -> Model:
    return Model(setting("model"), setting("tokenizer"), int(setting("threads")))
