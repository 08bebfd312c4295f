"""The scheduler, the detokenizer and the cache's arithmetic, with no model."""

import mmap
import queue
import re
import threading

import numpy as np
import pytest

from opserve_protos.errors import DeadlineExceeded, Internal
from opserve_server.base.errors import DeviceLost, StartupError
from opserve_server.base.machine import free_memory
from opserve_server.base.memory import resident_bytes
from opserve_server.base.op_metrics import Recorder as MetricsRecorder
from opserve_server.generation.cache_size import size_cache
from opserve_server.generation.detokenizer import Detokenizer
from opserve_server.generation.huge_pages import use_huge_pages
from opserve_server.generation.kv_cache import BoundSession
from opserve_server.generation.logits_rules import Rules
from opserve_server.generation.metrics import Metrics
from opserve_server.generation.scheduler import Job, Scheduler
from opserve_server.generation.search import Sampler, Token
from opserve_server.generation.settings import Plan
from opserve_server.runtime.session import Placement, open_plain
from opserve_server.tokenization.tokenizer import load_tokenizer
from tests.support.generators import write_json
from tests.support.models import build, save

GIB, POISON = 2**30, -1


class Recorder:
    """A ModelRunner whose "logits" are what a slot holds. It waits to be let go, so that jobs can queue first."""

    # It reads a prompt whole, as an encoder does.
    chunk = 100

    def __init__(self):
        self.slots, self.calls, self.going = {}, [], threading.Event()

    def prefill(self, slot, tokens, start):
        assert self.going.wait(60)
        if POISON in tokens:
            raise MemoryError
        self.calls.append(f"read {len(tokens)}")
        self.slots[slot] = [*self.slots.get(slot, [])[:start], *tokens]
        return self.slots[slot]

    def step(self, tokens, lengths):
        if POISON in tokens:
            raise Internal("the device failed")
        self.calls.append(f"step {len(tokens)}")
        for slot, (token, length) in enumerate(zip(tokens, lengths, strict=True)):
            self.slots[slot] = [*self.slots[slot][:length], token]
        return self.slots

    def move(self, source, target, length):
        self.slots[target] = self.slots[source][:length]


class Sharer(Recorder):
    """A DecoderRunner."""

    chunk, precise, verifies, differs_alone = 4, True, True, False
    vocabulary = token_bytes = reserve = close = ...

    def verify(self, slot, tokens, start):
        whole = self.prefill(slot, tokens, start)
        return [whole[: start + 1 + place] for place in range(len(tokens))]

    def copy(self, source, target, start, stop):
        self.calls.append(f"copy {stop - start}")
        self.slots[target] = self.slots.get(target, [])[:start] + self.slots[source][start:stop]

    def swap(self, first, second, start, stop):
        one, other = self.slots[first], self.slots[second]
        self.slots[first], self.slots[second] = one[:start] + other[start:stop], other[:start] + one[start:stop]

    def holds(self, slot):
        return slot in self.slots


class Forking:
    """A Row that forks at random, and checks that each slot holds the sequence that it should."""

    def __init__(self, prompt, steps, beams=1, ended=None):
        self.prompt, self._steps, self._beams, self._ended = prompt, steps, beams, [] if ended is None else ended
        self._expected, self._random = [prompt], np.random.default_rng(steps)

    def advance(self, logits):
        assert list(logits) == self._expected
        self._steps -= 1
        count = self._random.integers(1, self._beams + 1) if self._steps else 0
        children = self._random.integers((len(logits), 2), size=(count, 2)).tolist()
        self._expected = [[*self._expected[parent], token] for parent, token in children]
        self._ended += [] if children else [self.prompt[0]]
        return children

    def guess(self):
        return [0, 1, 1][: self._steps % 4]


