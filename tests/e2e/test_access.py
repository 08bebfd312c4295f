"""The API key, and the origins that a server lists."""

import asyncio
import json
import re
import socket
import threading

import grpc
import jsonschema_rs
import pytest

import opserve_client as opserve
from opserve_proxy.upstream import Upstream
from opserve_server.base.config.access import ready_to_listen
from opserve_server.base.config.loading import load_config, load_proxy_settings
from opserve_server.base.config.schema import ServerSettings
from opserve_server.base.errors import StartupError
from tests.support.access import cors_headers, every_rpc, every_rule, preflight, proxy_settings
from tests.support.models import assert_same, direct, house, random, save
from tests.support.servers import FREE_PORTS, Server, bearer, read_reply, request

KEY = "sesame-7c1f09e2"
FRIEND, STRANGER = "https://friend.example", "https://stranger.example"
X = random(1, 13)
BODY = json.dumps({"feed": {"x": X.tolist()}})
OPEN_ROUTES = {"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/", "/v1/console/static/<file>"}
OPEN_RPCS = {
    *("/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"),
    *("/inference.GRPCInferenceService/ServerLive", "/inference.GRPCInferenceService/ServerReady"),
}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    (folder / "house/1").mkdir(parents=True)
    save(house(), folder / "house/1/model.onnx")
    models = ("--model-repository", folder, "--model-control-mode", "explicit", "--load-model", "house")
    flags = ("--cors-origin", "HTTPS://Friend.example:443/", "--log-level", "debug")
    flags += ("--allowed-host", "Models.example,*.svc")
    server = Server("serve", *FREE_PORTS, *models, *flags, env={"OPSERVE_API_KEY": f"{KEY}\n"}, api_key=KEY)
    try:
        yield server.ready()
    finally:
        server.stop()


def test_every_route_but_health_and_static_files_needs_the_key(locked):
    opened, rules = set(), every_rule()
    assert {"/metrics", "/<path:name>/prediction", "/GeneralModelService/debug"} < {rule.rule for rule in rules}
    for rule in rules:
        path = re.sub(r"<any\(['\"]?([\w.]+).*?>|<.*?>", lambda found: found[1] or "house", rule.rule)
        for method in rule.methods:
            reply = request(locked.http, method, path, BODY)
            if reply.status != 401:
                opened.add(rule.rule)
                continue
            assert reply.headers["WWW-Authenticate"] == "Bearer"
            assert method == "HEAD" or "needs an API key" in str(reply.json["error"])
            assert request(locked.http, method, path, BODY, bearer(KEY[:-1])).status == 401
    assert opened == OPEN_ROUTES


