"""A separate proxy in front of the servers behind one name, over TLS."""

import asyncio
import contextlib
import socket
from concurrent import futures
from dataclasses import astuple
from types import SimpleNamespace
from unittest import mock

import pytest

from opserve_client import AsyncClient, Unavailable
from opserve_proxy.discovery import Discovery
from opserve_proxy.upstream import Upstream
from tests.support.access import proxy_settings
from tests.support.certificates import Authority, serving
from tests.support.servers import Server, bearer, free_port, request, wait_until
from tests.support.traffic import ask, assert_right, good_traffic, obedient_config, runs

pytestmark = pytest.mark.slow

NAME, KEY = "servers.test", "sesame"
HOSTS = ("127.0.0.2", "127.0.0.3")
# Stands in for DNS in the proxy's processes. tests/real/test_kubernetes.py uses the system's resolver.
RESOLVER = f"""
import pathlib, socket

def getaddrinfo(host, *arguments, real=socket.getaddrinfo, **options):
    hosts = pathlib.Path(__file__).with_name("addresses").read_text().split() if host == {NAME!r} else [host]
    if not hosts:
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    return [entry for each in hosts for entry in real(each, *arguments, **options)]

socket.getaddrinfo = getaddrinfo
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The tests below run in order, and some stop parts of it."""
    folder, port = tmp_path_factory.mktemp("fleet"), free_port()
    authority, config = Authority(folder), obedient_config(folder, server={"api_key": KEY})
    files, caller = authority.issue(NAME, HOSTS[0]), authority.issue("proxy")
    (folder / "sitecustomize.py").write_text(RESOLVER)

    def point_at(*hosts):
        (folder / "next").write_text(" ".join(hosts))
        (folder / "next").rename(folder / "addresses")

    point_at(HOSTS[0])
    serve = ("serve", "--no-proxy", "--config", config, "--grpc-port", port, *serving(files))
    tls = ("--upstream-ca", caller.ca, "--upstream-cert", caller.cert, "--upstream-key", caller.key)
    proxy = ("proxy", "--config", config, "--port", 0, "--proxy-processes", 1, "--drain-timeout-s", 0.2, *tls)
    with contextlib.ExitStack() as started:
        processes = []
        for arguments, env in (
            ((*serve, "--host", HOSTS[0], "--metrics-port", 0), {}),
            ((*serve, "--host", HOSTS[1]), {}),
            ((*proxy, "--upstream", f"{NAME}:{port}"), {"PYTHONPATH": str(folder)}),
        ):
            processes.append(Server(*arguments, env=env, api_key=KEY))
            started.callback(processes[-1].stop)
        *servers, proxy = (process.ready() for process in processes)
        yield SimpleNamespace(servers=servers, proxy=proxy, point_at=point_at, caller=caller)


def stub_dns(monkeypatch, found):
    def getaddrinfo(host, *_, **__):
        if host not in found:
            raise socket.gaierror
        return [(0, 0, 0, "", (each, 0)) for each in found[host]]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    # The thread that looks again would outlive the stub.
    monkeypatch.setattr("opserve_proxy.discovery.threading", mock.Mock())


def answered(fleet, server):
    return fleet.proxy.metric("requests_total", code="OK", upstream=server.grpc)


def hold(proxy, background, folder):
    """Starts a request that runs until the file `gate` exists."""
    reply = background(ask, proxy, wait_for=str(folder / "gate"), started=str(folder / "started"))
    wait_until(lambda: runs(folder / "started") or reply.done())
    return reply


def test_a_proxy_verifies_the_name_and_not_the_address(fleet, monkeypatch):
    async def status(name):
        port = fleet.servers[0].grpc.partition(":")[2]
        files = dict(
            zip(("upstream_ca", "upstream_cert", "upstream_key"), map(str, astuple(fleet.caller)), strict=True)
        )
        upstream = Upstream(proxy_settings(upstream=f"{name}:{port}", api_key=KEY, **files))
        try:
            return await upstream.router.status(None)
        finally:
            await upstream.abandon()

    stub_dns(monkeypatch, {NAME: HOSTS[:1], "other.test": HOSTS[:1]})
    assert asyncio.run(status(NAME)).ready
    # The certificate is for this address too.
    with pytest.raises(Unavailable, match="its certificate is for another name"):
        asyncio.run(status("other.test"))


def test_a_server_without_a_proxy_has_a_metrics_port(fleet):
    reply = request(fleet.servers[0].metrics, "GET", "/metrics", None, bearer(KEY), fleet.caller)
    assert b'opserve_ready{model="house",version="1"} 1' in reply.body


def test_the_proxy_follows_the_name_and_a_server_that_leaves_it_finishes_its_calls(fleet, background, tmp_path):
    held = hold(fleet.proxy, background, tmp_path)
    fleet.point_at(HOSTS[1])
    wait_until(lambda: f"the servers are now {fleet.servers[1].grpc}\n" in fleet.proxy.log)
    assert_right(ask(fleet.proxy))
    # The second server's count is the only one now.
    assert fleet.proxy.metric("requests_total", code="OK") == 1
    # Long enough for an idle connection to be closed.
    assert not futures.wait([held], 1.5).done
    (tmp_path / "gate").touch()
    assert_right(held.result())
    assert len(runs(tmp_path / "started")) == 1


def test_two_servers_share_the_load_and_stopping_one_fails_no_call(fleet):
    with good_traffic(fleet.proxy) as traffic:
        fleet.point_at(*HOSTS)
        wait_until(lambda: min(answered(fleet, server) for server in fleet.servers) >= 20)
        # From here on DNS fails, and the proxy keeps what it knew.
        fleet.point_at()
        fleet.servers[0].process.terminate()
        assert fleet.servers[0].process.wait(60) == 0
        traffic.flow()


def test_closing_a_client_ends_its_open_stream_with_an_error(fleet, tmp_path):
    async def call():
        options = {"api_key": KEY, "tls": fleet.caller, "channel_options": {"grpc.default_authority": NAME}}
        parameters = {"wait_for": str(tmp_path / "gate"), "started": str(tmp_path / "started")}
        async with AsyncClient(fleet.servers[1].grpc, **options) as client:
            part = asyncio.ensure_future(anext(client.stream({"x": [0] * 13}, parameters=parameters)))
            await asyncio.to_thread(wait_until, lambda: runs(tmp_path / "started") or part.done())
        (tmp_path / "gate").touch()
        await part

    with pytest.raises(Unavailable, match="the client was closed"):
        asyncio.run(call())


def test_at_its_drain_timeout_the_proxy_answers_what_is_left(fleet, background, tmp_path):
    held = hold(fleet.proxy, background, tmp_path)
    fleet.proxy.process.terminate()
    assert "the proxy stopped" in held.result().error(503, "UNAVAILABLE")
    (tmp_path / "gate").touch()
    assert fleet.proxy.process.wait(60) == 0
    assert "Traceback" not in fleet.proxy.log


def test_which_endpoints_are_looked_up(monkeypatch):
    stub_dns(monkeypatch, {"both.test": ["::1", "127.0.0.3", "127.0.0.2"], "six.test": ["::1"]})
    as_given = ["127.0.0.1:3", "[::1]:4", "unix:/run/grpc", "dns:///both.test:5", "unknown.test:6"]
    assert Discovery(["both.test:1", "six.test:2", *as_given]).targets == (
        *(("127.0.0.2:1", "both.test:1"), ("127.0.0.3:1", "both.test:1"), ("[::1]:2", "six.test:2")),
        *((endpoint, None) for endpoint in as_given),
    )
