"""Decoders on real MPI ranks. Every server runs in a network namespace with no route out."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil
import pytest

from opserve_client import Client, DeadlineExceeded, Internal, Unavailable
from tests.support import generators
from tests.support.namespaces import loopback_namespace
from tests.support.servers import FREE_PORTS, ROOT, Server, wait_until

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

SMOLLM2 = ROOT / ".exports/smollm2"
# "The capital of France is", "Once upon a time", and one that is read in two chunks.
PROMPTS = [[504, 3575, 282, 4649, 314], [6403, 1980, 253, 655], [504, 2644, 2643, 335, 260, 1171, 30] * 10]
# They differ, so that sequences leave the batch and others move into their slots.
LENGTHS = [6, 16, 11]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def namespace():
    with loopback_namespace() as namespace:
        yield namespace


@pytest.fixture(scope="module")
def sharded(namespace):
    @contextlib.contextmanager
    def start(model, size, *flags, minor="3.11", env=None):
        command = namespace.command(ROOT / f".tools/extras-{minor}/bin/opserve", "serve", *FREE_PORTS, "--no-proxy")
        server = Server("--model", model, "--tensor-parallel-size", size, *flags, command=command, env=env)
        try:
            yield server
        finally:
            server.stop()

    return start


@pytest.fixture(scope="module")
def unsharded_tokens():
    return greedy_tokens(SMOLLM2, PROMPTS, LENGTHS)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its folder, and what it makes of the prompt [5, 6, 7]."""
    folder, tokens = tmp_path_factory.mktemp("tiny"), []
    twin = generators.save_decoder(folder, length=20_000)
    while len(tokens) < 8:
        tokens.append(int(twin([5, 6, 7], tokens).argmax()))
    return folder, tokens


def greedy_tokens(folder, prompts, lengths):
    """From the runtime alone, on the whole model."""
    session = ort.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    pasts = [port.name for port in session.get_inputs() if port.name.startswith("past")]
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
    answers = []
    for prompt, length in zip(prompts, lengths, strict=True):
        tokens, cache = [], [np.zeros((1, 3, 0, 64), np.float32)] * len(pasts)
        while len(tokens) < length:
            mask = np.ones((1, len(prompt) + len(tokens)), np.int64)
            feed = {"input_ids": np.array([tokens[-1:] or prompt]), "attention_mask": mask}
            logits, *cache = session.run(wanted, feed | dict(zip(pasts, cache, strict=True)))
            tokens.append(int(logits[0, -1].argmax()))
        answers.append(tokens)
    return answers


def ranks_of(server):
    ranks = {}
    for child in server.children("sharding.rank"):
        with contextlib.suppress(psutil.Error, KeyError):
            ranks[child.environ()["PMI_RANK"]] = child
    return [ranks[number] for number in sorted(ranks)]


def have_ended(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def generate(address, prompt, length):
    with Client(address) as client:
        parameters = GREEDY | {"max_tokens": length}
        return client.predict({"input_ids": prompt}, "ids", parameters=parameters)["ids"].ravel().tolist()


def generate_in_turn(address, prompts):
    """For each prompt, its next four tokens, and whether any of it came from the cache."""
    with Client(address) as client:
        parameters = GREEDY | {"max_tokens": 4}
        replies = [
            client.predict({"input_ids": ids}, ["ids", "cached_tokens"], parameters=parameters) for ids in prompts
        ]
        return [(reply["ids"].ravel().tolist(), bool(reply["cached_tokens"].item())) for reply in replies]


def stream_together(address):
    """The parts that each of several callers gets."""
    with Client(address) as client, ThreadPoolExecutor(len(PROMPTS)) as callers:

        def parts(prompt, length):
            stream = client.stream({"input_ids": prompt}, "ids", parameters=GREEDY | {"max_tokens": length})
            return [part["ids"].ravel().tolist() for part in stream]

        return list(callers.map(parts, PROMPTS, LENGTHS))


def kill_during_streams(address, pid):
    """The error that each of two callers gets."""
    with Client(address) as client:
        endless = GREEDY | {"max_tokens": 19_000}
        streams = [client.stream({"input_ids": [id]}, "ids", parameters=endless) for id in (5, 6)]
        for stream in streams:
            next(stream)
        psutil.Process(pid).kill()
        messages = []
        for stream in streams:
            with pytest.raises(Internal) as failure:
                list(stream)
            messages.append(failure.value.message)
        return messages


@pytest.mark.parametrize("minor", ["3.11", pytest.param("3.12", marks=pytest.mark.release)])
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.release)])
def test_callers_who_stream_together_get_the_unsharded_models_tokens(sharded, namespace, unsharded_tokens, size, minor):
    with sharded(SMOLLM2, size, minor=minor) as server:
        streams = namespace.call(stream_together, server.ready(500).grpc)
        assert len(ranks_of(server)) == size
        # Alone, a prompt that repeats itself has its next tokens guessed, and checked in one run.
        assert namespace.call(generate, server.grpc, PROMPTS[2], LENGTHS[2]) == unsharded_tokens[2]
    assert [[token for part in parts for token in part] for parts in streams] == unsharded_tokens
    assert all(len(parts) > 1 for parts in streams)


@pytest.mark.parametrize("minor", ["3.11", pytest.param("3.12", marks=pytest.mark.release)])
def test_four_ranks_are_refused(sharded, minor):
    with sharded(SMOLLM2, 4, minor=minor) as server:
        message = server.failure()
    assert "9 attention heads and 3 key-value heads" in message
    assert "the sizes that would work are 1 to 3" in message


