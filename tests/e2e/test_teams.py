"""Keys per team, on every transport of one server. A test that uses up a limit has its own team."""

import asyncio
import hashlib
import itertools
import json
import queue
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
import yaml
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from tritonclient.utils import InferenceServerException, shared_memory

import opserve_client as opserve
from opserve_common.paddle.general_model import MODEL_HEADER
from opserve_protos.messages import SERVICE, Request, Response
from opserve_protos.paddle import pipeline_pb2
from opserve_protos.paddle.pipeline_pb2_grpc import PipelineServiceStub
from opserve_protos.v1.inference_pb2 import PredictResponse, RolloutRequest
from tests.support.access import every_rpc, every_rule
from tests.support.models import assert_same, direct, house, random, save
from tests.support.servers import FREE_PORTS, Server, bearer, request, wait_until, write_config
from tests.support.stateful import OPS, pipeline_of
from tests.support.triton import inputs_for

pytestmark = pytest.mark.slow

X = random(1, 13)
HOUSE = {"models": ["hou*"]}
TEAMS = {
    "search": {"models": ["house", "total", "split", "caller"]},
    "ads": {"models": ["secret", "total", "caller"]},
    "ops": {"models": "*", "admin": True},
    "ops2": {"models": ["house"], "admin": True},
    "leaver": {"models": ["house", "count"]},
    "hasty": HOUSE | {"rate_limit": "40/day"},
    "slow": HOUSE | {"rate_limit": "1/hour", "burst": 2},
}
CALLER_OPS = """
import numpy as np
from opserve_server.ops import Op

class Name(Op):
    def run(self, inputs, ctx):
        return {"team": np.array([ctx.team])}

class Ask(Op):
    def __init__(self, setup):
        self.models = setup.models

    def run(self, inputs, ctx):
        return next(iter(self.models.call("secret_name", inputs)))
"""


def key(team):
    return f"key-of-{team}"


def write_keys(file, teams):
    hashes = {team: f"sha256:{hashlib.sha256(key(team).encode()).hexdigest()}" for team in teams}
    entries = {team: {"keys": [hashes[team]], **rights} for team, rights in teams.items()}
    file.write_text(yaml.safe_dump({"format": 1, "teams": entries}))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    for path, seed in {"house/1": 0, "secret/1": 5, "split/1": 1}.items():
        save(house(seed), folder / "repository" / path / "model.onnx")
    (folder / "stateful_ops.py").write_text(OPS)
    (folder / "caller_ops.py").write_text(CALLER_OPS)
    reader = {"op": "reader", "inputs": {"x": {"dtype": "float32", "shape": [-1, 13]}}}
    models = {"total": {"pipeline": pipeline_of("Total")}}
    for name, op in {"count": "sample_ops:Count", "caller": "caller_ops:Ask", "secret_name": "caller_ops:Name"}.items():
        models[name] = {"pipeline": [reader, {"op": op}]}
    write_keys(folder / "keys.yaml", TEAMS)
    settings = {"keys_file": "keys.yaml", "model_repository": "repository", "state_dir": "state", "access_log": True}
    settings |= {"model_control_mode": "explicit", "load_model": "*", "allow_client_shm": True, "canary_percent": 50}
    config = write_config(folder, models, thread=1, proxy_processes=2, canary_max_latency_ratio=1e6, **settings)
    server = Server("serve", *FREE_PORTS, "--config", config, "--proxy-processes", 2, api_key=key("ops"))
    server.folder = folder
    try:
        yield server.ready()
    finally:
        server.stop()


def post(server, team, model="house", **headers):
    return server.predict(model, {"x": X}, headers=bearer(key(team)) | headers)


def metadata(team):
    return [("authorization", f"Bearer {key(team)}")]


def test_a_team_calls_its_own_models_and_no_others(server):
    assert_same(post(server, "search").result, direct(house(), {"x": X}))
    assert_same(post(server, "ads", "secret").result, direct(house(5), {"x": X}))
    hidden, absent = (post(server, "search", name).error(404) for name in ("secret", "zzzzzz"))
    assert hidden.replace("secret", "zzzzzz") == absent
    post(server, "stranger").error(401)
    with server.client(api_key=key("ops2")) as only_model:
        assert only_model.metadata().name == "house"
    with server.client("secret", api_key=key("search")) as client, pytest.raises(opserve.NotFound):
        client.predict({"x": X})


def test_a_large_body_keeps_its_team_in_the_other_process(server):
    body = {"x": [[0] * 13] * 30_000}
    assert server.predict("house", body, headers=bearer(key("search"))).status == 200
    assert server.predict("secret", body, headers=bearer(key("search"))).status == 404


