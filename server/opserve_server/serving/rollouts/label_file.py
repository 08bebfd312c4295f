"""Keeps a model's labels across restarts, in a file that is not among the model's own. It blocks."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import msgspec

from opserve_protos.wording import shown
from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import anchored
from opserve_server.serving.rollouts.labels import Labels

FORMAT = 1


def label_file(model: ModelConfig, state_dir: str | None) -> Path:
    """The default folder is all of a user's servers', so there a model is also known by where it is stored."""
    name = quote(model.name, safe="")[:200]
    if state_dir:
        return Path(state_dir, f"{name}.json")
    place = hashlib.sha256(os.fsencode(anchored(model.source or ".", model.base_dir))).hexdigest()[:12]
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / f"opserve/{name}-{place}.json"


def read_labels(file: Path) -> Labels:
    """Raises StartupError: without its labels, a model would send its callers to a version that was withdrawn."""
    try:
        document = msgspec.json.decode(file.read_bytes(), type=dict[str, object])
        if document.get("format") != FORMAT:
            raise StartupError(f"{file} has format {shown(document.get('format'))}; this opserve reads format {FORMAT}")
        return msgspec.convert(document, Labels, str_keys=True)
    except (FileNotFoundError, NotADirectoryError):
        return Labels()
    except (OSError, msgspec.DecodeError) as fault:
        raise StartupError(f"cannot read the labels in {file}: {fault}") from None


def change_labels(file: Path, known: Labels, change: Callable[[Labels], Labels]) -> Labels:
    """Saves and gives `change` of the latest labels: those `known`, unless another server has saved later ones.

    Raises StartupError.
    """
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with (file.parent / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            stored = read_labels(file)
            _write(file, changed := change(stored if stored.revision >= known.revision else known))
    except OSError as fault:
        raise StartupError(f"cannot write {file}: {fault.strerror}; give the server a writable --state-dir") from None
    return changed


def _write(file: Path, labels: Labels) -> None:
    with tempfile.NamedTemporaryFile(dir=file.parent, prefix=".", delete=False) as whole:
        whole.write(msgspec.json.format(msgspec.json.encode({"format": FORMAT, **vars(labels)})) + b"\n")
        whole.flush()
        os.fchmod(whole.fileno(), 0o644)
        os.fsync(whole.fileno())
    Path(whole.name).replace(file)
