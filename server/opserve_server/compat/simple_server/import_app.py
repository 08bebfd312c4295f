"""Imports a user's server.py. As a process, it reports each registration as what a YAML file has under `models:`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from opserve_protos.wording import listed, shown
from opserve_server import simple_server as stock
from opserve_server.base.config.formats import App
from opserve_server.base.errors import StartupError, explaining
from opserve_server.base.locations import anchored, hub_location
from opserve_server.base.side_files import tokenizer_in
from opserve_server.compat.apps import report
from opserve_server.simple_server.application import Registration

_CHANGE_IMPORTS = "import SimpleServer and its handlers from opserve_server.simple_server"
_HANDLERS_OP = "opserve_server.compat.simple_server.ops.handlers:Handlers"
_RUN_TEXT: list[dict[str, Any]] = [{"op": "text_reader"}, {"op": "infer"}]
_AFTER_LOGITS: dict[type | None, list[dict[str, Any]]] = {
    stock.MultiClassificationPostHandler: [{"op": "classify", "activation": "softmax"}],
    stock.MultiLabelClassificationPostHandler: [{"op": "classify", "activation": "sigmoid", "threshold": 0.5}],
    None: [],
}
# The pairs of a model handler and a post handler whose work built-in ops do.
_PIPELINES: dict[tuple[type, type | None], list[dict[str, Any]]] = {
    **{
        (model_handler, post_handler): _RUN_TEXT + steps
        for model_handler in (stock.CustomModelHandler, stock.ERNIEMHandler)
        for post_handler, steps in _AFTER_LOGITS.items()
    },
    (stock.TokenClsModelHandler, None): [*_RUN_TEXT, {"op": "tag"}],
    (stock.QAModelHandler, None): [{"op": "question_reader"}, {"op": "infer"}, {"op": "answer"}],
}


def find_app(target: str) -> stock.SimpleServer:
    location, _, attribute = target.partition(":")
    if not location:
        raise StartupError("expected MODULE:NAME, such as server:app")
    file, attribute = Path(location).expanduser().absolute(), attribute or "app"
    sys.path.insert(0, str(file.parent))
    module = importlib.import_module(file.name.removesuffix(".py"))
    apps = {name: value for name, value in vars(module).items() if isinstance(value, stock.SimpleServer)}
    if attribute not in apps:
        advice = f"it has {listed(apps)}" if apps else _CHANGE_IMPORTS
        raise StartupError(f"{shown(location)} has no opserve SimpleServer named {shown(attribute)}; {advice}")
    return apps[attribute]


def _read_app(target: str, tokenizer: str) -> App:
    models = {}
    for name, registration in find_app(target)._registrations.items():
        with explaining(f"{shown(name)}: ", catch=(StartupError, OSError)):
            if name.endswith(("/prediction", "/metadata")):
                raise StartupError("a route that ends so is another model's; give it another task_name")
            models[name] = _model(target, registration, tokenizer)
    if not models:
        raise StartupError("it registers no model")
    return App(models)


def _model(target: str, registration: Registration, tokenizer: str) -> dict[str, Any]:
    root = source = anchored(registration.model_path, Path.cwd())
    if not hub_location(root):
        if not Path(root).exists():
            raise StartupError(f"there is no model at {root}")
        # PaddleNLP looks for an export of its own first.
        exports = (f"{root}/{folder}" for folder in ("auto_static", "static"))
        source = next((folder for folder in exports if Path(folder, "inference.pdmodel").is_file()), root)
    tokenizer = tokenizer or _tokenizer(registration.tokenizer_name, [source, root])
    if issubclass(registration.model_handler, stock.ERNIEMHandler) and tokenizer.lower().endswith(".txt"):
        raise StartupError(f"ERNIEMHandler needs a tokenizer.json: {tokenizer} would be read as WordPiece")
    own = {"op": _HANDLERS_OP, "name": "handlers", "app": target, "task": registration.task_name, "source": source}
    return {
        "source": source,
        "tokenizer": tokenizer,
        "device": _device(registration.device_id),
        "precision": registration.precision,
        "pipeline": _PIPELINES.get((registration.model_handler, registration.post_handler), [own]),
    }


def _tokenizer(name: str | None, locations: list[str]) -> str:
    """Any name that is not a location is taken for one on PaddleNLP's hub, from which nothing is downloaded."""
    if name:
        location = anchored(name, Path.cwd())
        spelt_as_path = name.startswith((".", "/", "~")) or name.endswith((".txt", ".json"))
        if hub_location(location) or spelt_as_path or Path(location).exists():
            return str(tokenizer_in(Path(location)) or location)
    if hub_location(locations[0]):
        return "/".join(locations[0].split("/")[:2])
    folders = [path if path.is_dir() else path.parent for path in map(Path, locations)]
    if found := next(filter(None, map(tokenizer_in, folders)), None):
        return str(found)
    raise StartupError(
        f"the tokenizer {shown(name)} needs a vocabulary, since opserve downloads nothing from PaddleNLP's hub; put "
        f"its vocab.txt or tokenizer.json in {folders[-1]}, or make tokenizer_name a path or hf:OWNER/REPO"
    )


def _device(device_id: int | list[int]) -> str:
    numbers = device_id if isinstance(device_id, list) else [device_id]
    if len(numbers) != 1 or not isinstance(numbers[0], int) or numbers[0] < -1:
        raise StartupError(f"device_id is {device_id!r}; expected -1 for the CPU, or one GPU's number")
    # 0 is the default, with which PaddleNLP runs on the CPU if there is no GPU.
    return {-1: "cpu", 0: "auto"}.get(numbers[0], f"gpu:{numbers[0]}")


if __name__ == "__main__":
    report(_read_app, {"paddlenlp": _CHANGE_IMPORTS})
