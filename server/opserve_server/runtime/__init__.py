"""ONNX Runtime sessions, and what can be read from a model's graph and files."""
