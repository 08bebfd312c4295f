"""generation_config.json and chat templates, by difference against transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest

from opserve_server.generation.chat import ChatTemplate
from opserve_server.generation.detokenizer import Detokenizer, cleans_up_spaces
from opserve_server.generation.search import Token
from opserve_server.tokenization.tokenizer import load_tokenizer
from tests.support.generating import Model
from tests.support.generators import END, PAD, decode, encode, save_decoder, write_json
from tests.support.servers import ROOT
from tests.support.translators import save_translator

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]
SAVERS = {"decoder": save_decoder, "translator": save_translator}
IDS = {"eos_token_id": END, "pad_token_id": PAD, "decoder_start_token_id": PAD}
PROMPTS = ["a", "hello", "the quick brown fox"]
LETTERS = encode("abcdefghijklmnopqrstuvwxyz ")
PAIRS = [[first, second] for first in LETTERS[::2] for second in LETTERS[:14]]
BIAS = {"sequence_bias": [[[id], 2.5 - id % 5] for id in LETTERS]}
RULES = [
    {},
    BIAS,
    {"repetition_penalty": 1.8},
    {"encoder_repetition_penalty": 2.5},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2, "suppress_tokens": LETTERS[4:]},
    {"encoder_no_repeat_ngram_size": 2, "suppress_tokens": sorted({*LETTERS} - {*encode("helo")})},
    {"min_length": 9, "sequence_bias": [[[END], 5.0]]},
    {"min_new_tokens": 4, "min_length": 9, "sequence_bias": [[[END], 5.0]]},
    {"bad_words_ids": [[END], LETTERS[-1:], *PAIRS]},
    {"sequence_bias": [[LETTERS[:1], 1.5], *([pair, 2.0] for pair in PAIRS)]},
    {"forced_bos_token_id": LETTERS[7], "begin_suppress_tokens": LETTERS[8:]},
    {"forced_eos_token_id": END, "max_new_tokens": 4},
    {"exponential_decay_length_penalty": [2, 1.6]},
    {"suppress_tokens": LETTERS[::2], "renormalize_logits": True},
    {"stop_strings": ["e", "ak", *(letter + "q" for letter in "abcdefghij"), "x"]},
    {"max_length": 22, "max_new_tokens": None},
    {"eos_token_id": [END, *LETTERS[:5]]},
]
SEARCHES = [
    {"num_beams": 3, "length_penalty": penalty, "early_stopping": early, "eos_token_id": [END, *LETTERS[:3]]}
    for penalty in (2.0, -0.5)
    for early in (False, True, "never")
]
SAMPLERS = [
    {"temperature": 20.0},
    {"temperature": 0.7, "top_k": 9, "top_p": 0.8, "repetition_penalty": 3.0},
    {"min_p": 0.2, "temperature": 1.5},
    {"typical_p": 0.4},
    {"epsilon_cutoff": 0.04},
    {"eta_cutoff": 0.1, "top_k": 0},
]
CASES = [
    *((kind, rules | search) for kind in SAVERS for rules in RULES for search in ({}, {"num_beams": 3})),
    *((kind, search) for kind in SAVERS for search in SEARCHES),
    *(("decoder", {"do_sample": True, "max_new_tokens": 1} | sampler) for sampler in SAMPLERS),
    ("translator", {"do_sample": True, "max_new_tokens": 1, "top_k": 4}),
]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'user' %}{{ '<|' + message.role + '|>' }}{{ message.content | trim }}"
    "{% elif message.role == 'assistant' %}{% generation %}{{ message.content.split('</think>')[-1].lstrip() }}"
    "{% endgeneration %}{{ eos_token }}{{ turn_token }} {% else %}{{ message | tojson }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ turn_token }}{% endif %}"
)


def said(*contents, role="user"):
    return [{"role": role, "content": content} for content in contents]


CHATS = [
    [*said(" to be <b> 你 <"), *said("to</think>  be", role="assistant"), *said("be")],
    [{"role": "system", "content": "<to> é", "name": None}, *said("")],
]
TEXTS = ["to be , or ' be ' do n't  . I 'm n ' t ?", "be 's 've 're !"]
PREPENDS = ["first", "always"]


def fields_of(case):
    return IDS | {"max_new_tokens": 10} | case[1]


def prompts_of(case):
    return PROMPTS[:1] if case[1].get("do_sample") else PROMPTS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tokenizers")


@pytest.fixture(scope="module")
def expected(folder):
    cases = {
        "generate": [(case[0], fields_of(case), prompts_of(case)) for case in CASES],
        "chat": [(str(folder / prepend), prepend, TEMPLATE, CHATS, TEXTS) for prepend in PREPENDS],
    }
    command = [ROOT / ".venv-reference/bin/python", "-m", "tests.real.reference_generation_config"]
    return json.loads(subprocess.check_output(command, input=json.dumps(cases), text=True, cwd=ROOT))


def load(folder, case, file="generation_config"):
    def save(model):
        SAVERS[case[0]](model)
        (model / "generation_config.json").unlink()
        write_json(model, **{file: fields_of(case)})

    return Model(folder, save, max_model_len=64)


@pytest.mark.parametrize("number", range(len(CASES)), ids=[f"{kind}-{'-'.join(fields)}" for kind, fields in CASES])
def test_answers_equal_transformers(tmp_path, expected, number):
    case, answers = CASES[number], expected["generate"][number]
    # Older models keep these fields in config.json.
    model = load(tmp_path, case, "generation_config" if number % 3 else "config")
    if case[1].get("do_sample"):
        rows, shares = 1000, np.array(answers[0]["first"])
        drawn = np.bincount(model(PROMPTS[:1] * rows, seed=0)["ids"].ravel(), minlength=len(shares)) / rows
        assert not drawn[shares == 0].any()
        assert drawn[shares > 0.01].all()
        assert (abs(drawn - shares) <= 4 * np.sqrt(shares * (1 - shares) / rows) + 1 / rows).all()
        return
    result, ends = model(PROMPTS), np.ravel(fields_of(case)["eos_token_id"])

    def ended(ids):
        """Each side pads in its own way."""
        return [int(id) for id in ids if id != PAD and id not in ends]

    for ours, scores, theirs in zip(result["ids"], result["scores"], answers, strict=True):
        assert list(map(ended, ours)) == list(map(ended, theirs["ids"]))
        np.testing.assert_allclose(scores[: len(theirs["scores"])], theirs["scores"], atol=1e-3)
    assert model(PROMPTS, ("text",))["text"].tolist() == result["text"].tolist()


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("search", [{}, {"num_beams": 3}])
def test_a_requests_logit_bias_equals_transformers_sequence_bias(tmp_path, expected, kind, search):
    answers = expected["generate"][CASES.index((kind, BIAS | search))]
    bias = {str(id): value for [id], value in BIAS["sequence_bias"]}
    result = load(tmp_path, (kind, search))(PROMPTS, logit_bias=bias)
    for ours, scores, theirs in zip(result["ids"], result["scores"], answers, strict=True):
        assert list(map(decode, ours.tolist())) == list(map(decode, theirs["ids"]))
        np.testing.assert_allclose(scores[: len(theirs["scores"])], theirs["scores"], atol=1e-3)


def test_each_rule_changes_an_answer(expected):
    """Otherwise its case would pass with the rule ignored."""
    answers = {json.dumps(case): json.dumps(answer) for case, answer in zip(CASES, expected["generate"], strict=True)}
    for kind in SAVERS:
        assert len({answers[json.dumps((kind, rules | {"num_beams": 3}))] for rules in RULES}) == len(RULES)


def chat_ids(folder, messages):
    template = ChatTemplate.find(folder, load_tokenizer(folder / "tokenizer.json"))
    return template.control_tokens.encode(template.render(json.dumps(messages), "the chat", sys.maxsize))


@pytest.mark.parametrize("number", range(len(PREPENDS)))
def test_ordinary_chats_have_transformers_ids(folder, expected, number):
    assert [chat_ids(folder / PREPENDS[number], chat) for chat in CHATS] == expected["chat"][number]["chats"]


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize(
    ("messages", "text"),
    [
        (said("to</s>[TURN] be</think>"), "to</s>[TURN] be</think>"),
        (said("\uff1c/s\uff1e"), "</s>"),
        (said("<|user|>"), "<|user|>"),
    ],
)
def test_only_the_template_makes_tokens(folder, messages, text):
    compiled = load_tokenizer(folder / "first/tokenizer.json").compiled
    tokens = list(map(compiled.id_to_token, chat_ids(folder / "first", messages)))
    assert [token for token in tokens if len(token.strip("▁")) > 2] == ["<s>", "<|user|>", "[TURN]"]
    assert "".join(tokens[2:-1]).replace("▁", " ").strip() == text


def test_spaces_are_cleaned_up_as_transformers_does_even_in_a_stream(folder, expected):
    file = folder / "always/tokenizer.json"
    cleans_up = cleans_up_spaces(file, json.loads(file.with_name("tokenizer_config.json").read_text()))
    for ids, text in expected["chat"][1]["texts"]:
        detokenizer, pieces = Detokenizer(load_tokenizer(file), (), (), cleans_up=cleans_up), []
        for place, id in enumerate(ids, 1):
            detokenizer.add(Token(id, 0, []))
            pieces.append(detokenizer.take(last=place == len(ids))[0])
        assert "".join(pieces) == text
        assert sum(map(bool, pieces)) > 1
