"""Models that load at their first request, leave under a memory budget, and share a worker."""

import os
import shutil
import signal
import subprocess

import grpc
import numpy as np
import psutil
import pytest

from opserve_client import DeadlineExceeded, Internal, Overloaded
from opserve_protos.messages import SERVICE, Request
from tests.support import models
from tests.support.servers import FREE_PORTS, OPSERVE, Server, wait_until, write_config

pytestmark = pytest.mark.xdist_group("on_demand")

BUDGET = 500 * 2**20
X = models.random(1, 13)
TINY = [f"tiny{number}" for number in range(4)]
HEAVY = [f"heavy{number}" for number in range(28)]

# An installed package, since a module beside the configuration never shares a process.
TROUBLE = """
import ctypes, time
from pathlib import Path
from opserve_server.ops import Op

class Trouble(Op):
    shares_process = True

    def __init__(self, setup):
        self.models = setup.models

    def run(self, inputs, ctx):
        if other := ctx.parameters.get("call"):
            list(self.models.call(other, {"x": inputs["x"]}))
        if started := ctx.parameters.get("started"):
            Path(started).touch()
        while (gate := ctx.parameters.get("wait_for")) and not Path(gate).exists():
            time.sleep(0.005)
        if ctx.parameters.get("crash"):
            ctypes.string_at(0)
        if ctx.parameters.get("freeze"):
            # PyDLL keeps the interpreter's lock.
            ctypes.PyDLL(None).pause()
        return {}

class Once(Trouble):
    idempotent = False
"""
BALLAST = """
import time
from pathlib import Path
from opserve_server.ops import Op

class Ballast(Op):
    def __init__(self, setup):
        with open(setup.options["log"], "a") as log:
            log.write("load\\n")
        while not Path(setup.options["gate"]).exists():
            time.sleep(0.005)
        self.ballast = b"x" * setup.options["megabytes"] * 10**6

    def run(self, inputs, ctx):
        return {}
"""


def heavy(seed):
    """14 MB of weights."""
    return models.build(
        "(float[N, 13] x) => (float[N, 1] y) { row = ArgMax<axis = 1, keepdims = 0>(x)  y = Gather(table, row) }",
        table=np.arange(3_500_000, dtype=np.float32).reshape(-1, 1) + 100 * seed,
    )


