"""The `text_reader` op: turns raw text into a model's token tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tokenizers

from opserve_protos import dtypes
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.validation import TEXT_INPUTS
from opserve_protos.wording import listed, shown
from opserve_server.config.parsing import parse
from opserve_server.config.schema import Count, TensorConfig
from opserve_server.faults import StartupError
from opserve_server.ops.base import Context, Op, RunRowsApart, Setup, Signature, Tensors
from opserve_server.runtime.files import tokenizer_in
from opserve_server.runtime.graph import read_graph
from opserve_server.runtime.signature import input_specs
from opserve_server.runtime.tables import position_limit
from opserve_server.text.roles import Role, input_roles
from opserve_server.text.sentence_transformers import read_recipe
from opserve_server.text.tokenizer import load_tokenizer

_PAIR = "text_pair"
_COUNTS = "prompt_tokens"
_USUAL_INPUTS = {
    name: TensorSpec(name, "int64", (-1, -1)) for name in ("input_ids", "attention_mask", "token_type_ids")
}
# For when neither the model nor its tokenizer states a limit.
_DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True, kw_only=True)
class _Options:
    tokenizer: str | None = None
    max_length: Count | None = None
    truncate: bool = True
    lowercase: bool | None = None
    # The model that the tokens are for, as an infer step names it.
    source: str | None = None
    inputs: dict[str, TensorConfig] = field(default_factory=dict)


class TextReader(Op):
    """Fills the model's inputs by their names, in its own types and shapes. Tokens pass through."""

    _built_in = True
    _reports = (TensorSpec(_COUNTS, "int64", (-1,), optional=True),)

    def __init__(self, setup: Setup) -> None:
        options = parse(_Options, setup.options, "")
        model = setup._files.model(options.source) if options.source else None
        graph = read_graph(model.onnx_file) if model else None
        specs = input_specs(graph, options.inputs) if graph else _USUAL_INPUTS
        roles = input_roles(specs)
        if not roles or any(len(specs[key].shape or (0, 0)) < 2 for key in roles):
            raise StartupError(
                f"cannot tell which of the model's inputs ({', '.join(map(str, specs.values()))}) takes rows "
                "of token ids; give it the alias input_ids"
            )
        self._targets: dict[Role, TensorSpec] = {role: _any_rows(specs[key]) for key, role in roles.items()}
        self._fixed_length = max((self._targets["ids"].shape or (-1, -1))[1], 0)

        folder = model.folder if model else setup.model_dir
        file = setup._files.tokenizer(options.tokenizer) if options.tokenizer else tokenizer_in(folder)
        if file is None:
            raise StartupError(f'there is no tokenizer.json or vocab.txt in {folder}; name one with "tokenizer"')
        self._tokenizer = load_tokenizer(file, options.lowercase)
        recipe = read_recipe(folder)
        self._lowercase = recipe.lowercase or options.lowercase
        self._truncate = options.truncate

        positions = self._targets["positions"].id_limit if "positions" in self._targets else None
        ids = next(key for key, role in roles.items() if role == "ids")
        checked = graph if options.inputs.get(ids, TensorConfig()).check_ids else None
        limits = (self._fixed_length, positions, position_limit(checked) if checked else None)
        limit = min(filter(None, limits), default=None)
        if limit and (options.max_length or 0) > limit:
            raise StartupError(f"max_length is {options.max_length}, but the model takes at most {limit} tokens")
        stated = options.max_length or recipe.max_length or self._tokenizer.max_length
        self._max_length = min(filter(None, (stated, limit)), default=_DEFAULT_MAX_LENGTH)
        self._special = special = len(self._tokenizer.compiled.encode(("", "")))
        if self._max_length <= special:
            raise StartupError(f"max_length is {self._max_length}, but the tokenizer adds {special} tokens itself")

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        tokens = list(self._targets.values())
        self._text_names = [name for name in TEXT_INPUTS if all(name != spec.name for spec in tokens)]
        # Tokens that an earlier text_reader made for another model are not the caller's.
        self._follows_tokens = any(spec.name in incoming for spec in tokens)
        texts = [TensorSpec(name, "string", (-1,), optional=True) for name in (*self._text_names, _PAIR)]
        return Signature([*texts, *(replace(spec, optional=True) for spec in tokens)], tokens)

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        texts = [name for name in self._text_names if name in inputs]
        tokens = [spec.name for spec in self._targets.values() if spec.name in inputs]
        if not texts:
            given = self._pass_through(inputs, tokens)
            return given | {_COUNTS: self._count(given)} if _COUNTS in ctx.fetch else given
        if len(texts) > 1 or (tokens and not self._follows_tokens):
            raise InvalidArgument(f"the request has {listed(texts + tokens)}; send text under one name, or tokens")
        truncate = ctx.parameters.get("truncate", self._truncate)
        if not isinstance(truncate, bool):
            raise InvalidArgument(f"parameters.truncate is {shown(truncate)}; expected true or false")
        columns = [inputs[name].tolist() for name in (texts[0], _PAIR) if name in inputs]
        if self._lowercase:
            columns = [[text.lower() for text in column] for column in columns]
        rows: list[Any] = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        encodings = self._encode(rows, truncate, self._limit(ctx.parameters.get("max_length")), texts[0])
        lengths = np.array([len(encoding) for encoding in encodings], np.int64)
        return self._to_tensors(encodings, lengths) | ({_COUNTS: lengths} if _COUNTS in ctx.fetch else {})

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

    def _encode(self, rows: list[Any], truncate: bool, limit: int, name: str) -> list[tokenizers.Encoding]:
        if not rows:
            raise InvalidArgument(f"input {shown(name)} has no rows; expected a text or a list of texts")
        truncation = tokenizers.Truncation(limit) if truncate else None
        encodings = self._tokenizer.compiled.encode_batch(rows, truncation=truncation)
        for row, encoding in enumerate(encodings):
            if not 0 < len(encoding) <= limit:
                raise InvalidArgument(
                    f"row {row} of {shown(name)} has {len(encoding)} tokens; the model takes 1 to "
                    f"{limit}{'' if truncate else ', and truncate is false'}"
                )
        return encodings

    def _to_tensors(self, encodings: list[tokenizers.Encoding], lengths: Array) -> dict[str, Array]:
        if "mask" not in self._targets and not self._fixed_length and lengths.min() != lengths.max():
            raise RunRowsApart(
                f"the texts have from {lengths.min()} to {lengths.max()} tokens, and padding would change "
                "the answers of a model with no attention mask; send one text per request"
            )
        steps = np.arange(self._fixed_length or lengths.max())
        mask = steps < lengths[:, np.newaxis]
        tensors = {}
        for role, spec in self._targets.items():
            array = np.full(mask.shape, self._tokenizer.pad_id if role == "ids" else 0, dtypes.TO_NUMPY[spec.dtype])
            if role in ("ids", "segments"):
                array[mask] = np.concatenate([row.ids if role == "ids" else row.type_ids for row in encodings])
            else:
                array[:] = mask if role == "mask" else steps * mask
            # Some models want [rows, length, 1].
            tensors[spec.name] = array.reshape(array.shape + (1,) * (len(spec.shape or ()) - 2))
        return tensors


def _any_rows(spec: TensorSpec) -> TensorSpec:
    return replace(spec, shape=(-1, *(spec.shape or (-1, -1))[1:]), batch_axis=True)
