"""Lets a worker's model.py files import from another Python environment.

They need one whenever their packages cannot be installed beside opserve's, as transformers' tokenizers cannot.
"""

import hashlib
import importlib
import pkgutil
import site
import sys
import tarfile
import tempfile
from pathlib import Path

from opserve_server.base.errors import StartupError, describe
from opserve_server.compat.triton.format.member import Member
from opserve_server.ops.interface import Setup

_PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
# A process cannot load these twice, or their objects pass between the worker and the model.
_KEPT = {"numpy", "ml_dtypes", "google", "grpc", "onnx", "onnxruntime"}
_in_use: list[Path] = []


def use_environment(member: Member, setup: Setup) -> Path | None:
    """Puts its packages before opserve's, and gives its location, if the model has one. Raises StartupError."""
    stated = member.config.parameters.get("EXECUTION_ENV_PATH")
    if not (location := stated.string_value if stated else setup.settings.python_env):
        return None
    path = Path(location.replace("$$TRITON_MODEL_DIRECTORY", str(member.folder))).absolute()
    if _in_use and not (path.exists() and path.samefile(_in_use[0])):
        raise StartupError(
            f"its environment is {path}, but another step has {_in_use[0]}; the steps of an ensemble share a process, "
            "so give them one environment"
        )
    if not _in_use:
        _put_first(_packages_in(path, setup))
        _in_use.append(path)
    return path


def _packages_in(path: Path, setup: Setup) -> Path:
    if not path.is_dir():
        setup.files.watch(path)
    if not path.exists():
        raise StartupError(f"there is no Python environment at {path}")
    root = path if path.is_dir() else _unpacked(path, setup.scratch_dir)
    if not (packages := root / "lib" / _PYTHON / "site-packages").is_dir():
        found = ", ".join(sorted(folder.parent.name for folder in root.glob("lib/python*/site-packages")))
        raise StartupError(
            f"the environment {path} has {f'packages for {found}' if found else 'no lib/python*/site-packages'}, but "
            f"opserve runs on {_PYTHON}; make a virtual or conda environment with that version"
        )
    return packages


def _unpacked(archive: Path, scratch: Path | None) -> Path:
    """A restarted worker finds it unpacked."""
    root = (scratch or Path(tempfile.mkdtemp())) / f"environment-{hashlib.sha256(bytes(archive)).hexdigest()[:8]}"
    if not root.is_dir():
        try:
            with tarfile.open(archive) as contents:
                contents.extractall(staged := Path(tempfile.mkdtemp(dir=root.parent)), filter="tar")
        except (tarfile.TarError, EOFError) as fault:
            raise StartupError(f"{archive} is neither a folder nor a whole tar archive: {describe(fault)}") from None
        staged.rename(root)
    return root


def _put_first(packages: Path) -> None:
    """opserve's modules keep what they have imported, and the model imports its own versions afresh."""
    before = list(sys.path)
    site.addsitedir(str(packages))
    added = [entry for entry in sys.path if entry not in before]
    place = next((place for place, entry in enumerate(before) if entry.endswith("-packages")), len(before))
    sys.path[:] = [*before[:place], *added, *before[place:]]
    importlib.invalidate_caches()
    theirs = {module.name for module in pkgutil.iter_modules(added)} - _KEPT - sys.stdlib_module_names
    for name in list(sys.modules):
        if (top := name.partition(".")[0]) in theirs and not top.startswith("opserve"):
            del sys.modules[name]
