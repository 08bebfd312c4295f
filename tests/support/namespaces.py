"""Network namespaces with no route out, for software that listens everywhere or probes outside. They need root."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import uuid
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import psutil

_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Namespace:
    name: str
    # Where the other one of a pair reaches it.
    address: str = "127.0.0.1"

    def command(self, *arguments):
        """A command line that becomes `arguments`, with the same process id, in here and with mounts of its own."""
        return ("ip", "netns", "exec", self.name, *map(str, arguments))

    @contextlib.contextmanager
    def entered(self):
        """Moves this thread in, and so the sockets, threads and processes that it makes meanwhile.

        gRPC connects from threads of its own, which stay where they began: give its clients to `call`.
        """
        with _opened("/proc/thread-self/ns/net") as outside, _opened(f"/run/netns/{self.name}") as inside:
            _enter(inside)
            try:
                yield self
            finally:
                _enter(outside)

    def call(self, function, *arguments):
        """What a module's `function` returns or raises, in a new process in here. All of it must pickle."""
        with self.entered(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, *arguments).result()

    def ip(self, *arguments):
        return _ip("-n", self.name, *arguments)

    def pids(self):
        """The processes that were started in here. Not ours, even while it has entered."""
        listed = map(int, _ip("netns", "pids", self.name).split())
        # The list may hold the command that made it.
        return [pid for pid in listed if pid != os.getpid() and psutil.pid_exists(pid)]

    def kill_all(self):
        """As when a machine loses power."""
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def loopback_namespace():
    """Whatever still runs in it at the end is killed."""
    namespace = Namespace(f"opserve-{uuid.uuid4().hex[:12]}")
    _ip("netns", "add", namespace.name)
    try:
        namespace.ip("link", "set", "lo", "up")
        yield namespace
    finally:
        namespace.kill_all()
        _ip("netns", "delete", namespace.name)


@contextlib.contextmanager
def joined_namespaces():
    """Two machines on one cable, which is `eth0` in each. The addresses are of a range kept for documentation."""
    with loopback_namespace() as first, loopback_namespace() as second:
        first.ip("link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second.name)
        pair = replace(first, address="192.0.2.1"), replace(second, address="192.0.2.2")
        for namespace in pair:
            namespace.ip("address", "add", f"{namespace.address}/24", "dev", "eth0")
            namespace.ip("link", "set", "eth0", "up")
        yield pair


def _ip(*arguments):
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, f"ip {' '.join(arguments)}: {done.stderr}"
    return done.stdout


@contextlib.contextmanager
def _opened(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _enter(descriptor):
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
