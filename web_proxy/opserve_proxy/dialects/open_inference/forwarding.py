"""Inference calls that depend on what one server holds: a sequence, or regions of shared memory.

They go to that server as the protocol's own gRPC messages, so that one piece of code serves both transports.
"""

from typing import Any

from opserve_common.open_inference.calls import (
    SEQUENCE_PARAMETERS,
    Parts,
    input_arrays,
    plain_parameters,
    typed_parameters,
)
from opserve_common.open_inference.datatypes import FROM_DATATYPE
from opserve_common.open_inference.placements import is_placed
from opserve_protos.errors import InvalidArgument
from opserve_protos.messages import Response
from opserve_protos.tensors import array_data, array_from_bytes
from opserve_protos.v1 import open_inference_pb2 as pb
from opserve_protos.wording import shown


def needs_forwarding(parts: Parts) -> bool:
    return (
        any(map(parts.parameters.get, SEQUENCE_PARAMETERS))
        or any(is_placed(tensor.parameters) for tensor in parts.inputs)
        or any(is_placed(parameters) for _, parameters in parts.outputs)
    )


def infer_request(parts: Parts, model: str, version: str, request_id: str) -> pb.InferRequest:
    for tensor in parts.inputs:
        if is_placed(tensor.parameters) and tensor.data is not None:
            raise InvalidArgument(f"input {shown(tensor.name)} is in shared memory, and has data too; give one of them")
    arrays = input_arrays([tensor for tensor in parts.inputs if not is_placed(tensor.parameters)])
    try:
        return pb.InferRequest(
            model_name=model,
            model_version=version,
            id=request_id,
            parameters=typed_parameters(parts.parameters),
            inputs=[
                pb.Tensor(
                    name=each.name,
                    datatype=each.datatype,
                    shape=each.shape,
                    parameters=typed_parameters(each.parameters),
                )
                for each in parts.inputs
            ],
            outputs=[
                pb.InferRequest.Output(name=name, parameters=typed_parameters(given)) for name, given in parts.outputs
            ],
            raw_input_contents=[bytes(array_data(array)) for array in arrays.values()],
        )
    except ValueError as fault:
        raise InvalidArgument(f"the body has a size or a parameter that the protocol cannot carry: {fault}") from None


def read_response(message: pb.InferResponse, request_id: str) -> tuple[Response, list[dict[str, Any]]]:
    """The outputs that came back, and the description of each that lies in shared memory."""
    outputs, placed = {}, []
    for tensor, data in zip(message.outputs, message.raw_output_contents, strict=True):
        if is_placed(parameters := plain_parameters(tensor.parameters)):
            shape = tensor.shape[:]
            placed.append({"name": tensor.name, "datatype": tensor.datatype, "shape": shape, "parameters": parameters})
        else:
            outputs[tensor.name] = array_from_bytes(FROM_DATATYPE[tensor.datatype], tensor.shape[:], data)
    parameters = plain_parameters(message.parameters)
    return Response(message.model_name, message.model_version, outputs, request_id, parameters=parameters), placed
