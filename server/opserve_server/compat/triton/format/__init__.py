"""Reads Triton's model repositories."""
