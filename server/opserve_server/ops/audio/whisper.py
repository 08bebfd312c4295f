"""Runs Whisper, as optimum exports it, over a recording: one window at a time, each from where the last left off."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import DeadlineExceeded
from opserve_protos.wording import listed
from opserve_server.base.config.parsing import fields_of, parse
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_settings
from opserve_server.generation.model_runner import sound
from opserve_server.generation.softmax import log_softmax
from opserve_server.ops.audio.log_mel import LogMel
from opserve_server.ops.audio.whisper_tokens import Task, WhisperTokens
from opserve_server.ops.interface import Context
from opserve_server.runtime.failures import own_faults
from opserve_server.runtime.files import LocalModel
from opserve_server.runtime.graph import read_graph
from opserve_server.runtime.session import Placement, may_saturate, open_plain
from opserve_server.runtime.weights import check_weights

_FEATURES, _ENCODING = "input_features", "encoder_hidden_states"
_FRAMES_PER_TIMESTAMP = 2


@dataclass(frozen=True, kw_only=True)
class Job:
    # A code such as "en". None has the model tell it from the first window.
    language: str | None
    task: Task
    prompt: list[int]
    timestamps: bool
    temperature: float


@dataclass(frozen=True)
class Segment:
    start_s: float
    end_s: float
    tokens: list[int]


@dataclass(frozen=True, kw_only=True)
class Window:
    first_frame: int
    language: str
    segments: list[Segment]
    # Of each token that the model chose.
    logprobs: list[float]
    no_speech_prob: float
    # Whether the model ran out of positions, and the rest of the window's speech is lost.
    is_cut: bool


class Whisper:
    """Several threads may use it at once. The constructor raises StartupError."""

    def __init__(self, model: LocalModel, placement: Placement) -> None:
        if not model.encoder_files:
            raise StartupError(f"{model.origin} lacks Whisper's three graphs; export it with `opserve convert`")
        stated = read_settings(model.folder / "processor_config.json", {}).get("feature_extractor")
        stated = stated or read_settings(model.folder / "preprocessor_config.json", {})
        self.mel = parse(LogMel, {key: stated.get(key) for key in fields_of(LogMel)}, "preprocessor_config.json")
        self.tokens = WhisperTokens.read(model.folder)
        self.languages = {name.strip("<|>"): id for name, id in self.tokens.lang_to_id.items()}
        self.positions: int = read_settings(model.folder / "config.json", {}).get("max_target_positions", 448)
        graphs = [read_graph(file) for file in (*model.encoder_files, model.onnx_file)]
        window = (self.mel.feature_size, self.mel.window_frames)
        if (graphs[0].shape(_FEATURES) or ())[1:] not in (window, (-1, -1)):
            raise StartupError(
                f"{graphs[0].path} does not take {_FEATURES} of {window[0]} bands and {window[1]} frames, "
                "as preprocessor_config.json describes them"
            )
        for graph in graphs[1:]:
            names = {value.name for value in graph.model.graph.input if not value.name.startswith("past_key_values.")}
            if odd := names - {"input_ids", _ENCODING}:
                raise StartupError(f"{graph.path} also takes {listed(odd)}; export the model with `opserve convert`")
        for graph in graphs:
            check_weights(graph)
        self._encoder, self._first_step, self._step = (
            open_plain(graph.path, placement, spins=False, may_saturate=may_saturate(graph)) for graph in graphs
        )

    def transcribe(self, samples: Array, job: Job, ctx: Context) -> Iterator[Window]:
        """Audio that is longer than a window always gets timestamps, which say where the next window starts."""
        features, width = self.mel.of(samples), self.mel.window_frames
        timestamps, language = job.timestamps or features.shape[1] > width, job.language
        seek, end = 0, max(len(samples) // self.mel.hop_length, 1)
        while seek < end:
            window = features[np.newaxis, :, seek : seek + width]
            window = np.pad(window, ((0, 0), (0, 0), (0, width - window.shape[2])))
            [encoding, *_] = _run(self._encoder, {_FEATURES: window}, ctx).values()
            language = language or self._detect_language(encoding, ctx)
            tokens, logprobs, no_speech = self._decode(encoding, job, language, timestamps, ctx)
            segments, advance = self._split(tokens, seek, min(width, end - seek))
            # With no end token, each log-probability is that of a token that was written.
            is_cut = len(tokens) == len(logprobs) and segments[0].tokens == tokens
            yield Window(
                first_frame=seek,
                language=language,
                segments=segments,
                logprobs=logprobs,
                no_speech_prob=no_speech,
                is_cut=is_cut,
            )
            seek += advance

    def _detect_language(self, encoding: Array, ctx: Context) -> str:
        if not self.languages:
            return "en"
        feed = {"input_ids": np.array([[self.tokens.decoder_start_token_id]], np.int64), _ENCODING: encoding}
        logits = _run(self._first_step, feed, ctx)["logits"][0, 0]
        return max(self.languages, key=lambda code: logits[self.languages[code]])

    def _decode(
        self, encoding: Array, job: Job, language: str, timestamps: bool, ctx: Context
    ) -> tuple[list[int], list[float], float]:
        """The tokens before the end token, the log-probabilities with its own, and the chance that nobody speaks."""
        special = self.tokens
        context = [special.start_of_previous, *job.prompt] if job.prompt else []
        opening = [
            *context,
            special.decoder_start_token_id,
            *([self.languages[language], special.task_to_id[job.task]] if self.languages else []),
            *([] if timestamps else [special.no_timestamps_token_id]),
        ]
        feed = {"input_ids": np.array([opening], np.int64), _ENCODING: encoding}
        outputs = _run(self._first_step, feed, ctx)
        no_speech = float(np.exp(log_softmax(outputs["logits"][0, len(context)])[special.no_speech]))
        written: list[int] = []
        logprobs: list[float] = []
        while True:
            logits = sound(outputs.pop("logits")[0, -1])
            special.restrict(logits, written, timestamps=timestamps)
            # The largest value, under Gumbel noise, is a sample from the softmax.
            noise = job.temperature and job.temperature * np.random.default_rng().gumbel(size=len(logits))
            token = int((logits + noise).argmax())
            logprobs.append(float(log_softmax(logits)[token]))
            if token == special.eos_token_id:
                break
            written.append(token)
            if len(opening) + len(written) >= self.positions:
                break
            feed |= {name.replace("present", "past_key_values"): plane for name, plane in outputs.items()}
            feed["input_ids"] = np.array([[token]], np.int64)
            outputs = _run(self._step, feed, ctx)
        return written, logprobs, no_speech

    def _split(self, tokens: list[int], seek: int, frames: int) -> tuple[list[Segment], int]:
        """The finished segments of a window that starts at the frame `seek`, and how many frames they account for."""
        first = self.tokens.first_timestamp
        is_time = [token >= first for token in tokens]

        def frame_of(token: int) -> int:
            return (token - first) * _FRAMES_PER_TIMESTAMP

        def segment(start: int, end: int, tokens: list[int]) -> Segment:
            # The model can name a time in the silence that fills the last window up.
            times = ((seek + min(at, frames)) * self.mel.hop_length / self.mel.sampling_rate for at in (start, end))
            return Segment(next(times), next(times), tokens)

        cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not cuts:
            last = next((frame_of(token) for token in reversed(tokens) if token >= first), 0)
            return [segment(0, last or frames, tokens)], frames
        # A closing timestamp at the very end says that the rest is silent. Otherwise, the next window reads it again.
        is_finished = is_time[-2:] == [False, True]
        pieces = [tokens[start:end] for start, end in itertools.pairwise([0, *cuts, *[len(tokens)] * is_finished])]
        segments = [segment(max(frame_of(piece[0]), 0), frame_of(piece[-1]), piece) for piece in pieces]
        return segments, frames if is_finished else frame_of(pieces[-1][-1]) or frames


def _run(session: Any, feed: Mapping[str, Array], ctx: Context) -> dict[str, Array]:
    """Gives the session those tensors of `feed` that it takes."""
    names = [value.name for value in session.get_outputs()]
    try:
        with own_faults():
            values = session.run(names, {at.name: feed[at.name] for at in session.get_inputs()}, ctx.run_options)
    except Exception:
        if ctx.cancelled:
            raise DeadlineExceeded("the request's timeout passed while its audio was transcribed") from None
        raise
    return dict(zip(names, values, strict=True))
