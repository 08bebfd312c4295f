"""A tiny encoder-decoder, laid out as optimum exports one, with a plain NumPy twin.

Its decoder has both T5's bias by distance and BART's table of positions.
"""

import numpy as np

from tests.support import models
from tests.support.generators import (
    END,
    HEAD,
    HEADS,
    LAYERS,
    PAD,
    SPECIALS,
    WIDTH,
    attend,
    causal,
    random_weights,
    readable_bias,
    save_tokenizer,
    write_json,
)

VOCABULARY = len(SPECIALS) + 256
_FARTHEST = 6
_CONSTANTS = f"""<int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 farthest = {{{_FARTHEST}}},
    float quarter = {{0.25}}, int64[4] heads = {{0, -1, {HEADS}, {HEAD}}}, int64[3] flat = {{0, -1, {WIDTH}}},
    int64[4] by_head = {{1, {HEADS}, 1, -1}}>"""


def save_translator(folder, *, length=128, seed=0, end_bias=1.0):
    """Gives its twin: a function from the source's ids, and the ids so far, to the next token's logits."""
    save_tokenizer(folder, closes=True)
    squares = [f"{side}_{role}{n}" for side in ("decoder", "encoder") for role in "qkvo" for n in range(LAYERS)]
    weights = random_weights(
        seed,
        table=(VOCABULARY, WIDTH),
        position_table=(length, WIDTH),
        distance_table=(HEADS, _FARTHEST + 1),
        head=(WIDTH, VOCABULARY),
        **dict.fromkeys(squares, (WIDTH, WIDTH)),
    )
    weights["bias"] = readable_bias(VOCABULARY, end_bias)
    for name, text in (("encoder", _ENCODER), ("decoder", _first_step()), ("decoder_with_past", _step())):
        models.save(models.build(text, **weights), folder / f"{name}_model.onnx")
    write_json(
        folder,
        config={"is_encoder_decoder": True, "max_position_embeddings": length},
        generation_config={"decoder_start_token_id": PAD, "eos_token_id": END, "pad_token_id": PAD},
    )
    return lambda source, output: _logits(weights, source, [PAD, *output])


_ENCODER = f"""(int64[batch, length] input_ids, int64[batch, length] attention_mask)
    => (float[batch, length, {WIDTH}] last_hidden_state) {_CONSTANTS} {{
    embedded = Gather(table, input_ids)
    summed = CumSum(embedded, one)
    last_hidden_state = Sin(summed)
}}"""


def _planes(role, *sides):
    names = (f'"{role}.{n}.{side}.{kind}"' for n in range(LAYERS) for side in sides for kind in ("key", "value"))
    return ", ".join(f"float[batch, {HEADS}, ?, {HEAD}] {name}" for name in names)


def _projected(name, source, weight):
    return f"""
        {weight}_flat = MatMul({source}, {weight})
        {weight}_split = Reshape({weight}_flat, heads)
        {name} = Transpose <perm = [0, 2, 1, 3]> ({weight}_split)"""


def _first_step():
    """It reads a whole output, with no cache."""
    layers = "".join(
        _attention("decoder", n, f"x{n}", f"y{n}", f"x{n}")
        + _attention("encoder", n, f"y{n}", f"x{n + 1}", "encoder_hidden_states")
        for n in range(LAYERS)
    )
    return f"""(int64[batch, written] input_ids, float[batch, length, {WIDTH}] encoder_hidden_states)
        => (float[batch, written, {VOCABULARY}] logits, {_planes("present", "decoder", "encoder")}) {_CONSTANTS} {{
        ids_shape = Shape(input_ids)
        count = Gather(ids_shape, one)
        positions = Range(zero, count, one)
        placed = Gather(position_table, positions)
        embedded = Gather(table, input_ids)
        x0 = Add(embedded, placed)
        second = Constant <value_ints = [1]> ()
        column = Unsqueeze(positions, second)
        distances = Sub(column, positions)
        buckets = Clip(distances, zero, farthest)
        by_distance = Gather <axis = 1> (distance_table, buckets)
        earlier = GreaterOrEqual(distances, zero)
        visible = Cast <to = 1> (earlier)
        hidden = Log(visible)
        decoder_bias = Add(by_distance, hidden)
        encoder_bias = Constant <value_float = 0.0> ()
        {layers}
        raw = MatMul(x{LAYERS}, head)
        logits = Add(raw, bias)
    }}"""


