"""Decides from a config.json alone how a Hugging Face model is exported, or why it cannot be."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError

Kind = Literal["text", "image", "timm", "speech", "encoder-decoder", "decoder"]

# By model_type.
TEXT_MODELS = (
    *("albert", "bert", "camembert", "convbert", "deberta", "deberta-v2", "distilbert", "electra", "mobilebert"),
    *("modernbert", "mpnet", "roberta", "xlm-roberta"),
)
IMAGE_MODELS = (
    *("beit", "convnext", "convnextv2", "deit", "dinov2", "efficientnet", "mobilenet_v1", "mobilenet_v2"),
    *("mobilevit", "regnet", "resnet", "swin", "vit"),
)
ENCODER_DECODERS = ("bart", "mt5", "t5")
# Decoders that moe/ exports, one matrix at a time.
STREAMED = ("ernie4_5", "ernie4_5_moe", "qwen2_moe", "qwen3_moe")
DECODERS = ("gemma", "gemma2", "granite", "llama", "mistral", "phi", "phi3", "qwen2", "qwen3", "smollm3", *STREAMED)
DETECTORS = ("detr",)
# Decoders whose graph is written by a module of ours in builders/, with a function `build(model, out, precision)`.
BUILDERS = {"gpt2": "gpt2"}

_EMBEDDING = "feature-extraction"
_CLASSIFIER = {"ForSequenceClassification": "text-classification"}
_TEXT_TASKS = {
    **_CLASSIFIER,
    "ForTokenClassification": "token-classification",
    # A head for pretraining is left out.
    **dict.fromkeys(("Model", "ForMaskedLM", "ForPreTraining"), _EMBEDDING),
}
# For each kind: its model types, and the exporter's task for each suffix of an architecture's name.
_KINDS: tuple[tuple[Kind, tuple[str, ...], Mapping[str, str]], ...] = (
    ("text", TEXT_MODELS, _TEXT_TASKS),
    # optimum has no such export for ModernBERT.
    ("text", tuple({*TEXT_MODELS} - {"modernbert"}), {"ForQuestionAnswering": "question-answering"}),
    ("text", ("bart",), _CLASSIFIER),
    ("image", IMAGE_MODELS, {"ForImageClassification": "image-classification", "Model": _EMBEDDING}),
    ("image", DETECTORS, {"ForObjectDetection": "object-detection"}),
    ("speech", ("whisper",), {"ForConditionalGeneration": "automatic-speech-recognition-with-past"}),
    (
        "encoder-decoder",
        ENCODER_DECODERS,
        dict.fromkeys(("ForConditionalGeneration", "WithLMHeadModel"), "text2text-generation-with-past"),
    ),
    ("decoder", (*DECODERS, *BUILDERS), dict.fromkeys(("ForCausalLM", "LMHeadModel"), "text-generation")),
)
_EXPERT_COUNT = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")


@dataclass(frozen=True)
class Plan:
    architecture: str
    kind: Kind
    task: str
    builder: str | None = None
    streamed: bool = False

    @property
    def generates(self) -> bool:
        return self.kind in ("encoder-decoder", "decoder")

    @property
    def overlays(self) -> tuple[str, ...]:
        """The folders of the exporters' environment that it needs on the module path."""
        if self.kind in ("decoder", "timm"):
            return ("timm",) if self.kind == "timm" else ()
        # DETR takes its backbone from timm.
        return ("optimum", "timm") if self.task == "object-detection" else ("optimum",)


def plan_export(config: Mapping[str, Any]) -> Plan:
    """Raises StartupError, which names the architecture."""
    model_type, architectures = config.get("model_type"), config.get("architectures")
    stated = str(architectures[0]) if architectures and isinstance(architectures, list) else ""
    name = shown(stated or model_type or config.get("architecture"))
    if "pretrained_cfg" in config and "architecture" in config:
        task = "image-classification" if config.get("num_classes") != 0 else _EMBEDDING
        return Plan(str(config["architecture"]), "timm", task)
    if (experts := _experts(config)) and model_type not in (*DECODERS, *BUILDERS):
        raise StartupError(f"{name} is a mixture of {experts} experts, which opserve cannot export")
    if not model_type:
        raise StartupError(
            f"{name} has no model_type in its config.json; expected a model saved by transformers or timm"
        )
    if config.get("quantization_config"):
        raise StartupError(f"this {name} is already quantised; convert the model that it was made from")
    kinds = [(kind, tasks) for kind, model_types, tasks in _KINDS if model_type in model_types]
    # Decoders often keep their code after transformers has taken it in. Others use it to differ from their type.
    if config.get("auto_map") and model_type not in DECODERS:
        raise StartupError(f"{name} needs code from its repository, which opserve never runs")
    if not kinds:
        supported = ", ".join(sorted({each for _, model_types, _ in _KINDS for each in model_types}))
        raise StartupError(f"{name} is of type {shown(model_type)}; the types that opserve exports are {supported}")
    for kind, tasks in kinds:
        for suffix, task in tasks.items():
            if (stated or "Model").endswith(suffix):
                return Plan(stated or str(model_type), kind, task, BUILDERS.get(model_type), model_type in STREAMED)
    suffixes = ", ".join(suffix for _, tasks in kinds for suffix in tasks)
    raise StartupError(
        f"opserve does not export {name}; of type {shown(model_type)}, it exports names that end in {suffixes}"
    )


def _experts(config: Mapping[str, Any]) -> int:
    """How many there are, if more than one. A model of several parts has a section for each."""
    counts = [count for key, count in config.items() if _EXPERT_COUNT.fullmatch(key) and isinstance(count, int)]
    counts += [_experts(section) for section in config.values() if isinstance(section, dict)]
    return max((count for count in counts if count > 1), default=0)
