# Two models on one server. The server is ready even if the first cannot be downloaded.
format: 1
server:
  device: auto
models:
  embed:
    source: hf:Xenova/all-MiniLM-L6-v2
    max_length: 256
    optional: true
  iris:
    source: builtin:example
    inputs:
      measurements: {alias: x}