def _attention(side, n, source, result, uncached=None):
    """With no cache, its keys and values come from `uncached`."""
    role, tag = "present" if side == "decoder" or uncached else "past_key_values", f"{side}{n}"
    nodes = _projected(f"{tag}_queries", source, f"{side}_q{n}")
    for kind in ("key", "value") if uncached else ():
        nodes += _projected(f'"present.{n}.{side}.{kind}"', uncached, f"{side}_{kind[0]}{n}")
    for kind in ("key", "value") if side == "decoder" and not uncached else ():
        nodes += _projected(f"{tag}_{kind}", source, f"{side}_{kind[0]}{n}")
        nodes += (
            f'\n"present.{n}.{side}.{kind}" = Concat <axis = 2> ("past_key_values.{n}.{side}.{kind}", {tag}_{kind})'
        )
    return f"""{nodes}
        {tag}_turned = Transpose <perm = [0, 1, 3, 2]> ("{role}.{n}.{side}.key")
        {tag}_scaled = Mul({tag}_turned, quarter)
        {tag}_scores = MatMul({tag}_queries, {tag}_scaled)
        {tag}_biased = Add({tag}_scores, {side}_bias)
        {tag}_weights = Softmax({tag}_biased)
        {tag}_seen = MatMul({tag}_weights, "{role}.{n}.{side}.value")
        {tag}_back = Transpose <perm = [0, 2, 1, 3]> ({tag}_seen)
        {tag}_joined = Reshape({tag}_back, flat)
        {tag}_mixed = MatMul({tag}_joined, {side}_o{n})
        {result} = Add({source}, {tag}_mixed)"""


def _step():
    layers = "".join(
        _attention("decoder", n, f"x{n}", f"y{n}") + _attention("encoder", n, f"y{n}", f"x{n + 1}")
        for n in range(LAYERS)
    )
    return f"""(int64[batch, 1] input_ids, int64[batch, ?] encoder_attention_mask,
        {_planes("past_key_values", "decoder", "encoder")})
        => (float[batch, 1, {VOCABULARY}] logits, {_planes("present", "decoder")}) {_CONSTANTS} {{
        so_far = Shape("past_key_values.0.decoder.key")
        position = Gather(so_far, two)
        after = Add(position, one)
        new_positions = Range(position, after, one)
        placed = Gather(position_table, new_positions)
        embedded = Gather(table, input_ids)
        x0 = Add(embedded, placed)
        all_positions = Range(zero, after, one)
        distances = Sub(position, all_positions)
        buckets = Min(distances, farthest)
        by_distance = Gather <axis = 1> (distance_table, buckets)
        decoder_bias = Reshape(by_distance, by_head)
        visible = Cast <to = 1> (encoder_attention_mask)
        hidden = Log(visible)
        axes = Constant <value_ints = [1, 2]> ()
        encoder_bias = Unsqueeze(hidden, axes)
        {layers}
        raw = MatMul(x{LAYERS}, head)
        logits = Add(raw, bias)
    }}"""


def _logits(weights, source, ids):
    """It reads both sequences afresh, with no cache."""
    encoding = np.sin(weights["table"][source].astype(np.float64).cumsum(0))
    x = (weights["table"][ids] + weights["position_table"][: len(ids)]).astype(np.float64)
    places = np.arange(len(ids))
    by_distance = weights["distance_table"][:, (places[:, np.newaxis] - places).clip(0, _FARTHEST)] + causal(len(ids))
    for n in range(LAYERS):
        for side, bias in (("decoder", by_distance), ("encoder", 0)):
            seen = x if side == "decoder" else encoding
            queries, keys, values = (
                (rows @ weights[f"{side}_{role}{n}"]).reshape(-1, HEADS, HEAD)
                for role, rows in zip("qkv", (x, seen, seen), strict=True)
            )
            x = x + attend(queries / 4, keys, values, bias) @ weights[f"{side}_o{n}"]
    return x[-1] @ weights["head"] + weights["bias"]
