"""What an op is written against. The names here are public; this package's modules are private."""

from opserve_protos.errors import InvalidArgument, Unavailable
from opserve_protos.metadata import TensorSpec
from opserve_server.ops.interface import Context, Op, Setup, Signature, Tensors

__all__ = ["Context", "InvalidArgument", "Op", "Setup", "Signature", "TensorSpec", "Tensors", "Unavailable"]
