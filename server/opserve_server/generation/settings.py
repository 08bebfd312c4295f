"""How to generate: the model's defaults, under the op's options, under a request's parameters."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

from msgspec import Meta

from opserve_server.config.schema import Count

_MAX_STOPS, _MAX_STOP_CHARS = 16, 1024
_EXTRA_DECODE_LENGTH = 50

Penalty = Annotated[float, Meta(ge=-2, le=2)]


def _stops(value: object) -> object:
    if isinstance(value, list) and len(value) > _MAX_STOPS:
        raise ValueError(f"expected at most {_MAX_STOPS} strings")
    return value


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a setting to the layer below."""

    sampling_method: Literal["beam_search", "topk", "topp"] | None = None
    beam_size: Count | None = None
    max_step: Annotated[int, Meta(ge=2)] | None = None
    extra_decode_length: Annotated[int, Meta(ge=0)] | None = None
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None
    diverse_lambda: Annotated[float, Meta(ge=0, le=1000)] | None = None
    topk: Annotated[int, Meta(ge=0)] | None = None
    topp: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] | None = None
    seed: int | None = None
    stop: tuple[Annotated[str, Meta(min_length=1, max_length=_MAX_STOP_CHARS)], ...] | None = field(
        default=None, metadata={"read": _stops}
    )
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    ignore_eos: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Settings with nothing left open. The method "sample" obeys both `topk` and `topp`."""

    sampling_method: Literal["beam_search", "topk", "topp", "sample"] = "beam_search"
    beam_size: int = 4
    max_step: int | None = None
    extra_decode_length: int | None = None
    length_penalty: float = 0.6
    diverse_lambda: float = 0.0
    topk: int = 0
    topp: float = 1.0
    max_tokens: int | None = None
    temperature: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    ignore_eos: bool = False

    @property
    def searches(self) -> bool:
        return self.sampling_method == "beam_search"

    @property
    def beams(self) -> int:
        return self.beam_size if self.searches else 1

    def under(self, settings: Settings) -> Self:
        given = {key: value for key, value in vars(settings).items() if value is not None}
        if given.keys() & {"temperature", "topp"} or ("topk" in given and "beam_size" not in given):
            given.setdefault("sampling_method", "sample")
        elif "beam_size" in given:
            given.setdefault("sampling_method", "beam_search")
        # To ask for a way of sampling is to leave a greedy default.
        if "sampling_method" in given and not self.temperature:
            given.setdefault("temperature", 1.0)
        return replace(self, **given)

    def most_tokens(self, prompt: int, length: int, *, encoded: bool) -> int:
        """How many tokens may follow a prompt, in slots of `length`. An `encoded` prompt takes none of that room."""
        limits = [length if encoded else length - prompt, self.max_tokens]
        if self.max_step:
            limits.append(self.max_step - (1 if encoded else prompt))
        extra = _EXTRA_DECODE_LENGTH if self.extra_decode_length is None and not self.max_tokens else None
        if encoded and self.searches and (extra := extra or self.extra_decode_length) is not None:
            limits.append(max(prompt + extra - 1, 1))
        return min(limit for limit in limits if limit is not None)
