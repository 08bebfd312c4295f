"""Calls the model "house" with KServe's client, beside ours. Prints what each call gave."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

import opserve_protos.v1.open_inference_pb2  # noqa: F401  (it must load beside KServe's own messages)
from opserve_client import Client


def request(x, *, binary):
    tensor = InferInput("x", list(x.shape), "FP32")
    tensor.set_data_from_numpy(x, binary_data=binary)
    outputs = [RequestedOutput("y", parameters={"binary_data": binary})]
    return InferRequest("house", [tensor], request_id="one", request_outputs=outputs)


async def main(http, grpc, x):
    url, rest, rpc = f"http://{http}", InferenceRESTClient(RESTConfig(protocol="v2")), InferenceGRPCClient(grpc)
    health = [await rest.is_server_live(url), await rest.is_server_ready(url), await rest.is_model_ready(url, "house")]
    health += [await rpc.is_server_live(), await rpc.is_server_ready(), await rpc.is_model_ready("house")]
    replies = [await rest.infer(url, request(x, binary=binary), model_name="house") for binary in (False, True)]
    replies += [await rpc.infer(request(x, binary=binary)) for binary in (False, True)]
    missing = [await rest.is_model_ready(url, "nobody"), await rpc.is_model_ready("nobody")]
    await rest.close()
    await rpc.close()
    with Client(grpc, "house") as ours:
        answers = [reply.outputs[0].as_numpy() for reply in replies] + [ours.predict({"x": x}, batch=True)["y"]]
    ids = [reply.id for reply in replies]
    print(json.dumps({"health": health, "missing": missing, "ids": ids, "answers": [y.tolist() for y in answers]}))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], np.float32(json.loads(sys.argv[3]))))
