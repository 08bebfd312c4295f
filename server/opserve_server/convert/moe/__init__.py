"""Exports a mixture of experts. It runs in the exporters' environment, without opserve, so its imports are relative."""
