"""Reads base64 as tools write it: in wrapped lines, in the URL-safe alphabet, or with no padding."""

import base64


def from_base64(text: str) -> bytes:
    """Raises ValueError for any other character, which most decoders skip."""
    digits = "".join(text.split()).rstrip("=")
    return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
