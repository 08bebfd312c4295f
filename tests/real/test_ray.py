"""Replicas on Ray Serve. The tests share one cluster and run in order, since the last ones take it apart."""

import filecmp
import time
from collections import Counter

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from opserve_client import Client
from opserve_server.compat.formats import FORMATS
from opserve_server.ray.driver.file_server import FileServer
from opserve_server.ray.transport import listen
from opserve_server.ray.worker.main import FetchedFiles
from opserve_server.runtime.private_copy import PrivateCopy
from tests.real.ray_cluster import processes_in, serve_in, two_nodes
from tests.support.models import assert_same, direct, embedding, house, random, save, save_encoder
from tests.support.namespaces import loopback_namespace
from tests.support.servers import wait_until, write_config
from tests.support.traffic import Traffic, ask, assert_right, obedient_config, runs

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]
PATIENCE_S = 300
HUB = "Xenova/all-MiniLM-L6-v2"

LOCATE = """
import os
import numpy as np
from opserve_server.ops import Op
from helpers.reading import read

class Locate(Op):
    def __init__(self, setup):
        self.note = read(setup.file("note.txt"))
        self.sees = os.path.exists(setup.options["folder"])

    def run(self, inputs, ctx):
        from greetings import GREETING
        return {"where": np.array([[os.environ["NODE"], str(self.sees), self.note, GREETING]])}
"""


def publish(folder, version):
    """The model's seed is its version."""
    draft = save(house(version), folder / "draft/model.onnx", save_as_external_data=True, size_threshold=0).parent
    (draft / "note.txt").write_text(f"note {version}")
    (folder / "house").mkdir(exist_ok=True)
    draft.rename(folder / "house" / str(version))


def checked(server, seed=0, **parameters):
    """The version and the node that gave the right answer."""
    reply = ask(server, seed, **parameters)
    result, version = reply.result, int(reply.headers["X-Model-Version"])
    [[node, sees_folder, note, greeting]] = result.pop("where")
    assert_same(result, direct(house(version), {"x": random(1, 13, seed=seed)}))
    assert (sees_folder, note, greeting) == (str(node == "head"), f"note {version}", "hello")
    return version, node


class Checking(Traffic):
    """Keeps every replica in the middle of a request."""

    def __init__(self, server):
        self.seen = Counter()
        super().__init__(lambda seed: self.seen.update([checked(server, seed, do="nap", seconds=0.05)]))

    def reach(self, *answerers):
        self.seen.clear()
        wait_until(lambda: self.flow() or set(answerers) <= set(self.seen), PATIENCE_S)


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared(cluster):
    folder = cluster.folder / "models"
    publish(folder, 1)
    (folder / "helpers").mkdir()
    (folder / "helpers/reading.py").write_text("def read(file): return file.read_text()")
    (folder / "greetings.py").write_text("GREETING = 'hello'")
    (folder / "locating.py").write_text(LOCATE)
    steps = [{"op": "infer"}, {"op": "sample_ops:Obey"}, {"op": "locating:Locate", "folder": str(folder)}]
    reader = {"op": "reader", "inputs": {"x": {"dtype": "int64"}}}
    models = {
        "house": {"source": "house", "pipeline": steps, "timeout_s": 5, "max_queue_wait_s": PATIENCE_S},
        "text": {"source": save_encoder(folder / "text").name},
        "count": {"pipeline": [reader, {"op": "sample_ops:Count"}]},
    }
    server = cluster.serve("--config", write_config(folder, models, reload_interval=0.5), "--replicas", "2")
    try:
        yield server.ready(PATIENCE_S)
    finally:
        server.stop()


@pytest.fixture
def server(cluster, shared):
    with cluster.head.entered():
        yield shared


@pytest.fixture(scope="module")
def elastic(cluster, shared):
    """Its requests cannot be run again, so none may be cut short."""
    config = obedient_config(cluster.folder / "elastic", "ObeyOnce", server={"thread": 1, "replicas": "1:2"})
    server = cluster.serve("--config", config)
    try:
        yield server.ready(PATIENCE_S)
    finally:
        server.stop()


