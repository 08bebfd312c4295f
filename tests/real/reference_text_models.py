"""Runs in the reference environment: saves tiny text models into a folder, and writes their libraries' answers."""

import json
import shutil
import string
import sys
from pathlib import Path

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling

job = json.load(sys.stdin)
ROOT, TEXTS, PAIRS = Path(job["folder"]), job["texts"], [tuple(pair) for pair in job["pairs"]]
LETTERS = [*string.ascii_letters, *"é你好,.!\"'`[]<>/"]
WORDPIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "Hello", *LETTERS, *(f"##{c}" for c in LETTERS)]
MARKERS = ["<s>", "<pad>", "</s>", "<unk>"]
BYTES = [*MARKERS, "<mask>", *map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]), "Ġa", "he"]
PIECES = [(piece, -2.0 - place / 100) for place, piece in enumerate(["▁", "▁a", "▁hello", "ll", *LETTERS])]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def numbered(tokens):
    return {token: id for id, token in enumerate(tokens)}


def pieces(*special):
    return [*((token, 0.0) for token in special), *PIECES]


def update(file, fields):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


VOCABULARIES = {
    "Bert": {"vocab": numbered(WORDPIECES)},
    "DistilBert": {"vocab": numbered(WORDPIECES)},
    "MPNet": {"vocab": numbered([*MARKERS, *WORDPIECES, "<mask>"])},
    "Roberta": {"vocab": numbered(BYTES), "merges": [("Ġ", "a"), ("h", "e")]},
    "XLMRoberta": {"vocab": pieces(*MARKERS, "<mask>")},
    "T5": {"vocab": pieces("<pad>", "</s>", "<unk>"), "extra_ids": 0},
    "Albert": {"vocab": pieces("<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]")},
    "DebertaV2": {"vocab": pieces("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")},
}


def new_tokenizer(kind):
    return getattr(transformers, f"{kind}Tokenizer")(**VOCABULARIES[kind])


def tokens_of(name, kind, layout, files):
    """Saves a tokenizer, lays `files` over what was saved, and loads it again."""
    folder = ROOT / name
    new_tokenizer(kind).save_pretrained(folder)
    if layout == "vocab.txt":
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.txt").write_text("\n".join(VOCABULARIES[kind]["vocab"]) + "\n")
    for file, fields in files.items():
        update(folder / file, fields)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"padding": True, "truncation": True, "max_length": job["max_length"]}
    return [dict(tokenizer(TEXTS, **options)), dict(tokenizer(*map(list, zip(*PAIRS, strict=True)), **options))]


class ByName(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def save_model(name, kind, head="Model", positions=False, **config):
    """With its graph, and a tokenizer that states no limit."""
    folder, tokenizer = ROOT / name, new_tokenizer(kind)
    config |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "initializer_range": 0.5}
    config = getattr(transformers, f"{kind}Config")(**SIZES, **config, max_position_embeddings=job["positions"])
    model = getattr(transformers, kind + head)._from_config(config, attn_implementation="eager").eval()
    sample = dict(tokenizer(["a b c", "a"], padding=True, return_tensors="pt"))
    if positions:
        sample["position_ids"] = sample["attention_mask"].cumsum(1)
    export(folder, model, tokenizer, sample, "last_hidden_state" if head == "Model" else "logits")
    return folder, model, tokenizer


