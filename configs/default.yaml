# What `opserve serve` runs when it is given no model.
format: 1
models:
  bert:
    source: hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    # sentence-transformers cuts this model's texts here. The ONNX repository does not record that.
    max_length: 256
