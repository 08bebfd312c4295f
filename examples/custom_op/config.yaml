format: 1
models:
  iris:
    source: builtin:example
    pipeline:
      - op: reader
      - op: my_ops:Scale
        factor: 0.1 # callers send millimetres
      - op: infer
      - op: response
