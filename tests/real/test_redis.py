"""`kv_lookup` against Debian's redis-server, alone and as a cluster."""

import contextlib
import signal
import subprocess

import numpy as np
import pytest
import redis

from tests.support.servers import free_port, wait_until, write_config
from tests.support.tables import KEYS, ROWS, expected_rows, load_table, lookup_model

pytestmark = pytest.mark.real
IDS = [KEYS.view(np.int64).tolist(), [7, 8] * 102]


class Redis:
    def __init__(self, folder, *options, password=None):
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self._folder = folder / str(self.port)
        self._folder.mkdir()
        self._options = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", "--requirepass", password or ""]
        self._options += options
        self.start()

    def start(self):
        command = ["redis-server", *map(str, self._options)]
        self.process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)
        wait_until(self._answers, 20)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def start_redis(tmp_path):
    with contextlib.ExitStack() as started:

        def start(*options, **keys):
            store = Redis(tmp_path, *options, **keys)
            started.callback(store.stop)
            return store

        yield start


@pytest.fixture
def serve_table(serve, tmp_path):
    def start(url):
        assert load_table(tmp_path, "users", "--redis", url).exit_code == 0
        model = lookup_model(tmp_path, table="users", redis=url)
        server = serve("--config", write_config(tmp_path, {"ctr": model}))
        return server, lambda: server.predict("ctr", {"user": IDS})

    return start


def assert_rows(reply, rows=ROWS, atol=0):
    np.testing.assert_allclose(np.float32(reply.result["y"]), expected_rows(IDS, rows), rtol=0, atol=atol)


def test_each_key_is_asked_for_once_and_a_load_replaces_the_table_whole(start_redis, serve_table, tmp_path, background):
    store = start_redis()
    server, ask = serve_table(store.url)
    assert_rows(ask())
    with store.client.monitor() as monitor:
        server.predict("ctr", {"user": [7] * 50})
        assert monitor.next_command()["command"].split()[2:] == ["7", "present"]

    held = store.client.dbsize()
    tables = [ROWS + step for step in range(8)]
    loading = background(lambda: [load_table(tmp_path, "users", "--redis", store.url, rows=rows) for rows in tables])
    while not loading.done():
        found = np.float32(ask().result["y"])
        assert any(np.array_equal(found, expected_rows(IDS, rows)) for rows in tables)
    assert_rows(ask(), tables[-1])

    spoilt = np.concatenate([ROWS[:-1], [[np.nan] * 4]])
    assert load_table(tmp_path, "users", "--redis", store.url, rows=spoilt).exit_code == 1
    assert_rows(ask(), tables[-1])
    load_table(tmp_path, "users", "--redis", store.url, "--bits", 8)
    assert_rows(ask(), atol=np.ptp(ROWS) / 510)
    assert store.client.dbsize() == held


def test_a_store_that_is_down_stuck_or_emptied_gives_503_and_never_zeros(start_redis, serve_table, tmp_path):
    store = start_redis(password="sesame")
    server, ask = serve_table(store.url)
    store.process.send_signal(signal.SIGSTOP)
    assert "Timeout" in ask().error(503, "UNAVAILABLE")
    store.process.send_signal(signal.SIGCONT)
    assert_rows(ask())
    store.client.delete(store.client.keys("opserve:users:*")[0])
    assert "has lost rows" in ask().error(503)
    store.stop()
    assert f'cannot use table "users" in Redis at 127.0.0.1:{store.port}' in ask().error(503)
    store.start()
    assert "load it with `opserve load-table`" in ask().error(503)
    load_table(tmp_path, "users", "--redis", store.url, rows=ROWS[:, :2])
    assert "now has rows of 2 values, not 4" in ask().error(503)
    load_table(tmp_path, "users", "--redis", store.url)
    assert_rows(ask())
    assert "sesame" not in server.log + server.get("/ctr/metadata").body.decode()


def test_a_cluster_spreads_the_table_and_a_lost_node_gives_503(start_redis, serve_table):
    nodes = [start_redis("--cluster-enabled", "yes", "--cluster-port", free_port()) for _ in range(3)]
    addresses = [f"127.0.0.1:{node.port}" for node in nodes]
    for number, node in enumerate(nodes):
        node.client.execute_command("CLUSTER", "ADDSLOTS", *range(number * 2**14 // 3, (number + 1) * 2**14 // 3))
        bus = node.client.config_get("cluster-port")["cluster-port"]
        nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)

    def healthy():
        return all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes)

    wait_until(healthy)
    _, ask = serve_table(f"redis://{addresses[0]}")
    assert all(node.client.dbsize() > 5 for node in nodes)
    assert_rows(ask())
    nodes[2].client.save()
    nodes[2].stop()
    assert "cannot use table" in ask().error(503, "UNAVAILABLE")
    nodes[2].start()
    wait_until(healthy)
    assert_rows(ask())


def test_a_load_names_what_is_wrong_with_the_store(start_redis, tmp_path, monkeypatch):
    store = start_redis(password="sesame")
    bare = f"redis://127.0.0.1:{store.port}"
    assert "AuthenticationError" in load_table(tmp_path, "users", "--redis", bare).output
    assert "should be like redis://" in load_table(tmp_path, "users", "--redis", f"127.0.0.1:{store.port}").output
    monkeypatch.setenv("REDISCLI_AUTH", "sesame")
    assert load_table(tmp_path, "users", "--redis", bare).exit_code == 0