@pytest.mark.release
def test_a_range_grows_under_load(server, elastic):
    assert elastic.metric("workers") == 1
    with Traffic(lambda seed: assert_right(ask(elastic, seed, do="nap", seconds=0.05), seed)):
        wait_until(lambda: time.sleep(0.2) or elastic.metric("workers") == 2, PATIENCE_S)


def test_weights_and_ops_with_their_imports_and_files_reach_a_node_that_cannot_see_them(server):
    with Checking(server) as traffic:
        traffic.reach((1, "head"), (1, "other"))
    # A replica reports its workers' memory every few seconds, and may not have done so yet.
    assert wait_until(lambda: server.metric("worker_memory_bytes", model="house"), timeout_s=15) > 2**20


def test_a_tokenizer_reaches_both_nodes(server):
    assert server.metric("workers", model="text") == 2
    result = server.predict("text", {"words": "Hello world"}, "pooled_output").result
    np.testing.assert_allclose(result["pooled_output"][0], embedding(["hello", "world"]), atol=1e-5)


def test_errors_are_those_of_local_workers_and_reach_the_servers_log(server):
    assert "13" in server.predict("house", {"x": [1, 2]}).error(400, "INVALID_ARGUMENT")
    assert "x must be a house" in ask(server, do="refuse").error(400, "INVALID_ARGUMENT")
    assert "table.csv" in ask(server, do="fail").error(500, "INTERNAL")
    wait_until(lambda: "/var/secret/table.csv" in server.log)


def test_a_deadline_means_the_same_on_a_node_with_another_clock(server):
    left_s = {}

    def call(_):
        result = server.predict(
            "house", {"x": [0] * 13}, None, {"X-Request-Timeout": "60"}, parameters={"do": "report"}
        ).result
        left_s[result["where"][0][0]] = float(result["report"][2])

    with Traffic(call):
        wait_until(lambda: len(left_s) == 2)
    assert all(0 < seconds <= 60 for seconds in left_s.values())


def two_streams(address, folder):
    """A replica has one lane, so each stream is on a node of its own. Returns how far each op got."""
    with Client(address, "count") as client:
        told = [{"to": 10**9, "at": 1, "wait_for": f"{folder}/go", "closed": f"{folder}/{name}"} for name in "ab"]
        streams = [client.stream({"x": 1}, "n", parameters=each | {"size": 1000}) for each in told]
        assert [next(stream)["n"][0] for stream in streams] == [0, 0]
        (folder / "go").touch()
        for stream in streams:
            assert [next(stream)["n"][0] for _ in range(3)] == [1, 2, 3]
            stream.close()
        return [int(wait_until(lambda n=name: runs(folder / n))[0]) for name in "ab"]


def test_parts_stream_from_both_nodes_and_stop_when_the_caller_leaves(cluster, server, tmp_path):
    assert all(made >= 3 for made in cluster.head.call(two_streams, server.grpc, tmp_path))
    assert server.metric("worker_restarts_total", model="count") == 0


def test_a_request_that_hangs_or_crashes_is_blamed_and_its_worker_replaced(server):
    assert "timeout_s" in ask(server, do="hang").error(504)
    assert "SIGSEGV" in ask(server, do="crash").error(500)
    checked(server)
    wait_until(lambda: time.sleep(0.2) or server.metric("workers", model="house") == 2)


def test_a_broken_version_is_refused_and_a_sound_one_rolls_out_with_no_failed_call(cluster, server):
    folder = cluster.folder / "models"
    with Checking(server) as traffic:
        save(house(), folder / "draft/model.onnx").parent.rename(folder / "house/2")
        wait_until(lambda: f"there is no file at {folder}/house/2/note.txt" in server.log)
        publish(folder, 3)
        traffic.reach((3, "head"), (3, "other"))
    assert checked(server)[0] == 3


