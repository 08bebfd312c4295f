"""Builds a model's pipeline from its configuration."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from opserve_protos.wording import shown
from opserve_server.base.config.schema import ModelConfig, StepConfig
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Setup
from opserve_server.runtime.devices import choose_device
from opserve_server.runtime.files import Files
from opserve_server.worker.pipeline.defaults import complete_steps
from opserve_server.worker.pipeline.op_loader import find_op, make_op, where_it_failed
from opserve_server.worker.pipeline.order import ancestors
from opserve_server.worker.pipeline.runner import Pipeline
from opserve_server.worker.pipeline.wiring import Stage, Wiring


def build_pipeline(model: ModelConfig, threads: int, files: Files, scratch: Path | None = None) -> Pipeline:
    """Loads every op. Raises StartupError."""
    device = choose_device(model.device)
    steps = complete_steps(model, files)
    if model.tensor_parallel_size > 1 and all(step.op != "generate" for step in steps):
        raise StartupError(
            f"tensor_parallel_size is {model.tensor_parallel_size}, but only a decoder that generates text can be "
            "sharded; leave it out, or set it under the decoder's name in a configuration file"
        )
    if model.pipeline:
        sys.path.insert(0, str(model.base_dir))
    # All classes first, so that a misspelt op does not wait for a large model to load.
    kinds = []
    for step in steps:
        with _blaming(step, model):
            kinds.append(find_op(step.op))

    model_dir = files.model(model.source).origin if model.source else model.base_dir
    setup = Setup({}, model_dir, device, threads, files, model, scratch)
    stages: list[Stage] = []
    wiring = Wiring()
    for step, kind, earlier in zip(steps, kinds, ancestors(steps), strict=True):
        with _blaming(step, model):
            stages.append(Stage(step.name or "", step, make_op(kind, step, setup), [stages[i] for i in earlier]))
            wiring.add(stages[-1])
    return Pipeline(stages, wiring, device)


@contextlib.contextmanager
def _blaming(step: StepConfig, model: ModelConfig) -> Iterator[None]:
    # A user who wrote no pipeline has never heard of its steps.
    prefix = f"step {shown(step.name)}: " if model.pipeline else ""
    try:
        yield
    except StartupError as fault:
        raise StartupError(f"{prefix}{fault}") from None
    except MemoryError:
        raise
    except Exception as fault:
        raise StartupError(f"{prefix}{where_it_failed(fault)}") from None
