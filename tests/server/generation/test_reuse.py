"""The prefix cache and prompt lookup, which save runs and change no token."""

import json

import numpy as np
import onnx
import pytest

from opserve_server.generation.decoder import Decoder
from opserve_server.generation.prompt_lookup import PromptLookup
from tests.support.generating import Model
from tests.support.generators import encode, save_decoder
from tests.support.searches import beam_search, greedy, unpadded
from tests.support.steppers import stepper_for

FETCH = ("ids", "scores", "cached_tokens")
SYSTEM = "You answer briefly, and in plain words, whatever is asked. "


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path, lambda folder: save_decoder(folder, end_bias=-100), max_num_seqs=3)


@pytest.fixture
def checks(monkeypatch):
    """The tokens of each run that checked a guess."""
    seen, verify = [], Decoder.verify
    monkeypatch.setattr(Decoder, "verify", lambda self, *call: seen.append(call[1]) or verify(self, *call))
    return seen


def hits(model, *prompts, **parameters):
    """Each answer is checked against the twin's, which has no cache."""
    prompts = [encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
    result = model({"input_ids": prompts}, FETCH, max_tokens=20, **parameters)
    assert result["ids"][:, 0].tolist() == [greedy(model.twin, prompt, 20) for prompt in prompts]
    return result["cached_tokens"].tolist()


def save_quantised(folder):
    """Its first projection rounds its input to 8 bits, a row at a time, as those of an int4 export do."""
    save_decoder(folder, end_bias=-100)
    model, random = onnx.load(folder / "model.onnx"), np.random.default_rng(0)
    [node] = [node for node in model.graph.node if "qkv0" in node.input]
    sizes = {"K": 64, "N": 128, "bits": 4, "block_size": 32, "accuracy_level": 4}
    inputs = [node.input[0], "bits", "scales"]
    node.CopyFrom(onnx.helper.make_node("MatMulNBits", inputs, node.output, domain="com.microsoft", **sizes))
    weights = {"bits": random.integers(256, size=(128, 2, 16), dtype=np.uint8), "scales": np.full(256, 0.03, "f")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, folder / "model.onnx")


def test_a_prompt_reuses_whole_blocks_of_live_and_finished_sequences(model):
    assert hits(model, SYSTEM + "a", SYSTEM + "b", SYSTEM[:20] + "c" * 40) == [0, 48, 16]
    assert hits(model, SYSTEM + "d") == [48]
    assert hits(model, SYSTEM[:32]) == [16]
    assert hits(model, SYSTEM[:15] + "?" * 40) == [0]


def test_a_chats_next_turn_reuses_the_answer_too(model):
    hits(model, SYSTEM)
    answer = greedy(model.twin, encode(SYSTEM), 20)
    assert hits(model, [*encode(SYSTEM), *answer, *encode("And then?")]) == [64]


def test_a_sequence_that_takes_a_finished_ones_slot_spoils_neither(tmp_path):
    twin, first, second = save_decoder(tmp_path), encode(SYSTEM + "one"), encode(SYSTEM + "and another")
    runner = stepper_for(tmp_path)
    for slot, prompt in enumerate((first, second)):
        runner.prefill(slot, prompt, 0)
    runner.swap(0, 1, len(SYSTEM), len(second))
    logits = runner.step([5, 6], [len(second), len(first)])
    np.testing.assert_allclose(logits, [twin(second, [5]), twin(first, [6])], atol=1e-4)


def test_the_slot_that_was_used_longest_ago_is_given_up(model):
    found = [hits(model, letter * 40)[0] for letter in "abcadab"]
    assert found == [0, 0, 0, 32, 0, 32, 0]


def test_beams_reuse_a_prefix_and_leave_one(model):
    hits(model, SYSTEM)
    for text in (SYSTEM + "a", SYSTEM + "b"):
        result = model([text], FETCH, beam_size=3, max_tokens=8)
        assert result["cached_tokens"].tolist() == [48]
        assert list(map(unpadded, result["ids"][0])) == [ids for _, ids in beam_search(model.twin, encode(text), 8, 3)]
    assert hits(model, SYSTEM + "c") == [48]


def test_a_salt_keeps_callers_apart_and_a_request_can_stay_out(model):
    private = {"prefix_cache": False}
    calls = [private, private, {}, private, {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    assert [hits(model, SYSTEM, **call)[0] for call in calls] == [0, 0, 0, 0, 0, 48, 0]


@pytest.mark.parametrize("length", [49, 65, 97])
def test_a_quantised_model_reuses_only_what_gives_the_very_same_numbers(tmp_path, checks, length):
    model, prompt = Model(tmp_path, save_quantised, max_num_seqs=2), encode(SYSTEM * 2)[:length]
    answer = model({"input_ids": [prompt]}, max_tokens=40)["ids"][0, 0].tolist()
    for ids, cached in ((prompt, (length - 2) // 16 * 16), (prompt + answer, length // 16 * 16)):
        warm, cold = (model({"input_ids": [ids]}, FETCH, max_tokens=9, prefix_cache=on) for on in (True, False))
        assert (warm["cached_tokens"][0], cold["cached_tokens"][0]) == (cached, 0)
        assert (warm["ids"].tolist(), warm["scores"].tolist()) == (cold["ids"].tolist(), cold["scores"].tolist())
    assert not checks


def test_a_quantised_models_padding_row_spoils_no_other_slot(tmp_path):
    model, texts = Model(tmp_path, save_quantised, max_num_seqs=2), [SYSTEM, SYSTEM[::-1]]
    together = model(texts, FETCH, max_tokens=20, prefix_cache=False)
    for cached in (0, 48):
        for row, text in enumerate(texts):
            alone = model([text], FETCH, max_tokens=20)
            assert alone["cached_tokens"].tolist() == [cached]
            assert alone["scores"][0].tolist() == together["scores"][row].tolist()


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.3, "seed": 1}, {"repetition_penalty": 1.1, "stop": "zz"}])
def test_guesses_change_no_answer_up_to_the_caches_last_position(model, checks, settings):
    checks.clear()
    plain = model([SYSTEM], logprobs=0, prompt_lookup=False, **settings)
    assert not checks
    guessed = model([SYSTEM], logprobs=0, **settings)
    assert checks
    assert guessed["ids"].tolist() == plain["ids"].tolist()
    logprobs = [[entry["logprob"] for entry in json.loads(result["logprobs"][0])] for result in (guessed, plain)]
    np.testing.assert_allclose(*logprobs, atol=1e-4)


def test_an_answer_that_repeats_itself_takes_few_runs(tmp_path, checks):
    model = Model(tmp_path, lambda folder: save_decoder(folder, says=["to", " be", " or"]))
    result = model(["x"], ignore_eos=True)
    assert (result["text"][0], result["completion_tokens"][0]) == ("to be or" * 64, 255)
    assert sum(map(len, checks)) > 240 > 8 * len(checks)


def test_a_graph_that_keeps_to_its_last_position_is_not_asked_for_others(tmp_path):
    save_decoder(tmp_path / "plain")
    save_decoder(tmp_path / "other")
    model = onnx.load(file := tmp_path / "other/model.onnx")
    place = next(place for place, node in enumerate(model.graph.node) if "final" in node.output)
    model.graph.node[place].input[1] = "hidden_end"
    model.graph.node.insert(place, onnx.helper.make_node("Identity", ["end"], ["hidden_end"]))
    onnx.save(model, file)
    assert [stepper_for(tmp_path / name).verifies for name in ("plain", "other")] == [True, False]


def test_a_model_whose_files_are_links_as_in_the_hubs_cache_loads(tmp_path):
    save_decoder(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(str(number))))
    assert stepper_for(snapshot).verifies


def test_lookup_follows_the_longest_match():
    assert PromptLookup([1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 1, 2]).guess([3], 9) == [4, 5, 6]
    assert PromptLookup([1, 2, 3, 4, 5, 6, 9]).guess([3], 9) == []


def test_lookup_backs_off_where_its_guesses_are_wrong():
    output, lookup, guesses = [], PromptLookup([0, 0, 1, 0, 1, 1, 0, 0]), 0
    for _ in range(300):
        output.append(1 - guess[0] if output and (guess := lookup.guess(output, 9)) else len(output) % 2)
        guesses += len(output) > 1 and bool(guess)
    assert 5 < guesses < 20
