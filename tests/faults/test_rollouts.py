"""Labels, canaries and shadow traffic, through the commands."""

import itertools
import json
import shutil
import subprocess

import grpc
import numpy as np
import pytest

from opserve_client import Internal, NotFound
from opserve_protos.messages import SERVICE, Request, Response
from opserve_protos.v1.inference_pb2 import PredictResponse
from tests.support import models
from tests.support.servers import FREE_PORTS, OPSERVE, Server, wait_until, write_config

pytestmark = pytest.mark.xdist_group("rollouts")

X = models.random(1, 13)
NAMES = ("split", "far", "failing", "slow", "gated", "narrow", "manual", "shared", "stuck")
# What a version does is written in a file of its own folder.
BEHAVE = """
import time
from pathlib import Path
from opserve_server.ops import Op

class Behave(Op):
    def __init__(self, setup):
        self.code = (setup.model_dir / "behaviour.py").read_text()

    def run(self, inputs, ctx):
        exec(self.code)
        return {}

class BehaveAtLoad(Behave):
    def __init__(self, setup):
        super().__init__(setup)
        exec(self.code)
"""


def publish(folder, name, number, behaviour="", model=None):
    staged = models.save(model or models.house(number), folder / "staged/model.onnx").parent
    (staged / "behaviour.py").write_text(behaviour)
    (folder / name).mkdir(exist_ok=True)
    staged.rename(folder / name / str(number))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollouts")
    (folder / "behave.py").write_text(BEHAVE)
    for name in NAMES:
        publish(folder, name, 1)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    behaving = {"pipeline": [{"op": "behave:Behave"}, {"op": "infer"}]}
    settings = {
        "split": {"canary_percent": 30},
        "far": {"shadow_percent": 100, "canary_max_distance": 0.01},
        "failing": {"canary_percent": 100, **behaving},
        "slow": {"shadow_percent": 100, **behaving},
        "gated": {"shadow_percent": 100, **behaving},
        "narrow": {"canary_percent": 100},
        "manual": {},
        "shared": {"canary_percent": 0},
        "stuck": {"canary_percent": 100, "pipeline": [{"op": "behave:BehaveAtLoad"}, {"op": "infer"}]},
    }
    configured = {name: {"source": name, **settings[name]} for name in NAMES}
    # The budget is only so that each model starts when its test needs it.
    config = write_config(folder, configured, reload_interval=0.1, state_dir="state", thread=2, memory_budget="4GB")
    started = Server("serve", *FREE_PORTS, "--config", config, "--no-proxy")
    try:
        yield started.ready()
    finally:
        started.stop()


def version_that_answers(server, name, **options):
    with server.client(name, **options) as client:
        answer = client.predict({"x": X})
    models.assert_same(answer, models.direct(models.house(int(answer.version)), {"x": X}))
    return answer.version


def begin_trial(server, folder, name, **version):
    assert version_that_answers(server, name) == "1"
    publish(folder, name, 2, **version)
    return wait_until(lambda: (found := server.statuses().get((name, "2"))) and found.state == "ready" and found)


def withdrawal(server, name):
    return server.statuses()[name, "1"].note.partition("version 2 is withdrawn: ")[2]


