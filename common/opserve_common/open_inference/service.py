"""The Open Inference Protocol's gRPC service, and its wording of errors."""

from google.protobuf.message import Message

from opserve_protos.errors import NotFound, SequenceLost, ServingError
from opserve_protos.v1 import open_inference_pb2 as pb

SERVICE = "inference.GRPCInferenceService"
# Each unary method, with its request and its response.
METHODS: dict[str, tuple[type[Message], type[Message]]] = {
    "ServerLive": (pb.Nothing, pb.Liveness),
    "ServerReady": (pb.Nothing, pb.Readiness),
    "ServerMetadata": (pb.Nothing, pb.ServerMetadata),
    "ModelReady": (pb.ModelName, pb.Readiness),
    "ModelMetadata": (pb.ModelName, pb.ModelMetadata),
    "ModelInfer": (pb.InferRequest, pb.InferResponse),
    "ModelConfig": (pb.ModelName, pb.ConfigResponse),
    "ModelStatistics": (pb.ModelName, pb.Statistics),
    "RepositoryIndex": (pb.IndexRequest, pb.Index),
    "RepositoryModelLoad": (pb.ControlRequest, pb.Nothing),
    "RepositoryModelUnload": (pb.ControlRequest, pb.Nothing),
    "SystemSharedMemoryStatus": (pb.Region, pb.Regions),
    "SystemSharedMemoryRegister": (pb.Region, pb.Nothing),
    "SystemSharedMemoryUnregister": (pb.Region, pb.Nothing),
}

NO_CUDA_MEMORY = "opserve has no CUDA shared memory; use system shared memory, or send tensors in the request"
NO_TRACING = "opserve has no trace settings; it takes them from the OTEL_ variables at start-up"
NO_LOG_SETTINGS = "opserve's log settings are fixed at start-up; use --log-level"
_START_AGAIN = ": you must specify the START flag on the first request of the sequence"


def reworded(error: ServingError) -> ServingError:
    """Programs match on how Triton's message for a missing model starts, and on its words for a lost sequence."""
    if isinstance(error, SequenceLost) and not error.message.endswith(_START_AGAIN):
        return SequenceLost(error.message + _START_AGAIN, error.request_id)
    if isinstance(error, NotFound) and error.message.startswith(("unknown model ", "model ")):
        return NotFound(f"Request for unknown model: {error.message.removeprefix('unknown model ')}", error.request_id)
    return error
