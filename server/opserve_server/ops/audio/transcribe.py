"""The `transcribe` op: the words in each row's recording."""

import functools
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import orjson
from msgspec import Meta

from opserve_common.languages import LANGUAGE_CODES
from opserve_protos.dtypes import Array
from opserve_protos.errors import DeadlineExceeded, InvalidArgument, TextTooLong
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import listed, shown
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import Seconds
from opserve_server.base.errors import StartupError
from opserve_server.base.side_files import tokenizer_in
from opserve_server.base.text_files import read_settings
from opserve_server.ops.audio.whisper import Job, Whisper, Window
from opserve_server.ops.audio.whisper_tokens import Task
from opserve_server.ops.interface import (
    Batching,
    Context,
    DefaultStep,
    ModelInfo,
    Neighbours,
    Op,
    Setup,
    Signature,
    Tensors,
)
from opserve_server.ops.labels.scores import parameter
from opserve_server.ops.sent_files import file_in
from opserve_server.runtime.session import Placement
from opserve_server.runtime.weights import stored_precision
from opserve_server.tokenization.tokenizer import load_tokenizer

_AUDIO = TensorSpec("audio", "string", (-1,), optional=True, base64=True)
_SAMPLES = TensorSpec("samples", "float32", (-1, -1), optional=True)
_OUTPUTS = (
    TensorSpec("text", "string", (-1,)),
    TensorSpec("language", "string", (-1,)),
    TensorSpec("duration_s", "float32", (-1,)),
    TensorSpec("avg_logprob", "float32", (-1,)),
    TensorSpec("segments", "string", (-1,), optional=True),
)
# No token of Whisper's is longer, so a text of more characters for each token is refused before it is tokenized.
_LONGEST_TOKEN = 64


@dataclass(frozen=True, kw_only=True)
class _Options:
    source: str
    max_audio_s: Seconds = 1800.0
    # If false, the op takes only samples, and needs no decoder.
    audio_files: bool = True
    language: str | None = None
    task: Task | None = None
    prompt: str = ""
    timestamps: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=1)] = 0.0


