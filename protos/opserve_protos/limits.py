"""Fixed limits on a request, the same on every route."""

MAX_NESTING = 32
MAX_ROWS = 65_536
MAX_ELEMENTS = 2**28
# Each string becomes a Python object in every process that it crosses.
MAX_STRINGS = 2**18
MAX_NAMES = 1024
MAX_SEQUENCE_ID_CHARS = 128
MAX_PARAMETERS_BYTES = 2**20
# Protobuf cannot hold a message of 2 GiB.
MAX_MESSAGE_BYTES = 2**31 - 2**24

# The HTTP routes start with these, so no model's name can.
RESERVED_NAMES = ("v1", "v2", "health", "metrics", "stats", "openapi.json", "GeneralModelService")

# How much a stream packs into one message: the most that a gRPC client takes by default.
# A larger call or reply travels alone. A server allows only its own value, so raising this breaks older ones.
STREAM_PACK_BYTES = 4 * 2**20

# A wide, fixed window for gRPC. Probing for one costs a ping, and so two wake-ups, for each message.
FLOW_CONTROL = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 8 * 2**20, "grpc.http2.max_frame_size": 2**22}
