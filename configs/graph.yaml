# One encoder, pooled two ways in branches of a graph.
format: 1
models:
  embed:
    source: hf:Xenova/all-MiniLM-L6-v2
    pipeline:
      - op: text_reader
        max_length: 128
      - op: infer
      - {op: pool, name: mean, after: infer, mode: mean, rename: {pooled_output: mean}}
      - {op: pool, name: cls, after: infer, mode: cls, rename: {pooled_output: cls}}
      - {op: response, after: [mean, cls], outputs: [mean, cls]}
