"""The exporters' own Python environment, which keeps torch out of the server's."""

import fcntl
import hashlib
import sys
from pathlib import Path

from opserve_server.base.cache import cache_folder
from opserve_server.convert import progress

_REQUIREMENTS = Path(__file__).with_name("requirements")
# Each is installed, without its dependencies, in a folder that is on the module path only for the exports that use it.
_OVERLAYS = ("optimum", "timm")


def exporters() -> Path:
    """The environment's folder, which is installed unless the cache has it whole. Raises StartupError or OSError."""
    contents = b"".join((_REQUIREMENTS / f"{name}.txt").read_bytes() for name in ("exporters", *_OVERLAYS))
    contents += sys.implementation.cache_tag.encode()
    folder = cache_folder() / f"exporters-{hashlib.sha256(contents).hexdigest()[:12]}"
    installed, python = folder / "installed", folder / "bin/python"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Its interpreter is a link to one that may since have been removed.
        if not (installed.exists() and python.exists()):
            with progress.stage(f"Installing the exporters, once, into {folder}"):
                progress.run([sys.executable, "-m", "venv", "--clear", folder], "venv could not make the environment")
                pip = [python, "-I", "-u", "-m", "pip", "install", "--no-compile"]
                for name in ("exporters", *_OVERLAYS):
                    place = ["--no-deps", "--target", folder / name] if name in _OVERLAYS else []
                    progress.run([*pip, "-r", _REQUIREMENTS / f"{name}.txt", *place], f"pip could not install {name}")
            installed.touch()
    return folder
