"""The application. Nothing here serves: `register` only records what to load."""

import os
from dataclasses import dataclass
from typing import NoReturn

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.simple_server.handlers import BaseModelHandler, BasePostHandler

_NO_TASKFLOW = "is not supported, since a Taskflow is PaddleNLP's own code; export its model, and call register"


class BaseTaskflowHandler:
    """It exists so that `register_taskflow` is reached, and refused by name."""


class TaskflowHandler(BaseTaskflowHandler):
    """Not supported."""


class Taskflow:
    """Not supported."""

    def __init__(self, task: object = "", *arguments: object, **options: object) -> None:
        raise StartupError(f"Taskflow({shown(task)}) {_NO_TASKFLOW}")


@dataclass(frozen=True)
class Registration:
    """The arguments of one `register`."""

    task_name: str
    model_path: str
    tokenizer_name: str | None
    model_handler: type[BaseModelHandler]
    post_handler: type[BasePostHandler] | None
    precision: str
    device_id: int | list[int]


class SimpleServer:
    def __init__(self, **options: object) -> None:
        """PaddleNLP hands `options` to FastAPI. Those that only describe the application are accepted."""
        if others := sorted(options.keys() - {"title", "summary", "description", "version"}):
            raise StartupError(f"SimpleServer({others[0]}=...) is not supported: there is no FastAPI application")
        self._registrations: dict[str, Registration] = {}

    def register(
        self,
        task_name: str,
        model_path: str | os.PathLike[str],
        tokenizer_name: str | os.PathLike[str] | None,
        model_handler: type[BaseModelHandler],
        post_handler: type[BasePostHandler] | None,
        precision: str = "fp32",
        device_id: int | list[int] = 0,
    ) -> None:
        """Serve a model at /`task_name`. `device_id` is -1 for the CPU; 0 is the first GPU if there is one."""
        if (name := task_name.strip("/")) in self._registrations:
            raise StartupError(f"{shown(name)} is registered twice")
        _check_handler(model_handler, BaseModelHandler)
        if post_handler is not None:
            _check_handler(post_handler, BasePostHandler)
        tokenizer = None if tokenizer_name is None else os.fspath(tokenizer_name)
        self._registrations[name] = Registration(
            name, os.fspath(model_path), tokenizer, model_handler, post_handler, precision, device_id
        )

    def register_taskflow(self, task_name: str, task: object, taskflow_handler: object = None) -> NoReturn:
        raise StartupError(f"register_taskflow({shown(task_name)}) {_NO_TASKFLOW}")


def _check_handler(handler: object, base: type) -> None:
    if not (isinstance(handler, type) and issubclass(handler, base)):
        raise StartupError(f"a handler is {handler!r}; expected a subclass of {base.__name__}")
    if "process" not in dir(handler):
        raise StartupError(f"the handler {shown(handler.__name__)} has no process method")
