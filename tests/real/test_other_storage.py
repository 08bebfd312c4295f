"""gs:// against a mock and az:// against Azurite, in a network namespace from which no cloud can be reached."""

import base64
import hashlib
import json
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
import pytest

from benchmarks.seaweed import OPSERVE_WITH_STORAGE
from tests.support import models
from tests.support.namespaces import loopback_namespace
from tests.support.servers import ROOT, wait_until

pytestmark = [pytest.mark.real, pytest.mark.release]

X = models.random(1, 13)
AZURE_KEY = base64.b64encode(b"a dummy key").decode()
AZURE = f"AccountName=dummy;AccountKey={AZURE_KEY};BlobEndpoint=http://127.0.0.1:10000/dummy"
AZURE_UPLOAD = """
import sys
from azure.storage.blob import ContainerClient
container = ContainerClient.from_connection_string(sys.argv[1], "models")
container.exists() or container.create_container()
container.upload_blob(sys.argv[2], sys.stdin.buffer.read())
"""


class Google(BaseHTTPRequestHandler):
    """objects.list and objects.get of the JSON API, for one bucket."""

    def do_GET(self):
        url, objects = urlsplit(self.path), self.server.objects
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition("/o/")[2])
        if not name:
            prefix = query.get("prefix", "")
            rests = [each.removeprefix(prefix) for each in objects if each.startswith(prefix)]
            deep = [rest for rest in rests if query.get("delimiter") and "/" in rest]
            items = [self.resource(prefix + rest) for rest in rests if rest not in deep]
            prefixes = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in deep})
            self.reply(200, json.dumps({"kind": "storage#objects", "items": items, "prefixes": prefixes}).encode())
        elif name not in objects:
            self.reply(404, b'{"error": {"code": 404, "message": "No such object"}}')
        elif query.get("alt") == "media":
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.reply(206, objects[name][first : last + 1][:: -1 if "damaged" in name else 1])
        else:
            self.reply(200, json.dumps(self.resource(name)).encode())

    def resource(self, name):
        contents = self.server.objects[name]
        md5 = base64.b64encode(hashlib.md5(contents).digest()).decode()
        facts = {"size": str(len(contents)), "md5Hash": md5, "etag": md5, "updated": "2024-01-01T00:00:00.000Z"}
        return {"kind": "storage#object", "bucket": "models", "name": name, "generation": "1", **facts}

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def namespace():
    with loopback_namespace() as namespace, namespace.entered():
        yield namespace


def follow_a_repository(serve, scheme, put, env, tmp_path):
    def gives(name, seed):
        expected = X @ models.random(13, 1, seed=seed) + models.random(1, seed=seed)
        return np.allclose(server.predict(name, {"x": X}).result["y"], expected, 1e-4)

    put("repo/house/1/model.onnx", models.house(1).SerializeToString())
    put("alone.onnx", models.house(2).SerializeToString())
    server = serve(
        *("--model-repository", f"{scheme}://models/repo", "--model", f"{scheme}://models/alone.onnx"),
        *("--reload-interval", 0.5, "--storage-settle-s", 0.5, "--storage-cache", tmp_path / "cache"),
        command=OPSERVE_WITH_STORAGE,
        env=env | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
    )
    assert gives("house", 1)
    assert gives("alone", 2)
    put("repo/house/2/model.onnx", models.house(3).SerializeToString())
    wait_until(lambda: gives("house", 3), 30)
    assert server.metric("storage_ok") == 1
    return server


def test_google_cloud_storage(serve, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Google) as mock:
        mock.objects = {}
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        env = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{mock.server_port}", "FSSPEC_GS_TOKEN": "anon"}
        # The mock lacks the gRPC service that tells gcsfs the kind of a bucket.
        env |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "NO_GCE_CHECK": "true"}
        server = follow_a_repository(serve, "gs", mock.objects.__setitem__, env, tmp_path)
        mock.objects["repo/damaged/1/model.onnx"] = models.house(4).SerializeToString()
        wait_until(lambda: "gs://models/repo/damaged/1/model.onnx arrived damaged" in server.log, 30)
        assert server.metric("storage_ok") == 0
        mock.shutdown()


def test_azure_blob_storage(serve, tmp_path):
    def put(name, contents):
        subprocess.run([OPSERVE_WITH_STORAGE[0], "-c", AZURE_UPLOAD, AZURE, name], input=contents, check=True)

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", 10000))

    azurite = ["env", f"AZURITE_ACCOUNTS=dummy:{AZURE_KEY}", ROOT / ".tools/azurite/node_modules/.bin/azurite-blob"]
    flags = ["--blobHost", "127.0.0.1", "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    with subprocess.Popen([*azurite, *flags, "--silent"], cwd=tmp_path) as emulator:
        try:
            wait_until(listens, 60)
            follow_a_repository(serve, "az", put, {"AZURE_STORAGE_CONNECTION_STRING": AZURE}, tmp_path)
        finally:
            emulator.kill()
