"""Reads a Paddle export in any layout, and writes what the converter takes: a program and one weights file."""

import math
import os
import shutil
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from opserve_protos.paddle.model_files_pb2 import Program, TensorHeader
from opserve_protos.wording import counted, listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.base.storage import graphs_in

# By Paddle's number for the element type.
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 8, 4: 2, 5: 4, 6: 8, 20: 1, 21: 1, 22: 2, 23: 8, 24: 16}
_MAX_HEADER_BYTES = 1024


@dataclass(frozen=True)
class Packed:
    program: Path
    weights: Path
    # The names of the program's inputs and outputs, in order. A .json program's survive conversion, and are not read.
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


def programs_among(names: Collection[str]) -> list[str]:
    def is_program(name: str) -> bool:
        if name == "model":
            return "params" in names
        if name.endswith(".json"):
            # Paddle 3 can save one program in both forms.
            stem = name.removesuffix(".json")
            return f"{stem}.pdiparams" in names and f"{stem}.pdmodel" not in names
        return name == "__model__" or name.endswith(".pdmodel")

    return sorted(name for name in names if is_program(name) and "/" not in name and name[0] != ".")


def packed_weight_names(program: str) -> tuple[str, ...]:
    """The names that the one file with all of a Paddle program's weights may have."""
    return (f"{Path(program).stem}.pdiparams",) if Path(program).suffix else ("__params__", "params")


def program_at(path: Path) -> Path | None:
    """The Paddle program that `path` is or holds. None if it is anything else, or holds an ONNX file too."""
    if path.is_file():
        weights = (name for name in packed_weight_names(path.name) if path.with_name(name).exists())
        return path if programs_among({path.name, *weights}) else None
    names = programs_among([file.name for file in path.glob("*")])
    if not names or graphs_in(path, formats=()):
        return None
    if len(names) > 1:
        raise StartupError(f"{path} has {listed(names)}; name one, as in {path}/{names[0]}")
    return path / names[0]


def pack(program_file: Path, into: Path, on_read: Callable[[Path], None]) -> Packed:
    """Calls `on_read` before it reads or looks for each file. Raises StartupError or OSError."""
    is_json = program_file.suffix == ".json"
    program_copy, weights_copy = into / ("model.json" if is_json else "model.pdmodel"), into / "model.pdiparams"
    on_read(program_file)
    shutil.copyfile(program_file, program_copy)
    program = Program() if is_json else _parse(program_copy.read_bytes(), program_file)
    stored = (variable for block in program.blocks for variable in block.variables if variable.stored)
    # Paddle packs weights in the order of their names.
    shapes = dict(sorted((var.name, list(var.type.dense.header.shape)) for var in stored if var.type.HasField("dense")))

    with weights_copy.open("w+b") as packed:
        found = []
        for file in _weight_files(program_file, list(shapes), on_read):
            start = packed.tell()
            with file.open("rb") as source:
                shutil.copyfileobj(source, packed)
            found += [(file, shape) for shape in _stored_shapes(packed, start, file)]
    if not is_json:
        _check_weights(program_file, shapes, found)
    return Packed(program_copy, weights_copy, _ports(program, "feed"), _ports(program, "fetch"))


def _parse(data: bytes, file: Path) -> Program:
    try:
        program = Program.FromString(data)
    except DecodeError:
        program = Program()
    if not _ports(program, "fetch"):
        raise StartupError(
            f"{file} ({len(data)} bytes) is not a whole Paddle inference program; it may be cut short, "
            "encrypted, or a Git LFS pointer"
        )
    return program


def _ports(program: Program, kind: str) -> tuple[str, ...]:
    """The variables of the program's "feed" or "fetch" operators, in the order of their columns."""
    ports = [
        (attribute.integer, name)
        for block in program.blocks[:1]
        for operator in block.operators
        if operator.type == kind
        for attribute in operator.attributes
        if attribute.name == "col"
        for operand in (operator.outputs if kind == "feed" else operator.inputs)
        for name in operand.variables
    ]
    return tuple(name for _, name in sorted(ports))


def _weight_files(program_file: Path, weights: list[str], on_read: Callable[[Path], None]) -> Iterator[Path]:
    folder, packed_names = program_file.parent, packed_weight_names(program_file.name)
    for name in packed_names:
        on_read(folder / name)
        if (folder / name).is_file():
            yield folder / name
            return
    for name in weights:
        if not Path(os.path.normpath(folder / name)).is_relative_to(folder):
            raise StartupError(f"{program_file} has a weight named {shown(name)}, which lies outside its folder")
        on_read(folder / name)
        if not (folder / name).is_file():
            raise StartupError(
                f"{program_file} needs its weights beside it, in {packed_names[0]} or in a file each; "
                f"the weight {shown(name)} is missing"
            )
        yield folder / name


def _stored_shapes(packed: BinaryIO, start: int, file: Path) -> list[list[int]]:
    """Walks the weights from `start` to the end. The converter would take values that are missing for zeros."""

    def number(layout: str) -> int:
        return int(struct.unpack(layout, packed.read(struct.calcsize(layout)))[0])

    def skip(size: int) -> None:
        if not 0 <= size <= end - packed.tell():
            raise ValueError
        packed.seek(size, os.SEEK_CUR)

    end, shapes = packed.tell(), []
    packed.seek(start)
    try:
        while packed.tell() < end:
            # A version, the levels of offsets, another version, the header, and the values.
            for _ in range(number("<4xQ")):
                skip(number("<Q"))
            header = TensorHeader.FromString(packed.read(min(number("<4xI"), _MAX_HEADER_BYTES)))
            skip(math.prod(header.shape) * _ELEMENT_BYTES[header.element_type])
            shapes.append(list(header.shape))
    except (struct.error, DecodeError, KeyError, ValueError):
        shapes = []
    if not shapes:
        raise StartupError(
            f"{file} ({end - start} bytes) is not a whole file of Paddle weights; it may be cut short, "
            "encrypted, or a Git LFS pointer"
        )
    return shapes


def _check_weights(program_file: Path, declared: dict[str, list[int]], found: list[tuple[Path, list[int]]]) -> None:
    if len(found) != len(declared):
        raise StartupError(
            f"{program_file} needs {counted(len(declared), 'weight')}, but there are {len(found)} beside it; "
            "they may be cut short, or another model's"
        )
    for (name, shape), (file, stored) in zip(declared.items(), found, strict=True):
        # A scalar is stored with shape [] or [1], by the version of Paddle.
        if shape and min(shape) > 0 and (stored or [1]) != shape:
            raise StartupError(f"the weight {shown(name)} has shape {stored} in {file}, but the program needs {shape}")
