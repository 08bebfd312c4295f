"""The Open Inference Protocol over HTTP, with Triton's extensions: everything under /v2."""

from opserve_proxy.dialects.open_inference.routes import NAME, blueprint, error_body

__all__ = ["NAME", "blueprint", "error_body"]
