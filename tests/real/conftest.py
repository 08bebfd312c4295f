import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.browsers import chromium, visits
from tests.support.fit_a_line import fit_a_line, fit_a_line_converted  # noqa: F401
from tests.support.servers import FREE_PORTS, ROOT, Server
from tests.support.texts import PAIRS, TEXTS


@pytest.fixture(scope="session")
def reference():
    command = [ROOT / ".venv-reference/bin/python", Path(__file__).with_name("reference.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps([TEXTS, PAIRS]), text=True))


@pytest.fixture(scope="session")
def bert():
    """The default server."""
    server = Server("serve", *FREE_PORTS)
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    with visits(browser) as visit:
        yield visit


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository that holds the working tree as it is now, and none of what git ignores."""
    folder = tmp_path_factory.mktemp("opserve")
    listing = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listing.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "Snapshot"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)
    return folder
