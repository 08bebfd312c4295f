"""Run with Paddle installed: exports small models into the folder given, and records what Paddle computes with them.

Paddle 3 writes a .json program. Paddle 2 writes the older layouts.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn, static

WIDTH, WORDS = 16, 40
PAIR_FEED = {"input_ids": [[2, 5, 6, 3, 9], [2, 8, 3, 7, 3]], "token_type_ids": [[0, 0, 0, 0, 1], [0, 0, 0, 1, 1]]}
# "hello worlds!" and "你好", in the vocabulary of tests.support.models.
BERT_TOKENS = [[2, 5, 6, 10, 11, 3], [2, 8, 9, 3]]


class Transformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.positions, self.segments = (nn.Embedding(rows, WIDTH) for rows in (WORDS, 20, 2))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 32, activation="gelu"), 2)
        self.head = nn.Linear(WIDTH, 3)

    def encode(self, vectors, bias=None):
        tokens = self.encoder(vectors, bias)
        return paddle.tanh(self.head(tokens[:, 0])), tokens

    def forward(self, input_ids, token_type_ids):
        positions = paddle.cumsum(paddle.ones_like(input_ids), axis=1) - 1
        return self.encode(self.words(input_ids) + self.positions(positions) + self.segments(token_type_ids))[0]


class Unconvertible(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        return paddle.lgamma(paddle.digamma(super().forward(x)))


def record(folder, feed, outputs):
    expected = {name: np.asarray(array).tolist() for name, array in outputs.items()}
    folder.with_suffix(".expected").write_text(json.dumps({"feed": feed, "outputs": expected}))


def export_pair(folder):
    model = Transformer()
    model.eval()
    record(folder, PAIR_FEED, {"logits": model(*map(paddle.to_tensor, PAIR_FEED.values()))})
    export(model, [static.InputSpec([None, None], "int64", name) for name in PAIR_FEED], folder)


def export(model, specs, folder):
    paddle.jit.save(paddle.jit.to_static(model, input_spec=specs, full_graph=True), str(folder / "inference"))


def export_serving(folder, build, feed):
    """As Paddle Serving's save_model does it. `build` gives the inputs and the outputs, each by alias."""
    program, startup, executor = static.Program(), static.Program(), static.Executor(paddle.CPUPlace())
    with static.program_guard(program, startup):
        inputs, outputs = build()
    executor.run(startup)
    if feed:
        arrays = {
            var.name: np.array(feed[alias], var.dtype.name.lower().replace("fp", "float"))
            for alias, var in inputs.items()
        }
        record(folder, feed, dict(zip(outputs, executor.run(program, arrays, list(outputs.values())), strict=True)))
    program = static.normalize_program(program, list(inputs.values()), list(outputs.values()))
    static.save_vars(executor, str(folder), program, predicate=static.io.is_persistable)
    (folder / "__model__").write_bytes(program.desc.serialize_to_string())
    (folder / "fluid_time_file").touch()
    blocks = [
        f'{role}_var {{ name: "{var.name}" alias_name: "{alias}" is_lod_tensor: {str(var.lod_level > 0).lower()} '
        f"{role}_type: {int(var.dtype == paddle.float32)} "
        f"shape: {[-1] if var.lod_level else [size for size in var.shape if size >= 0]} }}\n"
        for role, variables in (("feed", inputs), ("fetch", outputs))
        for alias, var in variables.items()
    ]
    (folder / "serving_server_conf.prototxt").write_text("".join(blocks))


def old_lookup(table, ids):
    """Paddle 1's operator, which wants a last axis of size 1 and drops it."""
    block = static.default_main_program().global_block()
    rows = block.create_var(dtype="float32")
    block.append_op(type="lookup_table", inputs={"W": table.weight, "Ids": ids}, outputs={"Out": rows})
    return rows


def bert():
    dtypes = {"input_ids": "int64", "position_ids": "int64", "segment_ids": "int64", "input_mask": "float32"}
    inputs = {
        alias: static.data(f"@HUB_bert@read_file_0.tmp_{place}", [-1, 20, 1], dtype)
        for place, (alias, dtype) in enumerate(dtypes.items())
    }
    *ids, mask = inputs.values()
    model = Transformer()
    model.eval()
    words, positions, segments = map(old_lookup, (model.words, model.positions, model.segments), ids)
    pooled, tokens = model.encode(words + positions + segments, paddle.reshape((mask - 1) * 10000, [-1, 1, 1, 20]))
    return inputs, {"pooled_output": pooled, "sequence_output": tokens}


def bert_feed():
    columns = {
        "input_ids": BERT_TOKENS,
        "position_ids": [range(len(row)) for row in BERT_TOKENS],
        "segment_ids": [[] for _ in BERT_TOKENS],
        "input_mask": [[1] * len(row) for row in BERT_TOKENS],
    }
    return {name: [[[value] for value in [*row, *[0] * 20][:20]] for row in rows] for name, rows in columns.items()}


def per_word():
    words = static.data("words", [-1, 1], "int64", lod_level=1)
    return {"words": words}, {"scores": static.nn.fc(static.nn.embedding(words, [WORDS, WIDTH]), 2)}


def gamma():
    x = static.data("x", [-1, 3], "float32")
    return {"x": x}, {"y": paddle.lgamma(paddle.digamma(static.nn.fc(x, 3)))}


def probabilities():
    x = static.data("x", [-1, 2], "float32")
    return {"x": x}, {"score": nn.functional.softmax(static.nn.fc(x, 3))}


def main(root):
    paddle.seed(0)
    if int(paddle.version.major) >= 3:
        export_pair(root / "pair_json")
        export(Unconvertible(), [static.InputSpec([None, 3])], root / "gamma_json")
        return
    export_pair(root / "pair_pdmodel")
    paddle.enable_static()
    export_serving(root / "bert_seq20_model", bert, bert_feed())
    export_serving(root / "per_word", per_word, {"words": [[4], [7], [9]]})
    scores = json.loads((root / "per_word.expected").read_text())["outputs"]["scores"]
    export_serving(root / "probabilities", probabilities, {"x": scores})
    export_serving(root / "gamma_pdmodel", gamma, None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