def command(server, *arguments, status=0):
    done = subprocess.run([*OPSERVE, *arguments, "--server", server.grpc], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def test_a_key_stays_with_its_version_as_the_share_grows(server, folder):
    begin_trial(server, folder, "split")
    with grpc.insecure_channel(server.grpc) as channel:
        predict = channel.unary_unary(f"/{SERVICE}/Predict", b"".join, PredictResponse.FromString)

        def on_canary():
            requests = {key: Request("split", inputs={"x": X}, routing_key=f"user{key}") for key in range(200)}
            answers = {key: Response.from_proto(predict(request.to_wire())) for key, request in requests.items()}
            for answer in answers.values():
                models.assert_same(answer.outputs, models.direct(models.house(int(answer.version)), {"x": X}))
            return {key for key, answer in answers.items() if answer.version == "2"}

        few = on_canary()
        assert 40 < len(few) < 80
        assert on_canary() == few
        printed = command(server, "canary", "split", "--percent", "70")
        assert few < on_canary()
    assert "2 (canary)" in printed
    assert "answers 70% and shadows 10%" in printed
    assert [version_that_answers(server, "split", version=label) for label in ("stable", "canary")] == ["1", "2"]


def test_shadows_measure_the_distance_and_a_far_canary_is_withdrawn(server, folder):
    begin_trial(server, folder, "far")
    report = wait_until(
        lambda: (
            version_that_answers(server, "far") and (found := server.statuses()["far", "2"].canary).compared and found
        )
    )
    first, second = (models.direct(models.house(number), {"x": X}) for number in (1, 2))
    gaps = [abs(first[name] - second[name]) / np.maximum(abs(first[name]), abs(second[name])) for name in first]
    assert report.mean_distance == pytest.approx(np.max(gaps), rel=1e-4)
    while not (why := withdrawal(server, "far")):
        assert version_that_answers(server, "far") == "1"
    assert "canary_max_distance is 0.01" in why
    with pytest.raises(NotFound, match="has no canary"):
        version_that_answers(server, "far", version="canary")
    wait_until(lambda: "2" in json.loads((folder / "state/far.json").read_text())["withdrawn"])


def test_a_canary_that_fails_its_callers_is_withdrawn(server, folder):
    begin_trial(server, folder, "failing", behaviour="1 / 0")
    for failures in itertools.count():
        try:
            assert version_that_answers(server, "failing") == "1"
            break
        except Internal:
            assert failures < 20
    assert "it failed 20 of 20 requests" in withdrawal(server, "failing")


def test_a_slow_canary_is_withdrawn(server, folder):
    begin_trial(server, folder, "slow", behaviour="time.sleep(0.05)")
    why = wait_until(lambda: version_that_answers(server, "slow") == "1" and withdrawal(server, "slow"))
    assert "canary_max_latency_ratio is 2" in why


def test_callers_do_not_wait_for_a_shadow_that_never_ends(server, folder, tmp_path):
    hang = f"Path({str(tmp_path)!r}, 'began').touch()\nwhile not ctx.cancelled: time.sleep(0.01)"
    begin_trial(server, folder, "gated", behaviour=hang)
    wait_until(lambda: version_that_answers(server, "gated") and (tmp_path / "began").exists())
    assert {version_that_answers(server, "gated", timeout_s=10) for _ in range(20)} == {"1"}
    assert server.statuses()["gated", "2"].canary.dropped_shadows >= 19
    command(server, "rollback", "gated")
    assert withdrawal(server, "gated") == "an operator withdrew it"


def test_a_canary_that_callers_could_not_call_gets_no_traffic_and_needs_force(server, folder):
    other = models.build("(float[N, 13] features) => (float[N, 13] y) { y = Identity(features) }")
    assert 'no input "x"' in begin_trial(server, folder, "narrow", model=other).note
    assert version_that_answers(server, "narrow") == "1"
    assert "--force" in command(server, "promote", "narrow", status=2)
    assert "2 (stable)" in command(server, "promote", "narrow", "--force")


def test_labels_move_without_touching_the_model_and_survive_a_restart(server, folder, serve, tmp_path):
    publish(folder, "manual", 2)
    wait_until(lambda: ("manual", "2") in server.statuses())
    wait_until(lambda: version_that_answers(server, "manual") == "2")
    before = {path: path.stat().st_ctime_ns for path in (folder / "manual").rglob("*")}
    command(server, "rollback", "manual")
    assert version_that_answers(server, "manual") == "1"
    assert {path: path.stat().st_ctime_ns for path in (folder / "manual").rglob("*")} == before
    shutil.copytree(folder / "state", tmp_path / "state")
    flags = "--model", folder / "manual", "--state-dir", tmp_path / "state", "--no-proxy"
    assert version_that_answers(serve(*flags), "manual") == "1"
    command(server, "promote", "manual", "2")
    assert version_that_answers(server, "manual") == "2"


def save_labels(folder, name, **labels):
    """As another server would."""
    (folder / "state").mkdir(exist_ok=True)
    (folder / "labels").write_text(json.dumps({"format": 1, **labels}))
    (folder / "labels").rename(folder / f"state/{name}.json")


def test_a_promotion_by_a_server_that_saw_the_version_first_is_not_undone(server, folder):
    assert version_that_answers(server, "shared") == "1"
    wait_until((folder / "state/shared.json").exists)
    save_labels(folder, "shared", revision=5, stable=2)
    wait_until(lambda: "made version 2 stable" in server.statuses()["shared", "1"].note)
    assert version_that_answers(server, "shared") == "1"
    publish(folder, "shared", 2)
    wait_until(lambda: version_that_answers(server, "shared") == "2")
    assert json.loads((folder / "state/shared.json").read_text())["revision"] == 5


def test_a_withdrawn_version_does_not_take_over_when_the_stable_one_is_removed(server, folder):
    assert version_that_answers(server, "failing") in ("1", "2")
    save_labels(folder, "failing", revision=9, stable=1, withdrawn={"2": "it failed"})
    if not (folder / "failing/2").exists():
        publish(folder, "failing", 2)
    wait_until(lambda: withdrawal(server, "failing") == "it failed")
    shutil.rmtree(folder / "failing/1")
    wait_until(lambda: "its folder is gone" in server.statuses()["failing", "1"].note)
    assert [version for name, version in server.statuses() if name == "failing"] == ["1"]
    assert version_that_answers(server, "failing") == "1"


def test_a_canary_that_never_loads_keeps_no_caller_from_the_stable_version(server, folder):
    save_labels(folder, "stuck", revision=1, stable=1)
    wait_until(lambda: server.statuses()["stuck", "1"].label == "stable")
    publish(folder, "stuck", 2, behaviour="time.sleep(600)")
    wait_until(lambda: ("stuck", "2") in server.statuses())
    assert version_that_answers(server, "stuck", timeout_s=60) == "1"
    assert server.statuses()["stuck", "2"].state == "loading"
    command(server, "rollback", "stuck")


def test_labels_that_cannot_be_read_stop_the_start(folder, launch, tmp_path):
    (tmp_path / "manual.json").write_text('{"format": 1, "stable": ')
    failed = launch("serve", *FREE_PORTS, "--model", folder / "manual", "--state-dir", tmp_path, "--no-proxy")
    assert "cannot read the labels" in failed.failure()