def test_nothing_that_a_team_can_read_names_another_teams_model(server):
    post(server, "ads", "secret")
    gets = ["/health/ready", "/metrics", "/openapi.json", "/v1/models", "/v1/console/status", "/v2/models/stats"]
    gets += ["/secre/metadata", "/v2/models/secre", "/v2/models/secre/config", "/v1/models/secre"]
    calls = [("GET", path, None) for path in gets] + [("POST", "/v2/repository/index", None)]
    calls += [("POST", "/v1/embeddings", '{"model": "secre", "input": "a"}')]
    for method, path, body in calls:
        everything, own = (server.request(method, path, body, bearer(key(team))).body for team in ("ops", "search"))
        assert b"secret" in everything, path
        assert b"secret" not in own, path
    assert server.request("GET", "/metrics", None, bearer(key("search"))).metric("team_requests_total", team="ads") == 0


def test_health_checks_need_no_key_and_tell_of_no_model(server):
    assert request(server.http, "GET", "/health/ready").json == {"ready": True}
    with grpc.insecure_channel(server.grpc) as channel:
        check = HealthStub(channel).Check
        assert check(HealthCheckRequest()).status == 1
        assert check(HealthCheckRequest(service="secret"), metadata=metadata("ads")).status == 1
        for sent in (None, metadata("search")):
            with pytest.raises(grpc.RpcError, match="unknown service or model"):
                check(HealthCheckRequest(service="secret"), metadata=sent)


def test_paddles_and_tritons_grpc_services_enforce_the_same(server):
    tensor = {"name": "x", "elem_type": 1, "shape": [1, 13], "float_data": X.ravel().tolist()}
    with grpc.insecure_channel(server.grpc) as channel:
        call = pipeline_pb2.Request(name="secret", tensors=[tensor])
        assert PipelineServiceStub(channel).inference(call, metadata=metadata("ads")).err_no == 0
        assert "unknown model" in PipelineServiceStub(channel).inference(call, metadata=metadata("search")).err_msg
    with triton_grpc.InferenceServerClient(server.grpc) as client:
        client.infer("secret", inputs_for(triton_grpc, x=X), headers=dict(metadata("ads")))
        with pytest.raises(InferenceServerException, match="NOT_FOUND"):
            client.infer("secret", inputs_for(triton_grpc, x=X), headers=dict(metadata("search")))


def test_a_model_that_calls_another_does_so_for_the_same_team(server):
    assert [post(server, team, "caller").result["team"] for team in ("search", "ads")] == [["search"], ["ads"]]


def test_only_an_admin_administers_and_only_its_own_models(server):
    def load(team, model):
        return server.request("POST", f"/v2/repository/models/{model}/load", None, bearer(key(team)))

    assert [load(team, "house").status for team in ("search", "ops2")] == [403, 200]
    assert load("ops2", "secret").status == load("ops2", "secre").status != 200
    assert b"secret" not in load("ops2", "secre").body
    assert server.request("GET", "/v2/systemsharedmemory/status", None, bearer(key("search"))).status == 403
    with server.client(api_key=key("search")) as client, pytest.raises(opserve.PermissionDenied, match="admin: true"):
        client._change_rollout(RolloutRequest(action="ROLLBACK", model="house"))
    with server.client(api_key=key("ops2")) as client, pytest.raises(opserve.NotFound):
        client._change_rollout(RolloutRequest(action="ROLLBACK", model="secret"))


def test_an_admin_cannot_make_another_teams_model_the_step_of_its_own(server):
    def load(step):
        tensors = {"input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 13]}]}
        tensors["output"] = [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1, 1]}]
        output = next(iter(direct(house(), {"x": X})))
        steps = [{"model_name": step, "model_version": -1, "input_map": {"x": "x"}, "output_map": {output: "y"}}]
        config = json.dumps({"platform": "ensemble", **tensors, "ensemble_scheduling": {"step": steps}})
        body = json.dumps({"parameters": {"config": config}})
        return server.request("POST", "/v2/repository/models/house/load", body, bearer(key("ops2")))

    hidden, absent = load("secret"), load("zzzzzz")
    assert hidden.status == 403
    assert hidden.json["error"].replace("secret", "zzzzzz") == absent.json["error"]
    assert_same(post(server, "ops2").result, direct(house(), {"x": X}))


