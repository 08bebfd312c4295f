"""OpenAI's API: everything under /v1."""

from opserve_proxy.dialects.openai.errors import error_body
from opserve_proxy.dialects.openai.routes import ROOT, blueprint

__all__ = ["ROOT", "blueprint", "error_body"]