def export(folder, model, tokenizer, sample, output):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    axes = {name: {0: "rows", 1: "tokens"} for name in (*sample, output)} | {"logits": {0: "rows"}}
    options = {"input_names": list(sample), "output_names": [output], "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(ByName(model, list(sample)).eval(), tuple(sample.values()), folder / "model.onnx", **options)


def longest_text(name, kind, **options):
    """The most tokens that the model runs on, found by trying, and its vectors for them."""
    _, model, tokenizer = save_model(name, kind, **options)
    for length in range(job["positions"] + 1, 0, -1):
        try:
            tokens = tokenizer(["a " * 99], truncation=True, max_length=length, return_tensors="pt")
            return {"length": length, "vectors": model(**tokens).last_hidden_state.tolist()}
        except (IndexError, RuntimeError):
            continue
    raise AssertionError(f"{name} runs on no length")


def embeddings_of(name, base, modules, files=None, rearrange=None, **settings):
    folder = ROOT / name
    SentenceTransformer(modules=[Transformer(str(base)), *modules], device="cpu", **settings).save(
        str(folder), create_model_card=False
    )
    shutil.copy(base / "model.onnx", folder)
    for file, fields in (files or {}).items():
        update(folder / file, fields)
    if rearrange:
        rearrange(folder)
    model = SentenceTransformer(str(folder), device="cpu")
    prompts = [None, *settings.get("prompts", ())]
    return [[prompt, model.encode(TEXTS, prompt_name=prompt).tolist()] for prompt in prompts]


def to_oldest_layout(folder):
    """As the first releases saved a model."""
    (folder / "0_Transformer").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).rename(folder / "0_Transformer" / name)
    for name in ("sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"):
        (folder / name).unlink()
    update(folder / "0_Transformer/tokenizer_config.json", {"do_lower_case": False})
    update(folder / "0_Transformer/sentence_roberta_config.json", {"max_seq_length": 9, "do_lower_case": True})
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    update(folder / "1_Pooling/config.json", {"word_embedding_dimension": 8, **switches})
    modules = [
        {"idx": place, "name": str(place), "path": f"{place}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for place, kind in enumerate(("Transformer", "Pooling", "Normalize"))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def scores_of(name, base, config=None, **settings):
    folder = ROOT / name
    shutil.copytree(base, folder)
    if config is None:
        CrossEncoder(str(base), device="cpu", **settings).save(str(folder), create_model_card=False)
    else:
        update(folder / "config.json", config)
    return CrossEncoder(str(folder), device="cpu").predict(PAIRS).reshape(len(PAIRS), -1).tolist()


def embedding_cases():
    bert, nn, norm = ROOT / "bert", torch.nn, LayerNorm(6)
    for weight in norm.parameters():
        nn.init.normal_(weight)
    activations = (nn.GELU(), nn.ReLU(), nn.SiLU(), nn.Sigmoid(), None)
    prompts = {"prompts": {"query": "h [SEP] ", "document": "b c: "}, "default_prompt_name": "query"}
    return {
        "dense": (bert, [Pooling(8, "cls"), Dense(8, 6), Dropout(), norm, Normalize()], {}),
        "activations": (bert, [Pooling(8), *(Dense(8, 8, activation_function=each) for each in activations)], {}),
        "residual": (
            ROOT / "mpnet",
            [Pooling(8), Dense(8, 8, use_residual=True), Dense(8, 4, bias=False, use_residual=True)],
            {"files": {"sentence_bert_config.json": {"max_seq_length": 12}}},
        ),
        "prompts": (bert, [Pooling(8), Normalize()], prompts | {"truncate_dim": 5}),
        "prompt left out": (bert, [Pooling(8, Pooling.POOLING_MODES, include_prompt=False)], prompts),
        "oldest layout": (bert, [Pooling(8)], {"rearrange": to_oldest_layout}),
    }


def decoder_scores(name, pad_token_id):
    """Each text alone, from a classifier whose config.json and tokenizer disagree about the padding."""
    folder, tokenizer = ROOT / name, new_tokenizer("Roberta")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": len(tokenizer), "initializer_range": 0.5}
    config = transformers.GPT2Config(**sizes, pad_token_id=pad_token_id, use_cache=False)
    model = transformers.GPT2ForSequenceClassification._from_config(config, attn_implementation="eager").eval()
    export(folder, model, tokenizer, dict(tokenizer(["a b c"], return_tensors="pt")), "logits")
    return [model(**tokenizer([text], return_tensors="pt")).logits[0].tolist() for text in TEXTS]


def score_cases():
    one, three = (save_model(f"head{n}", "Bert", "ForSequenceClassification", num_labels=n)[0] for n in (1, 3))
    identity = "torch.nn.modules.linear.Identity"
    return {
        "saved sigmoid": (one, {}),
        "saved identity": (one, {"activation_fn": torch.nn.Identity()}),
        "saved with three classes": (three, {}),
        "in config.json": (one, {"config": {"sentence_transformers": {"activation_fn": identity}}}),
        "in the oldest field": (one, {"config": {"sbert_ce_default_activation_function": identity}}),
    }


torch.manual_seed(0)
torch.set_grad_enabled(False)
answers = {name: tokens_of(name, *case) for name, case in job["tokenizers"].items()}
answers |= {name: longest_text(name, **case) for name, case in job["architectures"].items()}
answers |= {name: embeddings_of(name, *case, **more) for name, (*case, more) in embedding_cases().items()}
answers |= {name: scores_of(name, base, **more) for name, (base, more) in score_cases().items()}
answers |= {name: decoder_scores(name, id) for name, id in (("gpt2", 4), ("gpt2 with no padding", None))}
(ROOT / "answers.json").write_text(json.dumps(answers))
