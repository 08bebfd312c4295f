"""What `--ray` decides without Ray, and how its machines know each other."""

import asyncio
import queue
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest

from opserve_server.base.config.loading import load_config
from opserve_server.base.errors import StartupError
from opserve_server.cli.wiring import nodes_for, open_manager
from opserve_server.ray.scaling import DEMAND, follow_demand, room_for
from opserve_server.ray.server.cluster import plan_for
from opserve_server.ray.transport import listen, socket_of
from opserve_server.serving.models.loader import Loader
from opserve_server.serving.workers.nodes import Nodes


def config(**flags):
    return load_config(None, ["builtin:example"], [], flags)


@pytest.mark.parametrize(
    ("flags", "fewest", "most", "cpus", "gpus"),
    [
        ({}, 1, 1, 1, 0),
        ({"replicas": "3", "thread": 4}, 3, 3, 4, 0),
        ({"replicas": " 2 : 8 ", "device": "gpu"}, 2, 8, 1, 1),
        ({"device": "gpu:1"}, 1, 1, 1, 2),
        ({"tensor_parallel_size": 3}, 1, 1, 3, 0),
    ],
)
def test_flags_give_the_number_of_replicas_and_what_each_takes(flags, fewest, most, cpus, gpus):
    plan = plan_for(config(ray="head:6379", **flags), ())
    assert (plan.fewest, plan.most, plan.cpus, plan.gpus) == (fewest, most, cpus, gpus)


def test_a_range_in_a_file_is_not_read_as_minutes_and_seconds(tmp_path):
    (tmp_path / "c.yaml").write_text("server:\n  ray: local\n  replicas: 1:4\nmodels: {a: {source: a.onnx}}")
    plan = plan_for(load_config(tmp_path / "c.yaml", [], [], {}), ())
    assert (plan.fewest, plan.most) == (1, 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"replicas": "2"}, "--replicas needs --ray"),
        *(({"ray": "local", "replicas": count}, "such as 2:8") for count in ("0", "0:2", "4:2", "2-4", "many")),
        *(({"ray": address}, "HOST:PORT") for address in ("head", "ray://head:10001", "http://head:8265")),
        ({"ray": "local"}, "`ray` extra"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(flags, message):
    with pytest.raises(StartupError, match=message):
        nodes_for(config(**flags))


@pytest.mark.parametrize("start", [Loader.load, Loader.try_all])
def test_start_up_ends_with_the_cause_if_the_cluster_is_lost_while_models_load(start, monkeypatch):
    class Lost(Nodes):
        def check(self):
            raise StartupError("Ray is gone")

    async def main():
        async with open_manager(config(ray="local")) as manager:
            await start(manager.loader)

    monkeypatch.setattr("opserve_server.cli.wiring.Cluster", lambda config, formats: Lost(1))
    with pytest.raises(StartupError, match="Ray is gone"):
        asyncio.run(asyncio.wait_for(main(), 60))


def test_a_replica_must_fit_on_one_node():
    nodes = [{"CPU": 3.0}, {"CPU": 5.0, "GPU": 1.0}, {}]
    assert [room_for({"CPU": cpus, "GPU": gpus}, nodes) for cpus, gpus in ((2, 0), (2, 1), (6, 0))] == [3, 1, 0]


@pytest.mark.parametrize(("reports", "wanted"), [([], 5), ([0], 1), ([0.7], 1), ([0.8], 2), ([0, 3.0], 5), ([7.1], 11)])
def test_replicas_are_kept_at_most_70_percent_busy(reports, wanted):
    context = SimpleNamespace(aggregated_metrics={DEMAND: dict(enumerate(reports))}, target_num_replicas=5)
    assert follow_demand(context)[0] == wanted


def test_a_door_opens_only_to_its_secret():
    heard = queue.Queue()
    endpoint = listen("127.0.0.1", lambda link: heard.put(link.recv()))
    with socket.create_connection((endpoint.host, endpoint.port)):
        with pytest.raises(ConnectionError):
            replace(endpoint, secret=b"another server's").connect()
        with endpoint.connect() as link:
            link.send("hello")
            assert heard.get(timeout=60) == "hello"
            with socket_of(link) as connection:
                assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert heard.empty()
