"""OpenAI's API: everything under /v1."""

from opserve_proxy.dialects.openai.routes import DIALECT

__all__ = ["DIALECT"]