@pytest.fixture
def run():
    """Runs jobs, each a list of rows with any more of Job's fields. Gives how each ended, and the runner's calls."""

    def run(*jobs, rows=4, slots=4, kind=Recorder, metrics=None):
        runner, ends = kind(), [queue.SimpleQueue() for _ in jobs]
        scheduler = Scheduler(runner, rows, slots, None, Metrics((metrics or MetricsRecorder()).of("generate"), 99))
        for (job_rows, *more), end in zip(jobs, ends, strict=True):
            fields = {"beams": 1, "abandoned": lambda: False, **(more[0] if more else {})}
            scheduler.submit(Job(iter(job_rows), on_end=end.put, **fields))
        runner.going.set()
        outcomes = [end.get(timeout=60) for end in ends]
        scheduler.close(60)
        return outcomes, runner.calls

    return run


def test_every_sequence_keeps_its_own_cache_as_rows_fork_join_and_leave(run):
    ended = []
    jobs = [
        ([Forking([n] * (1 + n % 9), 1 + (n + row) % 13, 1 + n % 4, ended) for row in range(3)], {"beams": 1 + n % 4})
        for n in range(40)
    ]
    outcomes, calls = run(*jobs, rows=5, slots=7)
    assert outcomes == [None] * 40
    assert sorted(ended) == sorted([*range(40)] * 3)
    assert max(int(call[5:]) for call in calls if call.startswith("step")) in (6, 7)


@pytest.mark.parametrize(("rows", "slots"), [(1, 4), (2, 4), (5, 7), (8, 16)])
@pytest.mark.parametrize("precise", [True, False])
def test_sequences_that_begin_alike_still_keep_their_own_caches(run, monkeypatch, rows, slots, precise):
    monkeypatch.setattr(Sharer, "precise", precise)
    random, jobs = np.random.default_rng(0), []
    for _ in range(300):
        prompt = [int(part) for part in random.integers(2, size=6) for _ in range(9)][: random.integers(1, 55)]
        beams = int(random.choice([1, 1, 2, 4]))
        fields = {"beams": beams, "scope": random.integers(8) == 0, "hits": []}
        jobs.append(([Forking(prompt, int(random.integers(1, 40)), beams)], fields))
    outcomes, _ = run(*jobs, rows=rows, slots=slots, kind=Sharer)
    assert outcomes == [None] * 300
    assert {0, 16, 32} <= {fields["hits"][0] for _, fields in jobs}


def test_beams_copy_their_prompt_only_once(run):
    _, calls = run(([Forking([7] * 100, 40, 4)], {"beams": 4}), kind=Sharer)
    copies = [int(call[5:]) for call in calls if call.startswith("copy")]
    assert sum(size >= 100 for size in copies) == 3 < len(copies)


def test_a_finished_sequence_outlives_the_move_of_another_into_its_slot(run):
    hits = []
    jobs = [([Forking([1] * 40, 12)],), ([Forking([2] * 20, 60)],), ([Forking([3] * 9, 9)], {"beams": 2})]
    run(*jobs, ([Forking([1] * 40, 1)], {"hits": hits}), rows=2, slots=3, kind=Sharer)
    assert hits == [32]


def test_the_metrics_count_rows_and_not_beams_or_guesses(run):
    metrics = MetricsRecorder()
    run(([Forking([1] * 20, 7)],), ([Forking([1] * 30, 5, 3)], {"beams": 3}), rows=1, kind=Sharer, metrics=metrics)
    values = iter(metrics.values)
    found = {metric.name: [next(values) for _ in range(metric.width)] for metric in metrics.declared}
    # A histogram's last value is its sum.
    assert {name: sum(own[:-1] or own) for name, own in found.items()} == {
        "prompt_tokens": 50,
        "cached_prompt_tokens": 16,
        "generated_tokens": 12,
        "time_to_first_token_seconds": 2,
        "time_between_tokens_seconds": 10,
        "cache_used_tokens": 0,
        "cache_capacity_tokens": 99,
    }


def test_a_copy_that_fails_ends_its_job(run, monkeypatch):
    monkeypatch.setattr(Sharer, "copy", lambda *_: 1 / 0)
    outcomes, _ = run(([Forking([1] * 60, 1)],), ([Forking([1] * 20, 1)],), ([Forking([2], 1)],), kind=Sharer)
    assert [type(outcome) for outcome in outcomes] == [type(None), ZeroDivisionError, type(None)]