def test_every_route_treats_another_teams_model_as_one_that_does_not_exist(server):
    def seen(team, method, rule, name):
        path = re.sub(r"<any\(['\"]?([\w.]+).*?>|<(?:\w+:)?(\w+)>", lambda m: m[1] or names.get(m[2], name), rule)
        body = json.dumps({"model": name, "name": name, "feed": {"x": X.tolist()}}) if method == "POST" else None
        headers = bearer(key(team)) | {"X-Request-Id": "same", MODEL_HEADER: name}
        reply = server.request(method, f"{path}?model={name}", body, headers)
        assert reply.status != 500, path
        return reply.status, reply.body.replace(name.encode(), b"NAME")

    names, counting = {"version": "1"}, {"/metrics", "/v1/console/status"}
    for rule, team in itertools.product(every_rule(), ("search", "ops2")):
        for method in rule.methods - {"HEAD", "OPTIONS"}:
            hidden, absent = (seen(team, method, rule.rule, name) for name in ("secret", "zzzzzz"))
            assert b"secret" not in absent[1], rule
            assert hidden == absent or rule.rule in counting, rule


def test_every_rpc_treats_another_teams_model_as_one_that_does_not_exist(server):
    def seen(team, method, field, name):
        """The name goes in each of the first fields in turn, since the messages differ."""
        message, sent = bytes([field << 3 | 2, len(name)]) + name.encode(), [*metadata(team), (MODEL_HEADER, name)]
        call = channel.stream_stream(method)(iter([message]), metadata=sent)
        try:
            outcome = next(call, None)
        except grpc.RpcError as failure:
            outcome = failure.code(), failure.details()
        call.cancel()
        return re.sub("[0-9a-f]{16}", "ID", repr(outcome)).replace(name, "NAME")

    with grpc.insecure_channel(server.grpc) as channel:
        for case in itertools.product(("search", "ops2"), sorted(every_rpc()), (1, 2, 3)):
            hidden, absent = (seen(*case, name) for name in ("secret", "zzzzzz"))
            assert "secret" not in absent, case
            assert hidden == absent or case[1].endswith("GetMetrics"), case


def test_one_limit_holds_over_processes_transports_and_groups(server):
    async def together():
        async with opserve.AsyncClient(server.grpc, "house", api_key=key("hasty")) as client:
            await client.metadata()
            return await asyncio.gather(*(client.predict({"x": X}) for _ in range(count)), return_exceptions=True)

    count = 15
    outcomes = asyncio.run(together())
    with ThreadPoolExecutor(8) as threads:
        assert [reply.status for reply in threads.map(lambda _: post(server, "hasty"), range(16))] == [200] * 16
    outcomes += asyncio.run(together())
    assert [type(each) for each in outcomes].count(opserve.Prediction) == 24
    assert [type(each) for each in outcomes].count(opserve.RateLimited) == 6
    assert server.metric("team_requests_total", team="hasty", model="house", code="OK") == 40
    assert server.metric("team_requests_total", team="hasty", code="RATE_LIMITED") == 6


def test_a_caller_past_its_limit_learns_when_to_come_back(server):
    assert [post(server, "slow").status for _ in range(2)] == [200, 200]
    reply = post(server, "slow")
    assert '"slow"' in reply.error(429, "RATE_LIMITED")
    assert 3000 < int(reply.headers["Retry-After"]) <= 3600
    with server.client("house", api_key=key("slow")) as client, pytest.raises(opserve.RateLimited) as refusal:
        client.predict({"x": X})
    assert 3000 < refusal.value.retry_after_s <= 3600


def test_one_teams_sequence_does_not_exist_for_another(server):
    def step(team, x, **flags):
        with triton_http.InferenceServerClient(server.http) as client:
            inputs = inputs_for(triton_http, x=np.int64([x]))
            return client.infer("total", inputs, sequence_id=7, headers=bearer(key(team)), **flags).as_numpy("x").item()

    assert step("search", 3, sequence_start=True) == 3
    with pytest.raises(InferenceServerException, match="is not open"):
        step("ads", 100, sequence_end=True)
    assert step("search", 4, sequence_end=True) == 7
    assert step("ads", 1, sequence_start=True, sequence_end=True) == 1


def test_one_teams_shared_memory_is_out_of_anothers_reach(server):
    name, own, other = f"/opserve-test-{uuid.uuid4().hex}", dict(metadata("ops")), dict(metadata("ops2"))
    region = shared_memory.create_shared_memory_region("r", name, X.nbytes)
    try:
        with triton_grpc.InferenceServerClient(server.grpc) as client:
            client.register_system_shared_memory("r", name, X.nbytes, headers=own)
            placed = triton_grpc.InferInput("x", X.shape, "FP32")
            placed.set_shared_memory("r", X.nbytes)
            assert not client.get_system_shared_memory_status(headers=other).regions
            client.unregister_system_shared_memory(headers=other)
            with pytest.raises(InferenceServerException, match="not registered"):
                client.infer("house", [placed], headers=other)
            with pytest.raises(InferenceServerException, match="another team"):
                client.register_system_shared_memory("mine", name, X.nbytes, headers=other)
            client.infer("house", [placed], headers=own)
    finally:
        shared_memory.destroy_shared_memory_region(region)


