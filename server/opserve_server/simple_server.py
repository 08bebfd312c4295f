"""PaddleNLP's SimpleServer interface. A server.py that imports these names runs under `opserve serve --app`.

Nothing here serves: `register` only records what to load.
"""

import os
from dataclasses import dataclass
from typing import NoReturn

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError

__all__ = [
    "BaseModelHandler",
    "BasePostHandler",
    "BaseTaskflowHandler",
    "CustomModelHandler",
    "ERNIEMHandler",
    "MultiClassificationPostHandler",
    "MultiLabelClassificationPostHandler",
    "QAModelHandler",
    "SimpleServer",
    "Taskflow",
    "TaskflowHandler",
    "TokenClsModelHandler",
]

_NO_TASKFLOW = "is not supported, since a Taskflow is PaddleNLP's own code; export its model, and call register"


class BaseModelHandler:
    """Only the stock handlers can be registered. The bases exist so that any other is refused by name."""


class BasePostHandler:
    pass


class BaseTaskflowHandler:
    pass


class CustomModelHandler(BaseModelHandler):
    """Tokenises `text` and `text_pair`, and runs the model."""


class ERNIEMHandler(BaseModelHandler):
    """The same, for a SentencePiece model. It needs a tokenizer.json."""


class TokenClsModelHandler(BaseModelHandler):
    """For a token classifier. With no post handler, the result is its labelled spans."""


class QAModelHandler(BaseModelHandler):
    """Not supported."""


class TaskflowHandler(BaseTaskflowHandler):
    """Not supported."""


class MultiClassificationPostHandler(BasePostHandler):
    """Each text's best class, by softmax."""


class MultiLabelClassificationPostHandler(BasePostHandler):
    """Each text's classes whose sigmoid is above `prob_limit`."""


class Taskflow:
    """Not supported."""

    def __init__(self, task: object = "", *arguments: object, **options: object) -> None:
        raise StartupError(f"Taskflow({shown(task)}) {_NO_TASKFLOW}")


@dataclass(frozen=True)
class _Registration:
    """The arguments of one `register`, as plain data. A handler that is not ours has its module in its name."""

    task_name: str
    model_path: str
    tokenizer_name: str | None
    model_handler: str
    post_handler: str | None
    precision: str
    device_id: int | list[int]


class SimpleServer:
    def __init__(self, **options: object) -> None:
        """PaddleNLP hands `options` to FastAPI. Those that only describe the application are accepted."""
        if others := sorted(options.keys() - {"title", "summary", "description", "version"}):
            raise StartupError(f"SimpleServer({others[0]}=...) is not supported: there is no FastAPI application")
        self._registrations: list[_Registration] = []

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
        self._registrations.append(
            _Registration(
                task_name,
                os.fspath(model_path),
                None if tokenizer_name is None else os.fspath(tokenizer_name),
                _name_of(model_handler),
                None if post_handler is None else _name_of(post_handler),
                precision,
                device_id,
            )
        )

    def register_taskflow(self, task_name: str, task: object, taskflow_handler: object = None) -> NoReturn:
        raise StartupError(f"register_taskflow({shown(task_name)}) {_NO_TASKFLOW}")


def _name_of(handler: object) -> str:
    if not isinstance(handler, type):
        raise StartupError(f"a handler is {shown(handler)}; expected a class, such as CustomModelHandler")
    return handler.__name__ if handler.__module__ == __name__ else f"{handler.__module__}.{handler.__name__}"