def test_a_long_prompt_is_read_in_chunks_between_the_steps_of_others(run, monkeypatch):
    monkeypatch.setattr(Sharer, "verifies", False)
    _, calls = run(([Forking([1] * 4, 9)],), ([Forking([2] * 10, 2)],), kind=Sharer)
    assert calls[2:9] == ["read 4", "step 1", "read 4", "step 1", "read 2", "step 2", "step 1"]


def test_a_request_with_many_rows_takes_turns_with_a_later_one(run):
    ended = []
    run(([Forking([1], 3, ended=ended) for _ in range(20)],), ([Forking([2], 3, ended=ended)],), rows=1)
    assert ended.index(2) <= 2


def test_a_caller_that_leaves_frees_its_slot(run):
    turns = iter(range(10**9))
    outcomes, _ = run(([Forking([1], 10**9)], {"abandoned": lambda: next(turns) > 5}), ([Forking([2], 3)],), rows=1)
    assert [type(outcome) for outcome in outcomes] == [DeadlineExceeded, type(None)]


def test_a_failure_ends_only_the_jobs_in_that_call(run):
    poisoned, broken = Forking([3], 9), Forking([4], 9)
    poisoned.advance, broken.advance = lambda logits: [(0, POISON)], lambda logits: 1 / 0
    outcomes, _ = run(([Forking([1], 9)],), ([Forking([POISON], 9)],), ([broken, broken],))
    assert [type(outcome) for outcome in outcomes] == [type(None), MemoryError, ZeroDivisionError]
    outcomes, _ = run(([poisoned],), ([Forking([1], 9)],), rows=1)
    assert [type(outcome) for outcome in outcomes] == [Internal, type(None)]


def test_a_lost_device_reaches_each_job_as_it_is(run, monkeypatch):
    def step(*_):
        raise DeviceLost

    monkeypatch.setattr(Recorder, "step", step)
    outcomes, _ = run(([Forking([1], 9)],), ([Forking([2], 9)],), rows=1)
    assert [type(outcome) for outcome in outcomes] == [DeviceLost] * 2


def sampler(**settings):
    plan = Plan(**settings)
    return Sampler(plan, Rules(plan, [1], None, (), 1, bytes), 0)


@pytest.mark.parametrize("size", [10, 512, 5000])
def test_the_likeliest_tokens_are_found_in_a_vocabulary_of_any_size(size):
    for seed in range(10):
        logits = (np.random.default_rng(seed).standard_normal(size) * 30).round().astype(np.float32)
        token = sampler(logprobs=20).draw(logits)
        assert [id for id, _ in token.top] == np.argsort(-logits, kind="stable")[:20].tolist()
        assert token.logprob == pytest.approx(logits.max() - np.logaddexp.reduce(logits.astype(float)), abs=1e-5)
    logits[3] = np.nan
    with pytest.raises(Internal, match="logit of nan"):
        sampler().draw(logits)


@pytest.mark.parametrize(
    ("context", "stops", "pieces"),
    [
        ([], [], ["to", "", " be", "", "é", " to"]),
        ([1], [], [" to", "", " be", "", "é", " to"]),
        ([], ["beer", "o!"], ["t", "", "o ", "", "beé", " to"]),
        ([], ["eé"], ["to", "", " b", "", ""]),
    ],
)
def test_text_is_given_as_soon_as_it_is_certain(tmp_path, context, stops, pieces):
    tokens = ["<s>", "▁to", "▁be", "<0xC3>", "<0xA9>"]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    document = {
        "added_tokens": [{"id": 0, "content": "<s>", "special": True, **flags}],
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens)}, "merges": []},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    write_json(tmp_path, tokenizer=document)
    tokenizer = load_tokenizer(tmp_path / "tokenizer.json")
    detokenizer, given = Detokenizer(tokenizer, stops, context), []
    for place, id in enumerate([1, 0, 2, 3, 4, 1][: len(pieces)], 1):
        detokenizer.add(Token(id, 0, []))
        given.append(detokenizer.take(last=place == len(pieces))[0])
    assert given == pieces
    assert detokenizer.stopped == (len(pieces) == 5)
    assert [tokenizer.bytes_of(id) for id in (2, 3)] == [b" be", b"\xc3"]


