"""Run with Paddle 2 installed: exports models over sequences, and records what Paddle Inference computes.

Its arguments are the folder to fill, and the folder of the `lac` package, whose three models it runs too.
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import inference, static
from paddle.nn import functional
from paddle_exports import WORDS, export_serving

SIZE = 6
LENGTHS = [5, 1, 9, 5, 2]
SENTENCES = ["百度是一家高科技公司", "好", "我爱北京天安门", "今天天气很不错我们去公园散步吧", "他在上海的大学里工作"]


def weight(*shape):
    return static.create_parameter(shape, "float32", default_initializer=paddle.nn.initializer.Uniform(-0.7, 0.7))


def operator(kind, inputs, result, width, *side_outputs, dtype="float32", **attributes):
    """Paddle 2 still runs these, but has no functions that add them."""
    block = static.default_main_program().global_block()
    outputs = {slot: block.create_var(dtype=dtype, lod_level=1) for slot in (result, *side_outputs)}
    block.append_op(type=kind, inputs=inputs, outputs=outputs, attrs=attributes)
    outputs[result].desc.set_shape([-1, width])
    return outputs[result]


def embedded(name="words", **options):
    words = static.data(name, [-1, 1], "int64", lod_level=1)
    return words, operator("lookup_table", {"W": weight(WORDS, SIZE), "Ids": words}, "Out", SIZE, **options)


def lstm(x, **options):
    bias = weight(1, SIZE * (7 if options.get("use_peepholes", True) else 4))
    inputs = {"Input": static.nn.fc(x, 4 * SIZE), "Weight": weight(SIZE, 4 * SIZE), "Bias": bias}
    return operator("lstm", inputs, "Hidden", SIZE, "Cell", "BatchGate", "BatchCellPreAct", **options)


def gru(x, **options):
    inputs = {"Input": static.nn.fc(x, 3 * SIZE), "Weight": weight(SIZE, 3 * SIZE), "Bias": weight(1, 3 * SIZE)}
    return operator("gru", inputs, "Hidden", SIZE, "BatchGate", "BatchResetHiddenPrev", "BatchHidden", **options)


def sentiment():
    """The networks of the IMDB and Senta examples, side by side."""
    words, x = embedded()
    pool = static.nn.sequence_pool
    encodings = {
        "bow": paddle.tanh(pool(x, "sum")),
        "cnn": pool(static.nn.sequence_conv(x, SIZE, 3, act="tanh", bias_attr=paddle.nn.initializer.Normal()), "max"),
        "lstm": paddle.tanh(pool(lstm(x), "max")),
        "gru": pool(gru(x), "max"),
        "bilstm": paddle.concat([pool(lstm(x, is_reverse=reverse), "last") for reverse in (False, True)], 1),
    }
    return {"words": words}, {name: static.nn.fc(row, 2, activation="softmax") for name, row in encodings.items()}


def options():
    """The settings that the examples leave at their defaults, and a dense input beside the sequence."""
    words, x = embedded(padding_idx=3)
    dense = static.data("dense", [-1, SIZE], "float32")
    pooled = {
        how: static.nn.sequence_pool(x, how, pad_value=0.5) for how in ("average", "sqrt", "first", "last", "max")
    }
    transitions = {"Emission": static.nn.fc(x, 4), "Transition": weight(6, 4)}
    return {"words": words, "dense": dense}, pooled | {
        "even_window": static.nn.sequence_conv(x, 2, 4),
        "later_window": static.nn.sequence_conv(x, 2, 2, padding_start=1),
        "origin_gru": gru(x, origin_mode=True, is_reverse=True, activation="relu"),
        "plain_lstm": lstm(x, use_peepholes=False, candidate_activation="relu", cell_activation="sigmoid"),
        "tags": operator("crf_decoding", transitions, "ViterbiPath", 1, dtype="int64"),
        "reversed": static.nn.sequence_reverse(x),
        "attention": operator("elementwise_mul", {"X": x, "Y": static.nn.fc(x, 1)}, "Out", SIZE, axis=0),
        "weights": static.nn.sequence_softmax(static.nn.fc(x, 1)),
        "dropped": functional.dropout(x, 0.25, training=False, mode="downscale_in_infer"),
        "mixed": paddle.scale(static.nn.fc([pooled["max"], dense], 3), 2.0, 1.0, bias_after_scale=False),
        "arithmetic": paddle.maximum(paddle.exp(x) / (paddle.sqrt(paddle.abs(x)) + 1), paddle.minimum(x, x * x - x)),
        "curves": paddle.assign(paddle.log(functional.sigmoid(functional.softsign(functional.relu(dense))))),
        "old_product": operator("matmul", {"X": x, "Y": weight(2, SIZE)}, "Out", 2, transpose_Y=True, alpha=0.5),
        "new_lookup": static.nn.fc(functional.embedding(words, weight(WORDS, SIZE)), 2),
        "product": paddle.matmul(dense, weight(2, SIZE), transpose_y=True),
    }


def unsupported():
    words, x = embedded()
    return {"words": words}, {"pairs": static.nn.sequence_concat([x, x])}


def across_rows():
    words, x = embedded()
    return {"words": words}, {"shares": functional.softmax(static.nn.sequence_pool(x, "sum"), axis=0)}


def run(folder, sequences, **dense):
    """The outputs in order, each with its offsets, for one batch."""
    config = inference.Config(str(folder))
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    for name, rows in sequences.items():
        predictor.get_input_handle(name).copy_from_cpu(np.array(sum(rows, []), np.int64).reshape(-1, 1))  # noqa: RUF017
        predictor.get_input_handle(name).set_lod([np.cumsum([0, *map(len, rows)]).tolist()])
    for name, rows in dense.items():
        predictor.get_input_handle(name).copy_from_cpu(np.array(rows, np.float32))
    predictor.run()
    outputs = [predictor.get_output_handle(name).copy_to_cpu().tolist() for name in predictor.get_output_names()]
    return {"sequences": sequences, "dense": dense, "outputs": outputs}


def lac_ids(folder):
    lines = (folder / "conf/word.dic").read_text().splitlines()
    ids = {word: int(number) for number, _, word in (line.partition("\t") for line in lines)}
    return [[ids[letter] for letter in sentence] for sentence in SENTENCES]


def main(root, lac):
    paddle.seed(0)
    paddle.enable_static()
    for build in (sentiment, options, unsupported, across_rows):
        export_serving(root / build.__name__, build, None)
    random = np.random.default_rng(0)
    words = [random.integers(0, WORDS, length).tolist() for length in LENGTHS]
    words[0][1] = 3
    dense = random.normal(size=(len(words), SIZE)).tolist()
    records = {
        "sentiment": run(root / "sentiment", {"words": words}),
        "options": run(root / "options", {"words": words}, dense=dense),
        "empty": run(root / "sentiment", {"words": [words[0], [], words[1]]}),
        "lac_model": run(lac / "lac_model/model", {"words": lac_ids(lac / "lac_model")}),
        "seg_model": run(lac / "seg_model/model", {"words": lac_ids(lac / "seg_model")}),
    }
    tags, ids = iter(np.ravel(records["lac_model"]["outputs"][0]).tolist()), lac_ids(lac / "rank_model")
    entities = [[next(tags) for _ in row] for row in ids]
    records["rank_model"] = run(lac / "rank_model/model", {"word": ids, "entity": entities})
    (root / "expected.json").write_text(json.dumps(records))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
