"""Tiny models that generate, laid out as the real exporters lay them out, each with a plain NumPy twin.

`save_decoder(folder)` writes a folder that `--model` serves. Its random weights make nonsense that depends on the
whole prompt. `save_decoder(folder, says=["Hel", "lo"])` writes one that answers anything with those pieces.
"""

import json
import string

import numpy as np

from tests.support import models

PAD, START, END = 0, 1, 2
SPECIALS = ["<pad>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('no such role: ' + message.role) }}{% endif %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
WIDTH, HEADS, KV_HEADS, HEAD, LAYERS = 64, 4, 2, 16, 2
_PRINTING = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_LETTERS = {byte: chr(byte) for byte in _PRINTING} | {
    byte: chr(256 + place) for place, byte in enumerate(byte for byte in range(256) if byte not in _PRINTING)
}


def encode(text):
    """Each byte is a token."""
    return [len(SPECIALS) + byte for byte in text.encode()]


def decode(ids):
    return bytes(id - len(SPECIALS) for id in ids if id >= len(SPECIALS)).decode(errors="replace")


def chat_ids(messages):
    """What TEMPLATE makes of them."""
    turns = [[START, *encode(f"{turn['role']}\n{turn['content']}"), END, *encode("\n")] for turn in messages]
    return [*(id for turn in turns for id in turn), START, *encode("assistant\n")]


def write_json(folder, **documents):
    folder.mkdir(parents=True, exist_ok=True)
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))


def save_tokenizer(folder, pieces=(), *, closes=False):
    """Gives the ids of `pieces`, which become tokens. If it `closes`, it puts END after each text."""
    vocabulary = {token: id for id, token in enumerate([*SPECIALS, *(_LETTERS[byte] for byte in range(256))])}
    spelt = ["".join(_LETTERS[byte] for byte in (p.encode() if isinstance(p, str) else p)) for p in pieces]
    ids = [vocabulary.setdefault(token, len(vocabulary)) for token in spelt]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": SPECIALS[END], "type_id": 0}}
    closing = {
        "type": "TemplateProcessing",
        "single": [text, end],
        "pair": [text, end, {"Sequence": {"id": "B", "type_id": 0}}, end],
        "special_tokens": {SPECIALS[END]: {"id": SPECIALS[END], "ids": [END], "tokens": [SPECIALS[END]]}},
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token, **flags} for id, token in enumerate(SPECIALS)],
        "pre_tokenizer": byte_level,
        "post_processor": closing if closes else None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    write_json(folder, tokenizer=tokenizer, tokenizer_config={"eos_token": SPECIALS[END]})
    return ids


def random_weights(seed, **shapes):
    random = np.random.default_rng(seed)
    return {
        name: (random.standard_normal(shape) / np.sqrt(1 if "table" in name else shape[0])).astype(np.float32)
        for name, shape in shapes.items()
    }


def readable_bias(vocabulary, end_bias):
    """Favours letters and spaces."""
    bias = np.full(vocabulary, -12, np.float32)
    bias[encode(string.ascii_lowercase + " ")] = 0
    bias[END] = end_bias
    return bias


def normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def attend(queries, keys, values, bias):
    """Each is [positions, heads, head size], and `bias` goes with [heads, queries, keys]."""
    scores = np.einsum("qhd,khd->hqk", queries, keys) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values).reshape(len(queries), -1)


def causal(length):
    return np.triu(np.full((length, length), -np.inf), 1)


