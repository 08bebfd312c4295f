"""What the ops that label share: finding a model's scores and its classes' names, and making probabilities."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from msgspec import Meta

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.ragged import PaddedSpec
from opserve_protos.wording import listed, shown
from opserve_server.base.config.parsing import fields_of, parse_field
from opserve_server.base.config.schema import TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_settings, read_text
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Neighbours, Op, Setup
from opserve_server.ops.labels.output_activations import Ending, output_endings
from opserve_server.ops.sentence_transformers import read_score_activation
from opserve_server.ops.unavailable import unavailable
from opserve_server.runtime.input_roles import role_of
from opserve_server.runtime.signature import output_specs

Activation: TypeAlias = Literal["softmax", "sigmoid", "none"]
Probability: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
LOGITS = "logits"
LABEL_TYPES = {"labels": "string", "label_ids": "int64", "scores": "float32"}
_FROM_TORCH: dict[str, Activation] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}
_LABEL_FILES = ("label.txt", "labels.txt")


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    input: str | None = None
    activation: Activation | None = None
    labels: tuple[str, ...] | None = None
    label_file: str | None = None
    # The model that gives the scores, as an infer step names it.
    source: str | None = None
    outputs: dict[str, TensorConfig] = field(default_factory=dict)
    rename: dict[str, str] = field(default_factory=dict)


class Labeller(Op):
    """Reads one tensor whose last axis counts classes. A subclass's `signature` calls `_find_scores`."""

    shares_process = True
    exact_signature = skippable = True

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        """They name the model whose scores the step reads, unless it names one itself."""
        rename = next((step.rename for step in neighbours.before if step.op == "infer"), {})
        options = neighbours.options_of("infer", "before", "source", "outputs") | {"rename": rename}
        return {} if "source" in neighbours.step.options else options

    def _find_model(self, options: ScoreOptions, setup: Setup) -> None:
        model = setup.files.model(options.source) if options.source else None
        self._folder = model.folder if model else setup.model_dir
        file = setup.files.file(options.label_file) if options.label_file else None
        self._labels = find_labels(options.labels, file, self._folder)
        self._input = options.input or ""
        named = None if options.activation else read_score_activation(self._folder)
        self._stated_activation = options.activation or _FROM_TORCH.get(named or "")
        self._cross_encoder = named is not None
        self._problem = read_settings(self._folder / "config.json", {}).get("problem_type")
        # Each of the model's outputs, with the activation that it has had already.
        self._endings: dict[str, Ending | None] = {}
        if model:
            endings = output_endings(model.graph)
            for key, spec in output_specs(model, options.outputs).items():
                self._endings[options.rename.get(spec.name, spec.name)] = endings.get(key)

    def _find_scores(self, incoming: Mapping[str, TensorSpec], rank: int) -> TensorSpec:
        if not self._input:
            fitting = [
                name
                for name, spec in incoming.items()
                if dtypes.is_float(spec.dtype) and len(spec.shape or ()) == rank and not role_of(name)
            ]
            fitting = [name for name in fitting if name in self._endings] or fitting
            if len(fitting) != 1 and LOGITS not in fitting:
                raise StartupError(
                    f"cannot tell which of {listed(incoming)} has the scores, as floats of rank {rank}; "
                    'name it with "input"'
                )
            self._input = LOGITS if LOGITS in fitting else fitting[0]
        known = incoming.get(self._input)
        self._labels.expect(known.shape[-1] if known and known.shape else -1, StartupError)
        return TensorSpec(self._input, known.dtype if known else "float32", (-1,) * rank)

    def _probabilities(self, scores: Array, activation: Activation | None = None) -> tuple[Array, bool]:
        """The probabilities as float64, and whether they are a sigmoid's, so that any number of classes may apply."""
        self._labels.expect(scores.shape[-1])
        activation = activation or self._activation(scores.shape[-1])
        needed = "none" if self._endings.get(self._input) else activation
        values = scores.astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            if needed == "softmax":
                values = softmax(values)
            elif needed == "sigmoid":
                values = 1 / (1 + np.exp(-values))
        if np.isnan(values).any():
            row = np.argwhere(np.isnan(values))[0, 0]
            raise InvalidArgument(f"the model's {shown(self._input)} is not finite for row {row}, so it has no label")
        return values, activation == "sigmoid"

    def _activation(self, classes: int) -> Activation:
        if self._stated_activation:
            return self._stated_activation
        if self._cross_encoder:
            return "sigmoid" if classes == 1 else "none"
        if self._problem == "regression":
            return "none"
        independent = self._problem == "multi_label_classification" or self._endings.get(self._input) == "sigmoid"
        return "sigmoid" if independent or classes == 1 else "softmax"


