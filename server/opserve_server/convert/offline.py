"""Cuts a process off from the network."""

import ctypes
import sys
from typing import Any

_CLONE_NEWNET, _CLONE_NEWUSER = 0x40000000, 0x10000000
_NETWORK_EVENTS = {"socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "socket.gethostbyname"}


def leave_the_network() -> None:
    """For good. Call it while the process has one thread.

    Python's sockets always fail afterwards. Where Linux grants a network namespace, which many containers do not,
    so do those of native code and of child processes.
    """
    if sys.platform == "linux" and (unshare := ctypes.CDLL(None).unshare)(_CLONE_NEWNET) != 0:
        unshare(_CLONE_NEWUSER | _CLONE_NEWNET)
    sys.addaudithook(_refuse_network)


def _refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _NETWORK_EVENTS:
        raise PermissionError("a conversion has no network")
