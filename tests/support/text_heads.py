"""Tiny models with each text head. Their logits are sums over a table, so that a test can spell them out."""

import numpy as np

from tests.support.models import VOCABULARY, build, save
from tests.support.text_files import write_files

_TOKENS = "(int64[N, L] input_ids, int64[N, L] attention_mask, int64[N, L] token_type_ids)"
NLI = ["contradiction", "neutral", "entailment"]


def _table(rows, width):
    return np.float32([rows.get(token, [0] * width) for token in VOCABULARY])


def _save(folder, model, head, **config):
    save(model, folder / "model.onnx")
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    write_files(folder, {"config.json": {"architectures": [f"BertFor{head}"], "pad_token_id": 0, **config}})
    return str(folder)


def save_pair_classifier(folder, labels, rows, length=16, **config):
    """Its logits are the sum of `rows[token]` over the tokens of the second text."""
    graph = f"""{_TOKENS} => (float[N, {len(labels)}] logits) {{
        second = Mul(attention_mask, token_type_ids)
        ids = Mul(input_ids, second)
        each = Gather(table, ids)
        logits = ReduceSum<keepdims = 0>(each, one)
    }}"""
    model = build(graph, table=_table(rows, len(labels)), one=[1])
    config |= {"id2label": dict(enumerate(labels)), "max_position_embeddings": length}
    return _save(folder, model, "SequenceClassification", **config)


def save_reranker(folder, length=16):
    """A document's logit is 1 for each "a", 20 for each "b" and -2 for each "c"."""
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    return save_pair_classifier(folder, ["LABEL_0"], {"a": [1], "b": [20], "c": [-2]}, length, **identity)


def save_nli(folder, length=16):
    return save_pair_classifier(folder, NLI, {"a": [1, 0, 3], "b": [4, 0, 2], "c": [0, 9, -1]}, length)


def save_answerer(folder, length=16):
    """An answer starts at "hello" and ends at "world"."""
    graph = f"""{_TOKENS} => (float[N, L] start_logits, float[N, L] end_logits) {{
        start_logits = Gather(starts, input_ids)
        end_logits = Gather(ends, input_ids)
    }}"""
    starts, ends = _table({"hello": [9, 0], "world": [0, 9], "[CLS]": [3, 3]}, 2).T
    return _save(folder, build(graph, starts=starts, ends=ends), "QuestionAnswering", max_position_embeddings=length)
