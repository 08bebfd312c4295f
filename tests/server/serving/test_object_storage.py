"""The rules of object storage that need no server. tests/real/test_object_storage.py has the rest."""

import asyncio
import hashlib
import io
import os
import sys
import threading
import time
from pathlib import Path

import fsspec
import pytest

from opserve_server.base.config.schema import ServerSettings
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import anchored
from opserve_server.runtime.private_copy import PrivateCopy
from opserve_server.serving.object_storage.cache import Cache
from opserve_server.serving.object_storage.download import Download
from opserve_server.serving.object_storage.place import Place
from opserve_server.serving.object_storage.store import StorageFault, Store, StoredObject, without_secrets
from opserve_server.serving.object_storage.uploads import by_path, check_sums, goes_with

# The SHA-256 of "abc", from FIPS 180.
ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def stored(path, size=3):
    return StoredObject(f"s3://b/{path}", size, "tag", 0.0, "")


class Bucket:
    """Stands in for a Store."""

    endpoint = ""

    def __init__(self, *paths):
        self.objects, self.down = [stored(f"r/{path}") for path in paths], False

    def under(self, url):
        if self.down:
            raise StorageFault("it is down")
        return self.objects

    def download(self, wanted, into):
        into.write(b"abc")
        return ABC


def repository(bucket, cache, settle_s):
    return Place("s3://b/r", "repository", bucket, cache, ServerSettings(storage_settle_s=settle_s), ())


def download(place, cache, folder, settle_s=0, version="m/1/"):
    return Download(None, folder / "download", {(place, version): folder / "download"}, cache, settle_s)


