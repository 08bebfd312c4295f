"""Runs a service's script until it starts the service. As a process, it reports that service to the server."""

import itertools
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from opserve_server.base.config.formats import App
from opserve_server.base.errors import StartupError
from opserve_server.compat.apps import report
from opserve_server.compat.paddle.service import numpy_1
from opserve_server.compat.paddle.service.settings import pipeline_plan, web_settings
from opserve_server.paddle_serving import PipelineServer, WebService, host

_CHANGE_IMPORTS = "import WebService, Op and the rest from opserve_server.paddle_serving"


def run_script(argv: Sequence[str], locate: Callable[[str], Path] = Path) -> WebService | PipelineServer:
    """`locate` gives the file to read for a path."""
    code = compile(locate(argv[0]).read_bytes(), argv[0], "exec", dont_inherit=True)
    sys.argv, host.is_hosted, host.op_numbers = list(argv), True, itertools.count()
    numpy_1.restore_names()
    sys.path.insert(0, str(Path(argv[0]).parent))
    try:
        exec(code, {"__name__": "__main__", "__file__": argv[0]})
    except host.Started as started:
        return cast(WebService | PipelineServer, started.service)
    except SystemExit as exit:
        raise StartupError(f"the script exits with {exit.code!r} before it starts a service") from None
    raise StartupError(
        f"the script ends without calling run_service, run_server or run_web_service; {_CHANGE_IMPORTS}. "
        f"For a SimpleServer application, write --app {Path(argv[0]).stem}:app"
    )


def _read_app(target: str) -> App:
    script, *arguments = [target] if os.path.isfile(target) else shlex.split(target)  # noqa: PTH113  (Path's can raise)
    if not (file := Path(script).expanduser().absolute()).is_file():
        raise StartupError(f"there is no script at {file}")
    service = run_script(argv := [str(file), *arguments])
    is_web = isinstance(service, WebService)
    settings = web_settings(service) if isinstance(service, WebService) else pipeline_plan(service).settings
    op = f"opserve_server.compat.paddle.ops.services:{'WebServiceOp' if is_web else 'PipelineOp'}"
    step = {"op": op, "name": "service", "argv": argv}
    model = {"device": settings.device, "precision": settings.precision, "pipeline": [step]}
    return App({service.name: model}, {"port": settings.http_port, "grpc_port": settings.rpc_port})


if __name__ == "__main__":
    report(_read_app, {"paddle_serving_server": _CHANGE_IMPORTS, "paddle_serving_server_gpu": _CHANGE_IMPORTS})