def test_a_routing_key_chooses_one_version_on_every_transport(server):
    save(house(2), server.folder / "repository/split/2/model.onnx")
    assert server.request("POST", "/v2/repository/models/split/load").status == 200
    wait_until(lambda: server.statuses()["split", "2"].canary)
    users = [f"user{number}" for number in range(16)]

    def by_header(user):
        return post(server, "search", "split", **{"X-Routing-Key": user}).headers["X-Model-Version"]

    async def in_groups():
        async with opserve.AsyncClient(server.grpc, "split", api_key=key("search")) as client:
            await client.metadata()
            return await asyncio.gather(*(client.predict({"x": X}, routing_key=user) for user in users))

    versions = list(map(by_header, users))
    assert set(versions) == {"1", "2"}
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(by_header, users)) == versions
    assert [each.version for each in asyncio.run(in_groups())] == versions
    with grpc.insecure_channel(server.grpc) as channel:
        predict = channel.unary_unary(f"/{SERVICE}/Predict", b"".join, PredictResponse.FromString)
        message, sent = Request("split", inputs={"x": X}).to_wire(), metadata("search")
        assert [predict(message, metadata=[*sent, ("x-routing-key", user)]).version for user in users] == versions
    assert {by_header("") for _ in users} == {by_header("search")}
    assert "X-Routing-Key" in post(server, "search", **{"X-Routing-Key": "k" * 257}).error(400)


def test_the_file_reloads_and_a_bad_edit_keeps_the_old_keys(server):
    file, replies = server.folder / "keys.yaml", queue.SimpleQueue()
    with triton_grpc.InferenceServerClient(server.grpc) as triton, server.client("count", api_key=key("leaver")) as own:

        def on_stream():
            triton.async_stream_infer("house", inputs_for(triton_grpc, x=X))
            return replies.get(timeout=60)

        triton.start_stream(lambda result, error: replies.put(error), headers=dict(metadata("leaver")))
        parts = own.stream({"x": X}, parameters={"to": 2, "at": 1, "wait_for": str(gate := server.folder / "gate")})
        next(parts)
        file.write_text(f"format: 1\nteams:\n  leaver: {{keys: [{key('leaver')}], models: [house]}}\n")
        wait_until(lambda: "the keys from before stay in force" in server.log)
        assert server.metric("keys_file_ok") == 0
        assert on_stream() is None
        assert post(server, "leaver").status == 200

        write_keys(file, {team: rights for team, rights in TEAMS.items() if team != "leaver"} | {"joiner": HOUSE})
        with pytest.raises(opserve.Unauthenticated):
            next(parts)
        gate.touch()
        assert "API key" in on_stream().message()
    assert post(server, "leaver").status == 401
    wait_until(lambda: post(server, "joiner").status == 200)
    assert server.metric("keys_file_ok") == 1


def test_teams_that_wait_for_one_load_each_stay_themselves(serve, tmp_path):
    (tmp_path / "caller_ops.py").write_text(CALLER_OPS)
    reader = {"op": "reader", "inputs": {"x": {"dtype": "float32", "shape": [-1, 13]}}}
    models = {"name": {"pipeline": [reader, {"op": "caller_ops:Name"}]}}
    write_keys(tmp_path / "keys.yaml", teams := {team: {"models": "name"} for team in "abc"})
    server = serve("--config", write_config(tmp_path, models, keys_file="keys.yaml", memory_budget="1GB"), "--no-proxy")
    with grpc.insecure_channel(server.grpc) as channel:
        predict = channel.unary_unary(f"/{SERVICE}/Predict", b"".join, PredictResponse.FromString)
        calls = [predict.future(Request("name", inputs={"x": X}).to_wire(), metadata=metadata(team)) for team in teams]
        assert [Response.from_proto(call.result()).outputs["team"].item() for call in calls] == list(teams)


def test_the_access_log_names_the_team_and_never_the_key(server):
    post(server, "search", **{"X-Request-Id": "logged"})
    for entry in ("POST /house/prediction 200", "predict house OK"):
        wait_until(lambda entry=entry: re.search(rf"{entry} [\d.]+ ms team=search request_id=logged", server.log))
    assert "key-of" not in server.log + server.get("/metrics").body.decode()


def test_a_separate_proxy_enforces_the_keys_and_will_not_front_a_server_that_cannot(server, launch, zoo):
    file = server.folder / "keys.yaml"
    keyed, careless = (
        launch("proxy", "--port", 0, "--upstream", upstream.grpc, "--keys-file", file) for upstream in (server, zoo)
    )
    statuses = [post(keyed.ready(), "search", model).status for model in ("house", "secret")]
    assert [*statuses, post(keyed, "stranger").status] == [200, 404, 401]
    assert "give it --keys-file" in json.dumps(post(careless.ready(), "search").json)
