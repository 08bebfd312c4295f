"""What a LightSeq user has."""

# A LightSeq user's file, without its `platform` and `default_model_filename` lines.
LIGHTSEQ = """name: "transformer"
max_batch_size: 1024
input [
  {
    name: "src_ids:0"
    data_type: TYPE_INT32
    dims: [ -1 ]
  }
]
output [
  {
    name: "trg_ids:0"
    data_type: TYPE_INT32
    dims: [ -1, -1, -1 ]
  }
]
instance_group [ { count: 1 } ]
"""
