"""Fills in what a configuration leaves out: the pipeline itself, and built-in ops' options."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from opserve_protos.wording import listed
from opserve_server.config.parsing import as_mapping, parse
from opserve_server.config.schema import ModelConfig, StepConfig, TensorConfig
from opserve_server.faults import StartupError
from opserve_server.ops.pool import POOLED_OUTPUT, token_vectors
from opserve_server.pipeline.order import ancestors, order_steps
from opserve_server.runtime.files import Files, tokenizer_in
from opserve_server.runtime.graph import read_graph
from opserve_server.runtime.ports import output_ports
from opserve_server.runtime.signature import configured, input_specs
from opserve_server.text.roles import input_roles, role_of
from opserve_server.text.sentence_transformers import read_recipe
from opserve_server.text.tokenizer import ForeignTokenizer, load_tokenizer

_log = logging.getLogger(__name__)


def complete_steps(model: ModelConfig, files: Files) -> list[StepConfig]:
    """The model's steps, in order. A built-in op gets the model's settings unless it has its own."""
    steps = order_steps(model.pipeline or _default_steps(model, files))
    own = {
        "source": model.source,
        "inputs": {name: asdict(config) for name, config in model.inputs.items()},
        "outputs": {name: asdict(config) for name, config in model.outputs.items()},
    }
    uses_own = [step.op == "infer" and "source" not in step.options for step in steps]
    if any(uses_own) and not model.source:
        raise StartupError('an infer step needs a "source", since the model has none')
    if not any(uses_own) and (model.inputs or model.outputs):
        raise StartupError('"inputs" and "outputs" describe the model\'s own source, which no infer step uses')
    steps = [_with(step, own) if uses else step for step, uses in zip(steps, uses_own, strict=True)]

    earlier = ancestors(steps)
    infers = {place: step.options for place, step in enumerate(steps) if step.op == "infer"}
    for place, step in enumerate(steps):
        if step.op == "text_reader":
            fed = next((options for later, options in infers.items() if place in earlier[later]), {})
            target = {} if "source" in step.options else {key: fed.get(key) for key in ("source", "inputs")}
            steps[place] = _with(step, {"tokenizer": model.tokenizer, "max_length": model.max_length, **target})
        elif step.op == "pool":
            last = next((infers[other] for other in reversed(earlier[place]) if other in infers), {})
            steps[place] = _with(step, {"source": last.get("source"), "mask": _alias_of_mask(last.get("inputs"))})
    return steps


def _with(step: StepConfig, defaults: dict[str, Any]) -> StepConfig:
    return replace(step, options=defaults | step.options)


def _alias_of_mask(inputs: object) -> str | None:
    configs = {name: parse(TensorConfig, data, f"inputs.{name}") for name, data in as_mapping(inputs, "inputs").items()}
    return next((config.alias for name, config in configs.items() if role_of(name) == "mask"), None)


def _has_tokenizer(folder: Path) -> bool:
    """Nobody asked for this one, so the model is served even if we cannot run it."""
    try:
        return bool((file := tokenizer_in(folder)) and load_tokenizer(file, None))
    except ForeignTokenizer as fault:
        _log.warning("the model takes tensors only: %s", fault)
        return False


def _default_steps(model: ModelConfig, files: Files) -> list[StepConfig]:
    local = files.model(model.source or "")
    graph = read_graph(local.onnx_file)
    inputs = input_specs(graph, model.inputs)
    roles = input_roles(inputs)
    declared = (spec for port in output_ports(graph) for spec in port.specs)
    outputs = {spec.name: spec for spec in configured(declared, model.outputs, "output", graph).values()}

    ops = ["infer"]
    if model.tokenizer or (roles and _has_tokenizer(local.folder)):
        ops.insert(0, "text_reader")
    # Any other input could be a mask that pooling would miss.
    encoder = roles and all(name in roles or spec.optional for name, spec in inputs.items())
    if encoder and token_vectors(outputs) and POOLED_OUTPUT not in outputs:
        if foreign := read_recipe(local.folder).foreign_modules:
            _log.warning("no %s: it needs %s, which the ONNX file lacks", POOLED_OUTPUT, listed(foreign))
        else:
            ops.append("pool")
    return [StepConfig(op=op) for op in ops]
