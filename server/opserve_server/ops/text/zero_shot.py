"""The `hypothesis_reader` and `zero_shot` ops: a model of entailment ranks labels that it was never trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Signature, Tensors
from opserve_server.ops.labels.classify import CANDIDATES, Classify, ClassifyOptions, ranked
from opserve_server.ops.labels.scores import LabelNames, find_labels, parameter, softmax
from opserve_server.ops.text.pair_reader import SOURCE_ROWS, PairReader, check_pair_count
from opserve_server.ops.text.text_reader import ReaderOptions, TextReader

# The label that each of the model's rows tests.
_TESTED = TensorSpec("tested_labels", "string", (-1,), optional=True)
_LONGEST_TEMPLATE = 1000


def _split_at_commas(labels: object) -> object:
    """Some protocols have no lists among their parameters."""
    return [label.strip() for label in labels.split(",") if label.strip()] if isinstance(labels, str) else labels


@dataclass(frozen=True, kw_only=True)
class _ReaderOptions(ReaderOptions):
    candidate_labels: tuple[str, ...] | None = field(default=None, metadata={"read": _split_at_commas})
    hypothesis_template: str = "This example is {}."


@dataclass(frozen=True, kw_only=True)
class _Options(ClassifyOptions):
    multi_label: bool = False


def _entailment(names: Sequence[str]) -> int | None:
    return next((id for id, name in enumerate(names) if name.lower().startswith("entail") and len(names) > 1), None)


def _judges_entailment(model: ModelInfo) -> bool:
    """Whether the model is a classifier of text with a class for entailment."""
    step = TextReader.default_step(model) and Classify.default_step(model)
    try:
        return bool(step and not step.op) and _entailment(find_labels(None, None, model.folder).names) is not None
    except StartupError:
        # It is for `classify` to report.
        return False


class HypothesisReader(PairReader):
    """Gives a row for each text and candidate label."""

    request_parameters = (*TextReader.request_parameters, CANDIDATES, "hypothesis_template")
    _schema = _ReaderOptions

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        step = super().default_step(model)
        return replace(step, replaces=["text_reader"]) if step and _judges_entailment(model) else None

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        signature = super().signature(incoming)
        self._own = {spec.name for spec in signature.takes if spec.name not in incoming} | {*self._text_names}
        return replace(signature, gives=[*signature.gives, _TESTED])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        labels, sent = parameter(self._options, CANDIDATES, ctx), [name for name in inputs if name in self._own]
        if labels is None:
            if idle := [key for key in ("hypothesis_template", "multi_label") if ctx.parameters.get(key)]:
                raise InvalidArgument(f"the parameter {idle[0]} needs {CANDIDATES}, which the request lacks")
            return super().run(inputs, ctx)
        if len(sent) != 1 or sent[0] not in self._text_names:
            raise InvalidArgument(f'the request has {listed(sent)}; with {CANDIDATES}, expected only "words"')
        check_pair_count(len(inputs[sent[0]]) * len(labels), f"pairs of a text and one of {CANDIDATES}")
        hypotheses, limit = self._ids(self._hypotheses(labels, ctx)), self._limit(ctx.parameters.get("max_length"))
        if (longest := max(map(len, hypotheses))) + self._special >= limit:
            raise InvalidArgument(
                f"one of {CANDIDATES} has {longest} tokens in its template, which leaves none of the {limit} for a text"
            )
        prompt, pairs = self._prompt(ctx.parameters), []
        for row, text in enumerate(self._ids([prompt + text for text in inputs[sent[0]].tolist()])):
            if (length := len(text) + longest + self._special) > limit:
                self._allow_cut(row, f"row {row} of {shown(sent[0])} has {length} tokens with its label", limit, ctx)
            for hypothesis in hypotheses:
                room = limit - self._special - len(hypothesis)
                kept = text[-room:] if self._tokenizer.truncation_side == "left" else text[:room]
                pairs.append(self._template.join(kept, hypothesis))
        rows = len(pairs) // len(labels)
        return self._pair_tensors(pairs, [len(labels)] * rows, ctx) | {_TESTED.name: np.array(labels * rows, object)}

    def _hypotheses(self, labels: Sequence[str], ctx: Context) -> list[str]:
        template: str = parameter(self._options, "hypothesis_template", ctx)
        if template.count("{}") != 1 or len(template) > _LONGEST_TEMPLATE:
            raise InvalidArgument(
                f"the parameter hypothesis_template is {shown(template)}; expected up to {_LONGEST_TEMPLATE} "
                'characters with one {} for the label, as in "This text is about {}."'
            )
        if len(set(labels)) < len(labels) or not all(map(str.strip, labels)):
            raise InvalidArgument(f"the parameter {CANDIDATES} has {listed(labels)}; expected none blank or repeated")
        # Not str.format, which would let a caller's template read attributes.
        return [template.replace("{}", label) for label in labels]


class ZeroShot(Classify):
    """It gives the logits again, for each row's best label. With no candidates, it is `classify`."""

    changes_rows = True
    request_parameters = (*Classify.request_parameters, "multi_label")
    _schema = _Options

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        return DefaultStep("postprocess", replaces=["classify"]) if _judges_entailment(model) else None

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        if _TESTED.name not in incoming:
            raise StartupError(f"it needs the pairs of a hypothesis_reader step, but gets {listed(incoming)}")
        if (entailment := _entailment(self._labels.names)) is None:
            raise StartupError(
                f'it needs a class named "entailment", but the model has {listed(self._labels.names)}; '
                'name its classes with "labels"'
            )
        # transformers takes the class at the far end from entailment as its opposite.
        self._classes = [-1 if entailment == 0 else 0, entailment]
        signature = super().signature(incoming)
        logits = incoming.get(self._input) or signature.takes[0]
        return Signature([*signature.takes, SOURCE_ROWS, _TESTED], [logits, *signature.gives])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        logits = inputs[self._input]
        if _TESTED.name not in inputs:
            return {self._input: logits, **super().run(inputs, ctx)}
        activation, top_k, threshold, multi_label = (
            parameter(self._options, key, ctx) for key in self.request_parameters
        )
        if activation:
            raise InvalidArgument(f"activation is for the model's own classes; with {CANDIDATES}, set multi_label")
        names = inputs[_TESTED.name][inputs[SOURCE_ROWS.name] == 0].tolist()
        values = self._probabilities(logits, "none")[0].reshape(-1, len(names), logits.shape[1])
        if self._endings.get(self._input):
            raise InvalidArgument(f"the model gives probabilities, but {CANDIDATES} are ranked by its logits")
        alone = multi_label or len(names) == 1
        scores = softmax(values[..., self._classes])[..., 1] if alone else softmax(values[..., self._classes[1]])
        result = ranked(scores, scores.astype(np.float32), LabelNames(names, CANDIDATES), top_k, threshold, ctx)
        return result | {self._input: logits[np.arange(len(scores)) * len(names) + scores.argmax(1)]}
