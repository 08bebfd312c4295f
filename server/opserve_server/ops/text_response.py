"""The `text_response` op: a response that offers only floats."""

from collections.abc import Mapping

from opserve_protos import dtypes
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import Signature
from opserve_server.ops.response import Response


class TextResponse(Response):
    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        offered = [spec.name for spec in super().signature(incoming).gives]
        kept = [name for name in offered if dtypes.is_float(incoming[name].dtype)]
        if not kept or (self.names and kept != offered):
            others = [name for name in offered if name not in kept]
            raise StartupError(f'it offers only floats, and {listed(others)} would be left out; use "response"')
        self.names = self.names or tuple(kept)
        return super().signature(incoming)
