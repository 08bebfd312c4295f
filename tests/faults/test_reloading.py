"""Repositories, versions, and storage that changes or fails."""

import contextlib
import shutil
import time

import numpy as np
import psutil
import pytest

from tests.support.models import assert_same, build, direct, house, random, save
from tests.support.servers import FREE_PORTS, wait_until, write_config
from tests.support.traffic import Traffic, ask, assert_right, runs

WATCHING = ("--reload-interval", 0.1)
EXTERNAL = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}


def publish(repository, version, name="house", **options):
    """The version's number is the seed of its weights."""
    return save(house(seed=version), repository / name / str(version) / "model.onnx", **options)


def version_of(server):
    return ask(server).headers["X-Model-Version"]


def error_of(server, version, name="house"):
    status = server.statuses().get((name, str(version)))
    return status.error if status else ""


def checked_traffic(server):
    def call(seed):
        reply = ask(server, seed)
        assert_right(reply, seed, int(reply.headers["X-Model-Version"] or 0))

    return Traffic(call, callers=3)


def test_versions_and_models_come_and_go_under_load(serve, tmp_path):
    publish(tmp_path, 1)
    server = serve("--model-repository", tmp_path, *WATCHING)
    with checked_traffic(server):
        publish(tmp_path, 10)
        publish(tmp_path, 3, name="other")
        wait_until(lambda: version_of(server) == "10" and server.predict("other", {"x": [0] * 13}).status == 200)
        assert 'no version "1"' in server.predict("house", {"x": [0] * 13}, version=1).error(404)

        shutil.rmtree(tmp_path / "house/10")
        shutil.rmtree(tmp_path / "other")
        wait_until(lambda: version_of(server) == "1" and len(server.workers()) == 1)
        assert server.predict("other", {"x": [0] * 13}).error(404)
    assert server.metric("loads_total", model="house", result="ok") == 3


@pytest.mark.parametrize(("policy", "served"), [("all", [1, 2, 3]), ("latest:2", [2, 3]), ("1,3", [1, 3])])
def test_a_policy_chooses_the_versions_that_callers_can_name(serve, tmp_path, policy, served):
    for version in (1, 2, 3):
        publish(tmp_path, version)
    for ignored in ("v6", "staging"):
        (tmp_path / "house" / ignored).mkdir()
    server, x = serve("--model-repository", tmp_path, "--version-policy", policy), random(1, 13)
    assert list(server.statuses()) == [("house", str(version)) for version in served]
    for version in served:
        with server.client(version=version) as client:
            assert_same(result := client.predict({"x": x}), direct(house(version), {"x": x}))
            assert result.version == str(version)
    assert version_of(server) == "3"
    assert 'skipped: "staging", "v6"' in server.statuses()["house", "3"].note
    assert '"v6"' in server.log


def test_a_version_that_todays_callers_could_not_call_is_not_the_default(serve, tmp_path):
    publish(tmp_path, 1)
    server = serve("--model-repository", tmp_path, *WATCHING)
    with checked_traffic(server):
        save(build("(float[N, 13] X) => (float[N, 13] y) { y = Neg(X) }"), tmp_path / "house/00000002/model.onnx")
        held = wait_until(
            lambda: (status := server.statuses().get(("house", "2"))) and status.state == "ready" and status
        )
        assert not held.default
        assert 'no input "x"' in held.note
        assert 'no output "z"' in held.note
        assert held.note in server.log
        assert server.predict("house", {"X": [1] * 13}, version=2).result == {"y": [[-1] * 13]}
        assert version_of(server) == "1"
    shutil.rmtree(tmp_path / "house/1")
    wait_until(lambda: server.predict("house", {"X": [1] * 13}).status == 200)
    assert server.statuses()["house", "2"].default


def test_an_older_version_that_todays_callers_could_not_call_does_not_stand_in(serve, tmp_path):
    publish(tmp_path, 2)
    server = serve("--model-repository", tmp_path, "--version-policy", "all", *WATCHING)
    [default] = server.workers()
    save(build("(float[N, 13] X) => (float[N, 13] y) { y = Neg(X) }"), tmp_path / "house/1/model.onnx")
    wait_until(lambda: server.predict("house", {"X": [1] * 13}, version=1).status == 200)
    [older] = set(server.workers()) - {default}

    def kill_the_default():
        for worker in set(server.workers()) - {older}:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        return error_of(server, 2)

    wait_until(kill_the_default)
    assert "cannot stay up" in ask(server).error(503)