def answer_of(name, folder):
    if name in HEAVY:
        return [[X.argmax() + 100 * HEAVY.index(name)]]
    return models.direct(folder / "repository" / name / "1/model.onnx", {"x": X})["y"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_demand")
    for seed, name in enumerate([*TINY, "kept"]):
        models.save(models.house(seed), folder / "repository" / name / "1/model.onnx")
    for seed, name in enumerate(HEAVY):
        models.save(heavy(seed), folder / "repository" / name / "1/model.onnx")
    (folder / "repository/corrupt/1").mkdir(parents=True)
    (folder / "repository/corrupt/1/model.onnx").write_bytes(b"not a model")
    (folder / "ballast.py").write_text(BALLAST)
    (folder / "packages/trouble-1.dist-info").mkdir(parents=True)
    (folder / "packages/trouble.py").write_text(TROUBLE)
    (folder / "packages/trouble-1.dist-info/entry_points.txt").write_text(
        "[opserve.ops]\ntrouble = trouble:Trouble\nonce = trouble:Once\n"
    )
    return folder


def config_in(folder, **server):
    def after_ballast(name, megabytes, gate):
        step = {"op": "ballast:Ballast", "megabytes": megabytes, "log": str(folder / f"{name}.log"), "gate": str(gate)}
        return {"source": "repository/tiny0/1", "pipeline": [step, {"op": "infer"}]}

    troubled = {"source": "repository/tiny0/1", "pipeline": [{"op": "trouble"}, {"op": "infer"}]}
    configured = {
        "gated": after_ballast("gated", 0, folder / "gate"),
        "late": after_ballast("late", 0, folder / "late"),
        "huge": after_ballast("huge", 600, folder),
        "large": after_ballast("large", 140, folder) | {"max_queue_wait_s": 0.5},
        "culprit": troubled,
        "bystander": troubled,
        "freezer": troubled | {"timeout_s": 3},
        "frozen": troubled | {"timeout_s": 2},
        "once": troubled | {"pipeline": [{"op": "once"}, {"op": "infer"}]},
        "busy": after_ballast("busy", 140, folder),
    }
    configured["busy"]["pipeline"].insert(0, {"op": "trouble"})
    return write_config(folder, configured, model_repository="repository", memory_budget=BUDGET, **server)


@pytest.fixture(scope="module")
def server(folder):
    path = os.pathsep.join([str(folder / "packages"), os.environ.get("PYTHONPATH", "")])
    started = Server("serve", *FREE_PORTS, "--config", config_in(folder, thread=2), env={"PYTHONPATH": path})
    try:
        yield started.ready()
    finally:
        started.stop()


def check(server, name, folder, source=None, **options):
    with server.client(name) as client:
        answer = client.predict({"x": X}, ["y"], **options)["y"]
    np.testing.assert_allclose(answer, answer_of(source or name, folder), rtol=1e-3, atol=1e-3)


def state(server, name):
    return server.statuses()[name, "1"].state


def test_nothing_loads_before_its_first_request_and_small_models_share_one_process(server, folder):
    assert {status.state for status in server.statuses().values()} == {"unloaded"}
    assert server.get("/health/ready").status == 200
    assert server.get("/openapi.json").status == 200
    assert {model["id"] for model in server.get("/v1/models").json["data"]} >= {*TINY}
    assert server.metric("loads_total") == 0
    for name in TINY:
        np.testing.assert_allclose(server.predict(name, {"x": X}).result["y"], answer_of(name, folder), rtol=1e-4)
    assert [state(server, name) for name in TINY] == ["ready"] * 4
    assert (len(server.workers()), len(server.children("worker.shared"))) == (0, 1)


def test_a_model_that_cannot_load_gives_its_cause(server):
    assert "model.onnx" in server.predict("corrupt", {"x": X}).error(503)
    assert "memory_budget of 500 MiB" in server.predict("huge", {"x": X}).error(503)


def test_callers_wait_for_one_load_within_their_deadlines(server, folder, background):
    patient = [background(check, server, "gated", folder, "tiny0") for _ in range(5)]
    wait_until((folder / "gated.log").exists)
    with pytest.raises(DeadlineExceeded):
        check(server, "gated", folder, "tiny0", timeout_s=0.2)
    check(server, "tiny1", folder)
    (folder / "gate").touch()
    for caller in patient:
        caller.result()
    assert (folder / "gated.log").read_text() == "load\n"


def test_a_request_that_ends_while_its_model_loads_is_counted(server, folder):
    with grpc.insecure_channel(server.grpc) as channel, pytest.raises(grpc.RpcError):
        channel.unary_unary(f"/{SERVICE}/Predict", b"".join)(Request("late", inputs={"x": X}).to_wire(), timeout=2)
    wait_until(lambda: server.metric("requests_total", model="late") == 1)
    (folder / "late").touch()


def test_the_least_recently_used_leave_and_come_back_without_storage(server, folder):
    for name in HEAVY:
        check(server, name, folder)
        check(server, "tiny0", folder)
    processes = [psutil.Process(server.process.pid), *server.children()]
    assert sum(process.memory_full_info().pss for process in processes) < BUDGET
    states = [state(server, name) for name in HEAVY]
    assert (states[0], states[-1]) == ("unloaded", "ready")
    assert states == sorted(states, reverse=True)
    assert server.metric("evictions_total", model="heavy0") == 1
    expected = answer_of("heavy0", folder)
    shutil.move(folder / "repository", folder / "away")
    try:
        np.testing.assert_allclose(server.predict("heavy0", {"x": X}).result["y"], expected, rtol=1e-3, atol=1e-3)
    finally:
        shutil.move(folder / "away", folder / "repository")


def test_evictions_leave_no_thread_and_no_open_file_behind(server, folder):
    [shared] = server.children("worker.shared")

    def held():
        for name in HEAVY:
            check(server, name, folder)
        ready = sum(status.state == "ready" for status in server.statuses().values())
        totals = shared.num_threads(), shared.num_fds(), psutil.Process(server.process.pid).num_fds()
        # Each model in memory has 4 threads and a socket.
        return totals - ready * np.array([4, 1, 1])

    before, evictions = held(), server.metric("evictions_total")
    assert max(held() - before) < 12
    assert server.metric("evictions_total") - evictions >= 24


def test_more_callers_than_the_budget_holds_models_all_get_their_answers(server, folder, background):
    for caller in [background(check, server, name, folder) for name in HEAVY]:
        caller.result()


def test_a_busy_model_is_not_evicted_and_the_error_names_the_budget(server, folder, background, tmp_path):
    parameters = {"started": str(tmp_path / "started"), "wait_for": str(tmp_path / "go")}
    check(server, "large", folder, "tiny0")
    busy = background(check, server, "busy", folder, "tiny0", parameters=parameters)
    wait_until((tmp_path / "started").exists)
    wait_until(lambda: state(server, "large") == "unloaded")
    with pytest.raises(Overloaded, match="memory_budget"):
        check(server, "large", folder, "tiny0")
    (tmp_path / "go").touch()
    busy.result()
    check(server, "large", folder, "tiny0")


def test_a_model_in_the_shared_worker_can_call_another(server, folder):
    check(server, "bystander", folder, "tiny0", parameters={"call": "kept"})
    assert server.metric("requests_total", model="kept", code="OK") == 1


def test_a_crash_in_the_shared_worker_fails_only_the_request_that_caused_it(server, folder, background, tmp_path):
    check(server, "tiny2", folder)
    parameters = {"started": str(tmp_path / "started"), "wait_for": str(tmp_path / "go")}
    bystander = background(check, server, "bystander", folder, "tiny0", parameters=parameters)
    wait_until((tmp_path / "started").exists)
    [shared] = server.children("worker.shared")
    with pytest.raises(Internal, match='crashes model "culprit"'):
        check(server, "culprit", folder, "tiny0", parameters={"crash": True})
    assert not shared.is_running()
    (tmp_path / "go").touch()
    bystander.result()
    check(server, "culprit", folder, "tiny0")
    check(server, "tiny2", folder)


def test_a_frozen_shared_worker_fails_only_the_request_that_froze_it(server, folder, background, tmp_path):
    check(server, "frozen", folder, "tiny0")
    parameters = {"started": str(tmp_path / "started"), "freeze": True}
    freezer = background(check, server, "freezer", folder, "tiny0", parameters=parameters)
    wait_until((tmp_path / "started").exists)
    [shared] = server.children("worker.shared")
    check(server, "frozen", folder, "tiny0")
    assert not shared.is_running()
    with pytest.raises(DeadlineExceeded, match='timeout_s of model "freezer"'):
        freezer.result()


def test_a_request_that_cannot_run_again_is_kept_out_of_the_shared_worker(server, folder, background, tmp_path):
    parameters = {"started": str(tmp_path / "started"), "wait_for": str(tmp_path / "go")}
    caller = background(check, server, "once", folder, "tiny0", parameters=parameters)
    wait_until((tmp_path / "started").exists)
    [shared] = server.children("worker.shared")
    shared.kill()
    wait_until(lambda: not shared.is_running())
    (tmp_path / "go").touch()
    caller.result()


def test_idle_models_outlast_any_number_of_deaths_of_the_shared_worker(server, folder):
    for _ in range(4):
        check(server, "tiny3", folder)
        server.children("worker.shared")[0].send_signal(signal.SIGKILL)
        wait_until(lambda: state(server, "tiny3") == "unloaded")
    check(server, "tiny3", folder)


def test_a_promoted_canary_gives_up_its_own_process_at_its_next_eviction(serve, folder, tmp_path):
    shutil.copytree(folder / "repository/tiny0", tmp_path / "rolled")
    heavy_ones = [flag for name in HEAVY[:12] for flag in ("--model", folder / "repository" / name)]
    flags = "--memory-budget", "300MB", "--state-dir", tmp_path / "state", "--reload-interval", 0.1, "--no-proxy"
    server = serve("--model", tmp_path / "rolled", *heavy_ones, "--canary-percent", 0, *flags)
    check(server, "rolled", folder, "tiny0")
    shutil.copytree(folder / "repository/tiny1/1", tmp_path / "staged").rename(tmp_path / "rolled/2")
    wait_until(lambda: (found := server.statuses().get(("rolled", "2"))) and found.state == "ready")
    assert len(server.workers()) == 1
    subprocess.run([*OPSERVE, "promote", "rolled", "--server", server.grpc], check=True)
    check(server, "rolled", folder, "tiny1")
    for name in HEAVY[:12]:
        check(server, name, folder)
    wait_until(lambda: not server.workers())
    check(server, "rolled", folder, "tiny1")
    assert not server.workers()


def test_a_pinned_model_loads_at_start_and_stays(serve, folder):
    flags = "--model-repository", folder / "repository", "--memory-budget", "300MB", "--pin-model", "kept"
    server = serve(*flags, "--no-proxy")
    assert state(server, "kept") == "ready"
    for name in HEAVY[:12]:
        check(server, name, folder)
    assert (state(server, "heavy0"), state(server, "kept")) == ("unloaded", "ready")