@pytest.mark.release
def test_a_quantised_export_is_sharded_too(sharded, namespace):
    """Its runs round to 8 bits, which can swap two close tokens, so the prompt is one that leaves no doubt."""
    folder, repetitive = ROOT / ".exports/smollm2-int4", PROMPTS[2]
    [expected] = greedy_tokens(folder, [repetitive], [7])
    with sharded(folder, 2) as server:
        assert namespace.call(generate, server.ready(500).grpc, repetitive, 7) == expected


def test_a_dead_rank_fails_its_callers_with_the_cause_and_the_group_comes_back(sharded, namespace, tiny):
    folder, tokens = tiny
    with sharded(folder, 2, "--timeout-s", 200) as server:
        ranks, [worker] = ranks_of(server.ready()), server.workers()
        errors = namespace.call(kill_during_streams, server.grpc, ranks[1].pid)
        cause = "rank 1 of 2 was killed by SIGKILL"
        assert errors == [f"the generation was lost, because {cause}; send the request again"] * 2
        assert namespace.call(generate, server.grpc, [5, 6, 7], 8) == tokens
        assert have_ended(ranks)

        # With no caller to notice, and the worker capped as `memory_limit` caps it.
        uncapped = worker.rlimit(psutil.RLIMIT_DATA)
        worker.rlimit(psutil.RLIMIT_DATA, (2**36, uncapped[1]))
        ranks_of(server)[0].terminate()
        wait_until(lambda: server.log.count("the ranks are back") == 2)
        assert "rank 0 of 2 was killed by SIGTERM" in server.log
        assert [rank.rlimit(psutil.RLIMIT_DATA) for rank in ranks_of(server)] == [uncapped] * 2
        assert namespace.call(generate, server.grpc, [5, 6, 7], 8) == tokens
        assert server.workers() == [worker]


@pytest.mark.release
def test_ranks_reuse_a_prefix_until_their_cache_is_lost(sharded, namespace, tmp_path):
    twin = generators.save_decoder(tmp_path, length=256)
    first, second = np.random.default_rng(0).integers(5, 50, (2, 70)).tolist()

    def continuation(prompt):
        tokens = []
        while len(tokens) < 4:
            tokens.append(int(twin(prompt, tokens).argmax()))
        return tokens

    with sharded(tmp_path, 2) as server:
        # The second takes the slot of the first, which is swapped out of its way.
        answers = namespace.call(generate_in_turn, server.ready().grpc, [first, second, first, second])
        assert answers == [(continuation(prompt), hit) for hit in (False, True) for prompt in (first, second)]
        ranks_of(server)[0].kill()
        wait_until(lambda: "the ranks are back" in server.log)
        answers = namespace.call(generate_in_turn, server.grpc, [first, second, first])
        assert answers == [(continuation(ids), hit) for ids, hit in [(first, False), (second, False), (first, True)]]


def test_ranks_sleep_when_idle_listen_nowhere_and_leave_nothing_behind(sharded, namespace, tiny):
    folder, tokens = tiny
    crowded = {f"SERVICE_{number}_PORT": "80" for number in range(500)}
    with sharded(folder, 2, "--thread", 4, env=crowded) as server:
        assert namespace.call(generate, server.ready().grpc, [5, 6, 7], 8) == tokens
        [worker] = server.workers()
        family = worker.children(recursive=True)

        def used_no_time():
            before = [process.cpu_times() for process in family]
            time.sleep(0.5)
            return before == [process.cpu_times() for process in family]

        wait_until(used_no_time, 20)
        with namespace.entered():
            listening = Path("/proc/thread-self/net/tcp").read_text() + Path("/proc/thread-self/net/tcp6").read_text()
        ports = {int(line.split()[1][-4:], 16) for line in listening.splitlines() if line.split()[3] == "0A"}
        assert ports == {int(server.grpc.rpartition(":")[2])}
        shared = [area.path for area in ranks_of(server)[0].memory_maps() if area.path.startswith("/dev/shm/")]
        assert shared
        assert not any(Path(path).exists() for path in shared)

        # A stopped rank cannot see for itself that its worker has gone.
        ranks_of(server)[0].suspend()
        worker.kill()
        wait_until(lambda: have_ended(family))


@pytest.mark.release
def test_a_slow_restart_is_a_503_and_a_failed_one_replaces_the_worker(sharded, namespace, tiny):
    folder, tokens = tiny
    with sharded(folder, 2, "--timeout-s", 6) as server:
        old, [worker] = ranks_of(server.ready()), server.workers()
        old[0].kill()
        [loading, *_] = wait_until(lambda: [rank for rank in ranks_of(server) if rank not in old])
        loading.suspend()
        with pytest.raises(Unavailable, match="being restarted, because rank 0 of 2 was killed by SIGKILL"):
            namespace.call(generate, server.grpc, [5, 6, 7], 8)
        loading.kill()
        wait_until(lambda: have_ended([worker]))
        assert namespace.call(generate, server.grpc, [5, 6, 7], 8) == tokens


@pytest.mark.release
def test_a_rank_that_hangs_is_a_timeout_and_its_worker_is_replaced(sharded, namespace, tiny):
    folder, tokens = tiny
    with sharded(folder, 2, "--timeout-s", 3) as server:
        ranks = ranks_of(server.ready())
        ranks[1].suspend()
        with pytest.raises(DeadlineExceeded, match="timeout_s"):
            namespace.call(generate, server.grpc, [5, 6, 7], 8)
        wait_until(lambda: have_ended(ranks))
        assert namespace.call(generate, server.grpc, [5, 6, 7], 8) == tokens


def test_the_memory_limit_counts_the_ranks(sharded, tiny):
    """The worker's own part would fit, and so would each rank."""
    with sharded(tiny[0], 2, "--memory-limit", 64 * 2**20) as server:
        assert "memory_limit" in server.failure()
