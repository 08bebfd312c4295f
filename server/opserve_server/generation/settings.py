"""How to generate: the model's defaults, under the op's options, under a request's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import Count

_MAX_STOPS, _MAX_STOP_CHARS = 16, 1024
_MAX_SALT_CHARS = 1024
# LightSeq's defaults.
_BEAM_SIZE, _EXTRA_DECODE_LENGTH = 4, 50

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Factor = Annotated[float, Meta(ge=0.001, le=1000)]
Share = Annotated[float, Meta(ge=0, le=1)]
Natural = Annotated[int, Meta(ge=0)]
Cutoff = Annotated[float, Meta(ge=0, lt=1)]


def _stops(value: object) -> object:
    if isinstance(value, list) and len(value) > _MAX_STOPS:
        raise ValueError(f"expected at most {_MAX_STOPS} strings")
    return value


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the op's options and a request's parameters may set."""

    # None is greedy. The method "sample" obeys both `topk` and `topp`.
    sampling_method: Literal["beam_search", "sample", "topk", "topp"] | None = None
    beam_size: Count = _BEAM_SIZE
    max_step: Annotated[int, Meta(ge=2)] | None = None
    extra_decode_length: Natural | None = None
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 0.6
    diverse_lambda: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    topk: Natural = 0
    topp: Share = 1.0
    min_p: Share = 0.0
    min_tokens: Natural | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] = 1.0
    seed: int | None = None
    stop: tuple[Annotated[str, Meta(min_length=1, max_length=_MAX_STOP_CHARS)], ...] = field(
        default=(), metadata={"read": _stops}
    )
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Factor = 1.0
    no_repeat_ngram_size: Natural = 0
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    ignore_eos: bool = False
    ignore_generation_config: bool = False
    truncate: bool = False
    prefix_cache: bool = True
    cache_salt: Annotated[str, Meta(min_length=1, max_length=_MAX_SALT_CHARS)] | None = None
    prompt_lookup: bool = True


def given_settings(data: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Those that `data` sets. The rest are left to the layer below. Raises StartupError."""
    return {key: value for key, value in vars(parse(Settings, data, where)).items() if data.get(key) is not None}


@dataclass(frozen=True, kw_only=True)
class Plan(Settings):
    """All the layers together."""

    # A search that the model's own files choose has transformers' length penalty, and no limit of LightSeq's.
    length_offset: int = 5
    default_extra_length: int | None = _EXTRA_DECODE_LENGTH

    # Only generation_config.json sets the rest. They have transformers' names and meanings.
    max_new_tokens: Count | None = None
    max_length: Annotated[int, Meta(ge=2)] | None = None
    min_length: Natural = 0
    early_stopping: bool | Literal["never"] = False
    stop_strings: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    typical_p: Share = 1.0
    epsilon_cutoff: Cutoff = 0.0
    eta_cutoff: Cutoff = 0.0
    encoder_repetition_penalty: Factor = 1.0
    encoder_no_repeat_ngram_size: Natural = 0
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    exponential_decay_length_penalty: tuple[Natural, Factor] | None = None
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    renormalize_logits: bool = False

    @property
    def searches(self) -> bool:
        return self.sampling_method == "beam_search"

    @property
    def samples(self) -> bool:
        return self.sampling_method not in (None, "beam_search") and self.temperature > 0

    @property
    def beams(self) -> int:
        return self.beam_size if self.searches else 1

    def under(self, settings: Mapping[str, Any]) -> Self:
        given = dict(settings)
        # A temperature of 0 asks only that nothing be left to chance, and a search leaves nothing.
        if given.get("temperature") == 0 and given.get("beam_size", 1) > 1:
            given.setdefault("sampling_method", "beam_search")
        elif given.keys() & {"temperature", "topp", "min_p"} or ("topk" in given and "beam_size" not in given):
            given.setdefault("sampling_method", "sample")
        elif "beam_size" in given or (
            not self.sampling_method and given.keys() & {"length_penalty", "diverse_lambda", "extra_decode_length"}
        ):
            given.setdefault("sampling_method", "beam_search")
        # To ask for a way of sampling is to leave a greedy default.
        if "sampling_method" in given and not self.temperature:
            given.setdefault("temperature", 1.0)
        if "length_penalty" in given:
            given["length_offset"] = Plan.length_offset
        if given.keys() & {"max_tokens", "max_step"}:
            given |= {"max_new_tokens": None, "max_length": None}
        return replace(self, **given)

    def most_tokens(self, prompt: int, length: int, *, encoded: bool) -> int:
        """How many tokens may follow a prompt, in slots of `length`. An `encoded` prompt takes none of that room."""
        limits = [length if encoded else length - prompt, self.max_tokens, self.max_new_tokens]
        if total := self.max_step or self.max_length:
            limits.append(total - (1 if encoded else prompt))
        extra = self.extra_decode_length
        if extra is None and not (self.max_tokens or self.max_new_tokens or self.max_length):
            extra = self.default_extra_length
        if encoded and self.searches and extra is not None:
            limits.append(max(prompt + extra - 1, 1))
        return min(limit for limit in limits if limit is not None)
