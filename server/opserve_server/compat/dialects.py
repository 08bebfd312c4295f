"""The RPC protocols that the server speaks, besides its own."""

from opserve_server.compat.paddle.servicer.dialect import PaddleDialect
from opserve_server.compat.triton.servicer.servicer import OpenInferenceDialect

DIALECTS = (PaddleDialect(), OpenInferenceDialect())
