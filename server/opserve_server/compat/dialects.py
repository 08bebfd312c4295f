"""The RPC protocols that the server speaks, besides its own."""

from opserve_server.compat.paddle.servicer.baidu_std import BaiduStdServer
from opserve_server.compat.paddle.servicer.services import PaddleServicer
from opserve_server.compat.triton.servicer.servicer import OpenInferenceServicer

DIALECTS = (PaddleServicer, OpenInferenceServicer)
# Those that are not gRPC have a port of their own. These go by the `wire` of that port's setting.
LISTENERS = {"baidu_std": BaiduStdServer}
