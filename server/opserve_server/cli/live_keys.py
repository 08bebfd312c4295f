"""Follows the keys file. This process alone reads it, and leaves the proxy's processes a checked copy of the hashes.

So a process that starts during a bad edit still has the keys from before it.
"""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from opserve_protos.wording import counted
from opserve_server.base.config.keys_file import read_teams
from opserve_server.base.errors import StartupError
from opserve_server.base.scratch import scratch_folder
from opserve_server.base.storage import off_loop
from opserve_server.serving.callers.teams import Teams

_log = logging.getLogger(__name__)
_POLL_S = 0.5


@contextlib.asynccontextmanager
async def following_keys(file: str | None, teams: Teams) -> AsyncIterator[str | None]:
    """Keeps `teams` up to date, and gives the path of the copy. Raises StartupError."""
    if not file:
        yield None
        return
    with scratch_folder() as folder:
        path, copy = Path(file), folder / "keys.json"
        contents = _contents(path)
        teams.replace(read_teams(path))
        _write_copy(teams, copy)
        following = asyncio.create_task(_follow(path, contents, teams, copy))
        try:
            yield str(copy)
        finally:
            following.cancel()


async def _follow(path: Path, handled: bytes | None, teams: Teams, copy: Path) -> None:
    latest, copied = handled, teams.keyring.teams
    while True:
        await asyncio.sleep(_POLL_S)
        before, latest = latest, await off_loop(lambda: _contents(path))
        # A file that has changed since the last look may be half written.
        if handled != latest == before:
            handled = latest
            await _reload(path, teams)
        try:
            # Cleaners of /tmp remove old files.
            if copied is not teams.keyring.teams or not copy.exists():
                _write_copy(teams, copy)
                copied = teams.keyring.teams
        except OSError as fault:
            _log.error("cannot pass the keys to the HTTP proxy: %s", fault)


async def _reload(path: Path, teams: Teams) -> None:
    try:
        found = await off_loop(lambda: read_teams(path))
    # Whatever the fault, later edits must still be followed.
    except Exception as fault:
        teams.file_ok = False
        _log.error("%s; the keys from before stay in force", fault, exc_info=not isinstance(fault, StartupError))
    else:
        teams.file_ok = True
        teams.replace(found)
        _log.info("read the keys file %s again: it has %s", path, counted(len(found), "team"))


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _write_copy(teams: Teams, copy: Path) -> None:
    copy.parent.mkdir(0o700, exist_ok=True)
    (new := copy.with_suffix(".new")).write_text(json.dumps(teams.keyring.teams))
    new.replace(copy)
