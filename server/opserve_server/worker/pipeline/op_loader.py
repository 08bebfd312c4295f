"""Finds each step's op class, and makes the op."""

import contextlib
import importlib
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from opserve_common.logs import hear_from
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.formats import Formats
from opserve_server.base.config.parsing import check_keys
from opserve_server.base.config.schema import StepConfig
from opserve_server.base.errors import StartupError, describe
from opserve_server.ops.interface import Op, Setup
from opserve_server.ops.registry import BUILT_IN, installed_ops
from opserve_server.worker.pipeline.validation import Watched

_STEP_KEYS = ("op", "name", "after", "rename")


def find_op(name: str, formats: Formats = ()) -> type[Op]:
    if not isinstance(target := BUILT_IN.get(name, name), str):
        return target
    installed = {} if ":" in target else installed_ops()
    module_name, _, class_name = installed.get(name, target).partition(":")
    if not class_name:
        known, theirs = [*BUILT_IN, *installed], [op for format in formats for op in format.op_names]
        raise StartupError(
            f"unknown op {shown(name)}{suggestion(name, [*known, *theirs])}; "
            f"the ops are {listed(known)}, and your own is written module:Class"
        )
    module_name = module_name.removesuffix(".py")
    try:
        module = importlib.import_module(module_name)
    except Exception as fault:
        raise StartupError(f"cannot import {shown(module_name)}: {where_it_failed(fault)}") from None
    hear_from(module_name)
    classes = {key: kind for key, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, Op)}
    classes.pop("Op", None)
    if class_name not in classes:
        raise StartupError(
            f"{shown(module_name)} has no subclass of opserve_server.ops.Op named {shown(class_name)}"
            f"{suggestion(class_name, classes)}; its ops are {listed(classes)}"
        )
    kind = classes[class_name]
    if kind.run is Op.run and kind.run_many is Op.run_many:
        raise StartupError(f"{shown(name)} has no run method")
    return kind


def make_op(kind: type[Op], step: StepConfig, setup: Setup) -> Op:
    """An option that the constructor neither reads nor keeps for later is taken to be misspelt."""
    asked: set[str] = set()
    options = _Options(step.options, asked.add)
    kept = weakref.ref(options)
    try:
        op = kind(replace(setup, options=options))
    except _MissingOption as missing:
        raise StartupError(f"it needs the option {shown(missing.args[0])}; it has {listed(step.options)}") from None
    del options
    if kept() is None:
        check_keys(step.options, [*_STEP_KEYS, *sorted(asked)], "")
    return op


@contextlib.contextmanager
def naming_errors(prefix: str) -> Iterator[None]:
    """Turns what an op raises at start-up into a StartupError that begins with `prefix`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as fault:
        raise StartupError(f"{prefix}{fault if isinstance(fault, StartupError) else where_it_failed(fault)}") from None


def where_it_failed(fault: BaseException) -> str:
    """One line for an exception in a user's code."""
    frames = traceback.extract_tb(fault.__traceback__)[:]
    frames = [frame for frame in frames if "importlib" not in frame.filename and frame.name != "get_code"]
    return describe(fault) + (f" ({frames[-1].filename}, line {frames[-1].lineno})" if len(frames) > 1 else "")


class _MissingOption(KeyError):
    pass


class _Options(Watched):
    def __missing__(self, key: str) -> NoReturn:
        raise _MissingOption(key)
