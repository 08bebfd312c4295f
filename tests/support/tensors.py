"""Random tensors for property tests."""

import numpy as np

from opserve_protos.dtypes import TO_NUMPY

_CHARACTERS = ['"', "\\", "\0", "\n", " ", "a", "é", "\u2028", "你", "🙂", "NaN"]


def any_tensor(dtype, random, least_size=0):
    """Of rank 0 to 3. Numbers have random bits, so extremes, subnormals and NaN all occur."""
    shape = tuple(random.integers(least_size, 5, random.integers(4)))
    count = int(np.prod(shape))
    if dtype == "string":
        texts = ["".join(_CHARACTERS[i] for i in random.integers(11, size=random.integers(5))) for _ in range(count)]
        return np.array(texts, object).reshape(shape)
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    return np.frombuffer(random.bytes(count * TO_NUMPY[dtype].itemsize), TO_NUMPY[dtype]).reshape(shape)
