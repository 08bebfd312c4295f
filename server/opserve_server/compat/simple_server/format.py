"""Reads a SimpleServer application: each registration becomes what a YAML file has under `models:`."""

import asyncio
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from opserve_protos.wording import listed, shown
from opserve_server.base.config.formats import ModelFormat
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import anchored, hub_location
from opserve_server.base.processes import Child, Exit
from opserve_server.base.side_files import VOCABULARIES
from opserve_server.simple_server import _Registration

_IMPORT_TIMEOUT_S = 120
# The step for each post handler.
_CLASSIFY: dict[str | None, dict[str, Any] | None] = {
    "MultiClassificationPostHandler": {"op": "classify", "activation": "softmax"},
    "MultiLabelClassificationPostHandler": {"op": "classify", "activation": "sigmoid", "threshold": 0.5},
    None: None,
}
# The post handlers that each model handler goes with.
_LAST_STEPS: dict[str, dict[str | None, dict[str, Any] | None]] = {
    "CustomModelHandler": _CLASSIFY,
    "ERNIEMHandler": _CLASSIFY,
    "TokenClsModelHandler": {None: {"op": "tag"}},
}
_AS_AN_OP = "write its work as an op, in the pipeline of a configuration file"


class SimpleServerFormat(ModelFormat):
    def read_app(self, target: str, tokenizer: str | None) -> dict[str, dict[str, Any]]:
        """The models by name. `target` is MODULE:NAME, and `tokenizer` stands in for those that it names."""
        models: dict[str, dict[str, Any]] = {}
        for registration in _registrations(target):
            name = registration.task_name.strip("/")
            try:
                if name in models:
                    raise StartupError("it is registered twice")
                if name.endswith(("/prediction", "/metadata")):
                    raise StartupError("a route that ends so is another model's; give it another task_name")
                models[name] = _model(registration, tokenizer)
            except (StartupError, OSError) as fault:
                raise StartupError(f"{shown(name)}: {fault}") from None
        if not models:
            raise StartupError("it registers no model")
        return models


def _registrations(target: str) -> list[_Registration]:
    async def run(report: Path) -> Exit:
        return await Child(f"{__package__}.import_app", target, str(report)).wait(_IMPORT_TIMEOUT_S)

    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        how = asyncio.run(run(report))
        if not report.exists():
            raise StartupError(f"the process that imports it {how}; it must return, within {_IMPORT_TIMEOUT_S} s")
        try:
            outcome: list[_Registration] | str = msgspec.json.decode(
                report.read_bytes(), type=list[_Registration] | str, strict=False
            )
        except msgspec.ValidationError as fault:
            raise StartupError(f"register got an argument of the wrong type: {fault}") from None
    if isinstance(outcome, str):
        raise StartupError(outcome)
    return outcome


def _model(registration: _Registration, tokenizer: str | None) -> dict[str, Any]:
    pipeline = _pipeline(registration.model_handler, registration.post_handler)
    root = source = anchored(registration.model_path, Path.cwd())
    if not hub_location(root):
        if not Path(root).exists():
            raise StartupError(f"there is no model at {root}")
        # PaddleNLP looks here first.
        source = f"{root}/static" if Path(root, "static/inference.pdmodel").is_file() else root
    tokenizer = tokenizer or _tokenizer(registration.tokenizer_name, [source, root])
    if registration.model_handler == "ERNIEMHandler" and tokenizer.lower().endswith(".txt"):
        raise StartupError(f"ERNIEMHandler needs a tokenizer.json: {tokenizer} would be read as WordPiece")
    return {
        "source": source,
        "tokenizer": tokenizer,
        "device": _device(registration.device_id),
        "precision": registration.precision,
        "pipeline": pipeline,
    }


def _pipeline(model_handler: str, post_handler: str | None) -> list[dict[str, Any]]:
    if model_handler not in _LAST_STEPS:
        raise StartupError(
            f"the model handler {shown(model_handler)} is not supported; use one of {listed(_LAST_STEPS)}, "
            f"or {_AS_AN_OP}"
        )
    steps = _LAST_STEPS[model_handler]
    if post_handler not in steps:
        raise StartupError(
            f"the post handler {shown(post_handler)} is not supported after {model_handler}; "
            f"use {' or '.join(map(str, steps))}, or {_AS_AN_OP}"
        )
    return [step for step in ({"op": "text_reader"}, {"op": "infer"}, steps[post_handler]) if step]


def _tokenizer(name: str | None, locations: list[str]) -> str:
    """Any name that is not a location is taken for one on PaddleNLP's hub, from which nothing is downloaded."""
    if name:
        location = anchored(name, Path.cwd())
        spelt_as_path = name.startswith((".", "/", "~")) or name.endswith((".txt", ".json"))
        if hub_location(location) or spelt_as_path or Path(location).exists():
            return _vocabulary_in(Path(location)) or location
    if hub_location(locations[0]):
        return "/".join(locations[0].split("/")[:2])
    folders = [path if path.is_dir() else path.parent for path in map(Path, locations)]
    if found := next(filter(None, map(_vocabulary_in, folders)), None):
        return found
    raise StartupError(
        f"the tokenizer {shown(name)} needs a vocabulary, since opserve downloads nothing from PaddleNLP's hub; put "
        f"its vocab.txt or tokenizer.json in {folders[-1]}, or make tokenizer_name a path or hf:OWNER/REPO"
    )


def _vocabulary_in(folder: Path) -> str | None:
    return next((str(folder / name) for name in VOCABULARIES if (folder / name).is_file()), None)


def _device(device_id: int | list[int]) -> str:
    numbers = device_id if isinstance(device_id, list) else [device_id]
    if len(numbers) != 1 or numbers[0] < -1:
        raise StartupError(f"device_id is {device_id}; expected -1 for the CPU, or one GPU's number")
    # 0 is the default, with which PaddleNLP runs on the CPU if there is no GPU.
    return {-1: "cpu", 0: "auto"}.get(numbers[0], f"gpu:{numbers[0]}")
