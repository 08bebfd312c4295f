"""A table in Redis or a Redis cluster.

`opserve:NAME` holds the header. The rows lie in hashes named `opserve:NAME:EDITION:SHARD`, which a
cluster spreads over its nodes. A load writes a new edition, and only then replaces the header.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import Unavailable
from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError, describe
from opserve_server.ops.tables.rows import Header
from opserve_server.ops.tables.source import Source

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError:
    raise StartupError("Redis needs opserve's redis extra; in its folder, run: pip install '.[redis]'") from None

# A prime, so that keys which are all multiples of some number still spread.
_SHARDS = 61
# Every shard has this field, which tells a missing key from a shard that was lost or evicted.
_PRESENT = "present"
_FAILURES = (redis.RedisError, redis.exceptions.RedisClusterException, OSError)
_LOAD_TIMEOUT_S = 60


class _Store:
    def __init__(self, url: str, name: str, timeout_s: float) -> None:
        self.key = f"opserve:{name}"
        # One retry replaces a connection that has gone stale.
        options: dict[str, Any] = {
            "socket_timeout": timeout_s,
            "socket_connect_timeout": timeout_s,
            "retry": Retry(NoBackoff(), 1),
            "password": os.environ.get("REDISCLI_AUTH"),
        }
        try:
            parts = urlsplit(url)
            # Never the whole URL, which may hold a password.
            self.place = f"table {shown(name)} in Redis at {parts.netloc.rpartition('@')[2] or parts.path}"
            self.client: Any = redis.Redis.from_url(url, **options)
        except ValueError:
            raise StartupError("the Redis URL should be like redis://HOST:PORT, rediss://… or unix://PATH") from None
        with self.failing_as(StartupError):
            if self.client.info("cluster").get("cluster_enabled"):
                self.client.close()
                self.client = redis.RedisCluster.from_url(url, **options)

    @contextlib.contextmanager
    def failing_as(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except _FAILURES as fault:
            raise kind(f"cannot use {self.place}: {describe(fault)}") from None

    def shard(self, header: Header, number: int) -> str:
        return f"{self.key}:{header.edition:x}:{number}"

    def header(self, data: bytes | None) -> Header:
        if data is None:
            raise StartupError(f"there is no {self.place}; load it with `opserve load-table`")
        return Header.unpack(data, self.place)

    def drop(self, header: Header) -> None:
        for number in range(_SHARDS):
            self.client.unlink(self.shard(header, number))


class RedisTable:
    def __init__(self, url: str, name: str, timeout_s: float) -> None:
        self._store = store = _Store(url, name, timeout_s)
        with store.failing_as(StartupError):
            self._header = store.header(store.client.get(store.key))
        self.width = self._header.width

    def lookup(self, keys: Array) -> tuple[Array, Array]:
        """As LocalTable's, for distinct keys. Raises Unavailable."""
        store, shards = self._store, _by_shard(keys)
        # A second try follows a load that has replaced the table.
        for _ in range(2):
            header = self._header
            with store.failing_as(Unavailable), store.client.pipeline(transaction=False) as pipeline:
                for number, places in shards:
                    pipeline.hmget(store.shard(header, number), [*keys[places].tolist(), _PRESENT])
                *replies, stored = pipeline.get(store.key).execute()
            whole = all(reply.pop() for reply in replies)
            if self._follow(stored) == header and whole:
                break
        if not whole:
            raise Unavailable(f"{store.place} has lost rows; load it again with `opserve load-table`")
        values, found = np.zeros((len(keys), self.width), np.float32), np.zeros(len(keys), bool)
        for (_, places), reply in zip(shards, replies, strict=True):
            rows = np.frombuffer(b"".join(filter(None, reply)), header.row)
            found[places] = [row is not None for row in reply]
            values[places[found[places]]] = header.decode(rows)
        return values, found

    def close(self) -> None:
        self._store.client.close()

    def _follow(self, stored: bytes | None) -> Header:
        try:
            header = self._store.header(stored)
        except StartupError as fault:
            raise Unavailable(str(fault)) from None
        if header.width != self.width:
            raise Unavailable(f"{self._store.place} now has rows of {header.width} values, not {self.width}")
        self._header = header
        return header


def write_to_redis(source: Source, url: str, name: str) -> None:
    """Servers read the old table until the new one is whole."""
    store, header = _Store(url, name, _LOAD_TIMEOUT_S), source.header
    with store.failing_as(StartupError), contextlib.closing(store.client):
        stored = store.client.get(store.key)
        old = store.header(stored) if stored else None
        try:
            for number in range(_SHARDS):
                store.client.hset(store.shard(header, number), _PRESENT, 1)
            for keys, rows in source.chunks():
                with store.client.pipeline(transaction=False) as pipeline:
                    for number, places in _by_shard(keys):
                        fields = dict(zip(keys[places].tolist(), map(np.void.tobytes, rows[places]), strict=True))
                        pipeline.hset(store.shard(header, number), mapping=fields)
                    pipeline.execute()
            # A Redis that is short of memory may have evicted some, and said nothing.
            held = sum(store.client.hlen(store.shard(header, number)) for number in range(_SHARDS))
            if held != header.count + _SHARDS:
                raise StartupError(f"{store.place} lost rows while it was loaded; Redis may be short of memory")
        except BaseException:
            with contextlib.suppress(*_FAILURES):
                store.drop(header)
            raise
        store.client.set(store.key, header.pack())
        if old:
            store.drop(old)


def _by_shard(keys: Array) -> list[tuple[int, Array]]:
    """Each shard that holds some of `keys`, with their positions."""
    numbers = keys % _SHARDS
    return [(number, np.flatnonzero(numbers == number)) for number in np.unique(numbers).tolist()]
