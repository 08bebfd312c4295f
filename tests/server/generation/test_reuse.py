"""The prefix cache and prompt lookup, which save runs and change no token."""

import contextvars
import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from opserve_protos.callers import CALLER, UNKNOWN_TEAM, Caller
from opserve_server.generation.decoder import Decoder
from opserve_server.generation.prompt_lookup import PromptLookup
from opserve_server.generation.sharding import decoder as sharding
from opserve_server.generation.sharding.protocol import Load
from opserve_server.generation.sharding.shard import Shard
from tests.support.generating import Model
from tests.support.generators import LAYERS, encode, save_decoder
from tests.support.searches import beam_search, greedy, unpadded
from tests.support.steppers import stepper_for

FETCH = ("ids", "scores", "cached_tokens")
pytestmark = pytest.mark.slow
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


def save_dequantising(folder):
    """The builder's other form of int4, which the runtime fuses into the node of `save_quantised`."""
    save_decoder(folder, end_bias=-100)
    model, random = onnx.load(folder / "model.onnx"), np.random.default_rng(0)
    next(node for node in model.graph.node if "qkv0" in node.input).input[1] = "restored"
    restore = onnx.helper.make_node("DequantizeLinear", ["bits", "scales"], ["restored"], axis=0, block_size=32)
    model.graph.node.insert(0, restore)
    bits = onnx.helper.make_tensor("bits", onnx.TensorProto.INT4, (64, 128), random.bytes(64 * 64), raw=True)
    model.graph.initializer.extend([bits, onnx.numpy_helper.from_array(np.full((2, 128), 0.03, "f"), "scales")])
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


def test_the_rows_of_a_request_that_stays_out_share_only_with_each_other(model):
    hits(model, SYSTEM)
    assert hits(model, SYSTEM + "a", SYSTEM + "b", prefix_cache=False) == [0, 48]


def test_a_salt_keeps_callers_apart_and_a_request_can_stay_out(model):
    private = {"prefix_cache": False}
    calls = [private, private, {}, private, {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    assert [hits(model, SYSTEM, **call)[0] for call in calls] == [0, 0, 0, 0, 0, 48, 0]


def test_each_team_has_a_cache_of_its_own(model):
    def hit(team):
        CALLER.set(Caller(team))
        return hits(model, SYSTEM)[0]

    teams = ["a", "a", "b", "", UNKNOWN_TEAM, UNKNOWN_TEAM]
    assert [contextvars.copy_context().run(hit, team) for team in teams] == [0, 48, 0, 0, 0, 0]


@pytest.mark.parametrize(("save", "length"), [(save_dequantising, 49), (save_quantised, 65), (save_quantised, 97)])
def test_a_quantised_model_reuses_only_what_gives_the_very_same_numbers(tmp_path, checks, save, length):
    model, prompt = Model(tmp_path, save, max_num_seqs=2), encode(SYSTEM * 2)[:length]
    answer = model({"input_ids": [prompt]}, max_tokens=40)["ids"][0, 0].tolist()
    for ids, cached in ((prompt, (length - 2) // 16 * 16), (prompt + answer, length // 16 * 16)):
        warm, cold = (model({"input_ids": [ids]}, FETCH, max_tokens=9, prefix_cache=on) for on in (True, False))
        assert (warm["cached_tokens"][0], cold["cached_tokens"][0]) == (cached, 0)
        assert (warm["ids"].tolist(), warm["scores"].tolist()) == (cold["ids"].tolist(), cold["scores"].tolist())
    assert not checks
    assert model.local.metadata.precision == "int4"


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


class ThreadGroup:
    """Threads stand in for the ranks, so there is no MPI here."""

    cause = ""

    def __init__(self, launcher, size):
        self._shards, self._terms = [None] * size, [None] * size
        self._barrier, self._ended = threading.Barrier(size, timeout=60), threading.Event()
        self.wait = self._ended.wait

    def end(self, cause):
        self._ended.set()

    def ask(self, message):
        def obey(number):
            if not isinstance(message, Load):
                return self._shards[number].obey(copy.deepcopy(message))
            self._shards[number] = Shard(message, number, lambda array: self._add_up(number, array))
            return {}

        with ThreadPoolExecutor(len(self._shards)) as threads:
            first, *_ = threads.map(obey, range(len(self._shards)))
        return copy.deepcopy(first)

    def _add_up(self, number, array):
        self._terms[number] = array.copy()
        self._barrier.wait()
        array[:] = sum(self._terms)
        self._barrier.wait()


def save_with_a_plain_head(folder):
    """As in a real export, the layers state their outputs' shapes, and nothing after them reads the ids."""
    twin, model = save_decoder(folder, end_bias=-100), onnx.load(folder / "model.onnx")
    [node] = [node for node in model.graph.node if "last_id" in node.output]
    node.CopyFrom(onnx.helper.make_node("Identity", ["one"], node.output))
    for name in (f"y{LAYERS - 1}", f"lowered{LAYERS - 1}"):
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 3))
    onnx.save(model, folder / "model.onnx")
    return twin


def test_shards_reuse_prefixes_and_check_guesses(tmp_path, monkeypatch, checks):
    monkeypatch.setattr(sharding, "Group", ThreadGroup)
    monkeypatch.setattr(sharding, "find_launcher", lambda: None)
    model = Model(tmp_path, save_with_a_plain_head, max_num_seqs=3, tensor_parallel_size=2)
    with model.local:
        assert hits(model, SYSTEM + "a", "b" * 60, SYSTEM + "c") == [0, 0, 48]
        checks.clear()
        guessed = model([SYSTEM], FETCH, max_tokens=100)
        assert checks
        assert guessed["cached_tokens"].tolist() == [48]
        assert guessed["ids"][0, 0].tolist() == greedy(model.twin, encode(SYSTEM), 100)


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