def softmax(logits: Array) -> Array:
    """Over the last axis, as float64."""
    with np.errstate(invalid="ignore"):
        powers: Array = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    powers /= powers.sum(-1, keepdims=True)
    return powers


def padded_columns(rows: Sequence[Sequence[Sequence[Any]]], specs: Sequence[PaddedSpec]) -> dict[str, Array]:
    """Each row lists its findings, and each finding has a value for each of `specs`."""
    shape = len(rows), max(map(len, rows), default=0)
    columns = {spec.name: np.full(shape, spec.padding, dtypes.TO_NUMPY[spec.dtype]) for spec in specs}
    for row, findings in enumerate(rows):
        for place, values in enumerate(findings):
            for column, value in zip(columns.values(), values, strict=True):
                column[row, place] = value
    return columns


def labelling_step(
    model: ModelInfo, tasks: tuple[str, ...], rank: int, usable: Callable[[], object] = lambda: True
) -> DefaultStep | None:
    """A step if config.json's architecture is for one of `tasks`, and the model gives its logits."""
    outputs = model.outputs
    logits = outputs.get(LOGITS) or (next(iter(outputs.values())) if len(outputs) == 1 else None)
    if not (
        logits and logits.shape and len(logits.shape) == rank and logits.batch_axis and dtypes.is_float(logits.dtype)
    ):
        return None
    try:
        architectures = str(read_settings(model.folder / "config.json", {}).get("architectures"))
        # An export can leave the architecture's head out.
        if not any(task in architectures for task in tasks) or (
            logits.name != LOGITS and logits.shape[-1] != len(find_labels(None, None, model.folder).names)
        ):
            return None
        read_score_activation(model.folder)
        return DefaultStep("postprocess") if usable() else None
    except StartupError as fault:
        return unavailable(LABEL_TYPES, fault)


def parameter(options: Any, key: str, ctx: Context) -> Any:
    """The option `key`, unless the request's parameters override it."""
    if ctx.parameters.get(key) is None:
        return getattr(options, key)
    try:
        return parse_field(fields_of(options)[key], ctx.parameters[key], f"parameters.{key}")
    except StartupError as fault:
        raise InvalidArgument(str(fault)) from None


class LabelNames:
    """With no names, a class goes by its number."""

    def __init__(self, names: Sequence[str], origin: str) -> None:
        self.names, self._origin = list(names), origin
        self._array = np.array([*names, ""], object)

    def expect(self, classes: int, fault: type[Exception] = Internal) -> None:
        """`classes` is -1 where it is not known yet."""
        if self.names and classes not in (-1, len(self.names)):
            raise fault(f"{self._origin} has {len(self.names)} labels, but the model scores {classes} classes")

    def of(self, ids: Array) -> Array:
        """The id -1 is padding, and gives the empty string."""
        return self._array[ids] if self.names else np.where(ids < 0, "", ids.astype(str)).astype(object)


def find_labels(given: Sequence[str] | None, file: Path | None, folder: Path) -> LabelNames:
    if given and file:
        raise StartupError('it has both "labels" and "label_file"; keep one')
    if given:
        return LabelNames(given, '"labels"')
    # Before config.json, which often holds only placeholders such as LABEL_0.
    if file := file or next((folder / name for name in _LABEL_FILES if (folder / name).is_file()), None):
        return LabelNames(_read_lines(file), file.name)
    by_id = read_settings(folder / "config.json", {}).get("id2label") or {}
    if not isinstance(by_id, dict) or by_id.keys() != set(map(str, range(len(by_id)))):
        raise StartupError(f"id2label in {folder / 'config.json'} should name each class from 0 up, with no gaps")
    return LabelNames([str(by_id[str(number)]) for number in range(len(by_id))], "config.json")


def _read_lines(file: Path) -> list[str]:
    names = [line.strip() for line in read_text(file).rstrip().split("\n")]
    for number, name in enumerate(names, 1):
        if not name or "\0" in name:
            cause = "is not UTF-8 text" if name else "is blank"
            raise StartupError(f"line {number} of {file} {cause}; expected one label on each line")
    return names
