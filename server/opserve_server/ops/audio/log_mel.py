"""The log-mel spectrogram that Whisper reads."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opserve_protos.dtypes import Array
from opserve_server.base.config.schema import Count

_TOP_HZ = 8000
# Slaney's mel scale is linear up to this point, and logarithmic above it.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000, 15, np.log(6.4) / 27
# In powers of ten, below the loudest value of the whole recording.
_RANGE = 8


@dataclass(frozen=True, kw_only=True)
class LogMel:
    """Its fields are those of preprocessor_config.json."""

    feature_size: Count = 80
    sampling_rate: Count = 16000
    hop_length: Count = 160
    n_fft: Count = 400
    chunk_length: Count = 30

    @property
    def window_samples(self) -> int:
        return self.chunk_length * self.sampling_rate

    @property
    def window_frames(self) -> int:
        return self.window_samples // self.hop_length

    def of(self, samples: Array) -> Array:
        """[bands, frames]. Audio that is shorter than a window is first filled up with silence."""
        samples = np.pad(samples, (0, max(self.window_samples - len(samples), 0)))
        padded = np.pad(samples, self.n_fft // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.n_fft)[:: self.hop_length][:-1]
        taper = np.hanning(self.n_fft + 1)[:-1]
        # A window at a time, since the whole spectrum of a long recording would take gigabytes.
        blocks = np.split(frames, range(self.window_frames, len(frames), self.window_frames))
        powers = (np.abs(np.fft.rfft(block * taper)) ** 2 @ self._filters for block in blocks)
        logs = np.concatenate([np.log10(np.maximum(power, 1e-10)) for power in powers], dtype=np.float32).T
        scaled: Array = (np.maximum(logs, logs.max() - _RANGE) + 4) / 4
        return scaled

    @cached_property
    def _filters(self) -> Array:
        """[frequencies, bands]: triangles of equal area."""
        mels = np.linspace(0, _KNEE_MEL + np.log(_TOP_HZ / _KNEE_HZ) / _LOG_STEP, self.feature_size + 2)
        edges = _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_STEP * (mels - _KNEE_MEL)))
        hertz = np.fft.rfftfreq(self.n_fft, 1 / self.sampling_rate)
        corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
        return np.stack([np.interp(hertz, at, (0, 2 / (at[2] - at[0]), 0)) for at in corners], axis=1)
