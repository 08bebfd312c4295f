"""The `text_reader` op: turns raw text into a model's token tensors."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tokenizers

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, TextTooLong
from opserve_protos.metadata import TensorSpec
from opserve_protos.validation import TEXT_INPUTS
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.parsing import parse
from opserve_server.base.config.schema import Count, TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.side_files import tokenizer_in
from opserve_server.base.text_files import Unsupported
from opserve_server.ops.feeder import Feeder, FeederOptions, any_rows
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Neighbours, Setup, Signature, Tensors, Unbatch
from opserve_server.ops.labels.scores import LOGITS, parameter
from opserve_server.ops.sentence_transformers import read_text_recipe, transformer_folder
from opserve_server.ops.text.id_reader import token_tensors
from opserve_server.ops.text.pool import PROMPT_LENGTH, ROW_VECTORS
from opserve_server.runtime.embedding_bounds import position_limit
from opserve_server.runtime.input_roles import Role, input_roles
from opserve_server.tokenization.architectures import Architecture, read_architecture
from opserve_server.tokenization.pairs import Pair
from opserve_server.tokenization.text_tokenizer import TextTokenizer, load_text_tokenizer

_log = logging.getLogger(__name__)
_PAIR = "text_pair"
COUNTS = "prompt_tokens"
_USUAL_INPUTS = {
    name: TensorSpec(name, "int64", (-1, -1)) for name in ("input_ids", "attention_mask", "token_type_ids")
}
# For when neither the model nor its tokenizer states a limit.
_DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions:
    tokenizer: str | None = None
    lowercase: bool | None = None
    # Those that a caller's text may spell.
    special_tokens: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ReaderOptions(FeederOptions, TokenizerOptions):
    max_length: Count | None = None
    truncate: bool = False
    # The second text of a pair is cut to this many tokens.
    max_pair_length: Count | None = None
    # These go over those in the model's files.
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    # If false, settings that cannot be followed fail only the requests that bring text.
    required: bool = True


def open_tokenizer(options: TokenizerOptions, setup: Setup, folder: Path, fills_masks: bool = False) -> TextTokenizer:
    """The tokenizer that `options` name, or else that of the model in `folder`."""
    file = setup.files.tokenizer(options.tokenizer) if options.tokenizer else tokenizer_in(transformer_folder(folder))
    if file is None:
        raise StartupError(f'there is no tokenizer.json or vocab.txt in {folder}; name one with "tokenizer"')
    lower_first = read_text_recipe(folder).lowercase or bool(options.lowercase)
    return load_text_tokenizer(file, options.lowercase, lower_first, options.special_tokens, fills_masks)


class TextReader(Feeder):
    """Fills the model's inputs by their names, in its own types and shapes. Tokens pass through."""

    _specs = _USUAL_INPUTS
    _schema = ReaderOptions
    request_parameters: ClassVar[Sequence[str]] = ("truncate", "max_length", "max_pair_length", "prompt", "prompt_name")
    on_demand_outputs = (TensorSpec(COUNTS, "int64", (-1,), optional=True),)

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        roles, named = input_roles(model.inputs), model.settings.tokenizer or model.settings.prompts
        in_rows = roles and all(len(model.inputs[name].shape or (0, 0)) > 1 for name in roles)
        wanted = not model.generates and (named or (in_rows and tokenizer_in(transformer_folder(model.folder))))
        return DefaultStep("preprocess", {"required": bool(named)}) if wanted else None

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        keys = ("tokenizer", "max_length", "truncate", "prompts", "default_prompt_name")
        return neighbours.next_model() | {key: getattr(neighbours.settings, key) for key in keys}

    def __init__(self, setup: Setup) -> None:
        self._options = options = parse(self._schema, setup.options, "")
        self._find_model(options, setup)
        specs, folder, graph = self._specs, self._folder, self._model.graph if self._model else None
        roles = input_roles(specs)
        if not roles or any(len(specs[key].shape or (0, 0)) < 2 for key in roles):
            raise StartupError(
                f"cannot tell which of the model's inputs ({', '.join(map(str, specs.values()))}) takes rows "
                "of token ids; give it the alias input_ids"
            )
        self._targets: dict[Role, TensorSpec] = {role: any_rows(specs[key]) for key, role in roles.items()}
        self._fixed_length = max((self._targets["ids"].shape or (-1, -1))[1], 0)

        architecture = read_architecture(transformer_folder(folder))
        outputs = {output.name for output in graph.model.graph.output} if graph else set()
        self._graph_pools = not outputs.isdisjoint(ROW_VECTORS)
        self._first_position, self._refusal = architecture.first_position, ""
        try:
            self._recipe = read_text_recipe(folder)
            fills_masks = architecture.name.endswith("ForMaskedLM") and LOGITS in outputs
            self._tokenizer = open_tokenizer(options, setup, folder, fills_masks)
        except Unsupported as fault:
            if options.required:
                raise
            self._refusal = f"the model takes only token ids, and no text: {fault}"
            _log.warning("%s", self._refusal)
            return
        prompts = self._recipe.prompts | options.prompts
        self._prompts = {name: self._tokenizer.as_template(text) for name, text in prompts.items()}
        default = options.default_prompt_name or self._recipe.default_prompt_name
        if default is not None and default not in prompts:
            raise StartupError(f"default_prompt_name is {shown(default)}; the model's prompts are {listed(prompts)}")
        self._default_prompt = "" if default is None else self._prompts[default]

        positions = self._targets["positions"].id_limit if "positions" in self._targets else None
        counted = position_limit(graph) if graph else None
        self._pad_id = self._find_pad_id(architecture, counts_positions=bool(counted))
        ids = next(key for key, role in roles.items() if role == "ids")
        checked = options.inputs.get(ids, TensorConfig()).check_ids
        limits = (self._fixed_length, positions and positions - self._first_position, checked and counted)
        limit = min(filter(None, limits), default=None)
        if limit and (options.max_length or 0) > limit:
            raise StartupError(f"max_length is {options.max_length}, but the model takes at most {limit} tokens")
        asked = options.max_length or self._recipe.max_length
        stated = (asked,) if asked else (self._tokenizer.max_length, architecture.max_length)
        self._max_length = min(filter(None, (*stated, limit)), default=_DEFAULT_MAX_LENGTH)
        self._special = special = len(self._tokenizer.compiled.encode(("", "")))
        if self._max_length <= special:
            raise StartupError(f"max_length is {self._max_length}, but the tokenizer adds {special} tokens itself")

    def _find_pad_id(self, architecture: Architecture, *, counts_positions: bool) -> int | None:
        """None if padding would change the model's answers."""
        if "mask" not in self._targets:
            return None
        if self._tokenizer.padding_side == "left":
            return None if counts_positions else self._tokenizer.pad_id
        # A decoder classifies by the last token that is not config.json's padding, whatever the mask says.
        if architecture.name.endswith("ForSequenceClassification"):
            return architecture.pad_id if (architecture.pad_id or 0) >= 0 else None
        return self._tokenizer.pad_id

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        tokens = list(self._targets.values())
        self._text_names = [name for name in TEXT_INPUTS if all(name != spec.name for spec in tokens)]
        # Tokens that an earlier text_reader made for another model are not the caller's.
        self._follows_tokens = any(spec.name in incoming for spec in tokens)
        texts = [TensorSpec(name, "string", (-1,), optional=True) for name in (*self._text_names, _PAIR)]
        prompts = [] if self._refusal or self._recipe.include_prompt else [PROMPT_LENGTH]
        return Signature([*texts, *(replace(spec, optional=True) for spec in tokens)], [*tokens, *prompts])

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        texts = [name for name in self._text_names if name in inputs]
        tokens = [spec.name for spec in self._targets.values() if spec.name in inputs]
        if not texts:
            given = self._pass_through(inputs, tokens)
            return given | {COUNTS: self._count(given)} if COUNTS in ctx.fetch else given
        if self._refusal:
            raise InvalidArgument(self._refusal)
        if len(texts) > 1 or (tokens and not self._follows_tokens):
            raise InvalidArgument(f"the request has {listed(texts + tokens)}; send text under one name, or tokens")
        prompt = self._prompt(ctx.parameters)
        rows: list[Any] = [prompt + text for text in inputs[texts[0]].tolist()]
        if _PAIR in inputs:
            rows = list(zip(rows, inputs[_PAIR].tolist(), strict=True))
        encodings = self._encode(rows, texts[0], ctx)
        lengths = np.array([len(encoding) for encoding in encodings], np.int64)
        tensors = self._to_tensors(encodings, lengths)
        if prompt and not self._recipe.include_prompt:
            tensors[PROMPT_LENGTH.name] = np.full(len(rows), self._tokenizer.prefix_length(prompt), np.int64)
        return tensors | ({COUNTS: lengths} if COUNTS in ctx.fetch else {})

    def _prompt(self, parameters: Mapping[str, Any]) -> str:
        """What goes before each text. A request's own prompt is plain text, like the rest of what it sends."""
        prompt, name = parameters.get("prompt"), parameters.get("prompt_name")
        if not isinstance(prompt, str | None) or (prompt is not None and name is not None):
            raise InvalidArgument(f"the parameter prompt is {shown(prompt)}; expected a text, and no prompt_name")
        if name is not None and not (isinstance(name, str) and name in self._prompts):
            raise InvalidArgument(
                f"the parameter prompt_name is {shown(name)}{suggestion(str(name), self._prompts)}; "
                f'the model\'s prompts are {listed(self._prompts)}. Add one under "prompts" in its configuration, or '
                'send its text as "prompt"'
            )
        if prompt is None:
            prompt = self._default_prompt if name is None else self._prompts[name]
        if prompt and self._graph_pools and not self._recipe.include_prompt:
            raise InvalidArgument(
                "include_prompt is false in the model's pooling settings, but its graph pools every token; "
                'export it without its pooling, or send the parameter "prompt": ""'
            )
        return prompt

    def _limit(self, asked: object) -> int:
        """A request may lower the limit, but not raise it."""
        if asked is None:
            return self._max_length
        if type(asked) is not int or asked <= self._special:
            raise InvalidArgument(
                f"the request limits texts to {shown(asked)} tokens (max_length); expected a whole number above the "
                f"{self._special} that the tokenizer adds itself"
            )
        return min(asked, self._max_length)

    def _pass_through(self, inputs: Tensors, given: list[str]) -> dict[str, Array]:
        needed = [spec.name for spec in self._targets.values() if not spec.optional]
        if _PAIR in inputs or not set(needed) <= set(given):
            raise InvalidArgument(
                f'the model takes text as "words" or "text", or else all of {listed(needed)}; '
                f"the request has {listed(inputs)}"
            )
        return {name: inputs[name] for name in given}

    def _count(self, tokens: Tensors) -> Array:
        mask = tokens.get(self._targets["mask"].name) if "mask" in self._targets else None
        seen = np.ones(tokens[self._targets["ids"].name].shape[:2]) if mask is None else mask
        return np.array([np.count_nonzero(row) for row in seen], np.int64)

    def _encode(self, rows: list[Any], name: str, ctx: Context) -> list[tokenizers.Encoding]:
        if not rows:
            raise InvalidArgument(f"input {shown(name)} has no rows; expected a text or a list of texts")
        if not isinstance(truncate := ctx.parameters.get("truncate", False), bool):
            raise InvalidArgument(f"parameters.truncate is {shown(truncate)}; expected true or false")
        compiled, side = self._tokenizer.compiled, self._tokenizer.truncation_side
        limit, encodings = self._limit(ctx.parameters.get("max_length")), compiled.encode_batch(rows)
        longest_second = isinstance(rows[0], tuple) and parameter(self._options, "max_pair_length", ctx)
        for row, text in enumerate(rows):
            if (
                longest_second
                and (excess := len(compiled.encode(text[1], add_special_tokens=False)) - longest_second) > 0
            ):
                cut = tokenizers.Truncation(len(encodings[row]) - excess, "only_second", side)
                encodings[row] = compiled.encode(text, truncation=cut)
                ctx.mark_truncated([row])
            if not (length := len(encodings[row])):
                raise InvalidArgument(f"row {row} of {shown(name)} has no tokens; the model takes 1 to {limit}")
            if length > limit:
                paired = f" with its {shown(_PAIR)}" * isinstance(text, tuple)
                self._allow_cut(row, f"row {row} of {shown(name)} has {length} tokens{paired}", limit, ctx)
                encodings[row] = compiled.encode(text, truncation=tokenizers.Truncation(limit, direction=side))
        return encodings

    def _allow_cut(self, row: int, fault: str, limit: int, ctx: Context) -> None:
        """Raises TextTooLong unless somebody asked for cuts."""
        if not parameter(self._options, "truncate", ctx):
            raise TextTooLong(
                f"{fault}, but the limit is {limit}; shorten it, or ask for a cut with the parameter "
                '"truncate": true, or by serving the model with --truncate'
            )
        ctx.mark_truncated([row])

    def _to_tensors(self, encodings: Sequence[tokenizers.Encoding | Pair], lengths: Array) -> dict[str, Array]:
        if self._pad_id is None and not self._fixed_length and lengths.min() != lengths.max():
            raise Unbatch(
                f"the texts have from {lengths.min()} to {lengths.max()} tokens, and padding would change "
                "this model's answers; send one text per request"
            )
        mask = np.arange(self._fixed_length or lengths.max()) < lengths[:, np.newaxis]
        if self._tokenizer.padding_side == "left":
            mask = mask[:, ::-1]
        pad_id = self._tokenizer.pad_id if self._pad_id is None else self._pad_id
        ids, segments = np.full(mask.shape, pad_id), np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([row.ids for row in encodings])
        if "segments" in self._targets and self._tokenizer.gives_segments:
            segments[mask] = np.concatenate([row.type_ids for row in encodings])
        return token_tensors(self._targets, {"ids": ids, "segments": segments}, mask, self._first_position)