@pytest.mark.release
def test_a_range_shrinks_without_cutting_a_request_short(server, elastic):
    with Traffic(lambda seed: time.sleep(0.1) or assert_right(ask(elastic, seed, do="nap", seconds=0.05), seed), 1):
        wait_until(lambda: "is leaving" in elastic.log, PATIENCE_S)
    assert elastic.metric("workers") == 1
    assert "ERROR" not in elastic.log


@pytest.mark.release
def test_a_killed_server_leaves_no_deployment_and_none_had_an_ingress(cluster, elastic):
    assert cluster.applications_and_proxies() == (2, 0)
    elastic.process.kill()
    wait_until(lambda: cluster.applications_and_proxies() == (1, 0), PATIENCE_S)


@pytest.mark.release
def test_no_request_is_wrong_or_lost_as_a_replica_and_then_its_node_is_killed(cluster, server):
    version, _ = checked(server)
    with Checking(server) as traffic:
        traffic.reach((version, "head"), (version, "other"))
        # The head's, so that the other node has one to lose wherever Ray puts the successor.
        [replica] = processes_in(cluster.head, "ServeReplica")
        replica.kill()
        wait_until(lambda: server.log.count("is lost") == 1)
        wait_until(lambda: traffic.flow() or server.metric("workers", model="house") == 2, PATIENCE_S)
        traffic.reach((version, "other"))
        lost = 1 + len(processes_in(cluster.other, "ServeReplica"))
        # The cable goes first, so that no connection is closed, as when a machine loses power.
        cluster.other.ip("link", "set", "eth0", "down")
        cluster.other.kill_all()
        wait_until(lambda: server.log.count("is lost") == lost)
        wait_until(lambda: traffic.flow() or server.metric("workers", model="house") == 2, PATIENCE_S)
    assert len(processes_in(cluster.head, "ServeReplica")) == 2


def test_a_server_that_stops_removes_its_deployment_and_its_copies(cluster, shared):
    shared.process.terminate()
    assert shared.process.wait(90) == 0
    assert cluster.applications_and_proxies() == (0, 0)
    assert not processes_in(cluster.head, "opserve_server")
    assert not list(cluster.folder.glob("opserve-copies-*"))


@pytest.mark.release
def test_a_local_cluster_comes_and_goes_with_the_server_and_a_wrong_address_is_one_message(tmp_path_factory):
    with loopback_namespace() as namespace, namespace.entered():
        config = obedient_config(tmp_path_factory.mktemp("local"), server={"thread": 1})
        wrong = serve_in(namespace, "--config", config, "--ray", "127.0.0.1:6379")
        server = serve_in(namespace, "--config", config, "--ray", "local")
        try:
            assert "cannot reach Ray at 127.0.0.1:6379" in wrong.failure()
            assert_right(ask(server.ready(PATIENCE_S)))
            assert not processes_in(namespace, "ProxyActor")
            server.process.terminate()
            assert server.process.wait(90) == 0
            wait_until(lambda: not namespace.pids())
        finally:
            wrong.stop()
            server.stop()


def test_a_model_and_a_tokenizer_from_the_hub_come_through_the_server(tmp_path):
    (tmp_path / "server").mkdir()
    with listen("127.0.0.1", FileServer(FORMATS).serve).connect() as file_server:
        file_server.send((tmp_path / "server", tmp_path))
        private = PrivateCopy(tmp_path / "node", filling=False, on_read=print, formats=FORMATS)
        files = FetchedFiles(tmp_path, private, file_server, print)
        copies = {"onnx/model.onnx": files.model(f"hf:{HUB}").onnx_file, "tokenizer.json": files.tokenizer(f"hf:{HUB}")}
    for name, copy in copies.items():
        assert copy.is_relative_to(tmp_path / "node")
        assert filecmp.cmp(copy, hf_hub_download(HUB, name), shallow=False)