def test_every_rpc_but_health_needs_the_key(locked):
    def refused(channel, method, key):
        call = channel.stream_stream(method)(iter([b""]), metadata=[("authorization", f"Bearer {key}")] if key else ())
        try:
            next(call, None)
        except grpc.RpcError as failure:
            return failure.code() is grpc.StatusCode.UNAUTHENTICATED
        finally:
            call.cancel()
        return False

    methods = every_rpc()
    assert {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", "/opserve.v1.Inference/Predict"} < methods
    with grpc.insecure_channel(locked.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        for key, expected in ((None, OPEN_RPCS), (KEY + "x", OPEN_RPCS), (KEY, methods)):
            assert {method for method in methods if not refused(channel, method, key)} == expected


@pytest.mark.parametrize(("method", "path"), [("GET", "/no/such"), ("DELETE", "/metrics"), ("OPTIONS", "/metrics")])
def test_a_caller_without_the_key_cannot_tell_what_exists(locked, method, path):
    request(locked.http, method, path).error(401, "UNAUTHENTICATED")


def test_readiness_names_no_model_without_the_key(locked):
    assert request(locked.http, "GET", "/health/ready").json == {"ready": True}
    assert [model["name"] for model in locked.get("/health/ready").json["models"]] == ["house"]


def test_readiness_fits_its_schema_with_the_key_and_without(locked):
    document = locked.get("/openapi.json").json
    schema = document["paths"]["/health/ready"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    for reply in (request(locked.http, "GET", "/health/ready"), locked.get("/health/ready")):
        jsonschema_rs.validate(schema | {"components": document["components"]}, reply.json)


def test_a_request_is_refused_before_its_body_is_sent(locked):
    host, _, port = locked.http.partition(":")
    with socket.create_connection((host, int(port)), timeout=90) as connection:
        connection.sendall(b"POST /house/prediction HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n")
        connection.sendall(b"Expect: 100-continue\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 401"
    with locked.begin_upload("house", 10**6, b"") as connection:
        assert connection.recv(12) == b"HTTP/1.1 401"

    done = threading.Event()
    with grpc.insecure_channel(locked.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_unary("/opserve.v1.Inference/Predict").future(iter(done.wait, True), timeout=60)
        assert call.code() is grpc.StatusCode.UNAUTHENTICATED
        done.set()


def test_a_caller_that_sends_a_large_body_first_still_hears_why(locked):
    size = 8 * 2**20
    read_reply(locked.begin_upload("house", size, bytes(size))).error(401)


@pytest.mark.parametrize(
    ("header", "status"),
    [
        *((header, 200) for header in (f"Bearer {KEY}", f"bearer  {KEY} ")),
        *((header, 401) for header in (KEY, f"Basic {KEY}", "Bearer", f"Bearer {KEY.upper()}", f"Bearer {KEY}é")),
    ],
)
def test_only_the_key_as_a_bearer_token_is_taken(locked, header, status):
    reply = locked.post("house", BODY, {"Authorization": header})
    assert reply.status == status
    assert KEY not in reply.body.decode()


def test_the_clients_send_the_key_on_every_kind_of_call(locked):
    async def call(key):
        async with opserve.AsyncClient(locked.grpc, api_key=key) as client:
            return [await client.predict({"x": X}), *[part async for part in client.stream({"x": X})]]

    with locked.client() as client, locked.client(hedge_after_ms=100) as hedging:
        results = [client.predict({"x": X}), *client.stream({"x": X}), hedging.predict({"x": X})]
    for result in [*results, *asyncio.run(call(KEY)), locked.post("house", BODY).result]:
        assert_same(result, direct(house(), {"x": X}))
    with locked.client(api_key=None) as client, pytest.raises(opserve.Unauthenticated, match="needs an API key"):
        client.predict({"x": X})
    with pytest.raises(opserve.Unauthenticated, match="not one"):
        asyncio.run(call("other"))
    with pytest.raises(ValueError, match="api_key cannot go in a header"):
        opserve.Client(locked.grpc, api_key="two\nlines")


def test_a_proxy_with_the_wrong_key_does_not_blame_its_caller(locked):
    async def call():
        upstream = Upstream(proxy_settings(upstream=locked.grpc, api_key="other"))
        try:
            await upstream.router.metadata("house", "", None)
        finally:
            await upstream.abandon()

    with pytest.raises(opserve.Unavailable, match="refused the proxy; give both the same --api-key"):
        asyncio.run(call())


def test_the_key_is_in_no_log_command_line_worker_or_repr(locked):
    assert locked.post("house", BODY).status == 200
    assert "POST /house/prediction 200" in locked.log
    [worker] = locked.workers()
    texts = [locked.log, worker.environ(), *(child.cmdline() for child in locked.children())]
    texts += [load_config(None, ["builtin:example"], [], {"api_key": KEY}), proxy_settings(api_key=KEY)]
    assert [text for text in map(repr, texts) if KEY in text] == []


@pytest.mark.parametrize(
    ("text", "fault"),
    [("0123", "is not text"), ("[1234567]", "is not text"), ("' '", "is empty"), ("1234567é", "cannot go in a header")],
)
def test_a_key_that_cannot_work_stops_start_up_and_is_not_shown(tmp_path, text, fault):
    (tmp_path / "config.yaml").write_text(f"server:\n  api_key: {text}\n")
    with pytest.raises(StartupError, match=f"server.api_key {fault}") as failure:
        load_proxy_settings(tmp_path / "config.yaml", {})
    assert "1234567" not in str(failure.value)


def test_an_empty_variable_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("OPSERVE_API_KEY", "")
    with pytest.raises(StartupError, match="OPSERVE_API_KEY is empty"):
        load_proxy_settings(None, {})


def test_baidu_std_cannot_go_with_a_key(launch):
    message = launch("serve", *FREE_PORTS, "--model", "builtin:example", "--brpc-port", 0, "--api-key", KEY).failure()
    assert message.startswith("--brpc-port cannot go with --api-key")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_listening_beyond_loopback_needs_a_key_or_no_auth(host):
    with pytest.raises(StartupError, match="Set OPSERVE_API_KEY or --keys-file, or give --no-auth"):
        ready_to_listen(ServerSettings(host=host))
    for lock in ({"api_key": KEY}, {"tls_client_ca": "ca.pem"}, {"no_auth": True}):
        assert ready_to_listen(ServerSettings(host=host, **lock)).host == host


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "localhost"])
def test_loopback_needs_no_key_and_its_name_is_allowed(host):
    assert host in ready_to_listen(ServerSettings(host=host)).allowed_host


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("10.1.2.3:80", "[::1]:9292", "LocalHost", "models.example:443", "MODELS.example.")),
        ("opserve.default.svc:9292", 200),
        *((host, 403) for host in ("a.models.example", "localhost.example", "127.0.0.1.example", "svc", "nosvc")),
    ],
)
def test_only_addresses_and_listed_names_are_answered(locked, host, status):
    assert locked.post("house", BODY, {"Host": host}).status == status
    assert request(locked.http, "GET", "/health/live", None, {"Host": host}).status == status


