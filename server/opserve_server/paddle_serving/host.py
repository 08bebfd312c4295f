"""How a service's script meets the process that runs it.

The script runs as far as the call that starts its service: under `python`, where that call becomes `opserve serve`;
in a child of the server, to learn the service's name and ports; and in each worker, which then answers with it.
"""

import itertools
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

from opserve_protos.dtypes import Array
from opserve_protos.metadata import ModelMetadata


class Model(Protocol):
    metadata: ModelMetadata
    # The prototxt's blocks, by alias.
    feed_vars: Mapping[str, Any]
    fetch_vars: Mapping[str, Any]

    def predict(self, feed: Mapping[str, Any], fetch: Sequence[str] = ()) -> dict[str, Array]: ...


class Started(BaseException):
    """Ends the script where Paddle Serving would block. Its `except Exception` must not catch this."""

    def __init__(self, service: object) -> None:
        self.service = service


# Whether opserve is running the script.
is_hosted = False
# For ops with no name. Each run of the script starts them again, so that an op has one name in all.
op_numbers = itertools.count()
# Set in a worker, while the service loads.
open_model: Callable[[str], Model] | None = None


def start(service: object) -> NoReturn:
    if is_hosted:
        raise Started(service)
    # The server replaces this process, so that none of the script's code is left in it.
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-P", "-m", "opserve_server", "serve", f"--app={shlex.join(sys.argv)}"])
