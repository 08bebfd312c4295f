"""Reads a file that a caller sent as text: in base64, or as a data: URL."""

import re

from opserve_common.base64_text import from_base64
from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import shown

# A browser's recorder names its codec too, as in audio/webm;codecs=opus.
_DATA_URL = re.compile(r"data:[\w/.+;= -]{0,200};base64,")
_URL = re.compile(r"\s*\w+://")
_TEXT = re.compile(rb"[ -~\s]+")


def file_in(text: str, place: str) -> bytes:
    """`place` names the text in messages. Raises InvalidArgument."""
    if _URL.match(text):
        raise InvalidArgument(f"{place} is a URL, and the server fetches none; send the file itself, in base64")
    prefix = _DATA_URL.match(text)
    try:
        return from_base64(text[prefix.end() if prefix else 0 :])
    except ValueError:
        raise InvalidArgument(f"{place} is not base64: {shown(text)}; send the file's contents in base64") from None


def text_hint(file: bytes) -> str:
    """For the end of a message about a file that is in no known format."""
    return "; it holds text, so it may have been encoded twice" if _TEXT.fullmatch(file) else ""
