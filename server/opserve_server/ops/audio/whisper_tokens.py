"""Whisper's special tokens, and the rules on which token may come next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.wording import shown
from opserve_server.base.config.parsing import fields_of, parse
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_settings

Task: TypeAlias = Literal["transcribe", "translate"]

# Fields that would change a transcript, each with the value at which it does not.
_NOT_FOLLOWED = {
    **dict.fromkeys(("num_beams", "repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "condition_on_prev_tokens"), 0),
    **dict.fromkeys(("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold"), None),
}


@dataclass(frozen=True, kw_only=True)
class WhisperTokens:
    """Its fields are those of generation_config.json.

    Ids run from text, through the end token and the other special ones, to `no_timestamps_token_id` and the timestamps.
    """

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    max_initial_timestamp_index: int | None = None
    # A model that knows only English has neither.
    lang_to_id: dict[str, int] = field(default_factory=dict)
    task_to_id: dict[str, int] = field(default_factory=dict)
    # What a fine-tuned model was saved with. Requests can override them.
    language: str | None = None
    task: Task | None = None
    return_timestamps: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        stated: dict[str, Any] = read_settings(folder / "generation_config.json", {})
        for key, idle in _NOT_FOLLOWED.items():
            if stated.get(key) not in (None, idle):
                raise StartupError(
                    f"{key} is {shown(stated[key])} in generation_config.json, which transcribe cannot follow; "
                    "remove it from that file"
                )
        # Older files name the language and the task only by the ids that they force.
        forced = [pair[-1] for pair in stated.get("forced_decoder_ids") or ()]
        for key, table in (("language", "lang_to_id"), ("task", "task_to_id")):
            names = (name for name, id in (stated.get(table) or {}).items() if id in forced)
            stated[key] = stated.get(key) or next(names, None)
        return parse(cls, {key: stated.get(key) for key in fields_of(cls)}, "generation_config.json")

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps_token_id + 1

    @property
    def no_speech(self) -> int:
        return self.no_timestamps_token_id - 1

    @property
    def start_of_previous(self) -> int:
        return self.no_timestamps_token_id - 2

    def restrict(self, logits: Array, written: Sequence[int], *, timestamps: bool) -> None:
        """Rules out, in place, the tokens that may not follow those `written` in this window."""
        logits[[*self.suppress_tokens, *(() if written else self.begin_suppress_tokens)]] = -np.inf
        if timestamps:
            self._pair_timestamps(logits, written)

    def _pair_timestamps(self, logits: Array, written: Sequence[int]) -> None:
        """Each segment is a timestamp, some text, and a later timestamp."""
        others, times = np.split(logits, [self.first_timestamp])
        others[self.no_timestamps_token_id] = -np.inf
        stamps = [token - self.first_timestamp for token in written if token >= self.first_timestamp]
        if not written:
            others[:] = -np.inf
            if self.max_initial_timestamp_index is not None:
                times[self.max_initial_timestamp_index + 1 :] = -np.inf
        elif written[-1] < self.first_timestamp:
            times[: stamps[-1] + 1] = -np.inf
        elif len(stamps) % 2:
            times[:] = -np.inf
        else:
            # A segment has just ended, so another starts, or the window ends.
            others[: self.eos_token_id] = times[: stamps[-1]] = -np.inf
        # The chance of a boundary is spread over many timestamps, none of which might win alone.
        if np.logaddexp.reduce(times) > others.max():
            others[:] = -np.inf
