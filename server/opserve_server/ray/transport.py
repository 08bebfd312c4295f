"""Connections between a server's machines. They carry pickles, so each end first proves that it knows a secret."""

import contextlib
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import TypeAlias

from opserve_server.base.addresses import address, reserve

Link: TypeAlias = "Connection[object, object]"
# A machine that is silent for this long is taken for dead.
_SILENCE_S = 10
# Firewalls and NAT forget a connection that is quiet for a few minutes, and tell neither end.
_QUIET_S = 60


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    secret: bytes = field(repr=False)

    def __str__(self) -> str:
        return address(self.host, self.port)

    def connect(self) -> Link:
        """Blocks. Raises OSError."""
        with socket.create_connection((self.host, self.port), _SILENCE_S) as connection:
            return _shake_hands(connection, self.secret, answer_challenge, deliver_challenge)


def listen(host: str, on_connection: Callable[[Link], None]) -> Endpoint:
    """For as long as this process lasts, `on_connection` gets whoever knows the secret, on a thread of its own."""
    listener = reserve(host, 0, "--ray")
    listener.listen(socket.SOMAXCONN)
    endpoint = Endpoint(host, listener.getsockname()[1], secrets.token_bytes(32))

    def admit(connection: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError):
            with connection:
                link = _shake_hands(connection, endpoint.secret, deliver_challenge, answer_challenge)
            with link:
                on_connection(link)

    def accept() -> None:
        while True:
            with contextlib.suppress(OSError):
                threading.Thread(target=admit, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return endpoint


def socket_of(link: Link) -> socket.socket:
    """It outlives `link`."""
    return socket.socket(fileno=os.dup(link.fileno()))


def break_on_silence(connection: socket.socket) -> None:
    """A machine that loses power or its network closes nothing. Only for a connection whose ends always read."""
    _probe_after(connection, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_S)


def _probe_after(connection: socket.socket, quiet_s: int) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, quiet_s)


def _shake_hands(connection: socket.socket, secret: bytes, *steps: Callable[[Link, bytes], None]) -> Link:
    def wait_at_most(seconds: int) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _probe_after(connection, _QUIET_S)
    wait_at_most(_SILENCE_S)
    link: Link = Connection(os.dup(connection.fileno()))
    try:
        for step in steps:
            step(link, secret)
    # Python 3.11 asserts that a challenge looks like one.
    except (OSError, EOFError, AuthenticationError, AssertionError):
        link.close()
        raise ConnectionError("the other end did not prove that it knows the secret") from None
    wait_at_most(0)
    return link
