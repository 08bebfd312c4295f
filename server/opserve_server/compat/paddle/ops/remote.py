"""The client of an op whose model is on other servers, which its `server_endpoints` name."""

import contextlib
import http.client
import itertools
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opserve_common.paddle.general_model import tensor_fields, to_tensor
from opserve_common.paddle.tensors import NUMERIC_TYPES, read_tensor
from opserve_protos.dtypes import Array
from opserve_protos.errors import DeadlineExceeded, Internal, InvalidArgument, Unavailable
from opserve_protos.metadata import TensorSpec
from opserve_protos.paddle import general_model_pb2 as pb
from opserve_protos.ragged import OFFSETS
from opserve_protos.values import to_array
from opserve_protos.wording import listed, shown
from opserve_server.compat.paddle.format.serving_conf import variables_by_alias

_TYPES = dict(enumerate(NUMERIC_TYPES))


class RemoteClient:
    """It speaks GeneralModelService over HTTP, which Paddle Serving's one port and opserve's --port both answer."""

    def __init__(self, endpoints: Sequence[str], client_config: Path, timeout_s: float) -> None:
        self._endpoints, self._turns, self._timeout_s = list(endpoints), itertools.count(), timeout_s
        self._feed_vars, fetch_vars = variables_by_alias(client_config)
        self.feed_names_, self.fetch_names_ = list(self._feed_vars), list(fetch_vars)

    def predict(
        self, feed: Mapping[str, Any], fetch: Sequence[str] | None = None, batch: bool = False, log_id: int = 0
    ) -> dict[str, Array]:
        request = pb.Request(fetch_var_names=fetch or self.fetch_names_, log_id=log_id)
        for alias, variable in self._feed_vars.items():
            if alias not in feed:
                raise InvalidArgument(f"the service feeds its model {listed(feed)}, but not its input {shown(alias)}")
            array = to_array(feed[alias], TensorSpec(alias, _TYPES.get(variable.feed_type, "string"), None), alias)
            fields = tensor_fields(alias, array if batch else array[np.newaxis]) | {"name": variable.name}
            request.tensor.append(to_tensor(fields | {"lod": np.ravel(feed.get(alias + OFFSETS, ()))}))
        outputs = pb.Response.FromString(self._post(request.SerializeToString())).outputs
        named = (pair for output in outputs for each in output.tensor for pair in read_tensor(each.alias_name, each))
        return {name: np.array(value, np.int32 if name.endswith(OFFSETS) else None) for name, value in named}

    def _post(self, message: bytes) -> bytes:
        """The servers take turns, and the next one stands in for one that cannot answer."""
        first, deadline, faults = next(self._turns) % len(self._endpoints), time.monotonic() + self._timeout_s, []
        for endpoint in self._endpoints[first:] + self._endpoints[:first]:
            connection = http.client.HTTPConnection(endpoint, timeout=max(deadline - time.monotonic(), 0.001))
            try:
                with contextlib.closing(connection):
                    connection.request(
                        "POST", "/GeneralModelService/inference", message, {"Content-Type": "application/proto"}
                    )
                    reply = connection.getresponse()
                    body = reply.read()
            except TimeoutError:
                raise DeadlineExceeded(f"{endpoint} did not answer within {self._timeout_s:g} s") from None
            except (OSError, http.client.HTTPException) as fault:
                faults.append(f"{endpoint}: {fault}")
                continue
            if reply.status == 200:
                return body
            faults.append(f"{endpoint} answered {reply.status}: {_cause(body)}")
            if reply.status != 503:
                raise (InvalidArgument if reply.status == 400 else Internal)(faults[-1])
        raise Unavailable(f"no server of the op's model can answer; {'; '.join(faults)}")


def _cause(body: bytes) -> str:
    """opserve answers with JSON, and Paddle Serving with text."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body.decode(errors="replace").strip()
