"""Reads a Triton model's own files: config.pbtxt, labels and warm-up data."""

import os
import re
from pathlib import Path, PurePosixPath

from google.protobuf import text_format

from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import listed, shown, sized, suggestion
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_text

CONFIG_FILE = "config.pbtxt"
# Each of these is read again at every look at storage.
_MAX_CONFIG_BYTES = 2**20
_MAX_LABELS_BYTES = 2 * 2**20
_MAX_DATA_BYTES = 64 * 2**20


def read_config(folder: Path) -> pb.ModelConfig:
    """Empty if the folder has none. Raises StartupError, or OSError if storage fails."""
    config = pb.ModelConfig()
    if (folder / CONFIG_FILE).exists():
        try:
            text_format.Parse(read_text(_bounded(folder / CONFIG_FILE, _MAX_CONFIG_BYTES)), config)
        except text_format.ParseError as fault:
            raise StartupError(_syntax_fault(fault)) from None
    return config


def read_labels(folder: Path, name: str) -> tuple[str, ...]:
    """A blank line is a class with no label."""
    text = read_text(_bounded(_existing(folder, name, "label_filename"), _MAX_LABELS_BYTES))
    if not text.strip():
        raise StartupError(f"label_filename is {shown(name)}, which is empty")
    return tuple(line.strip() for line in text.rstrip().split("\n"))


def read_warmup_data(folder: Path, config: pb.ModelConfig) -> dict[str, bytes]:
    """The contents of each input_data_file, by its name."""
    names = {tensor.input_data_file for sample in config.model_warmup for tensor in sample.inputs.values()} - {""}
    paths = {name: _existing(folder / "warmup", name, "input_data_file") for name in sorted(names)}
    return {name: _bounded(path, _MAX_DATA_BYTES).read_bytes() for name, path in paths.items()}


def find_op_library(name: str, version: Path) -> str:
    """A name that is not absolute is looked for beside the model, and then where Triton's loader would look."""
    for place in (str(version), str(version.parent), *os.environ.get("LD_LIBRARY_PATH", "").split(":"), "."):
        if Path(place, name).is_file():
            return str(Path(place, name).absolute())
    raise StartupError(
        f"op_library_filename is {shown(name)}, but there is no such file; give its whole path, or put it in {version}"
    )


def read_state_data(folder: Path, name: str) -> bytes:
    return _bounded(_existing(folder / "initial_state", name, "data_file"), _MAX_DATA_BYTES).read_bytes()


def inside(folder: Path, name: str, key: str) -> Path:
    """The path that a setting names, which cannot lead out of `folder`."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
        raise StartupError(f"{key} is {shown(name)}; expected a name within the folder {shown(folder.name)}")
    return folder / path


def _existing(folder: Path, name: str, key: str) -> Path:
    if not (path := inside(folder, name, key)).is_file():
        raise StartupError(f"{key} is {shown(name)}, but there is no such file in {folder}")
    return path


def _bounded(path: Path, limit: int) -> Path:
    if (size := path.stat().st_size) > limit:
        raise StartupError(f"{path.name} takes {sized(size)}; the limit is {limit} bytes")
    return path


def _syntax_fault(fault: text_format.ParseError) -> str:
    reason = re.sub(r"^\d+:\d+ : ", "", str(fault))
    if unknown := re.match(r'Message type "([\w.]+)" has no field named "(.*)"', reason):
        keys = list(pb.DESCRIPTOR.pool.FindMessageTypeByName(unknown[1]).fields_by_name)
        reason = f"unknown key {shown(unknown[2])}{suggestion(unknown[2], keys)}; the keys are {listed(keys)}"
    reason = reason.replace(f"{pb.DESCRIPTOR.package}.", "")
    return f"line {fault.GetLine()}: {reason}" if fault.GetLine() else reason