def test_a_version_whose_other_files_are_still_arriving_takes_no_traffic(serve, tmp_path):
    publish(tmp_path, 1)
    server = serve("--model-repository", tmp_path, *WATCHING)
    (tmp_path / "house/2").mkdir()
    (partial := tmp_path / "house/2/labels.txt.part").write_text("a")
    publish(tmp_path, 2)
    wait_until(lambda: "labels.txt.part" in getattr(server.statuses().get(("house", "2")), "note", ""))
    assert version_of(server) == "1"
    partial.rename(partial.with_suffix(""))
    wait_until(lambda: version_of(server) == "2")


def test_a_half_copied_version_waits_until_it_is_whole(serve, tmp_path):
    repository, staged = tmp_path / "models", publish(tmp_path / "staged", 2, **EXTERNAL).parent
    publish(repository, 1)
    server, target = serve("--model-repository", repository, *WATCHING), repository / "house/2"
    with checked_traffic(server):
        target.mkdir()
        for name, size, cause in [
            ("model.onnx", 50, "not a whole ONNX model"),
            ("model.onnx", None, '"weights.bin" is missing'),
            ("weights.bin", 8, '"weights.bin" has 8 bytes'),
        ]:
            (target / name).write_bytes((staged / name).read_bytes()[:size])
            wait_until(lambda cause=cause: cause in error_of(server, 2))
            assert version_of(server) == "1"
            assert str(tmp_path) not in error_of(server, 2)
        shutil.copy(staged / "weights.bin", target)
        wait_until(lambda: version_of(server) == "2")


def test_a_model_overwritten_in_place_keeps_its_answers_until_the_new_one_is_ready(serve, tmp_path):
    def wide(seed):
        return build("(float[N, 1] x) => (float[N, 4096] y) { y = Mul(x, w) }", w=random(4096, seed=seed))

    def answer():
        return np.float32(server.predict("house", {"x": 1}).result["y"][0]).tobytes()

    save(wide(0), tmp_path / "house/model.onnx", **EXTERNAL)
    server, weights = serve("--model", tmp_path / "house", *WATCHING), tmp_path / "house/weights.bin"
    old, new = random(4096).tobytes(), random(4096, seed=1).tobytes()
    weights.write_bytes(b"")
    wait_until(lambda: "has 0 bytes" in error_of(server, 1))
    assert (answer(), server.get("/health/ready").status) == (old, 200)
    assert "loaded earlier still serves" in server.statuses()["house", "1"].note
    weights.write_bytes(new)
    seen = set()
    wait_until(lambda: seen.add(answer()) or new in seen)
    assert seen <= {old, new}
    assert not error_of(server, 1)


def test_an_old_version_retires_only_after_its_last_request(serve, background, tmp_path):
    publish(tmp_path, 1)
    model = {"source": "house", "pipeline": [{"op": "infer"}, {"op": "sample_ops:Obey"}]}
    server = serve("--config", write_config(tmp_path, {"house": model}), *WATCHING)
    held = background(ask, server, started=str(tmp_path / "started"), wait_for=str(tmp_path / "gate"))
    wait_until(lambda: runs(tmp_path / "started"))
    publish(tmp_path, 2)
    wait_until(lambda: version_of(server) == "2")
    assert len(server.workers()) == 2
    (tmp_path / "gate").touch()
    assert_right(held.result(), model_seed=1)
    wait_until(lambda: len(server.workers()) == 1)


def test_a_first_version_is_not_served_while_its_weights_are_being_filled_in(serve, tmp_path):
    publish(tmp_path, 1, name="other")
    server = serve("--model-repository", tmp_path, "--reload-interval", 0.5)
    weights = publish(tmp_path / ".staged", 1, **EXTERNAL).with_name("weights.bin")
    whole = weights.read_bytes()
    weights.write_bytes(bytes(len(whole)))
    with weights.open("r+b", buffering=0) as file:
        (tmp_path / ".staged/house").rename(tmp_path / "house")
        for byte in whole:
            assert ask(server).status != 200
            time.sleep(0.05)
            file.write(bytes([byte]))
    assert_right(wait_until(lambda: (reply := ask(server)).status == 200 and reply), model_seed=1)


