format: 1
models:
  total:
    max_sequence_idle_s: 300
    pipeline:
      - op: reader
        inputs:
          amount: {dtype: int64, shape: [-1]}
      - op: running_total:RunningTotal
