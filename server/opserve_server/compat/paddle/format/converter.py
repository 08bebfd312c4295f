"""Converts a Paddle export to ONNX, in a child process."""

import importlib.metadata
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from opserve_protos.wording import counted, listed
from opserve_server.base.cache import CacheEntry
from opserve_server.base.errors import StartupError, explaining
from opserve_server.compat.paddle.format.export import Packed, pack, program_at
from opserve_server.convert.staging import staged

_log = logging.getLogger(__name__)
_TIMEOUT_S = 1800
_MAX_REASON_CHARS = 300
# Names its entries in the cache. Raise the number when it would write another graph.
_REWRITER = "lod-1"
# Weights and training state, which a converted folder has no use for.
_PADDLE_ONLY = (".pdmodel", ".pdiparams", ".pdiparams.info", ".pdparams", ".pdopt")


def convert(program: Path, into: Path, on_read: Callable[[Path], None]) -> None:
    """Makes the folder `into`, with a model.onnx. It calls `on_read` before it reads each file."""
    with explaining(f"cannot convert {program}: ", catch=OSError), tempfile.TemporaryDirectory(dir=into.parent) as work:
        packed = pack(program, Path(work), on_read)
        converter = _REWRITER if packed.reads_offsets else _converter_for(program)
        entry = CacheEntry(converter, (packed.program, packed.weights))
        if not entry.restore(into):
            _log.info("converting %s to ONNX", program)
            _run_converter(packed, Path(work), program).rename(into)
            entry.store(into)


def save_converted(source: Path, out: Path) -> None:
    """Makes `out` a folder that needs no converter: the ONNX model, and the other files from beside the export."""
    if not (program := program_at(source)):
        raise StartupError(
            f"there is nothing to convert at {source}; expected a model.safetensors, or Paddle's __model__, .pdmodel, "
            "or .json with its .pdiparams, and no .onnx file"
        )
    with staged(out) as folder:
        read = set[Path]()
        convert(program, folder, read.add)
        for file in set(program.parent.iterdir()) - read:
            if file.is_file() and not file.name.endswith((*_PADDLE_ONLY, ".onnx", ".onnx_data")):
                shutil.copyfile(file, folder / file.name)


def _converter_for(program: Path) -> str:
    """The name and version of the installed converter, if it can read `program`."""
    try:
        version = importlib.metadata.version("paddle2onnx")
    except importlib.metadata.PackageNotFoundError:
        version = ""
    is_json = program.suffix == ".json"
    if version and not (is_json and version.startswith("1.")):
        return f"paddle2onnx-{version}"
    # These follow the markers of the extra, in pyproject.toml.
    pythons = ["3.11"] if is_json else ["3.11", "3.12"]
    own = "{}.{}".format(*sys.version_info)
    if own in pythons:
        raise StartupError(f'{program} is a Paddle model; to convert it, install opserve with its "paddle" extra')
    raise StartupError(
        f"{program} is a Paddle model, and its converter does not install on Python {own}. Install opserve with its "
        f'"paddle" extra on Python {" or ".join(pythons)}, run `opserve convert {program.parent} OUT` there, '
        "and serve OUT here"
    )


def _run_converter(packed: Packed, work: Path, program: Path) -> Path:
    """Gives the folder with the result."""
    result = work / "converted"
    result.mkdir()
    job = json.dumps([str(packed.program), str(packed.weights), packed.inputs, packed.outputs])
    module = "lod.rewriter" if packed.reads_offsets else "format.converter_process"
    try:
        # It stays in our process group, and so ends with the worker.
        child = subprocess.run(
            [sys.executable, "-P", "-m", f"opserve_server.compat.paddle.{module}", job],
            cwd=result,
            env=os.environ | {"TMPDIR": str(work)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise StartupError(f"cannot convert {program} to ONNX: it took over {_TIMEOUT_S} s") from None
    _log.debug("the converter said:\n%s", child.stdout)
    if child.returncode:
        last_line = child.stdout.strip().rpartition("\n")[2]
        reason = last_line if packed.reads_offsets and last_line else _reason(child.stdout, child.returncode)
        raise StartupError(f"cannot convert {program} to ONNX: {reason}")
    return result


def _reason(output: str, status: int) -> str:
    if operators := _unconvertible(output):
        return f"paddle2onnx lacks {counted(len(operators), 'operator')} that it uses: {listed(operators)}"
    said = re.search(r"(?:\[ERROR\](?:\[Paddle2ONNX\])?|\w+Error:|Failed to)[ \t]+(\S[^\x1b\n]*)", output)
    return f"paddle2onnx says: {said[0][:_MAX_REASON_CHARS]}" if said else f"paddle2onnx ended with status {status}"


def _unconvertible(output: str) -> list[str]:
    if named := re.search(r"not supported yet, including (.+)", output):
        return re.findall(r"\w+", named[1])
    if "unsupported operators" in output and (known := re.search(r"Known operators: (.+)", output)):
        # A last underscore marks an operator that works in place.
        used = re.findall(r'"pd_op\.(\w+?)_?"', output)
        return sorted(set(used) - {name.rstrip("_") for name in known[1].split()})
    return []
