"""Other systems' model formats, ops and RPC dialects."""
