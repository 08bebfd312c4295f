"""What an op is written against. The names here are public; this package's modules are private."""

from opserve_protos.errors import InvalidArgument, Unavailable
from opserve_protos.messages import SequenceStep
from opserve_protos.metadata import TensorSpec
from opserve_server.base.errors import StartupError
from opserve_server.ops.interface import (
    Batching,
    Context,
    DefaultStep,
    Demand,
    LastPart,
    ModelInfo,
    Neighbours,
    Op,
    Setup,
    Signature,
    Tensors,
    Unbatch,
)

__all__ = [
    "Batching",
    "Context",
    "DefaultStep",
    "Demand",
    "InvalidArgument",
    "LastPart",
    "ModelInfo",
    "Neighbours",
    "Op",
    "SequenceStep",
    "Setup",
    "Signature",
    "StartupError",
    "TensorSpec",
    "Tensors",
    "Unavailable",
    "Unbatch",
]
