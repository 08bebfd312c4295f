"""Shows how a long conversion is going, and runs the programs that do its work."""

import collections
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from opserve_server.base.errors import StartupError
from opserve_server.base.processes import Exit

_LAST_LINES = 6
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def stage(title: str) -> Iterator[None]:
    print(f"{title} ...", file=sys.stderr, flush=True)
    began = time.monotonic()
    yield
    print(f"  done in {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)


def run(command: Sequence[object], failure: str, env: Mapping[str, str] | None = None) -> None:
    """A terminal shows the program's latest line. Raises StartupError with `failure` and its last ones."""
    last: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
    with subprocess.Popen(
        [*map(str, command)],
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as child:
        try:
            for line in child.stdout or ():
                if text := "".join(filter(str.isprintable, line)).strip():
                    last.append(text)
                    _show(f"  {text}")
            child.wait()
        finally:
            child.kill()
            _show("")
    if child.returncode:
        raise StartupError("\n  ".join([f"{failure}: it {Exit.of(child.returncode)}", *last]))


def _show(line: str) -> None:
    if sys.stderr.isatty():
        print(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
