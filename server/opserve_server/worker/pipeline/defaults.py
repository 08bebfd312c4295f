"""Fills in what a configuration leaves out: the pipeline itself, and built-in ops' options."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from opserve_protos import dtypes
from opserve_protos.metadata import TensorSpec
from opserve_server.base.config.parsing import as_mapping, parse
from opserve_server.base.config.schema import ModelConfig, StepConfig, TensorConfig
from opserve_server.base.errors import StartupError, without_folders
from opserve_server.base.json_files import Unsupported, read_settings
from opserve_server.compat.paddle.ops.names import in_our_names
from opserve_server.ops.image.image_reader import default_image_steps
from opserve_server.ops.labels.names import find_labels
from opserve_server.ops.labels.scores import LOGITS
from opserve_server.ops.text.pool import POOLED_OUTPUT, pooling_of, row_vectors, token_vectors
from opserve_server.ops.text.sentence_transformers import (
    read_score_activation,
    read_text_recipe,
    read_truncate_dim,
    transformer_folder,
)
from opserve_server.runtime.files import Files, tokenizer_in
from opserve_server.runtime.graph import read_graph
from opserve_server.runtime.input_roles import input_roles, role_of
from opserve_server.runtime.ports import output_ports
from opserve_server.runtime.signature import configured, input_specs
from opserve_server.tokenization.text_tokenizer import load_text_tokenizer
from opserve_server.worker.pipeline.chain import chained
from opserve_server.worker.pipeline.order import ancestors, order_steps

_log = logging.getLogger(__name__)
_FEED_A_MODEL = ("text_reader", "id_reader", "image_reader", "kv_lookup")
_LABEL_A_MODEL = ("classify", "tag")
_LABELS = {"labels": "string", "label_ids": "int64", "scores": "float32"}
# What a config.json's architecture is for, with the op that reads such a model's logits, and their rank.
_TASKS = {
    "ForSequenceClassification": ("classify", 2),
    "ForImageClassification": ("classify", 2),
    "ForTokenClassification": ("tag", 3),
}


def complete_steps(model: ModelConfig, files: Files) -> list[StepConfig]:
    """The model's steps, in order. A built-in op gets the model's settings unless it has its own."""
    steps = order_steps([*in_our_names(model.pipeline or chained(_default_steps(model, files), model, files))])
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
    for place, step in enumerate(steps):
        before = [steps[other] for other in reversed(earlier[place])]
        after = [other for other, its in zip(steps, earlier, strict=True) if place in its]
        steps[place] = _with(step, _from_neighbours(step, before, after, model))
    return steps


def _from_neighbours(
    step: StepConfig, before: list[StepConfig], after: list[StepConfig], model: ModelConfig
) -> dict[str, Any]:
    """The defaults of a step's options. `before` and `after` begin with the nearest step."""
    defaults: dict[str, Any] = {}
    if "source" not in step.options:
        if step.op in _FEED_A_MODEL:
            defaults = _options(after, "infer", "source", "inputs")
        elif step.op in _LABEL_A_MODEL:
            defaults = _options(before, "infer", "source", "outputs")
            defaults["rename"] = next((other.rename for other in before if other.op == "infer"), {})
    if step.op == "generate":
        defaults = {"source": model.source}
    elif step.op == "text_reader":
        defaults |= {"tokenizer": model.tokenizer, "max_length": model.max_length, "truncate": model.truncate}
    elif step.op == "tag":
        defaults |= _options(before, "text_reader", "tokenizer", "lowercase", "special_tokens")
    elif step.op == "pool":
        last = _options(before, "infer", "source", "inputs")
        defaults = {"source": last["source"], "mask": _alias_of_mask(last["inputs"])}
    return defaults


def _options(steps: list[StepConfig], op: str, *keys: str) -> dict[str, Any]:
    """Some options of the first step with this op."""
    options = next((step.options for step in steps if step.op == op), {})
    return {key: options.get(key) for key in keys}


def _with(step: StepConfig, defaults: dict[str, Any]) -> StepConfig:
    return replace(step, options=defaults | step.options)


def _alias_of_mask(inputs: object) -> str | None:
    configs = {name: parse(TensorConfig, data, f"inputs.{name}") for name, data in as_mapping(inputs, "inputs").items()}
    return next((config.alias for name, config in configs.items() if role_of(name) == "mask"), None)


def _unavailable(outputs: dict[str, str], fault: StartupError) -> StepConfig:
    """Nobody asked for the step that would give these, so the model is served without them."""
    reason = without_folders(str(fault))
    _log.warning("the model cannot give %s: %s", ", ".join(outputs), reason)
    options = {"outputs": outputs, "reason": reason}
    return StepConfig(
        op="opserve_server.ops.unavailable:Unavailable", name=f"no_{next(iter(outputs))}", options=options
    )


def _labelling_steps(model: ModelConfig, folder: Path, outputs: dict[str, TensorSpec]) -> list[StepConfig]:
    logits = outputs.get(LOGITS) or (next(iter(outputs.values())) if len(outputs) == 1 else None)
    if not (logits and logits.shape and logits.batch_axis and dtypes.is_float(logits.dtype)):
        return []
    try:
        architectures = str(read_settings(folder / "config.json", {}).get("architectures"))
        op = next(
            (op for task, (op, rank) in _TASKS.items() if task in architectures and rank == len(logits.shape)), ""
        )
        # An export can leave the architecture's head out.
        if not op or (logits.name != LOGITS and logits.shape[-1] != len(find_labels(None, None, folder).names)):
            return []
        read_score_activation(folder)
        if op == "tag" and not model.tokenizer:
            if not (file := tokenizer_in(folder)):
                return []
            load_text_tokenizer(file, None, read_text_recipe(folder).lowercase, (), False)
    except StartupError as fault:
        return [_unavailable(_LABELS, fault)]
    return [StepConfig(op=op)]


def _pooling_steps(folder: Path, outputs: dict[str, TensorSpec]) -> list[StepConfig]:
    if POOLED_OUTPUT in outputs:
        return []
    if row_vectors(outputs):
        return [StepConfig(op="pool")] if token_vectors(outputs) or read_truncate_dim(folder) else []
    if not token_vectors(outputs):
        return []
    try:
        pooling_of(folder)
    except Unsupported as fault:
        return [_unavailable({POOLED_OUTPUT: "float32"}, fault)]
    return [StepConfig(op="pool")]


def _default_steps(model: ModelConfig, files: Files) -> list[StepConfig]:
    local = files.model(model.source or "")
    if local.generates:
        if model.chain:
            raise StartupError("a model that generates cannot start a chain; give each model its own --model")
        return [StepConfig(op="generate")]
    graph = read_graph(local.onnx_file)
    inputs = input_specs(graph, model.inputs)
    roles = input_roles(inputs)
    declared = (spec for port in output_ports(graph) for spec in port.specs)
    outputs = {spec.name: spec for spec in configured(declared, model.outputs, "output", graph).values()}

    steps = default_image_steps(local.folder, inputs)
    in_rows = roles and all(len(inputs[name].shape or (0, 0)) > 1 for name in roles)
    if model.tokenizer or (in_rows and tokenizer_in(transformer_folder(local.folder))):
        steps.append(StepConfig(op="text_reader", options={"required": bool(model.tokenizer)}))
    steps += [StepConfig(op="infer"), *_labelling_steps(model, local.folder, outputs)]
    # Any other input could be a mask that pooling would miss.
    if roles and all(name in roles or spec.optional for name, spec in inputs.items()):
        steps += _pooling_steps(local.folder, outputs)
    return steps
