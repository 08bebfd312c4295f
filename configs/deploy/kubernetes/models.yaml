format: 1
models:
  example:
    source: builtin:example
