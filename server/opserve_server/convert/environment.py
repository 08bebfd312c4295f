"""The exporters' own Python environment, which keeps torch out of the server's."""

import fcntl
import hashlib
import sys
from pathlib import Path

from opserve_server.convert import progress
from opserve_server.convert.cache import cache_folder

_EXPORTERS, _OPTIMUM = (Path(__file__).with_name("requirements") / name for name in ("exporters.txt", "optimum.txt"))


def exporters() -> Path:
    """The environment's folder, installed if it is not in the cache or is not whole. Raises StartupError or OSError.

    Its folder "optimum" is to be put first on the module path, for optimum alone.
    """
    contents = _EXPORTERS.read_bytes() + _OPTIMUM.read_bytes() + sys.implementation.cache_tag.encode()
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
                for arguments in (["-r", _EXPORTERS], ["-r", _OPTIMUM, "--no-deps", "--target", folder / "optimum"]):
                    progress.run([*pip, *arguments], "pip could not install the exporters")
            installed.touch()
    return folder
