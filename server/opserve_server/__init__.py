"""The opserve model server. Of its modules, only `opserve_server.ops` and `opserve_server.simple_server` are public."""

import os

# Set before anything can import the runtime, and inherited by every child process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# gRPC would write a line of its own, outside the log's format, for every TLS handshake that fails.
os.environ.setdefault("GRPC_VERBOSITY", "error")
