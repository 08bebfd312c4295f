"""Decodes an audio file to one channel at one sample rate, with FFmpeg's libraries."""

import io
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from opserve_server.ops.audio.stated_sizes import stated_bytes
from opserve_server.ops.sent_files import text_hint

try:
    import av
except ImportError:
    raise StartupError("audio files need opserve's audio extra; in its folder, run: pip install '.[audio]'") from None

_FORMATS = "wav, flac, mp3, ogg, m4a, webm"
_OPTIONS = {
    # FFmpeg knows hundreds more. Some are playlists, which would have it open other files and URLs.
    "format_whitelist": "wav,flac,mp3,ogg,mov,matroska",
    "protocol_whitelist": "none",
    # It would decode a cover picture or a video, of any size, only to describe it.
    "codec_whitelist": ",".join(
        name for name in av.codecs_available if name.startswith(("pcm_", "adpcm_", "mp3", "mp2", "aac", "gsm"))
    )
    + ",flac,alac,vorbis,libvorbis,opus,libopus",
}
# At a lower rate, one small frame could resample to gigabytes. At a higher one, the resampler's filter is huge.
_MIN_RATE, _MAX_RATE = 4000, 768_000
# A tag between or after an MP3's frames reads as a bad frame.
_MP3_BAD_FRAMES = 4
# A stated length can count what an encoder put around the sound.
_PADDING_S = 0.25


def decode(file: bytes, rate: int, check_length: Callable[[float], None], place: str) -> Array:
    """The mean of the file's channels, as float32. `place` names the file in messages. Raises InvalidArgument.

    `check_length` raises to stop. It is told the seconds that the file states, and then those decoded so far, since
    a file may state too few or none.
    """
    pieces, seconds = [np.empty(0, np.float32)], 0.0
    with _open(file, place) as container:
        least_bytes = stated_bytes(file, container.format.name)
        check_length(least_s := _stated_s(container, least_bytes) - _PADDING_S)
        try:
            # Files that were joined can change their form part of the way through.
            forms = itertools.groupby(_frames(container), lambda at: (at.sample_rate, at.format.name, at.layout.name))
            for (own_rate, *_), frames in forms:
                if not _MIN_RATE <= own_rate <= _MAX_RATE:
                    raise InvalidArgument(
                        f"{place} has a sample rate of {own_rate} Hz; expected {_MIN_RATE} to {_MAX_RATE}"
                    )
                resampler = av.AudioResampler("flt", rate=rate)
                for frame in frames:
                    check_length(seconds := seconds + frame.samples / own_rate)
                    pieces += map(_mono, resampler.resample(frame))
                pieces += map(_mono, resampler.resample(None))
        except av.error.MemoryError:
            raise
        except av.FFmpegError as fault:
            raise InvalidArgument(f"{place} is damaged after {seconds:.1f} s: {fault.strerror}") from None
    # FFmpeg reads as much as there is, and passes over the pages of an Ogg file whose checksum is wrong.
    if seconds < least_s or len(file) < least_bytes:
        raise InvalidArgument(f"{place} is cut short or damaged: it holds {seconds:.1f} s, but states more")
    return np.concatenate(pieces)


def _open(file: bytes, place: str) -> av.container.InputContainer:
    if not file:
        raise InvalidArgument(f"{place} is empty; expected audio in one of the formats {_FORMATS}")
    try:
        container = av.open(io.BytesIO(file), "r", container_options=_OPTIONS, metadata_errors="replace")
    except (av.FFmpegError, ValueError, OverflowError):
        raise InvalidArgument(
            f"{place} is not audio in one of the formats {_FORMATS}, or its header is damaged{text_hint(file)}"
        ) from None
    if not (container.streams.audio and container.streams.audio[0].codec_context):
        container.close()
        raise InvalidArgument(f"{place} has no audio track in a known codec")
    return container


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    stream = container.streams.audio[0]
    stream.codec_context.options = {"err_detect": "crccheck+explode"} if stream.codec_context.name == "flac" else {}
    spare = _MP3_BAD_FRAMES if container.format.name == "mp3" else 0
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            if (spare := spare - 1) < 0:
                raise


def _mono(frame: av.AudioFrame) -> Array:
    mean: Array = frame.to_ndarray().reshape(frame.samples, -1).mean(1)
    return mean


def _stated_s(container: av.container.InputContainer, least_bytes: int) -> float:
    """The length that the file states, or 0 where FFmpeg's figure is a guess."""
    stream = container.streams.audio[0]
    # One frame states an MP3's length and its encoder's delay.
    is_stated = {"flac": True, "ogg": True, "mp3": stream.start_time, "wav": least_bytes}
    return float((stream.duration or 0) * (stream.time_base or 0)) if is_stated.get(container.format.name) else 0