def test_a_binding_keeps_no_logits_between_steps(tmp_path):
    """There is one for each number of rows, so what they kept would grow with the square of the slots."""
    save(build("(float[N] x) => (float[N] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    session = open_plain(tmp_path / "model.onnx", Placement("cpu", 1, None, tmp_path))
    bound = BoundSession(session, ["y"])
    results = [bound.run({"x": np.full(size, n, np.float32)}, 0, 1)["y"] for n, size in enumerate((2, 2, 1))]
    assert [result.tolist() for result in results] == [[0, 0], [-1, -1], [-2]]
    assert not bound._binding(0, 1).get_outputs()[0].has_value()


def test_huge_pages_take_no_memory_that_was_not_in_use():
    sparse = mmap.mmap(-1, 2**28, flags=mmap.MAP_PRIVATE)
    sparse.madvise(mmap.MADV_NOHUGEPAGE)
    sparse[:: 2**20] = b"x" * 2**8
    sparse.madvise(mmap.MADV_HUGEPAGE)
    before = resident_bytes()
    use_huge_pages()
    assert resident_bytes() - before < 2**27


def sized(sequences, length, free_bytes, beams=1, default_bytes=None):
    free = (free_bytes, "the cgroup")
    return size_cache(
        sequences, length, beams=beams, longest=8192, token_bytes=46080, free=free, default_bytes=default_bytes
    )


@pytest.mark.parametrize("beams", [1, 4, 64])
@pytest.mark.parametrize("free_bytes", [2**24, 2**27, GIB, 24 * GIB, 1000 * GIB])
def test_defaults_always_fit(free_bytes, beams):
    size = sized(None, None, free_bytes, beams)
    assert 0 < size.sequences * beams * size.length * 46080 < free_bytes
    assert 2 <= size.length <= 8192


def test_a_default_cache_does_not_grow_with_the_machine():
    [size] = {sized(None, None, free_bytes, default_bytes=2 * GIB) for free_bytes in (12 * GIB, 1000 * GIB)}
    assert (size.sequences, GIB < size.bytes <= 2 * GIB) == (8, True)


def test_the_flag_that_is_left_out_makes_room_for_the_other():
    assert 256 <= sized(256, None, 8 * GIB).length < 8 * GIB // (256 * 46080)
    assert sized(None, 8192, GIB).sequences == 1
    assert (sized(None, None, 1000 * GIB).sequences, sized(None, None, 1000 * GIB).length) == (32, 8192)


@pytest.mark.parametrize(("free_bytes", "cures"), [(24 * GIB, 2), (GIB, 1), (2**24, 1)])
def test_a_refusal_gives_both_sizes_and_values_that_fit(free_bytes, cures):
    with pytest.raises(StartupError, match=r"needs 368640 MiB = 256 sequences .* the cgroup has \d+ MiB") as refusal:
        sized(256, 32768, free_bytes)
    advice = str(refusal.value).partition("It would fit with ")[2].split(", or with ")
    assert len(advice) == cures
    for cure in advice:
        flags = {"seqs": 256, "len": 32768} | {flag: int(n) for flag, n in re.findall(r"(seqs|len) (\d+)", cure)}
        assert free_bytes * 0.7 < sized(flags["seqs"], flags["len"], free_bytes).bytes < free_bytes


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a/memory.max": "max", "a/memory.current": "5"}, (4096, "the machine")),
        ({"memory.max": "900", "memory.current": "500", "memory.stat": "inactive_file 30"}, (430, "the cgroup")),
        ({"memory/b/memory.limit_in_bytes": "700", "memory/b/memory.usage_in_bytes": "100"}, (600, "the cgroup")),
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(tmp_path, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    contents |= {"proc/self/cgroup": "0::/a\n3:memory:/b", "proc/meminfo": "MemFree: 1 kB\nMemAvailable: 4 kB"}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == expected
