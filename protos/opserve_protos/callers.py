"""What is known about the caller of a request."""

# Well within what HTTP and gRPC allow for headers.
_MAX_CHARS = 4096


def read_api_key(value: object) -> str:
    """The key as it is sent. Raises ValueError, whose text follows the setting's name."""
    if not isinstance(value, str):
        raise ValueError("is not text; put it in quotes")
    # One that comes from a file ends in a newline.
    if not (key := value.strip()):
        raise ValueError("is empty; give a key, or leave the setting out")
    if not (key.isascii() and key.isprintable() and len(key) <= _MAX_CHARS):
        raise ValueError(f"cannot go in a header; expected at most {_MAX_CHARS} printable ASCII characters")
    return key
