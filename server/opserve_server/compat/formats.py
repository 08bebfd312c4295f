"""The model formats that opserve reads, besides plain ONNX."""

from opserve_server.base.config.formats import Formats
from opserve_server.compat.hugging_face import HuggingFaceFormat
from opserve_server.compat.paddle.format.model_format import PaddleFormat
from opserve_server.compat.simple_server.format import SimpleServerFormat
from opserve_server.compat.tabular import TabularFormat
from opserve_server.compat.triton.format.model_format import TritonFormat

# Paddle's has advice for any folder, so those with advice for their own files come before it.
FORMATS: Formats = (HuggingFaceFormat(), TabularFormat(), PaddleFormat(), TritonFormat(), SimpleServerFormat())