class Transcribe(Op):
    exact_signature = runs_model = True
    request_parameters = ("language", "task", "prompt", "timestamps", "temperature")

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        is_whisper = model.generates and read_settings(model.folder / "config.json", {}).get("model_type") == "whisper"
        return DefaultStep("model", replaces=["generate"]) if is_whisper else None

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        return {"source": neighbours.settings.source}

    def __init__(self, setup: Setup) -> None:
        self._options, settings = parse(_Options, setup.options, ""), setup.settings
        if settings.precision != "fp32":
            raise StartupError(f"precision {settings.precision} is refused: Whisper runs as it was exported")
        if self._options.audio_files:
            # Imported here, since it needs an extra.
            from opserve_server.ops.audio.decoding import decode

            self._decode = decode
        model = setup.files.model(self._options.source)
        if not (
            file := setup.files.tokenizer(settings.tokenizer) if settings.tokenizer else tokenizer_in(model.folder)
        ):
            raise StartupError(f"there is no tokenizer.json in {model.origin}; name one with --tokenizer")
        self._tokenizer = load_tokenizer(file)
        self._whisper = Whisper(model, Placement(setup.device, setup.threads, settings.memory_limit, setup.scratch_dir))
        self.model_precision = stored_precision(model.graph)
        try:
            self._job(Context("", {}))
        except InvalidArgument as error:
            raise StartupError(f"in the step's options or in generation_config.json, {error.message}") from None

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return Signature([_AUDIO, _SAMPLES] if self._options.audio_files else [_SAMPLES], _OUTPUTS)

    def describe_batching(self) -> Batching:
        return Batching(False, "each recording is transcribed by itself")

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        job, rate = self._job(ctx), self._whisper.mel.sampling_rate
        outputs = [spec for spec in _OUTPUTS if job.timestamps or spec.name != "segments"]
        rows = []
        for number, samples in enumerate(self._recordings(inputs, ctx)):
            windows = []
            for window in self._whisper.transcribe(samples, job, ctx):
                windows.append(window)
                ctx.batch_rows.append(1)
                ctx.mark_truncated([number] if window.is_cut else [])
                _check_time(ctx)
                ctx.report_progress()
            rows.append(self._row(windows, job) | {"duration_s": len(samples) / rate})
        return {
            spec.name: np.array([row[spec.name] for row in rows], object if spec.dtype == "string" else spec.dtype)
            for spec in outputs
        }

    def _job(self, ctx: Context) -> Job:
        language, task, prompt, timestamps, temperature = (
            parameter(self._options, key, ctx) for key in self.request_parameters
        )
        saved, known = self._whisper.tokens, self._whisper.languages or ["en"]
        # A locale such as en-US names its language first, and a model's files can give its token, <|en|>.
        language = language or saved.language or ""
        code = re.split("[-_]", language.strip("<|> ").lower())[0]
        code = LANGUAGE_CODES.get(code, code)
        if language and code not in known:
            raise InvalidArgument(f"language is {shown(language)}; expected one of the codes {', '.join(known)}")
        task = task or saved.task or "transcribe"
        if task == "translate" and not self._whisper.languages:
            raise InvalidArgument('task is "translate", but the model knows only English')
        timestamps = "segments" in ctx.fetch or (saved.return_timestamps if timestamps is None else timestamps)
        return Job(
            language=code or None, task=task, prompt=self._ids(prompt), timestamps=timestamps, temperature=temperature
        )

    def _ids(self, prompt: str) -> list[int]:
        if not (text := prompt.strip()):
            return []
        most = self._whisper.positions // 2 - 1
        if len(text) <= most * _LONGEST_TOKEN:
            ids = self._tokenizer.compiled.encode(f" {text}", add_special_tokens=False, encode_special_tokens=True).ids
            if max(ids) >= self._whisper.tokens.eos_token_id:
                raise InvalidArgument(f"prompt holds one of the model's timestamps: {shown(text)}; send plain text")
            if len(ids) <= most:
                return list(ids)
        raise TextTooLong(f"prompt has more than {most} tokens, which is the limit; keep only its end")

    def _recordings(self, inputs: Tensors, ctx: Context) -> Iterator[Array]:
        """One at a time, since each can take a hundred megabytes."""
        names = [spec.name for spec in self.signature({}).takes if spec.name in inputs]
        if len(names) != 1:
            raise InvalidArgument(
                f'the model takes either audio files as "audio", or "samples"; the request has {listed(inputs)}'
            )
        [name], rate = names, self._whisper.mel.sampling_rate
        for number, row in enumerate(inputs[name]):
            place = f"row {number} of {shown(name)}" if len(inputs[name]) > 1 else f"the {name}"
            check: Callable[[float], None] = functools.partial(self._check_length, place=place, ctx=ctx)
            if name == _AUDIO.name:
                samples = self._decode(file_in(row, place), rate, check, place)
            else:
                check(len(samples := row) / rate)
            if not len(samples):
                raise InvalidArgument(f"{place} has a length of 0 s")
            if not np.isfinite(samples).all():
                raise InvalidArgument(f"{place} has values that are not finite")
            yield samples

    def _check_length(self, seconds: float, place: str, ctx: Context) -> None:
        _check_time(ctx)
        # Lossy formats pad a recording by a frame or two.
        if seconds > (limit := self._options.max_audio_s) + 0.1:
            raise InvalidArgument(f"{place} is longer than the limit of {limit:g} s (max_audio_s); send it in parts")

    def _row(self, windows: list[Window], job: Job) -> dict[str, Any]:
        segments: list[dict[str, Any]] = []
        for window in windows:
            heard = self._text([token for segment in window.segments for token in segment.tokens]).encode()
            shared = {
                "temperature": job.temperature,
                "avg_logprob": float(np.mean(window.logprobs)),
                "compression_ratio": len(heard) / len(zlib.compress(heard)),
                "no_speech_prob": window.no_speech_prob,
            }
            for segment in window.segments:
                place = {
                    "id": len(segments),
                    "seek": window.first_frame,
                    "start": segment.start_s,
                    "end": segment.end_s,
                }
                segments.append(place | {"text": self._text(segment.tokens), "tokens": segment.tokens} | shared)
        return {
            # As a whole, since a character's bytes can lie in two segments.
            "text": self._text([token for segment in segments for token in segment["tokens"]]).strip(),
            "language": windows[0].language,
            "avg_logprob": np.mean([logprob for window in windows for logprob in window.logprobs]),
            "segments": orjson.dumps(segments).decode(),
        }

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._whisper.tokens.eos_token_id])


def _check_time(ctx: Context) -> None:
    if ctx.cancelled or (ctx.deadline and ctx.deadline < time.monotonic()):
        raise DeadlineExceeded("the request's timeout passed while its audio was transcribed")
