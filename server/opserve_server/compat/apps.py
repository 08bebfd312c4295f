"""Reads the program that --app names in a child process, since the server runs no user code."""

import asyncio
import contextlib
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from opserve_server.base.config.formats import App
from opserve_server.base.errors import StartupError, cause_of
from opserve_server.base.processes import Child, Exit

_TIMEOUT_S = 120


def is_script(target: str) -> bool:
    """Whether --app names FILE.py with its arguments, and not MODULE:NAME or a SimpleServer application's file."""
    with contextlib.suppress(OSError, RuntimeError):
        if b"SimpleServer" in Path(target).expanduser().read_bytes():
            return False
    return any(word.strip("'\"").endswith(".py") for word in target.split())


def read_in_child(module: str, *arguments: str) -> App:
    """`module` calls `report` when it is run."""

    async def run(file: Path) -> Exit:
        return await Child(module, str(file), *arguments).wait(_TIMEOUT_S)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        how = asyncio.run(run(file))
        if not file.exists():
            raise StartupError(f"the process that imports it {how}; it must return, within {_TIMEOUT_S} s")
        outcome: App | str = msgspec.json.decode(file.read_bytes(), type=App | str)
    if isinstance(outcome, str):
        raise StartupError(outcome)
    return outcome


def report(read: Callable[..., App], import_advice: Mapping[str, str]) -> None:
    """Writes what `read` makes of the process's arguments, or what went wrong.

    `import_advice` says what to import in place of each of the other system's packages.
    """
    file, *arguments = sys.argv[1:]
    try:
        outcome = msgspec.json.encode(read(*arguments))
    except Exception as fault:
        advice = import_advice.get(fault.name or "") if isinstance(fault, ImportError) else None
        outcome = msgspec.json.encode(_located(fault) + (f"; {advice}" if advice else ""))
    Path(file).write_bytes(outcome)


def _located(fault: Exception) -> str:
    ours = str(Path(__file__).parents[1])
    frames = [
        frame
        for frame in traceback.extract_tb(fault.__traceback__)
        if "importlib" not in frame.filename and not frame.filename.startswith(ours)
    ]
    return cause_of(fault) + (f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else "")
