"""Loads a model at the precision asked for, and refuses one that is then too far from the original."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, ServingError
from opserve_protos.wording import shown
from opserve_server.base.cache import cache_folder, digest_of
from opserve_server.base.errors import StartupError, explaining
from opserve_server.runtime.graph import Graph, all_tensors
from opserve_server.runtime.int8 import to_int8
from opserve_server.runtime.session import Placement, Session
from opserve_server.runtime.weights import load_external

_log = logging.getLogger(__name__)
# Part of each cached file's name. Raise it when a rewrite changes.
_FORMAT = 3
_KEPT_IN_CACHE = 16
# Of an output's length as a vector. That is a cosine of about 0.99.
_MAX_ERROR = 0.15


class Int8Session(Session):
    # The tanh form is out by under 0.001, which is far less than the rounding that follows it.
    _switches = ("optimization.enable_gelu_approximation",)


class HalfSession(Session):
    """Made-up input may fit fp16 where a caller's does not, so each run is checked for overflow."""

    # Those that had no infinity or NaN at fp32.
    finite_outputs: Collection[str] = ()

    def run(self, tensors: Mapping[str, Array], *arguments: Any, **options: Any) -> dict[str, Array]:
        outputs = super().run(tensors, *arguments, **options)
        for name in self.finite_outputs:
            if name in outputs and not _is_finite(outputs[name]) and all(map(_is_finite, tensors.values())):
                raise Internal(
                    f"output {shown(name)} is not finite: with this input, the model's values do not fit fp16; "
                    "serve it without --precision fp16"
                )
        return outputs


def open_at_precision(
    graph: Graph,
    precision: str,
    placement: Placement,
    samples: Callable[[], Mapping[str, Array]],
) -> Session:
    """`samples` gives inputs on which to compare it with the original. Raises StartupError."""
    if precision == "fp32":
        return Session(graph, graph.path, placement)
    device = placement.device
    if (precision == "int8") != (device == "cpu"):
        why = (
            "a CPU computes fp16 no faster than fp32; use int8" if device == "cpu" else "it runs on CPU only; use fp16"
        )
        raise StartupError(f"precision {precision} is refused on {device}: {why}")
    try:
        inputs = samples()
        # On the CPU, since a GPU may have room for the model only at fp16.
        expected = Session(graph, graph.path, Placement("cpu", 1, op_libraries=placement.op_libraries)).run(inputs)
        session = (HalfSession if precision == "fp16" else Int8Session)(graph, _converted(graph, precision), placement)
        _compare(expected, session.run(inputs), precision)
        if isinstance(session, HalfSession):
            session.finite_outputs = [name for name, array in expected.items() if _is_finite(array)]
    except ServingError as error:
        raise StartupError(
            f"precision {precision} is refused: it cannot be checked against fp32, since {error}"
        ) from None
    except OSError as fault:
        raise StartupError(f"cannot cache the {precision} model: {fault}; set XDG_CACHE_HOME") from None
    return session


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model's types have been inferred."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted: onnx.ModelProto = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    return converted


def _converted(graph: Graph, precision: str) -> Path:
    files = graph.path, *(graph.path.parent / name for name in graph.weight_files())
    cache = cache_folder() / "precision"
    folder = cache / f"{precision}-{_FORMAT}-{digest_of(files)}"
    if not (folder / "model.onnx").is_file():
        with explaining(f"precision {precision} is refused: "):
            model = to_int8(_whole(graph)) if precision == "int8" else to_fp16(_whole(graph, typed=True))
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as staged:
            onnx.save(model, Path(staged, "model.onnx"), save_as_external_data=True, location="weights.bin")
            # The graph goes last, so that a folder which has one is whole.
            for file in sorted(Path(staged).iterdir(), reverse=True):
                file.replace(folder / file.name)
    with contextlib.suppress(OSError):
        os.utime(folder)
        for stale in sorted(cache.iterdir(), key=os.path.getmtime)[:-_KEPT_IN_CACHE]:
            shutil.rmtree(stale)
    return folder / "model.onnx"


def _whole(graph: Graph, *, typed: bool = False) -> onnx.ModelProto:
    model = graph.editable()
    if typed:
        # Inference serialises the model, which with its external weights could pass protobuf's limit of 2 GB.
        model = onnx.shape_inference.infer_shapes(model)
    for tensor in all_tensors(model):
        load_external(tensor, graph.path.parent)
    return model


def _compare(expected: Mapping[str, Array], actual: Mapping[str, Array], precision: str) -> None:
    """Labels can flip on the least change, so they are judged only where a model gives no floats."""
    floats = [name for name, array in expected.items() if dtypes.is_float(dtypes.FROM_NUMPY[array.dtype])]
    for name in floats or expected:
        error, figures = _difference(expected[name], actual[name], is_float=bool(floats))
        _log.info("at %s, output %s has %s", precision, shown(name), figures)
        if not error <= _MAX_ERROR:
            raise StartupError(
                f"precision {precision} is refused: on this machine, output {shown(name)} has {figures}; "
                f"the limit is an error of {_MAX_ERROR:.0%}"
            )


def _difference(expected: Array, actual: Array, *, is_float: bool) -> tuple[float, str]:
    if expected.shape != actual.shape:
        return 1.0, f"shape {list(actual.shape)} against {list(expected.shape)} at fp32"
    if not is_float:
        error = int(np.count_nonzero(expected != actual)) / max(expected.size, 1)
        return error, f"{error:.1%} of its values different from fp32's"
    finite = np.isfinite(expected)
    wanted, got = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    length = max(float(np.linalg.norm(wanted)), 1e-30)
    error, cosine = (
        float(np.linalg.norm(got - wanted)) / length,
        float(got @ wanted) / length / max(float(np.linalg.norm(got)), 1e-30),
    )
    return error, f"an error of {error:.1%} and a cosine of {cosine:.4f} against fp32"


def _is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())
