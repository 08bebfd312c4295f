"""configs/deploy: a real API server judges the manifests, and each container's command line runs as written."""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import grpc
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.certificates import Authority
from tests.support.models import house, save
from tests.support.namespaces import joined_namespaces, loopback_namespace
from tests.support.servers import ROOT, Server, bearer, request, wait_until
from tests.support.traffic import Traffic, ask, assert_right

pytestmark = [pytest.mark.real, pytest.mark.release]

DEPLOY, TOOLS = ROOT / "configs/deploy", ROOT / ".tools/kubernetes/bin"
BIN = Path(sys.executable).parent
KEY = "sesame"


@pytest.fixture(scope="module")
def rendered():
    return subprocess.check_output([TOOLS / "kubectl", "kustomize", DEPLOY / "kubernetes"], text=True)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against an API server that has no nodes. Pods must meet the restricted security standard."""
    folder = tmp_path_factory.mktemp("cluster")
    files = Authority(folder).issue("127.0.0.1")
    (folder / "tokens.csv").write_text("token,admin,1,system:masters\n")
    with loopback_namespace() as namespace:

        def run(*arguments, stdin=None):
            server = ("--server=https://127.0.0.1:6443", f"--certificate-authority={files.ca}", "--token=token")
            command = namespace.command(TOOLS / "kubectl", *server, "--warnings-as-errors", *arguments)
            return subprocess.run(command, input=stdin, capture_output=True, text=True, env=bare(HOME=str(folder)))

        etcd = Server(f"--data-dir={folder}/etcd", command=namespace.command(TOOLS / "etcd"))
        api = Server(
            *("--etcd-servers=http://127.0.0.1:2379", "--service-cluster-ip-range=198.51.100.0/24"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={files.cert}", f"--tls-private-key-file={files.key}"),
            *(f"--service-account-key-file={files.key}", f"--service-account-signing-key-file={files.key}"),
            *("--service-account-issuer=https://127.0.0.1", f"--token-auth-file={folder}/tokens.csv"),
            "--disable-admission-plugins=ServiceAccount",
            command=namespace.command(TOOLS / "kube-apiserver"),
        )
        try:
            wait_until(lambda: api.process.poll() is not None or not run("get", "namespace", "default").returncode, 150)
            assert api.process.poll() is None, api.log
            for arguments in (
                ("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"),
                ("apply", "-f", Path(__file__).with_name("kubernetes") / "serving_runtime_crd.yaml"),
                ("wait", "--for=condition=Established", "crd", "--all"),
            ):
                assert not (done := run(*arguments)).returncode, done.stderr
            yield run
        finally:
            api.process.kill()
            api.stop()
            etcd.stop()


def bare(**variables):
    return {"PATH": f"{BIN}:{os.environ['PATH']}", **variables}


def runtime_and_its_pod():
    text = (DEPLOY / "kserve.yaml").read_text()
    containers = yaml.safe_load(text)["spec"]["containers"]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "predictor"}, "spec": {"containers": containers}}
    return f"{text}---\n{yaml.safe_dump(pod)}"


def test_the_api_server_accepts_the_manifests(kubectl):
    for source, stdin in ((("-k", DEPLOY / "kubernetes"), None), (("-f", "-"), runtime_and_its_pod())):
        done = kubectl("apply", "--validate=strict", *source, stdin=stdin)
        assert (done.returncode, done.stderr) == (0, "")
    stored = json.loads(kubectl("get", "deployments,services,hpa,pdb", "-o", "json").stdout)["items"]
    specs = {(item["kind"], item["metadata"]["name"]): item["spec"] for item in stored}
    assert specs["Service", "opserve-server"]["clusterIP"] == "None"
    for name, service in (("opserve-proxy", "opserve"), ("opserve-server", "opserve-server")):
        pod = specs["Deployment", name]["template"]
        assert specs["Service", service]["selector"] == pod["metadata"]["labels"]
        assert specs["PodDisruptionBudget", name]["selector"]["matchLabels"] == pod["metadata"]["labels"]
        assert specs["HorizontalPodAutoscaler", name]["scaleTargetRef"]["name"] == name
        [container] = pod["spec"]["containers"]
        drain_s = int(dict(argument.partition("=")[::2] for argument in container["args"])["--drain-timeout-s"])
        sleep_s = container["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert pod["spec"]["terminationGracePeriodSeconds"] > sleep_s + drain_s + 11


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("livenessProbe:", "livenesProbe:", "unknown field"),
        ("protocolVersions:", "protocolVersion:", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "violate PodSecurity"),
    ],
)
def test_the_api_server_rejects_a_mistake(kubectl, rendered, right, wrong, complaint):
    manifests = f"{rendered}---\n{runtime_and_its_pod()}".replace(right, wrong)
    done = kubectl("apply", "--validate=strict", "--dry-run=server", "-f", "-", stdin=manifests)
    assert done.returncode
    assert complaint in done.stderr
    assert wrong.partition(":")[0] in done.stderr


def instructions(dockerfile, verb):
    lines = (DEPLOY / dockerfile).read_text().splitlines()
    return [line.removeprefix(f"{verb} ") for line in lines if line.startswith(f"{verb} ")]


def start_container(launch, namespace, mnt, container, dockerfile="Dockerfile", hosts="/etc/hosts"):
    """What a runtime would do with the image and a container's `args` and `env`, but with our own opserve.

    The folder `mnt` is its /mnt. It runs as the image's user, who may also read where our Python is installed.
    """
    [entrypoint], [default], [user] = (instructions(dockerfile, verb) for verb in ("ENTRYPOINT", "CMD", "USER"))
    env = dict(pair.split("=") for line in instructions(dockerfile, "ENV") for pair in line.split())
    env |= {variable["name"]: KEY for variable in container.get("env", ())}
    uid, gid = user.split(":")
    reading = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    mounts = (
        f'mount --bind {shlex.quote(str(mnt))} /mnt && mount --bind {shlex.quote(str(hosts))} /etc/hosts && exec "$@"'
    )
    command = namespace.command(
        *("sh", "-c", mounts, "sh", "setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", *reading),
        *("env", "--ignore-environment", *map("=".join, bare(**env).items()), *json.loads(entrypoint)),
    )
    return launch(*container.get("args", json.loads(default)), command=command, cwd="/tmp", api_key=KEY)


def grpc_health(address, service):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service)).status


def assert_probes_pass(container, namespace):
    """As the kubelet makes them: on the pod's address, with no key."""
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
    probes = [probe for name, probe in container.items() if name.endswith("Probe")]
    assert probes
    for probe in probes:
        if call := probe.get("grpc"):
            status = namespace.call(grpc_health, f"{namespace.address}:{call['port']}", call.get("service", ""))
            assert status == health_pb2.HealthCheckResponse.SERVING
        else:
            port, path = probe["httpGet"]["port"], probe["httpGet"]["path"]
            with namespace.entered():
                assert request(f"{namespace.address}:{ports.get(port, port)}", "GET", path).status == 200


