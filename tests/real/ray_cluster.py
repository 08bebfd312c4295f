"""A Ray cluster of two nodes that share no network stack, no clock, and none of the folders that matter."""

import contextlib
import os
import re
import secrets
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.namespaces import Namespace, joined_namespaces
from tests.support.servers import FREE_PORTS, ROOT, Server

BIN = ROOT / ".tools/extras-3.11/bin"
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
_NODE = ("--num-cpus=2", f"--object-store-memory={80 * 2**20}", "--disable-usage-stats")
_STATUS = """
import sys, ray
from ray import serve
ray.init(sys.argv[1], logging_level="error")
status = serve.status()
print(f"counted {len(status.applications)} and {len(status.proxies)}")
"""


def serve_in(namespace, *arguments, **env):
    command = namespace.command(BIN / "python", "-m", "opserve_server")
    return Server("serve", *FREE_PORTS, *arguments, command=command, env=_ENVIRONMENT | env)


def processes_in(namespace, words):
    found = []
    for pid in namespace.pids():
        with contextlib.suppress(psutil.Error):
            found += [process] if words in " ".join((process := psutil.Process(pid)).cmdline()) else []
    return found


@dataclass
class Cluster:
    head: Namespace
    other: Namespace
    # The other node sees an empty folder here. It holds Ray's files and the servers' temporary ones too.
    folder: Path

    @property
    def address(self):
        return f"{self.head.address}:6379"

    def serve(self, *arguments):
        return serve_in(self.head, "--ray", self.address, *arguments, TMPDIR=str(self.folder))

    def applications_and_proxies(self):
        # Ray may print its own lines around ours.
        printed = _run(self.head, BIN / "python", "-c", _STATUS, self.address)
        return tuple(map(int, re.search(r"counted (\d+) and (\d+)", printed).groups()))


@contextlib.contextmanager
def two_nodes():
    """Each has 2 CPUs, and its name in the variable NODE."""
    # Not pytest's folder, which is too deep for Ray's sockets.
    with tempfile.TemporaryDirectory() as folder, joined_namespaces() as (head, other):
        cluster = Cluster(head, other, Path(folder))
        start = (f"TMPDIR={folder}", BIN / "ray", "start", *_NODE)
        as_head = ("--head", "--include-dashboard=false", f"--node-ip-address={head.address}")
        _run(head, "env", "NODE=head", *start, *as_head)
        apart = ("unshare", "--time", "--monotonic=1000000", "sh", "-c", 'mount -t tmpfs empty "$0" && exec "$@"')
        as_other = (f"--address={cluster.address}", f"--node-ip-address={other.address}")
        _run(other, *apart, folder, "env", "NODE=other", *start, *as_other)
        yield cluster


def _run(namespace, *command):
    # Not a pipe, which Ray's daemons would keep open.
    with tempfile.TemporaryFile("w+") as output:
        done = subprocess.run(namespace.command(*command), stdout=output, stderr=output, env=os.environ | _ENVIRONMENT)
        output.seek(0)
        assert done.returncode == 0, output.read()
        return output.read()