@pytest.mark.parametrize("url", ["s3://me:hunter2@b/m", "az://c/m?sig=hunter2", "gs://b/../hunter2", "s3:///hunter2"])
def test_a_faulty_url_is_refused_and_not_shown(url):
    with pytest.raises(StartupError, match="BUCKET/PATH") as refusal:
        anchored(url, Path("/"))
    assert "hunter2" not in str(refusal.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(StartupError, match=r"\.\[storage\]"):
        Store("s3", 1)


@pytest.mark.parametrize(
    "text",
    ["http://h/c?sv=1&sig=hunter2", "http://me:hunter2@h/", "AccountKey=hunter2;", "Bearer hunter2", "bad hunter2-env"],
)
def test_secrets_are_removed(text, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2-env")
    assert "hunter2" not in without_secrets(text)


def test_an_outage_makes_a_new_client_only_now_and_then(monkeypatch):
    clients = []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: clients.append(None) or "a client that can do nothing")
    store = Store("s3", 1)

    def clients_after_failures():
        for _ in range(2):
            with pytest.raises(StorageFault):
                store.under("s3://b/r")
        return len(clients)

    assert clients_after_failures() == 1
    monkeypatch.setattr("opserve_server.serving.object_storage.store._MIN_CLIENT_AGE_S", 0)
    monkeypatch.setattr("gc.collect", lambda: None)
    assert clients_after_failures() == 2


def test_no_name_leads_out_of_its_folder():
    names = ["r/../x", "r/m/../../x", "r//etc/x", "r/./x", "r/a\0b", f"r/{'x' * 256}", "rest/x", "r/m", "r/m/1/é x"]
    assert list(by_path(map(stored, names), "s3://b/r")) == ["m/1/é x"]


def test_a_named_graph_brings_its_own_files_alone():
    wanted = ["onnx/model.onnx", "onnx/model.onnx_data", "vocab.txt", "onnx/vocab.txt"]
    others = ["onnx/model_int8.onnx", "model.safetensors", "README.md"]
    assert [path for path in wanted + others if goes_with("onnx/model.onnx", path, ["vocab.txt"])] == wanted


@pytest.mark.parametrize("text", [f"{ABC}  a b\n", f"\ufeff{ABC.upper()} *./a b\r\n\r\n", f"# made today\n{ABC} a b"])
def test_checksums_are_read_as_tools_write_them(text):
    check_sums("v", text.encode(), {"a b": ABC}, bool)
    for digests, fault in [({}, "lacks"), ({"a b": "0"}, "other contents"), ({"a b": ABC, "c": ABC}, "unlisted")]:
        with pytest.raises(StartupError, match=fault):
            check_sums("v", text.encode(), digests, bool)


def test_the_cache_drops_what_was_used_longest_ago(tmp_path):
    cache, objects = Cache(tmp_path, 2500), [stored(name, 1000) for name in "abc"]
    for each in objects:
        cache.keep(each, hashlib.sha256(bytes(1000)).hexdigest(), io.BytesIO(bytes(1000)))
    for file in tmp_path.glob("*/*"):
        os.utime(file, (0, 0))
    assert all(cache.restore(each, io.BytesIO()) for each in objects[::2])
    cache.trim()
    assert [bool(cache.restore(each, io.BytesIO())) for each in objects] == [True, False, True]


def test_a_download_waits_for_the_rest_of_an_upload(tmp_path):
    async def run():
        bucket, cache = Bucket("m/1/model.onnx"), Cache(tmp_path, 10**6)
        bucket.objects = [StoredObject("s3://b/r/m/1/model.onnx", 3, "tag", time.time() + 1, "")]
        await (place := repository(bucket, cache, 0.1)).refresh()

        def upload_more(why):
            bucket.objects = [bucket.objects[0], stored("r/m/1/vocab.txt")]

        await download(place, cache, tmp_path, 0.1).fetch(None, upload_more)

    asyncio.run(run())
    assert sorted(file.name for file in (tmp_path / "download/m/1").iterdir()) == ["model.onnx", "vocab.txt"]


def test_a_folder_that_has_just_gone_stays_listed(tmp_path):
    async def run():
        bucket = Bucket("a/1/x", "b/1/x")
        await (place := repository(bucket, Cache(tmp_path, 10**6), 1000)).refresh()
        bucket.objects.pop()
        await place.refresh()
        return place.groups.keys()

    assert asyncio.run(run()) == {"a/1/", "b/1/"}


def test_a_restart_in_an_outage_prefers_the_upload_that_was_whole(tmp_path):
    async def run():
        bucket, cache = Bucket("m/1/x"), Cache(tmp_path, 10**6)
        await (place := repository(bucket, cache, 0)).refresh()
        await download(place, cache, tmp_path).fetch(None, print)
        bucket.objects = [stored("r/m/1/x", size=4)]
        await place.refresh()
        bucket.down = True
        await (restarted := repository(bucket, cache, 0)).refresh()
        return restarted.fault, restarted.groups["m/1/"].objects

    assert asyncio.run(run()) == ("it is down", {"m/1/x": stored("r/m/1/x")})


def test_a_second_try_keeps_no_file_of_the_first(tmp_path):
    class Replaced(Bucket):
        def download(self, wanted, into):
            if wanted.url.endswith("vocab.txt"):
                self.objects = [stored("r/m/1/tokenizer.json")]
                raise StorageFault("it changed after it was listed")
            return super().download(wanted, into)

    async def run():
        bucket, cache = Replaced("m/1/vocab.txt"), Cache(tmp_path, 10**6)
        await (place := repository(bucket, cache, 0)).refresh()
        await download(place, cache, tmp_path).fetch(None, print)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opserve_server.serving.object_storage.download._FRESH_S", 0)
        asyncio.run(run())
    assert [file.name for file in (tmp_path / "download/m/1").iterdir()] == ["tokenizer.json"]


def test_large_downloads_delay_no_small_one_and_end_with_their_load(tmp_path):
    began, go_on, ended = threading.Event(), threading.Event(), threading.Event()

    class Slow(Bucket):
        def download(self, wanted, into):
            if wanted.size > 3:
                began.set()
                go_on.wait()
                with pytest.raises(ValueError, match="closed file"):
                    into.write(b"more")
                ended.set()
            return super().download(wanted, into) if wanted.size == 3 else ""

    async def run():
        bucket, cache = Slow("small/1/x"), Cache(tmp_path, 10**6)
        bucket.objects += [stored(f"r/m/1/shard{number}", 10**9) for number in range(20)]
        await (place := repository(bucket, cache, 0)).refresh()
        large = asyncio.create_task(download(place, cache, tmp_path / "large").fetch(None, print))
        await asyncio.to_thread(began.wait)
        await asyncio.wait_for(download(place, cache, tmp_path, version="small/1/").fetch(None, print), 20)
        large.cancel()
        await asyncio.wait([large])

    try:
        asyncio.run(run())
    finally:
        go_on.set()
    assert ended.wait(20)


def test_one_failure_ends_a_download_of_many_files(tmp_path):
    tried = []

    class Hanging(Bucket):
        def download(self, wanted, into):
            tried.append(wanted)
            raise StorageFault("no answer")

    async def run():
        cache = Cache(tmp_path, 10**6)
        await (place := repository(Hanging(*(f"m/1/{name}.py" for name in range(100))), cache, 0)).refresh()
        await download(place, cache, tmp_path).fetch(None, print)

    with pytest.raises(StorageFault, match="no answer"):
        asyncio.run(run())
    assert len(tried) < 50


def test_a_refused_upload_does_not_grow_the_cache_past_its_size(tmp_path):
    async def run():
        cache = Cache(tmp_path, 100)
        await (place := repository(Bucket("m/1/a", "m/1/b", "m/1/SHA256SUMS"), cache, 0)).refresh()
        await download(place, cache, tmp_path).fetch(None, print)

    with pytest.raises(StartupError, match="SHA256SUMS"):
        asyncio.run(run())
    assert sum(file.stat().st_size for file in tmp_path.glob("objects-1/*") if not file.suffix) <= 100


def test_an_entry_that_cannot_be_read_is_a_miss(tmp_path):
    cache = Cache(tmp_path, 100)
    cache.keep(stored("a"), ABC, io.BytesIO(b"abc"))
    (entry,) = tmp_path.glob("*/*")
    entry.unlink()
    # It opens, and a read at its start gives EIO, as from a bad disk.
    entry.symlink_to("/proc/self/mem")
    assert cache.restore(stored("a"), io.BytesIO()) is None


def test_a_private_copy_of_a_download_takes_no_room_and_is_not_watched(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    files, watched = [scratch / "downloaded", tmp_path / "on_disk", scratch / "link"], {}
    files[2].symlink_to(tmp_path / "linked")
    private = PrivateCopy(scratch / "copy", filling=True, on_read=watched.__setitem__, formats=(), scratch=scratch)
    for file in files:
        file.write_text("abc")
        private.take(file)
    assert [private.copy_of(file).samefile(file) for file in files] == [True, False, False]
    assert list(watched) == files[1:]
