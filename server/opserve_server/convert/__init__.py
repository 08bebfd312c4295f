"""Downloads models, and exports them to ONNX."""