def test_the_pods_run_and_roll_without_failing_a_call(launch, rendered, tmp_path):
    objects = list(yaml.safe_load_all(rendered))
    pods = [item["spec"]["template"]["spec"] for item in objects if item["kind"] == "Deployment"]
    containers = {container["name"]: container for pod in pods for container in pod["containers"]}
    [config] = (item["data"] for item in objects if item["kind"] == "ConfigMap")
    [headless] = (item["metadata"]["name"] for item in objects if item.get("spec", {}).get("clusterIP"))
    (tmp_path / "config").mkdir()
    (tmp_path / "config/models.yaml").write_text(config["models.yaml"])
    hosts = tmp_path / "hosts"

    def point_at(*nodes):
        # In place and at one size, since the file is mounted and may be read at any time.
        with hosts.open("r+" if hosts.exists() else "w") as file:
            file.write("".join(f"{node.address} {headless}\n" for node in nodes).ljust(200))

    def predict(_):
        assert proxy.predict("example", {"measurements": [5.1, 3.5, 1.4, 0.2]}).result["species"] == ["setosa"]

    def answered(node):
        metrics = request(f"{node.address}:9294", "GET", "/metrics", None, bearer(KEY))
        return metrics.metric("requests_total", code="OK")

    with joined_namespaces() as (old, new):
        # The name has no address yet, as when no server is ready.
        point_at()
        proxy = start_container(launch, old, tmp_path, containers["proxy"], hosts=hosts)
        leaving, staying = [start_container(launch, node, tmp_path, containers["server"]) for node in (old, new)]
        for each in (proxy, leaving, staying):
            each.ready()
        assert_probes_pass(containers["server"], new)
        with old.entered():
            proxy.http = f"{old.address}:9292"
            assert headless in proxy.get("/health/ready").error(503)
            point_at(old)
            wait_until(lambda: proxy.log.count("the servers are now") == 2)
            assert_probes_pass(containers["proxy"], old)
            request(proxy.http, "GET", "/example/metadata").error(401)
            for host, status in (("opserve:9292", 200), ("opserve.prod.svc.cluster.local", 200), ("a.example", 403)):
                assert proxy.request("GET", "/health/live", None, {"Host": host}).status == status
            with Traffic(predict):
                assert answered(new) == 0
                point_at(old, new)
                wait_until(lambda: answered(new) >= 20)
                before = answered(old)
                wait_until(lambda: answered(old) >= before + 20)
                point_at(new)
                leaving.process.terminate()
                assert leaving.process.wait(60) == 0


