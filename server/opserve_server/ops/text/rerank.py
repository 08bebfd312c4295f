"""The `rerank` op: how relevant a document is to a query, from a cross-encoder's score for the pair."""

from collections.abc import Mapping
from dataclasses import dataclass

from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed, shown
from opserve_server.base.config.parsing import parse
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Setup, Signature, Tensors
from opserve_server.ops.labels.classify import Classify
from opserve_server.ops.labels.scores import LOGITS, Labeller, ScoreOptions, parameter
from opserve_server.ops.text.text_reader import TextReader

# At float32, the probabilities of all logits above 17 would tie.
_RELEVANCE = TensorSpec("relevance", "float64", (-1,), optional=True)


@dataclass(frozen=True, kw_only=True)
class _Options(ScoreOptions):
    # The class that means relevant, in a model that has several.
    label: str | None = None
    raw_scores: bool = False


class Rerank(Labeller):
    request_parameters = ("raw_scores",)
    on_demand_outputs = (_RELEVANCE,)

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        step = TextReader.default_step(model) and Classify.default_step(model)
        one_score = LOGITS in model.outputs and (model.outputs[LOGITS].shape or ())[1:] == (1,)
        return DefaultStep("postprocess", {"input": LOGITS}) if step and not step.op and one_score else None

    def __init__(self, setup: Setup) -> None:
        self._options = options = parse(_Options, setup.options, "")
        self._find_model(options, setup)
        if options.label is not None and options.label not in self._labels.names:
            raise StartupError(f"label is {shown(options.label)}; the model's are {listed(self._labels.names)}")
        self._class = 0 if options.label is None else self._labels.names.index(options.label)

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        scores = self._find_scores(incoming, rank=2)
        if self._options.label is None and (incoming.get(scores.name, scores).shape or (-1,))[-1] != 1:
            raise StartupError(f'{shown(scores.name)} may score several classes; name the relevant one with "label"')
        return Signature([scores], [_RELEVANCE])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        if _RELEVANCE.name not in ctx.fetch:
            return {}
        logits = inputs[self._input]
        activation = self._options.activation or ("sigmoid" if logits.shape[1] == 1 else "softmax")
        scores, _ = self._probabilities(logits, "none" if parameter(self._options, "raw_scores", ctx) else activation)
        return {_RELEVANCE.name: scores[:, self._class]}
