"""Whole messages as tensors, for a user's service that reads the request and writes the reply itself.

Such a service is a model with one input and one output, both bytes. A dialect that finds that input in a model's
metadata passes its message on unread, so the queue, the workers and the limits are those of any other model.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson

from opserve_protos.dtypes import Array
from opserve_protos.messages import Request, Response
from opserve_protos.metadata import ModelMetadata, TensorSpec


class Relay:
    def __init__(self, system: str) -> None:
        self.takes = TensorSpec(f"{system}_request", "uint8", (-1,), batch_axis=False)
        self.gives = TensorSpec(f"{system}_reply", "uint8", (-1,), batch_axis=False)

    # A dialect calls these.

    def serves(self, model: ModelMetadata) -> bool:
        return self.takes.name in model.inputs

    def request(self, model: ModelMetadata, message: bytes, request_id: str) -> Request:
        return Request(model.name, "", {self.takes.name: np.frombuffer(message, np.uint8)}, request_id=request_id)

    def reply_in(self, response: Response) -> bytes | None:
        """None if another kind of model answered."""
        reply = response.outputs.get(self.gives.name)
        return None if reply is None else reply.tobytes()

    def json_in(self, response: Response) -> orjson.Fragment | None:
        return orjson.Fragment(reply) if (reply := self.reply_in(response)) else None

    # The service's op calls these.

    def message_in(self, inputs: Mapping[str, Array]) -> bytes:
        return inputs[self.takes.name].tobytes()

    def reply(self, message: bytes) -> dict[str, Array]:
        return {self.gives.name: np.frombuffer(message, np.uint8)}

    def json_reply(self, document: object) -> dict[str, Array]:
        """Raises TypeError for a value that JSON cannot carry."""
        return self.reply(orjson.dumps(document, _plain, orjson.OPT_NON_STR_KEYS))


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value.tolist()


# The bodies of POST /<name>/prediction and of POST /<name>, and PipelineService's messages.
RELAYS = WEB_SERVICE, SIMPLE_SERVER, PIPELINE = Relay("web_service"), Relay("simple_server"), Relay("pipeline")
