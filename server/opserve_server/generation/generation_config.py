"""Reads transformers' GenerationConfig as a Plan. Each field that would change an answer is honoured or refused."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta

from opserve_protos.wording import shown
from opserve_server.base.config.parsing import fields_of
from opserve_server.base.config.schema import Count
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_settings
from opserve_server.generation.settings import Plan

# transformers' defaults.
_TOP_K, _LENGTH_PENALTY = 50, 1.0
# What we cannot do, with the values that ask for nothing. The fields that we do not name tune only the speed of
# transformers or the form of its result.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "constraints": (),
    "dola_layers": (),
    "force_words_ids": (),
    "forced_decoder_ids": ([],),
    "guidance_scale": (1,),
    "max_time": (),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "remove_invalid_values": (False,),
    "token_healing": (False,),
    "top_h": (),
    "watermarking_config": (),
}
_OUR_NAMES = {"top_k": "topk", "top_p": "topp", "min_new_tokens": "min_tokens"}
# The fields that we honour, and that take what a Plan's field takes.
_PLAIN = (
    *("length_penalty", "early_stopping", "renormalize_logits"),
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "exponential_decay_length_penalty"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
    "stop_strings",
)


def read_plan(folder: Path, vocabulary: int, defaults: Plan) -> Plan:
    """As in transformers, config.json counts only if there is no generation_config.json. Raises StartupError."""
    file = folder / "generation_config.json"
    file = file if file.is_file() else folder / "config.json"
    stated = {key: value for key, value in read_settings(file, {}).items() if value is not None}

    def refuse(key: str, why: str) -> NoReturn:
        raise StartupError(
            f"{key} is {shown(stated[key])} in the model's {file.name}: {why}. Change the file, or give the generate "
            "op the option ignore_generation_config"
        )

    for key, idle in _UNSUPPORTED.items():
        if key in stated and stated[key] not in idle:
            refuse(key, "opserve does not support it")
    if file.name == "config.json" and stated.get("force_bos_token_to_be_generated") and "bos_token_id" in stated:
        stated["forced_bos_token_id"] = stated["bos_token_id"]
    given = {}
    for key, kind in _kinds(vocabulary).items():
        if key in stated:
            bare = key in ("forced_bos_token_id", "forced_eos_token_id", "stop_strings")
            value = [stated[key]] if bare and not isinstance(stated[key], list) else stated[key]
            try:
                given[_OUR_NAMES.get(key, key)] = msgspec.convert(value, kind)
            except msgspec.ValidationError as fault:
                refuse(key, str(fault).replace("`", "").replace("Expected", "expected"))

    samples, beams = given.pop("do_sample", False), given.pop("num_beams", 1)
    if samples and beams > 1:
        refuse("num_beams", "opserve does not support it together with do_sample")
    if given.pop("num_return_sequences", 1) > beams:
        refuse("num_return_sequences", "opserve gives one sequence for each beam, and a caller repeats a row for more")
    if samples:
        given = {"topk": _TOP_K, "sampling_method": "sample"} | given
    elif beams > 1:
        given |= {"sampling_method": "beam_search", "beam_size": beams, "default_extra_length": None}
        given.setdefault("length_penalty", _LENGTH_PENALTY)
    if "length_penalty" in given:
        given["length_offset"] = 0
    if "max_new_tokens" in given:
        given.pop("max_length", None)
    return replace(defaults, **given)


def _kinds(vocabulary: int) -> dict[str, Any]:
    """The fields that we honour."""
    id: Any = Annotated[int, Meta(ge=0, lt=vocabulary)]
    ids: Any = tuple[id, ...]
    phrase: Any = Annotated[ids, Meta(min_length=1)]
    return {key: fields_of(Plan)[_OUR_NAMES.get(key, key)].type for key in _PLAIN} | {
        "do_sample": bool,
        "num_beams": Count,
        "num_return_sequences": Count,
        "sequence_bias": tuple[tuple[phrase, Annotated[float, Meta(le=1e30)]], ...],
        "bad_words_ids": tuple[phrase, ...],
        "forced_bos_token_id": ids,
        "forced_eos_token_id": ids,
        "suppress_tokens": ids,
        "begin_suppress_tokens": ids,
    }
