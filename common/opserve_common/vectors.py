"""Shortens embeddings, for the models that are trained to keep most of their meaning in the first values."""

import numpy as np

from opserve_protos.dtypes import Array

# Wide enough for a vector that was normalised at fp16.
_UNIT_TOLERANCE = 2e-3


def shortened(vectors: Array, dimensions: int) -> Array:
    """The first values of each row. A row of length 1 is scaled to keep that length, so dot products stay cosines."""
    if dimensions == vectors.shape[1]:
        return vectors
    kept = vectors[:, :dimensions].astype(np.float32)
    before, after = (np.linalg.norm(rows.astype(np.float32), axis=1, keepdims=True) for rows in (vectors, kept))
    return kept / np.where((abs(before - 1) < _UNIT_TOLERANCE) & (after > 0), after, 1)
