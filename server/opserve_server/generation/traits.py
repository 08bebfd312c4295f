"""What a generating model's JSON files say about it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_settings

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "context_length")


@dataclass(frozen=True)
class Traits:
    # The ids that end a sequence. The first also pads the output.
    ends: tuple[int, ...]
    # The id that pads a prompt, unless it could also be a part of one.
    pad: int | None
    # The id that an encoder-decoder's output starts from. None for a decoder.
    start: int | None
    # The longest sequence that it was made for.
    length: int | None
    # Why it can go no further, or "" if it can. T5's positions are relative.
    bound: str


def read_traits(folder: Path, vocabulary: int, *, encodes: bool) -> Traits:
    """Raises StartupError."""
    layers = (
        read_settings(folder / "genai_config.json", {}).get("model", {}),
        read_settings(folder / "config.json", {}),
        read_settings(folder / "generation_config.json", {}),
    )
    stated = {key: value for layer in layers for key, value in layer.items() if value is not None}

    def ids(key: str) -> tuple[int, ...]:
        value = stated.get(key)
        found = tuple(value) if isinstance(value, list) else (value,)
        if not found or not all(type(id) is int and 0 <= id < vocabulary for id in found):
            raise StartupError(
                f"{key} is {shown(value)} in the config.json and generation_config.json of {folder}; "
                f"expected an id from 0 to {vocabulary - 1}"
            )
        return found

    start = next((key for key in ("decoder_start_token_id", "bos_token_id") if key in stated), "decoder_start_token_id")
    ends, pad = ids("eos_token_id"), stated.get("pad_token_id")
    return Traits(
        ends,
        None if pad in ends or (pad == stated.get("bos_token_id") and not encodes) else pad,
        ids(start)[0] if encodes else None,
        *_length(stated, encodes=encodes),
    )


def _length(stated: dict[str, Any], *, encodes: bool) -> tuple[int | None, str]:
    rope, short = stated.get("rope_scaling") or stated.get("rope_parameters"), "original_max_position_embeddings"
    # Its graph picks one table of positions for a whole step, by the longest sequence.
    if isinstance(rope, dict) and "long_factor" in rope and type(length := (rope | stated).get(short)) is int:
        return length, "past that, LongRoPE would change the positions of every sequence in the batch"
    length = next((stated[key] for key in _LENGTH_KEYS if type(stated.get(key)) is int), None)
    return length, "it has no more positions" if not encodes or "max_position_embeddings" in stated else ""
