"""The exporters' own Python environment, which keeps torch out of the server's."""

import fcntl
import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path

from opserve_server.convert import progress
from opserve_server.convert.cache import cache_folder

_EXPORTERS, _OPTIMUM = (Path(__file__).with_name("requirements") / name for name in ("exporters.txt", "optimum.txt"))


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @property
    def optimum(self) -> Path:
        """To be put first on the module path, for optimum alone."""
        return self.folder / "optimum"


def exporters() -> Environment:
    """Installs the environment if it is not in the cache, or is not whole. Raises StartupError or OSError."""
    contents = _EXPORTERS.read_bytes() + _OPTIMUM.read_bytes() + sys.implementation.cache_tag.encode()
    environment = Environment(cache_folder() / f"exporters-{hashlib.sha256(contents).hexdigest()[:12]}")
    installed = environment.folder / "installed"
    environment.folder.parent.mkdir(parents=True, exist_ok=True)
    with environment.folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Its interpreter is a link to one that may since have been removed.
        if not (installed.exists() and environment.python.exists()):
            with progress.stage(f"Installing the exporters, once, into {environment.folder}"):
                _install(environment)
            installed.touch()
    return environment


def _install(environment: Environment) -> None:
    progress.run([sys.executable, "-m", "venv", "--clear", environment.folder], "venv could not make the environment")
    for arguments in (["-r", _EXPORTERS], ["-r", _OPTIMUM, "--no-deps", "--target", environment.optimum]):
        pip = [environment.python, "-I", "-u", "-m", "pip", "install", "--no-compile"]
        progress.run([*pip, *arguments], "pip could not install the exporters")
