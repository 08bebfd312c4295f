"""baidu_std frames, spelt out byte by byte so that they owe nothing to our own .proto."""

import re
import socket
import struct

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

SERVICE = "baidu.paddle_serving.predictor.general_model.GeneralModelService"


def brpc_address(server):
    return re.search(r"  brpc +(\S+)", server.log)[1]


def connect(server):
    host, _, port = brpc_address(server).rpartition(":")
    return socket.create_connection((host, int(port)), timeout=90)


def _nested(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def frame(payload, call_id=1, method="inference", compression=0):
    """`call_id` is below 128."""
    meta = _nested(1, _nested(1, SERVICE.encode()) + _nested(2, method.encode()))
    meta += bytes([3 << 3, compression, 4 << 3, call_id])
    return b"PRPC" + struct.pack(">II", len(meta) + len(payload), len(meta)) + meta + payload


def _fields(data):
    return {field.field_number: field.data for field in UnknownFieldSet(Empty.FromString(data))}


def read_reply(stream):
    """The call's id, the error's code and text, and the payload. None once the server has closed the connection."""
    try:
        head = stream.read(12)
    except ConnectionResetError:
        return None
    if not head.startswith(b"PRPC"):
        return None
    size, meta_size = struct.unpack(">II", head[4:])
    meta, payload = _fields(stream.read(meta_size)), stream.read(size - meta_size)
    outcome = _fields(meta[2])
    return meta.get(4, 0), outcome.get(1, 0), outcome.get(2, b"").decode(), payload


def mutated(data, random, alphabet=range(256)):
    """`data`, which is bytes, with a few of them dropped or put in."""
    for _ in range(random.randint(1, 3)):
        place = random.randrange(len(data) + 1)
        inserted = bytes(random.choices(alphabet, k=random.randrange(3)))
        data = data[:place] + inserted + data[place + random.randrange(3) :]
    return data
