"""Reads a Paddle export in any layout, and writes what the converter takes: a program and one weights file."""

import math
import os
import re
import shutil
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from opserve_protos import dtypes
from opserve_protos.paddle.model_files_pb2 import Program, TensorHeader
from opserve_protos.wording import counted, listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.base.storage import graphs_in

# By Paddle's number for the element type.
ELEMENT_TYPES = {
    **dict(enumerate(("bool", "int16", "int32", "int64", "float16", "float32", "float64"))),
    **dict(enumerate(("uint8", "int8", "bfloat16", "complex64", "complex128"), 20)),
}
_MAX_HEADER_BYTES = 1024
# paddle2onnx has none of these, and Paddle 3 has dropped most. sequence_mask takes lengths, not offsets.
_READS_OFFSETS = re.compile(r"sequence_(?!mask)\w+|gru|lstmp?|crf_decoding|lod_reset")


@dataclass(frozen=True)
class Packed:
    program: Path
    weights: Path
    # The names of the program's inputs and outputs, in order. A .json program's survive conversion, and are not read.
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    # Whether it takes sequences with offsets (LoD), and has operators that read them.
    reads_offsets: bool = False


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
    shapes = weight_shapes(program)

    with weights_copy.open("w+b") as packed:
        found = []
        for file in _weight_files(program_file, list(shapes), on_read):
            start = packed.tell()
            with file.open("rb") as source:
                shutil.copyfileobj(source, packed)
            if not (stored := stored_tensors(packed, start)):
                raise StartupError(
                    f"{file} ({packed.seek(0, os.SEEK_END) - start} bytes) is not a whole file of Paddle weights; "
                    "it may be cut short, encrypted, or a Git LFS pointer"
                )
            found += [(file, list(header.shape)) for header, _ in stored]
    if not is_json:
        _check_weights(program_file, shapes, found)
    return Packed(
        program_copy, weights_copy, _ports(program, "feed"), _ports(program, "fetch"), _reads_offsets(program)
    )


def weight_shapes(program: Program) -> dict[str, list[int]]:
    """In the order of their names, in which Paddle packs them."""
    stored = (variable for block in program.blocks for variable in block.variables if variable.stored)
    return dict(sorted((var.name, list(var.type.dense.header.shape)) for var in stored if var.type.HasField("dense")))


def _reads_offsets(program: Program) -> bool:
    fed = _ports(program, "feed")
    return any(
        variable.name in fed and variable.type.dense.offset_levels
        for block in program.blocks[:1]
        for variable in block.variables
    ) and any(_READS_OFFSETS.fullmatch(operator.type) for block in program.blocks for operator in block.operators)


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


def stored_tensors(packed: BinaryIO, start: int) -> list[tuple[TensorHeader, int]]:
    """Each weight from `start` to the end, and where its values begin.

    Empty unless all are whole, since the converter would take values that are missing for zeros.
    """

    def number(layout: str) -> int:
        return int(struct.unpack(layout, packed.read(struct.calcsize(layout)))[0])

    def skip(size: int) -> None:
        if not 0 <= size <= end - packed.tell():
            raise ValueError
        packed.seek(size, os.SEEK_CUR)

    end, tensors = packed.seek(0, os.SEEK_END), []
    packed.seek(start)
    try:
        while packed.tell() < end:
            # A version, the levels of offsets, another version, the header, and the values.
            for _ in range(number("<4xQ")):
                skip(number("<Q"))
            header = TensorHeader.FromString(packed.read(min(number("<4xI"), _MAX_HEADER_BYTES)))
            tensors.append((header, packed.tell()))
            skip(math.prod(header.shape) * dtypes.TO_NUMPY[ELEMENT_TYPES[header.element_type]].itemsize)
    except (struct.error, DecodeError, KeyError, ValueError):
        return []
    return tensors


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
