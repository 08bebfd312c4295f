"""Lists and reads objects, through fsspec. It blocks, and no message of its own shows a secret."""

import base64
import contextlib
import gc
import hashlib
import importlib.util
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from opserve_server.base.errors import StartupError, describe

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
# Their messages and tracebacks may hold signed URLs.
_LIBRARY_LOGS = (*_PACKAGES.values(), "fsspec", "botocore", "aiobotocore", "google", "azure", "msal")
# The variables that say whose bucket a name means.
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL", "AWS_PROFILE"),
    "gs": ("STORAGE_EMULATOR_HOST", "FSSPEC_GS_ENDPOINT_URL"),
    "az": ("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_CONNECTION_STRING"),
}
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|FSSPEC)_.*(KEY|SECRET|TOKEN|PASSWORD|STRING).*")
# A URL's query and its user, and the secret parts of a connection string or a header.
_SECRET_TEXT = re.compile(
    r"(?<=\?)[^\s\"]+=[^\s\"]+|(?<=//)[^/\s]+(?=@)"
    r"|(?i:(?<=key=)|(?<=sig=)|(?<=signature=)|(?<=credential=)|(?<=bearer ))[^\s;]+"
)
_CHUNK_BYTES = 8 * 2**20
# A new client reads the credentials again. It takes 20 MB and a third of a second, so not every failure gets one.
_MIN_CLIENT_AGE_S = 30.0


class StorageFault(StartupError):
    """Storage failed, so the same work may succeed later."""


@dataclass(frozen=True)
class StoredObject:
    """One upload. Any later one to the same URL differs in some field."""

    url: str
    size: int
    etag: str
    modified_at: float
    # In hexadecimal, or "" if storage has none.
    md5: str


def without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and len(value) >= 6:
            text = text.replace(value, "***")
    return _SECRET_TEXT.sub("***", text)


class Store:
    def __init__(self, scheme: str, timeout_s: float) -> None:
        """Raises StartupError if the extra is missing."""
        if not importlib.util.find_spec(_PACKAGES[scheme]):
            raise StartupError(
                f"{scheme}:// needs the storage extra; in opserve's folder, run: pip install '.[storage]'"
            )
        self._scheme, self._timeout_s = scheme, timeout_s
        self._filesystem: Any = None
        self._connecting, self._connected_at = threading.Lock(), 0.0
        # A connection string's key may be rotated, and it is still the same account.
        self.endpoint = _SECRET_TEXT.sub("", " ".join(os.environ.get(name, "") for name in _ENDPOINTS[scheme]))
        # Otherwise gcsfs asks the machine's metadata server where it runs, and tells Google.
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        for name in _LIBRARY_LOGS:
            logging.getLogger(name).handlers, logging.getLogger(name).propagate = [logging.NullHandler()], False

    def object_at(self, url: str) -> StoredObject | None:
        """None for a folder, and for nothing."""
        with self._reporting(f"look at {url}"), contextlib.suppress(FileNotFoundError):
            return next(self._objects([self._call("_info", url)]), None)
        return None

    def under(self, url: str) -> list[StoredObject]:
        """One recursive listing."""
        with self._reporting(f"list {url}"):
            found = self._call("_find", url, detail=True)
            # For a URL that is itself an object, adlfs gives a list of names.
            return list(self._objects(list(found.values()))) if isinstance(found, dict) else []

    def within(self, url: str, descend: Callable[[str], bool]) -> list[StoredObject]:
        """A folder's own objects, and those under the subfolders whose names `descend` accepts."""
        with self._reporting(f"list {url}"):
            entries = self._call("_ls", url, detail=True)
        names = (entry["name"].rstrip("/").rpartition("/")[2] for entry in entries if entry["type"] == "directory")
        deeper = (each for name in filter(descend, names) for each in self.under(f"{url}/{name}"))
        return [*self._objects(entries), *deeper]

    def download(self, stored: StoredObject, into: BinaryIO) -> str:
        """Returns the SHA-256. Raises StorageFault unless it wrote that very upload, or OSError if `into` fails."""
        md5, sha256, size = hashlib.md5(usedforsecurity=False), hashlib.sha256(), 0
        for start in range(0, stored.size, _CHUNK_BYTES):
            with self._reporting(f"download {stored.url}"):
                chunk = self._call("_cat_file", stored.url, start=start, end=min(start + _CHUNK_BYTES, stored.size))
            size += into.write(chunk)
            md5.update(chunk)
            sha256.update(chunk)
        if md5.hexdigest() != stored.md5:
            now = self.object_at(stored.url)
            if not now or now.etag != stored.etag:
                raise StorageFault(f"{stored.url} changed after it was listed")
            if size != stored.size or (stored.md5 and not self._has_opaque_etag(stored)):
                raise StorageFault(f"{stored.url} arrived damaged: it does not match its size or checksum in storage")
        return sha256.hexdigest()

    def _has_opaque_etag(self, stored: StoredObject) -> bool:
        """Under KMS encryption, S3's ETag looks like the contents' MD5 but is not."""
        if self._scheme != "s3":
            return False
        bucket, _, key = stored.url.removeprefix("s3://").partition("/")
        with self._reporting(f"look at {stored.url}"):
            head = self._call("_call_s3", "head_object", Bucket=bucket, Key=key)
        return str(head.get("ServerSideEncryption", "")).startswith("aws:kms")

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        import fsspec.asyn

        with self._connecting:
            if not (filesystem := self._filesystem):
                if self._connected_at:
                    # The last one is full of cycles, which an idle server would keep for hours.
                    gc.collect()
                filesystem = fsspec.filesystem(self._scheme, skip_instance_cache=True, use_listings_cache=False)
                self._filesystem, self._connected_at = filesystem, time.monotonic()
        call = getattr(filesystem, method)
        return fsspec.asyn.sync(filesystem.loop, call, *arguments, timeout=self._timeout_s, **options)

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            if time.monotonic() - self._connected_at >= _MIN_CLIENT_AGE_S:
                self._filesystem = None
            cause = f"no answer in {self._timeout_s:g} s" if isinstance(failure, TimeoutError) else describe(failure)
            raise StorageFault(f"cannot {action}: {without_secrets(cause)[:300].rstrip('.')}") from None

    def _objects(self, entries: list[dict[str, Any]]) -> Iterator[StoredObject]:
        for entry in entries:
            if entry["type"] == "file" and not entry["name"].endswith("/"):
                etag = str(entry.get("ETag") or entry.get("etag")).strip('"')
                modified = entry.get("LastModified") or entry.get("mtime") or entry["last_modified"]
                url = f"{self._scheme}://{entry['name']}"
                yield StoredObject(url, entry["size"], etag, modified.timestamp(), self._md5(entry, etag))

    def _md5(self, entry: dict[str, Any], etag: str) -> str:
        if self._scheme == "s3":
            # That of an upload in parts has a suffix.
            return etag if re.fullmatch(r"[0-9a-f]{32}", etag) else ""
        if self._scheme == "gs":
            return base64.b64decode(entry.get("md5Hash", "")).hex()
        return bytes(entry["content_settings"].content_md5 or b"").hex()
