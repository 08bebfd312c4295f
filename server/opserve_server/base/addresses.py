"""The addresses that the server listens on."""

import errno
import ipaddress
import socket

from opserve_server.base.errors import StartupError, explaining

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_BACKLOG = 4096


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable(host: str) -> str:
    """A host at which this machine reaches what listens on `host`."""
    return _LOOPBACK_FOR.get(host, host)


def is_loopback(host: str) -> bool:
    """For a numeric host."""
    return ipaddress.ip_address(host).is_loopback


def numeric_host(host: str) -> str:
    with explaining(f"cannot listen on {host}: ", catch=(OSError, UnicodeError)):
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listening_socket(host: str, port: int) -> socket.socket:
    """One of several on a port that `reserve` has checked. Linux spreads connections evenly over them."""
    family, dual = (socket.AF_INET6, True) if ":" in host else (socket.AF_INET, False)
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG, reuse_port=True, dualstack_ipv6=dual)
    # Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setblocking(False)
    return listener


def reserve(host: str, port: int, flag: str) -> socket.socket:
    """Bind a port, to learn that it is free. A listening socket would share one that is in use, and say nothing.

    While the socket is open, we can listen on the port, and Linux gives it to nobody who asks for any.
    """
    held = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((host, port))
        return held
    except OSError as fault:
        held.close()
        if fault.errno == errno.EADDRINUSE:
            raise StartupError(f"{address(host, port)} is already in use; choose another with {flag}") from None
        raise StartupError(f"cannot listen on {address(host, port)}: {fault.strerror}") from None