@pytest.mark.parametrize("text", ["https://a.example", "a.example:80", "a*.example"])
def test_an_allowed_host_is_a_bare_name(text):
    with pytest.raises(StartupError, match="expected a name with no scheme or port"):
        load_proxy_settings(None, {"allowed_host": (text,)})


def test_a_listed_origin_may_call_and_read_errors(locked):
    asked = preflight(locked, "/house/prediction", FRIEND)
    assert (asked.status, asked.headers["Access-Control-Allow-Headers"]) == (204, "authorization, content-type")
    answered = locked.post("house", BODY, {"Origin": FRIEND})
    refused = request(locked.http, "POST", "/house/prediction", BODY, {"Origin": FRIEND})
    assert (answered.status, refused.status) == (200, 401)
    assert "X-Request-Id" in answered.headers["Access-Control-Expose-Headers"]
    for reply in (asked, answered, refused):
        assert (reply.headers["Access-Control-Allow-Origin"], reply.headers["Vary"]) == (FRIEND, "Origin")
    for origin in (STRANGER, f"{FRIEND}.stranger.example", "null"):
        for reply in (preflight(locked, "/house/prediction", origin), locked.post("house", BODY, {"Origin": origin})):
            assert (reply.status, cors_headers(reply)) == (403, {})


@pytest.mark.parametrize("verb", ["load", "unload"])
def test_not_even_a_listed_origin_with_the_key_loads_or_unloads(locked, verb):
    path = f"/v2/repository/models/house/{verb}"
    for reply in (locked.request("POST", path, "{}", {"Origin": FRIEND}), preflight(locked, path, FRIEND)):
        assert reply.status == 403
        assert "cannot load or unload" in reply.json["error"]
    assert locked.post("house", BODY).status == 200


def test_the_servers_own_page_may_load(locked):
    assert (
        locked.request("POST", "/v2/repository/models/house/load", "", {"Origin": f"http://{locked.http}"}).json == {}
    )


def test_origins_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("OPSERVE_CORS_ORIGIN", "http://A.example:80/, http://[::1]:3000,*")
    assert load_proxy_settings(None, {}).cors_origin == ("http://a.example", "http://[::1]:3000", "*")
    for text in ("a.example", "https://a.example/app", "https://*.example"):
        with pytest.raises(StartupError, match="expected an origin"):
            load_proxy_settings(None, {"cors_origin": (text,)})
