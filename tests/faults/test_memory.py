"""Memory that can be predicted."""

import re

import numpy as np
import psutil
import pytest

from opserve_client import TooLarge
from tests.support.models import build, house, random, save, save_encoder
from tests.support.servers import FREE_PORTS, wait_until
from tests.support.traffic import Traffic

MB = 10**6
# Holds a matrix of length x length floats, twice.
SQUARE = build(
    """(float[N, L] x) => (float[N, 1, 1] y) {
        column = Unsqueeze(x, two)
        row = Unsqueeze(x, one)
        outer = Mul(column, row)
        curved = Softmax(outer)
        y = ReduceSum(curved, both)
    }""",
    one=[1],
    two=[2],
    both=[1, 2],
)


def square(client, length):
    assert client.predict({"x": np.zeros(length, np.float32)})["y"].item() == pytest.approx(length, rel=0.1)


def resident(*processes):
    return sum(process.memory_info().rss for process in processes)


def test_a_request_past_the_memory_limit_fails_alone(serve, tmp_path):
    server = serve("--model", save(SQUARE, tmp_path / "square.onnx"), "--memory-limit", "100MB", "--thread", 2)
    with server.client() as client, Traffic(lambda seed: square(client, 2300), callers=3):
        for length, where in ((6000, 'in step "infer"'), (15 * MB, "")):
            with pytest.raises(TooLarge, match=f"needs more memory {where}.*memory_limit .* 95 MiB"):
                square(client, length)
        assert "memory_limit" in server.predict("square", {"x": [0] * 6000}).error(413, "TOO_LARGE")


def test_an_allocation_that_no_machine_could_make_is_the_callers_fault(serve, tmp_path):
    model = build("(int64[1] n) => (float[M] y) { y = ConstantOfShape(n) }")
    server = serve("--model", save(model, tmp_path / "fill.onnx"))
    assert "needs more memory" in server.predict("fill", {"n": [10**15]}).error(413)


@pytest.mark.release
def test_memory_levels_off_after_random_lengths_and_one_huge_request(serve, tmp_path):
    server = serve("--no-proxy", "--model", save(SQUARE, tmp_path / "square.onnx"))
    [worker] = server.workers()
    with server.client() as client:
        square(client, 300)
        before = resident(worker)
        for length in [*np.random.default_rng(0).integers(1, 300, 2000), 2800, 7000]:
            square(client, length)
    wait_until(lambda: resident(worker) < before + 15 * MB, timeout_s=20)


@pytest.mark.release
def test_30_reloads_leave_nothing_behind(serve, tmp_path):
    file, scratch = save(house(), tmp_path / "house.onnx"), tmp_path / "scratch"
    scratch.mkdir()
    server = serve("--model", file, "--reload-interval", 0.02, env={"TMPDIR": str(scratch)})
    process, levels = psutil.Process(server.process.pid), []
    for reloads in range(1, 31):
        save(house(seed=reloads), tmp_path / "next.onnx").replace(file)
        wait_until(lambda count=reloads: server.log.count("version 1 is ready") > count)
        if reloads in (3, 30):
            wait_until(lambda: len(server.workers()) == len(list(scratch.glob("*/*/"))) == 1)
            levels.append((resident(process, *server.children()), process.num_fds()))
    (early_bytes, early_files), (late_bytes, late_files) = levels
    assert late_bytes < early_bytes * 1.05
    assert late_files <= early_files + 2


def test_weights_past_the_memory_limit_stop_start_up(launch, tmp_path):
    model = build("(float[N, 4000] x) => (float[N, 4000] y) { y = MatMul(x, w) }", w=random(4000, 4000))
    arguments = ("--model", save(model, tmp_path / "big.onnx"), "--memory-limit", "32MiB")
    message = launch("serve", *FREE_PORTS, "--no-proxy", *arguments).failure()
    assert re.search(r"takes \d+ MiB before any request, and its memory_limit is 32 MiB", message)


def test_nothing_is_allocated_for_enormous_maximums(launch, tmp_path):
    save(build("(float[1000000, 1000000] x) => (float[1000000, 1000000] y) { y = Neg(x) }"), tmp_path / "vast.onnx")
    enormous = ("--max-length", 10**9, "--max-queue-size", 10**9, "--max-queue-bytes", "900GB")
    check = launch("check", "--model", tmp_path / "vast.onnx", *enormous, "--memory-limit", "64MiB")
    assert check.process.wait(60) == 0, check.log


def test_check_describes_each_model(launch, tmp_path):
    check = launch("check", "--model", save_encoder(tmp_path / "text"))
    assert check.process.wait(60) == 0
    for line in (
        'model "text" version 1',
        'input +"input_ids" \\(int64 \\[-1, -1\\], optional\\), ids below 39',
        'output +"pooled_output" \\(float32 \\[-1, 8\\]\\)',
        "pipeline +reader -> text_reader -> infer -> pool -> response",
        "device +cpu",
        r"memory +\d+ MiB for the model, in a worker of \d+ MiB",
    ):
        assert re.search(line, check.log), check.log
