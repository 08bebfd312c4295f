"""The process that imports a user's server.py. It writes the registrations, or what went wrong, as JSON."""

import importlib
import sys
import traceback
from pathlib import Path

import msgspec

from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError, cause_of
from opserve_server.simple_server import SimpleServer

_CHANGE_IMPORTS = "import SimpleServer and its handlers from opserve_server.simple_server"


def _find_app(target: str) -> SimpleServer:
    location, _, attribute = target.partition(":")
    if not location:
        raise StartupError("expected MODULE:NAME, such as server:app")
    file, attribute = Path(location).expanduser().absolute(), attribute or "app"
    sys.path.insert(0, str(file.parent))
    module = importlib.import_module(file.name.removesuffix(".py"))
    apps = {name: value for name, value in vars(module).items() if isinstance(value, SimpleServer)}
    if attribute not in apps:
        advice = f"it has {listed(apps)}" if apps else _CHANGE_IMPORTS
        raise StartupError(f"{shown(location)} has no opserve SimpleServer named {shown(attribute)}; {advice}")
    return apps[attribute]


def _explain(fault: Exception) -> str:
    ours = str(Path(__file__).parents[2])
    frames = [
        frame
        for frame in traceback.extract_tb(fault.__traceback__)
        if "importlib" not in frame.filename and not frame.filename.startswith(ours)
    ]
    text = cause_of(fault)
    text += f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{text}; {_CHANGE_IMPORTS}" if isinstance(fault, ImportError) and fault.name == "paddlenlp" else text


def main(target: str, report: str) -> None:
    try:
        outcome = msgspec.json.encode(_find_app(target)._registrations)
    except Exception as fault:
        outcome = msgspec.json.encode(_explain(fault))
    Path(report).write_bytes(outcome)


if __name__ == "__main__":
    main(*sys.argv[1:])
