"""Real exports from a real S3 server, and a server that never looks at storage again by itself."""

import os

import pytest

from benchmarks.seaweed import OPSERVE_WITH_STORAGE, Seaweed
from tests.support import models
from tests.support.fit_a_line import HOUSE, PRICE
from tests.support.servers import ROOT, wait_until

pytestmark = [pytest.mark.real, pytest.mark.release]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    s3 = Seaweed(tmp_path_factory.mktemp("weed")).start()
    yield s3
    s3.stop()


def test_a_paddle_folder_and_a_hugging_face_export(serve, s3, fit_a_line, tmp_path):
    s3.put_folder("uci", fit_a_line)
    s3.put_folder("sst2", ROOT / ".exports/sst2")
    # The environment with the paddle extra borrows the storage extra.
    path = [*filter(None, [os.environ.get("PYTHONPATH")]), f"{ROOT}/.tools/extras-3.11/lib/python3.11/site-packages"]
    path.append(f"{ROOT}/.tools/storage/lib/python3.11/site-packages")
    server = serve(
        *("--model", s3.url("uci"), "--model", s3.url("sst2"), "--storage-settle-s", 1),
        command=(ROOT / ".tools/extras-3.11/bin/python", "-m", "opserve_server"),
        env=s3.environment | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(path)},
    )
    assert server.predict("uci", {"x": [HOUSE]}).result["price"] == [[pytest.approx(PRICE)]]
    assert server.predict("sst2", {"text": ["A wonderful film."]}).result["labels"][0][0] == "POSITIVE"


def test_with_no_polling_an_older_cached_version_stands_in_and_the_next_caller_retries(serve, s3, tmp_path):
    def start():
        flags = ("--memory-budget", "1GB", "--reload-interval", 0, "--storage-settle-s", 0, "--storage-timeout-s", 2)
        env = s3.environment | {"XDG_CACHE_HOME": str(tmp_path)}
        return serve("--model-repository", s3.url("repo"), *flags, command=OPSERVE_WITH_STORAGE, env=env)

    feed = {"x": models.random(1, 13)}
    for name in ("cached", "uncached"):
        s3.put(f"repo/{name}/1/model.onnx", models.house(1).SerializeToString())
    expected = start().predict("cached", feed).result
    s3.put("repo/cached/2/model.onnx", models.house(2).SerializeToString())
    start()
    with s3.frozen():
        server = start()
        assert server.predict("cached", feed).result == expected
        assert "the cache lacks" in server.predict("uncached", feed).error(503)
    wait_until(lambda: server.predict("uncached", feed).status == 200, 20)
    assert server.predict("uncached", feed).result == expected
    assert server.metric("storage_ok") == 0  # Version 2 has still not been downloaded.
