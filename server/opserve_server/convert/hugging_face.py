"""Exports a Hugging Face model to ONNX, in a child process that has the exporters."""

import json
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import hub_location
from opserve_server.base.side_files import SETTINGS_FILES, TOKENIZER_FILES, VOCABULARIES
from opserve_server.base.text_files import read_settings
from opserve_server.convert import hub, progress
from opserve_server.convert.architectures import Plan, plan_export
from opserve_server.convert.environment import exporters

_CONFIG = "config.json"
_CHILD = Path(__file__).with_name("hugging_face_process.py")
# The first kind that a model has is used. transformers reads the second with torch's loader of tensors only.
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_MODULE_WEIGHTS = "[1-9]*_*/pytorch_model.bin"
# The exporters read these too, and write what the server reads.
_CONVERTED = ("vocab.json", "merges.txt", "*.model", "*.spm", _MODULE_WEIGHTS)
# A model needs one of these files, to prepare its input.
_VOCABULARIES = (*VOCABULARIES, "vocab.json", "*.model", "*.spm")
_IMAGE_SETTINGS = ("preprocessor_config.json", "processor_config.json")


def is_model(source: str) -> bool:
    """Whether `source` is a repository, or a folder that transformers saved."""
    return bool(hub_location(source)) or any(any(Path(source).glob(pattern)) for pattern in _WEIGHTS)


def needs_pickle(names: Collection[str]) -> bool:
    """Whether some of the weights are only in torch's format, which is a pickle."""
    modules = (name.removesuffix("pytorch_model.bin") for name in names if fnmatch(name, _MODULE_WEIGHTS))
    return not _present(_WEIGHTS[:1], names) or any(f"{folder}model.safetensors" not in names for folder in modules)


def read_plan(source: str, quantize: str | None, precision: str) -> Plan:
    """Fetches only the config.json. Raises StartupError."""
    names: list[str] = []

    def config_only(files: Collection[str]) -> list[str]:
        names[:] = files
        if _CONFIG not in names:
            adapter = "; it is an adapter, so merge it into its base model" if "adapter_config.json" in names else ""
            raise StartupError(f"it has no {_CONFIG}{adapter or '; expected a model saved by transformers or timm'}")
        return [_CONFIG]

    plan = plan_export(read_settings(_fetch(source, config_only) / _CONFIG, {}))
    _needed_files(names)
    needed = _IMAGE_SETTINGS if plan.kind == "image" else _VOCABULARIES
    if plan.kind != "timm" and not _present(needed, names):
        part = "image processor" if plan.kind == "image" else "tokenizer"
        raise StartupError(f"it has no {part} ({', '.join(needed)}); save one beside the model with save_pretrained")
    if quantize and not plan.generates:
        raise StartupError(
            f"--quantize is for models that generate, and {shown(plan.architecture)} does not; "
            "convert it without, and serve it with --precision int8"
        )
    if precision != "fp32" and plan.kind != "decoder":
        advice = "a GPU runs that export too" if plan.generates else f"serve it with --precision {precision}"
        raise StartupError(
            f"--precision is for decoders, and {shown(plan.architecture)} is not one; convert it without, and {advice}"
        )
    return plan


def export(source: str, plan: Plan, quantize: str | None, precision: str, into: Path) -> Path:
    """Makes the folder `into`, and gives a file beside it with the original's answers. Raises StartupError."""
    with progress.stage(f"Fetching {source}"):
        original = _fetch(source, _needed_files)
    environment, answers = exporters(), into.with_name("answers.npz")
    variables = {
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(str(environment / name) for name in plan.overlays),
        # The install compiles nothing, so that only the modules that are used cost that time, and only once.
        "PYTHONDONTWRITEBYTECODE": "",
    }
    job = asdict(plan) | {"original": original, "out": into, "answers": answers, "quantize": quantize}
    job["precision"] = precision
    with progress.stage(f"Exporting {shown(plan.architecture)} for {plan.task}, at {quantize or precision}"):
        command = [environment / "bin/python", "-P", "-u", _CHILD, json.dumps(job, default=str)]
        progress.run(command, "the exporter failed", variables)
    keep_side_files(original, into)
    if (plan.kind, plan.task) == ("timm", "image-classification"):
        # timm's file does not say that the model classifies. This is transformers' name for such a model.
        config = read_settings(into / _CONFIG, {}) | {"architectures": ["TimmWrapperForImageClassification"]}
        (into / _CONFIG).write_text(json.dumps(config, indent=2))
    return answers


def keep_side_files(original: Path, export: Path) -> None:
    """The exporters rewrite settings and lose some, so the original's win. The tokenizer that they saved stays."""
    for pattern in (*SETTINGS_FILES, *TOKENIZER_FILES):
        for file in original.glob(pattern):
            copy = export / file.relative_to(original)
            if pattern in SETTINGS_FILES or not copy.exists():
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)


def _present(patterns: Sequence[str], names: Collection[str]) -> list[str]:
    return [pattern for pattern in patterns if any(fnmatch(name, pattern) for name in names)]


def _needed_files(names: Collection[str]) -> list[str]:
    if not (weights := _present(_WEIGHTS, names)):
        raise StartupError("it has no model.safetensors or pytorch_model.bin; convert the model that it was made from")
    return [weights[0], *SETTINGS_FILES, *TOKENIZER_FILES, *_CONVERTED]


def _fetch(source: str, patterns: Callable[[Collection[str]], list[str]]) -> Path:
    if not (remote := hub_location(source)):
        patterns([path.name for path in Path(source).iterdir()])
        return Path(source)
    if remote.file:
        raise StartupError("expected a whole repository, as hf:OWNER/REPO[@REVISION]")
    return hub.download(remote, patterns, advice="A private or gated repository needs HF_TOKEN")
