"""How many bytes an audio file says it has. FFmpeg reads a cut file as far as it goes, with no error."""

# A program that writes a WAV to a pipe cannot know its size, and states one about this large, or 0.
_UNKNOWN_WAV_BYTES = 0x7FFF0000
# Some writers count the first 8 bytes too, or the header twice.
_WAV_SLACK_BYTES = 64
_OGG_HEADER_BYTES = 27
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def stated_bytes(file: bytes, container: str) -> int:
    """The least that a whole file has, or 0 if it does not say. `container` is FFmpeg's name for its format."""
    reader = {"wav": _wav, "ogg": _ogg, "matroska": _matroska, "mov": _mp4}.get(container.partition(",")[0])
    return reader(file) if reader else 0


def _wav(file: bytes) -> int:
    size = int.from_bytes(file[4:8], "little")
    return max(size - _WAV_SLACK_BYTES, 0) if file.startswith(b"RIFF") and size < _UNKNOWN_WAV_BYTES else 0


def _ogg(file: bytes) -> int:
    """The end of the last page. Its header ends with the number of its segments, and their sizes follow."""
    sizes = file.rfind(b"OggS\0") + _OGG_HEADER_BYTES
    segments = sizes + int.from_bytes(file[sizes - 1 : sizes])
    return segments + sum(file[sizes:segments])


def _matroska(file: bytes) -> int:
    """The end of the segment. Its size starts with a bit whose place gives the size's own length."""
    start = file.find(_MATROSKA_SEGMENT) + len(_MATROSKA_SEGMENT)
    length = 9 - int.from_bytes(file[start : start + 1]).bit_length()
    # A browser's recorder writes as it goes, and so states this size.
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(file[start : start + length]) & unknown
    return 0 if size == unknown else start + length + size


def _mp4(file: bytes) -> int:
    """The end of the first box of sound. A box's size is 0 if it is unknown, and 1 if it follows in 64 bits."""
    start = 0
    while (size := int.from_bytes(file[start : start + 4])) >= 8:
        if file[start + 4 : start + 8] == b"mdat":
            return start + size
        start += size
    return start + int.from_bytes(file[start + 8 : start + 16]) if size == 1 else 0
