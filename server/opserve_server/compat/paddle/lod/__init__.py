"""Rewrites Paddle programs over sequences with offsets (LoD) as ONNX graphs, in a child process."""
