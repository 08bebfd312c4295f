"""The Python client of opserve. The names here are its public interface; its modules are private."""

from opserve_client.base import Prediction
from opserve_client.clients import AsyncClient, Client
from opserve_client.sequences import AsyncSequence, Sequence
from opserve_client.transport import Tls
from opserve_protos.errors import (
    DeadlineExceeded,
    Internal,
    InvalidArgument,
    NotFound,
    Overloaded,
    PermissionDenied,
    RateLimited,
    SequenceLost,
    ServingError,
    TextTooLong,
    TooLarge,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from opserve_protos.metadata import ModelMetadata, ModelStatus, ServerStatus, TensorSpec

__all__ = [
    "AsyncClient",
    "AsyncSequence",
    "Client",
    "DeadlineExceeded",
    "Internal",
    "InvalidArgument",
    "ModelMetadata",
    "ModelStatus",
    "NotFound",
    "Overloaded",
    "PermissionDenied",
    "Prediction",
    "RateLimited",
    "Sequence",
    "SequenceLost",
    "ServerStatus",
    "ServingError",
    "TensorSpec",
    "TextTooLong",
    "Tls",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
]