def test_a_version_whose_worker_dies_leaves_the_old_one_serving_and_is_tried_again(serve, tmp_path):
    publish(tmp_path, 1)
    model = {"source": "house", "pipeline": [{"op": "infer"}, {"op": "sample_ops:Fragile"}]}
    server = serve("--config", write_config(tmp_path, {"house": model}), "--reload-interval", 1)
    doom = publish(tmp_path / "staged", 2).with_name("doom")
    doom.touch()
    doom.parent.rename(tmp_path / "house/2")
    wait_until(lambda: "exited with status 7" in error_of(server, 2))
    assert version_of(server) == "1"
    (tmp_path / "house/2/doom").unlink()
    wait_until(lambda: version_of(server) == "2")


def test_a_file_that_an_op_asks_for_is_watched(serve, tmp_path):
    publish(tmp_path, 0)
    (factor := tmp_path / "house/0/factor.txt").write_text("1")
    model = {"source": "house", "pipeline": [{"op": "sample_ops:ScaleByFile"}, {"op": "infer"}]}
    server = serve("--config", write_config(tmp_path, {"house": model}), *WATCHING)
    assert_right(ask(server))
    factor.write_text("2")
    wait_until(lambda: server.metric("loads_total", result="ok") == 2)
    assert_same(ask(server).result, direct(house(), {"x": 2 * random(1, 13)}))


def test_a_client_follows_a_model_whose_inputs_change(serve, tmp_path):
    file = save(house(), tmp_path / "house.onnx")
    server = serve("--model", file, *WATCHING)
    with server.client() as client:
        assert client.predict({"x": [0] * 13})
        assert ask(server).status == 200
        save(build("(int64[N] x) => (int64[N] y) { y = Neg(x) }"), file)
        wait_until(lambda: server.metric("loads_total", result="ok") == 2)
        assert client.predict({"x": [1] * 13})["y"].tolist() == [-1] * 13
        assert server.predict("house", {"x": 2}).result == {"y": [-2]}


@pytest.mark.parametrize("outage", ["missing", "empty", "not a folder"])
def test_what_is_loaded_keeps_serving_through_a_storage_outage(serve, tmp_path, outage):
    repository = tmp_path / "models"
    publish(repository, 1, **EXTERNAL)
    server = serve("--model-repository", repository, *WATCHING)
    shutil.rmtree(repository)
    {"empty": repository.mkdir, "not a folder": repository.touch}.get(outage, lambda: None)()
    wait_until(lambda: server.metric("storage_ok") == 0)
    # Even a new worker needs nothing from the storage.
    server.workers()[0].kill()
    assert_right(ask(server), model_seed=1)
    assert server.get("/health/ready").status == 200

    if outage == "not a folder":
        repository.unlink()
    publish(repository, 2)
    wait_until(lambda: version_of(server) == "2" and server.metric("storage_ok"))


def test_one_broken_model_stops_no_other_and_check_names_it(serve, launch, tmp_path):
    publish(tmp_path, 1)
    publish(tmp_path, 2).write_text("version https://git-lfs.github.com/spec/v1")
    publish(tmp_path, 1, name="broken").write_bytes(b"")
    publish(tmp_path, 1, name="health")
    (tmp_path / "bare").mkdir()
    server = serve("--model-repository", tmp_path)
    assert server.get("/health/ready").status == 200
    assert_right(ask(server), model_seed=1)
    assert "not a whole ONNX model" in server.predict("broken", {"x": 1}).error(503)
    assert "no version folder" in error_of(server, "", "bare")
    assert "cannot be named" in error_of(server, "", "health")

    check = launch("check", "--model-repository", tmp_path)
    assert check.failure() == "found 4 faults\n"
    assert f"fault     {tmp_path}/house/2/model.onnx (42 bytes) is not a whole ONNX model" in check.log


def test_a_repository_that_cannot_be_read_stops_start_up(launch, tmp_path):
    server = launch("serve", *FREE_PORTS, "--no-proxy", "--model-repository", tmp_path / "nothing")
    assert "cannot read the model repository" in server.failure()