def save_decoder(folder, *, says=(), template=TEMPLATE, length=256, seed=0, end_bias=1.0):
    """Gives its twin: a function from a prompt's ids, and the ids so far, to the next token's logits.

    The pieces that it `says` are text or bytes, and all differ. It then ends, or with `ignore_eos` begins again.
    Otherwise, `end_bias` sets how soon it ends; at -100, never.
    """
    script = save_tokenizer(folder, says)
    assert len(set(script)) == len(script), "the pieces must differ"
    vocabulary = max([len(SPECIALS) + 255, *script]) + 1
    shapes = {"qkv": (WIDTH, (HEADS + 2 * KV_HEADS) * HEAD), "o": (HEADS * HEAD, WIDTH)}
    shapes |= {"gate": (WIDTH, 96), "up": (WIDTH, 96), "down": (96, WIDTH)}
    per_layer = {f"{name}{layer}": shape for layer in range(LAYERS) for name, shape in shapes.items()}
    weights = random_weights(seed, table=(vocabulary, WIDTH), head=(WIDTH, vocabulary), **per_layer)
    weights["head"] *= 2
    # Added to the logits, by the last token.
    weights["follows"] = np.tile(readable_bias(vocabulary, end_bias), (vocabulary, 1))
    if script:
        weights["follows"][:, script[0]] = 50
        weights["follows"][script, [*script[1:], END]] = 100
    angles = np.arange(length)[:, np.newaxis] * 100.0 ** -np.linspace(0, 1, HEAD // 2)
    weights |= {"cos": np.cos(angles).astype(np.float32), "sin": np.sin(angles).astype(np.float32)}

    graph = models.build(_decoder_text(vocabulary), ones=np.ones(WIDTH, np.float32), **weights)
    models.save(graph, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    write_json(
        folder,
        config={"max_position_embeddings": length, "vocab_size": vocabulary, "bos_token_id": START},
        generation_config={"eos_token_id": END, "pad_token_id": PAD},
        genai_config={"model": {"type": "llama", "context_length": length}},
    )
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return lambda prompt, output: _decoder_logits(weights, [*prompt, *output])


def _decoder_text(vocabulary):
    def cache(role):
        planes = (f'"{role}.{layer}.{kind}"' for layer in range(LAYERS) for kind in ("key", "value"))
        return ", ".join(f"float[batch, {KV_HEADS}, {role}_length, {HEAD}] {plane}" for plane in planes)

    norm = "SimplifiedLayerNormalization <axis = -1, epsilon = 0.000001>"
    layers = "".join(
        f"""
        a{n} = {norm} (x{n}, ones)
        packed{n} = MatMul(a{n}, qkv{n})
        seen{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {KV_HEADS}, do_rotary = 1>
            (packed{n}, , , "past_key_values.{n}.key", "past_key_values.{n}.value", last, total, cos, sin)
        mixed{n} = MatMul(seen{n}, o{n})
        y{n} = Add(x{n}, mixed{n})
        b{n} = {norm} (y{n}, ones)
        gated{n} = MatMul(b{n}, gate{n})
        opened{n} = Sigmoid(gated{n})
        raised{n} = MatMul(b{n}, up{n})
        inner{n} = Mul(opened{n}, raised{n})
        lowered{n} = MatMul(inner{n}, down{n})
        x{n + 1} = Add(y{n}, lowered{n})"""
        for n in range(LAYERS)
    )
    return f"""
        (int64[batch, length] input_ids, int64[batch, total_length] attention_mask, {cache("past_key_values")})
        => (float[batch, 1, {vocabulary}] logits, {cache("present")})
        <int64[1] axis = {{1}}, int64 one = {{1}}, int64[1] end = {{-1}}> {{
        lengths = ReduceSum <keepdims = 0> (attention_mask, axis)
        last64 = Sub(lengths, one)
        last = Cast <to = 6> (last64)
        mask_shape = Shape(attention_mask)
        total64 = Gather(mask_shape, one)
        total = Cast <to = 6> (total64)
        x0 = Gather(table, input_ids)
        {layers}
        final = Gather <axis = 1> (x{LAYERS}, end)
        z = {norm} (final, ones)
        raw = MatMul(z, head)
        last_id = Gather <axis = 1> (input_ids, end)
        bias = Gather(follows, last_id)
        logits = Add(raw, bias)
    }}"""


def _decoder_logits(weights, ids):
    """It reads the whole sequence afresh, with no cache."""
    cos, sin = (weights[name][: len(ids), np.newaxis] for name in ("cos", "sin"))

    def rotated(x):
        first, second = np.split(x, 2, -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    x = weights["table"][ids].astype(np.float64)
    for n in range(LAYERS):
        packed = (normed(x) @ weights[f"qkv{n}"]).reshape(len(ids), -1, HEAD)
        queries, keys, values = np.split(packed, [HEADS, HEADS + KV_HEADS], 1)
        keys, values = (array.repeat(HEADS // KV_HEADS, 1) for array in (rotated(keys), values))
        x = x + attend(rotated(queries) / np.sqrt(HEAD), keys, values, causal(len(ids))) @ weights[f"o{n}"]
        gate, up = (normed(x) @ weights[f"{name}{n}"] for name in ("gate", "up"))
        x = x + (up / (1 + np.exp(-gate))) @ weights[f"down{n}"]
    return normed(x[-1]) @ weights["head"] + weights["follows"][ids[-1]]
