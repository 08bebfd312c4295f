"""The Open Inference Protocol over HTTP, with Triton's extensions: everything under /v2."""

from opserve_proxy.dialects.open_inference.routes import DIALECT

__all__ = ["DIALECT"]
