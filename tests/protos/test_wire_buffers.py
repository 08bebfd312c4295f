"""What is written in pieces is what protobuf would have written."""

import asyncio

import numpy as np
import pytest

from opserve_protos.coalescing_writer import CoalescingWriter
from opserve_protos.limits import STREAM_PACK_BYTES
from opserve_protos.messages import Request, Response
from opserve_protos.tensors import extended, nested, size_of
from opserve_protos.v1 import inference_pb2 as pb


def call(call_id, array):
    request = Request("model", inputs={"x": array}).to_wire()
    head = pb.StreamRequest.Call(id=call_id)
    return nested(pb.StreamRequest.CALLS_FIELD_NUMBER, extended(head, head.REQUEST_FIELD_NUMBER, request))


def written(writer):
    # Not the coroutine's result, which asyncio.run would write out as text.
    messages = []

    async def drain():
        writer.close()
        messages.extend([pb.StreamRequest.FromString(message) async for message in writer])

    asyncio.run(drain())
    return messages


# A length takes one more byte at each of these, and each level of nesting crosses it at another size.
@pytest.mark.parametrize("boundary", [2**7, 2**14, 2**21])
def test_nested_lengths_are_right_at_every_size(boundary):
    for size in range(boundary - 60, boundary + 2):
        data = np.random.default_rng(size).bytes(size)
        tensor = pb.Tensor(name="x", dtype=pb.UINT8, shape=[size], data=data)
        expected = pb.StreamRequest(calls=[{"id": 1, "request": {"model": "model", "inputs": [tensor]}}])
        pieces = call(1, np.frombuffer(data, np.uint8))
        assert pb.StreamRequest.FromString(b"".join(pieces)) == expected
        assert size_of(pieces) == expected.ByteSize()


def test_a_response_keeps_every_field_and_the_order_of_its_outputs():
    outputs = {"z": np.zeros((0, 3), np.float32), "a": np.array(True)}
    response = Response(model="model", version="2", request_id="mine", outputs=outputs, timings_ms={"queue": 1.5})
    assert pb.PredictResponse.FromString(b"".join(response.to_wire())) == pb.PredictResponse(
        model="model",
        version="2",
        request_id="mine",
        outputs=[{"name": "z", "dtype": pb.FLOAT32, "shape": [0, 3]}, {"name": "a", "dtype": pb.BOOL, "data": b"\1"}],
        timings=[{"name": "queue", "ms": 1.5}],
    )


def test_an_array_may_change_once_it_is_in_the_writer():
    writer, array = CoalescingWriter(), np.ones(4, np.uint8)
    writer.put(call(1, array))
    array[:] = 0
    [message] = written(writer)
    assert message.calls[0].request.inputs[0].data == b"\1" * 4


def test_the_writer_packs_items_in_order_up_to_its_limit():
    writer = CoalescingWriter()
    for call_id, share in enumerate([0.4, 0.4, 0.4, 2, 0.1]):
        writer.put(call(call_id, np.zeros(int(share * STREAM_PACK_BYTES), np.uint8)))
    writer.put([pb.StreamRequest(cancel=[1]).SerializeToString()])
    writer.put([pb.StreamRequest(cancel=[2]).SerializeToString()])
    messages = written(writer)
    assert [[item.id for item in message.calls] for message in messages] == [[0, 1], [2], [3], [4]]
    assert messages[-1].cancel == [1, 2]
