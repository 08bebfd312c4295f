"""OpenAI's API: everything under /v1."""
