"""What services use of NumPy 1, which Paddle Serving needs, and NumPy 2 has dropped."""

from typing import Any

import numpy as np

# Services reply with the text of their values: 0.5, not np.float32(0.5).
PRINT_OPTIONS: dict[str, Any] = {"legacy": "1.25"}
_read_text = np.fromstring


def restore_names() -> None:
    """For the whole process, since the libraries that a service imports use them too."""
    vars(np).update(fromstring=_fromstring, float=float, float_=np.float64, int=int, object=object, str=str)


def _fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
    """With no `sep`, it is how most services read an image's bytes."""
    if sep:
        return _read_text(string, dtype, count, sep=sep)
    return np.frombuffer(string.encode() if isinstance(string, str) else string, dtype, count).copy()