def test_the_kserve_container_runs(launch, tmp_path):
    [container] = yaml.safe_load((DEPLOY / "kserve.yaml").read_text().replace("{{.Name}}", "house"))["spec"][
        "containers"
    ]
    (tmp_path / "models").mkdir()
    save(house(), tmp_path / "models/model.onnx")
    with joined_namespaces() as (node, outside):
        server = start_container(launch, node, tmp_path, container).ready()
        assert_probes_pass(container, node)
        with outside.entered():
            server.http = f"{node.address}:8080"
            assert server.get("/v2/models/house/ready").status == 200
            assert_right(ask(server))
            assert server.request("GET", "/v2/models/house", None, {"Host": "house.default.example.com"}).status == 200


@pytest.mark.parametrize(("dockerfile", "device"), [("Dockerfile", "cpu"), ("Dockerfile.cuda", "gpu")])
def test_an_images_own_command_runs(launch, tmp_path, dockerfile, device):
    (tmp_path / "models/house/1").mkdir(parents=True)
    save(house(), tmp_path / "models/house/1/model.onnx")
    with loopback_namespace() as node, node.entered():
        assert "--no-auth" in start_container(launch, node, tmp_path, {}, dockerfile).failure()
        keyed = {"env": [{"name": "OPSERVE_API_KEY"}]}
        server = start_container(launch, node, tmp_path, keyed, dockerfile).ready()
        server.http = "127.0.0.1:9292"
        if device == "gpu" and ask(server).status != 200:
            assert "device gpu is not usable" in ask(server).error(503)
        else:
            assert server.get("/house/metadata").json["device"].startswith(device)
            assert_right(ask(server))


def test_what_the_images_copy_builds_the_whole_package(repository, tmp_path):
    copies = instructions("Dockerfile", "COPY")
    assert copies == instructions("Dockerfile.cuda", "COPY")
    for *sources, target in map(str.split, copies):
        for source in sources:
            (tmp_path / target).parent.mkdir(exist_ok=True)
            # Like Docker, it leaves a link inside a folder as a link.
            subprocess.run(["cp", "--archive", repository / source, tmp_path / target], check=True)

    def wheel(folder):
        out = tmp_path / "dist" / folder.name
        subprocess.run([BIN / "uv", "build", "--quiet", "--wheel", "--out-dir", out, folder], check=True)
        with zipfile.ZipFile(next(out.glob("*.whl"))) as archive:
            return sorted(archive.namelist())

    assert wheel(tmp_path) == wheel(repository)
