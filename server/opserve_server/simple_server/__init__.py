"""PaddleNLP's SimpleServer interface. A server.py that imports these names runs under `opserve serve --app`."""

from opserve_server.simple_server.application import BaseTaskflowHandler, SimpleServer, Taskflow, TaskflowHandler
from opserve_server.simple_server.batchify import Dict, Pad, Stack, Tuple
from opserve_server.simple_server.handlers import (
    BaseModelHandler,
    BasePostHandler,
    CustomModelHandler,
    ERNIEMHandler,
    MultiClassificationPostHandler,
    MultiLabelClassificationPostHandler,
    QAModelHandler,
    TokenClsModelHandler,
)

__all__ = [
    "BaseModelHandler",
    "BasePostHandler",
    "BaseTaskflowHandler",
    "CustomModelHandler",
    "Dict",
    "ERNIEMHandler",
    "MultiClassificationPostHandler",
    "MultiLabelClassificationPostHandler",
    "Pad",
    "QAModelHandler",
    "SimpleServer",
    "Stack",
    "Taskflow",
    "TaskflowHandler",
    "TokenClsModelHandler",
    "Tuple",
]
