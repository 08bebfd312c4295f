"""How to generate: the model's defaults, under the op's options, under a request's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import listed, shown
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import Count

_MAX_STOPS, _MAX_STOP_CHARS = 16, 1024
_MAX_SALT_CHARS = 1024
_MAX_TOOLS = 128
# LightSeq's defaults.
_BEAM_SIZE, _EXTRA_DECODE_LENGTH = 4, 50

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Factor = Annotated[float, Meta(ge=0.001, le=1000)]
Share = Annotated[float, Meta(ge=0, le=1)]
Natural = Annotated[int, Meta(ge=0)]
Cutoff = Annotated[float, Meta(ge=0, lt=1)]


def _at_most(most: int, things: str) -> dict[str, Any]:
    def read(value: object) -> object:
        if isinstance(value, list) and len(value) > most:
            raise ValueError(f"expected at most {most} {things}")
        return value

    return {"read": read}


def _schema(value: object) -> object:
    """A config.pbtxt, and the protocols whose parameters are flat, can give it only as text."""
    return msgspec.json.decode(value) if isinstance(value, str) else value


def _by_id(value: object) -> object:
    """JSON's keys are texts, and YAML's may be numbers."""
    if not isinstance(value, dict) or not all(str(key).isdecimal() for key in value):
        raise ValueError('expected token ids with their biases, such as {"50256": -100}')
    return {int(key): bias for key, bias in value.items()}


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}\Z")]
    description: str = ""
    parameters: dict[str, Any] | None = None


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
        default=(), metadata=_at_most(_MAX_STOPS, "strings")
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
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = field(
        default_factory=dict, metadata={"read": _by_id}
    )
    json_schema: dict[str, Any] | None = field(default=None, metadata={"read": _schema})
    tools: tuple[Tool, ...] = field(default=(), metadata=_at_most(_MAX_TOOLS, "tools"))
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: tuple[str, ...] | None = field(default=None, metadata=_at_most(_MAX_TOOLS, "names"))
    parallel_tool_calls: bool | None = None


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

    @property
    def callable_tools(self) -> list[Tool]:
        tools = () if self.tool_choice == "none" else self.tools
        return [tool for tool in tools if self.allowed_tools is None or tool.name in self.allowed_tools]

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or bool(self.callable_tools)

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
        plan = replace(self, **given)
        # A grammar says where an output ends, whatever a layer below says.
        return replace(plan, **(plan._open_ended() | given)) if plan.constrained else plan

    def check(self, vocabulary: int) -> None:
        """Raises InvalidArgument for settings that contradict each other, or the model."""
        if (id := max(self.logit_bias, default=0)) >= vocabulary:
            raise InvalidArgument(f"logit_bias has the id {shown(id)}; the model's ids go from 0 to {vocabulary - 1}")
        names = [tool.name for tool in self.tools]
        if twice := {name for name in names if names.count(name) > 1}:
            raise InvalidArgument(f"tools has {listed(twice)} twice; give each tool a name of its own")
        if unknown := [name for name in self.allowed_tools or () if name not in names]:
            raise InvalidArgument(f"the choice of tools names {listed(unknown)}, but the tools are {listed(names)}")
        if self.tool_choice == "required" and not self.callable_tools:
            raise InvalidArgument('tool_choice is "required", but there is no tool to call; give tools')
        for key in self._open_ended() if self.constrained else ():
            if getattr(self, key):
                raise InvalidArgument(
                    f"{key} is refused with {'tools' if self.json_schema is None else 'json_schema'}, because JSON "
                    "has to end where it is complete; leave it out"
                )

    def _open_ended(self) -> dict[str, Any]:
        """Turns off what could end JSON early, or keep it from ending. `stop` does not look into calls."""
        off = {"min_tokens": 0, "ignore_eos": False, "stop_strings": ()}
        return off if self.json_schema is None else off | {"stop": ()}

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
