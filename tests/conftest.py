import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.support")

from tests.support.servers import FREE_PORTS, Server, write_config  # noqa: E402
from tests.support.zoo import save_zoo  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps tests that share a server in one process, so that it starts once. One that starts its own is slow."""
    on_zoo = {item.path for item in items if "zoo" in item.fixturenames and "launch" not in item.fixturenames}
    for item in items:
        shares = "zoo" in item.fixturenames or (item.path in on_zoo and "launch" not in item.fixturenames)
        is_fault = item.path.parent.name == "faults"
        if not is_fault:
            item.add_marker(pytest.mark.xdist_group("zoo" if shares else item.path.name))
        if is_fault or "launch" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def launch():
    """Starts `opserve ARGUMENTS` without waiting for it, and stops it after the test."""
    with contextlib.ExitStack() as started:

        def start(*arguments, **options):
            server = Server(*arguments, **options)
            started.callback(server.stop)
            return server

        yield start


@pytest.fixture
def serve(launch):
    """Starts `opserve serve ARGUMENTS` on free ports, and waits until it is ready."""
    return lambda *arguments, **options: launch("serve", *FREE_PORTS, *arguments, **options).ready()


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """One server with the models of `tests.support.zoo`. Tests must leave it as they found it."""
    folder = tmp_path_factory.mktemp("zoo")
    config = write_config(folder, save_zoo(folder), upload_timeout_s=2, thread=2)
    server = Server("serve", *FREE_PORTS, "--config", config, "--proxy-processes", 2, cwd="/")
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture
def background():
    """Runs `function(*arguments)` on a thread, and gives its future."""
    threads = ThreadPoolExecutor(64)
    yield threads.submit
    threads.shutdown(wait=False)
