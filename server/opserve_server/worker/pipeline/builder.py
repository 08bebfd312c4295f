"""Builds a model's pipeline from its configuration."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from opserve_protos.wording import shown
from opserve_server.base.config.formats import translated_steps
from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.op_metrics import Recorder
from opserve_server.base.op_names import is_users
from opserve_server.ops.interface import Models, Op, Setup
from opserve_server.runtime.devices import choose_device
from opserve_server.runtime.files import Files
from opserve_server.worker.pipeline.defaults import add_default_options, default_steps
from opserve_server.worker.pipeline.op_loader import find_op, make_op, naming_errors
from opserve_server.worker.pipeline.order import ancestors, order_steps, step_names
from opserve_server.worker.pipeline.runner import Pipeline
from opserve_server.worker.pipeline.wiring import Stage, Wiring


class CannotShare(BaseException):
    """The model needs a process of its own. It is not an Exception, so that no op takes it for a fault of its own."""


def build_pipeline(
    model: ModelConfig,
    threads: int,
    files: Files,
    scratch: Path | None = None,
    ops: Mapping[str, type[Op]] = {},
    recorder: Recorder | None = None,
    *,
    shared: bool = False,
    models: Models | None = None,
) -> Pipeline:
    """Loads every op. Steps may also name those in `ops`. Raises StartupError, or CannotShare if `shared`."""
    device = choose_device(model.device)
    steps = translated_steps(model.pipeline or default_steps(model, files), files.formats)
    if shared and any(is_users(step.op) for step in steps):
        raise CannotShare
    if model.pipeline and not shared:
        sys.path.insert(0, str(model.base_dir))

    def in_step(name: str | None) -> AbstractContextManager[None]:
        # A user who wrote no pipeline has never heard of its steps.
        return naming_errors(f"step {shown(name)}: " if model.pipeline else "")

    # All classes first, so that a misspelt op does not wait for a large model to load.
    classes = {"reader": find_op("reader"), "response": find_op("response"), **ops}
    for step, name in zip(steps, step_names(steps), strict=True):
        with in_step(name):
            classes[step.op] = classes.get(step.op) or find_op(step.op, files.formats)
    if shared and not all(kind.shares_process for kind in classes.values()):
        raise CannotShare
    steps = order_steps(steps, [name for name, kind in classes.items() if kind.is_response])
    add_default_options(steps, classes, model)
    if model.tensor_parallel_size > 1 and not any(classes[step.op].tensor_parallel for step in steps):
        raise StartupError(
            f"tensor_parallel_size is {model.tensor_parallel_size}, but only a decoder that generates text can be "
            "sharded; leave it out, or set it under the decoder's name in a configuration file"
        )

    model_dir = files.model(model.source).origin if model.source else model.base_dir
    wiring, recorder = Wiring(), recorder or Recorder()
    for step, earlier in zip(steps, ancestors(steps), strict=True):
        stage = Stage(step.name or "", step, [wiring.stages[index] for index in earlier])
        metrics = recorder.of(stage.name)
        setup = Setup({}, model_dir, device, threads, files, model, scratch, stage.demand, metrics, models or Models())
        with in_step(step.name):
            stage.op = make_op(classes[step.op], step, setup)
            wiring.add(stage)
    recorder.seal()
    return Pipeline(wiring, device)
