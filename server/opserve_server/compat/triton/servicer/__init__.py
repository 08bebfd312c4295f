"""Answers Triton's gRPC clients, in the server process."""
