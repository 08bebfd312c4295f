"""The tests of Ray, MPI and Kubernetes are only as contained as these namespaces."""

import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.namespaces import joined_namespaces

pytestmark = pytest.mark.real


def interfaces():
    return [name for _, name in socket.if_nameindex()]


def test_a_pair_reaches_only_each_other_and_leaves_nothing_behind():
    outside = interfaces()
    with joined_namespaces() as (first, second):
        with first.entered():
            listener = socket.create_server((first.address, 0))
        with listener, second.entered(), socket.create_connection(listener.getsockname(), 10) as connection:
            assert connection.getsockname()[0] == second.address
        assert interfaces() == outside
        assert second.call(interfaces) == ["lo", "eth0"]
        assert [route.split()[0] for route in second.ip("route").splitlines()] == ["192.0.2.0/24"]
        straggler = subprocess.Popen(second.command("sh", "-c", "echo; exec sleep 600"), stdout=subprocess.PIPE)
        straggler.stdout.readline()
    assert straggler.communicate(timeout=10) == (b"", None)
    assert not Path("/run/netns", second.name).exists()
