"""Holds an output to a JSON schema, or to calls of tools. llguidance says which tokens may come next."""

import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import counted, listed, shown
from opserve_server.generation.settings import Plan, Tool
from opserve_server.generation.tool_calls import TAGGED, CallReader, CallSyntax
from opserve_server.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A model that may write any amount of white space sometimes writes nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Otherwise llguidance would tokenize fixed text itself, and many tokenizers put a space before a text.
_PREAMBLE = '%llguidance {"no_forcing": true}\nTEXT: /(?s:.*)/'
_NO_ARGUMENTS = {"additionalProperties": False}
# The keywords behind those of llguidance's complaints that name none.
_KEYWORDS = {"regex parse error": "pattern", "Pointer '": "$ref", "Resource '": "$ref"}
# Where it points into the grammar, and its advice on options that callers do not have.
_NOISE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| .*|\. Enable '.*|\^+", re.DOTALL)
_MAX_COMPLAINT_CHARS = 300
# llguidance reads the numbers of these keywords as doubles.
_OF_VALUES = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MAX_EXACT = 2**53
_HOLD_VALUES = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions")


class Vocabulary:
    """A model's tokens as a grammar sees them. `decode` gives exactly the text that the grammar accepted."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Sequence[int], syntax: CallSyntax) -> None:
        self._tokenizer, self._size, self.ends, self.syntax = tokenizer, size, list(ends), syntax
        # SentencePiece's first word comes with a space, which is no part of the text.
        self.lead = "" if tokenizer.byte_level else " "

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._spellings[id] for id in ids).decode(errors="replace").removeprefix(self.lead)

    @functools.cached_property
    def _spellings(self) -> list[bytes]:
        """Empty for the special tokens, except those that calls are written with."""
        marks, added = self.syntax.write([("", "")] * 2), self._tokenizer.compiled.added_tokens
        silent = {*self.ends, *(id for id, token in added.items() if token.special and token.content not in marks)}
        return [b"" if id in silent else self._tokenizer.bytes_of(id) for id in range(self._size)]

    @functools.cached_property
    def compiled(self) -> "LLTokenizer":
        """Made for the first request that needs it. Raises InvalidArgument."""
        try:
            import llguidance
        except ImportError:
            raise InvalidArgument(
                "json_schema and tools need the structured extra; in opserve's folder, run: pip install '.[structured]'"
            ) from None
        if missing := {bytes([code]) for code in range(32, 127)}.difference(self._spellings):
            raise InvalidArgument(
                "json_schema and tools are refused: this model cannot write JSON, since it has no token for "
                + listed(sorted(map(bytes.decode, missing)))
            )
        tokens = _Tokens(self._spellings, self.ends[0])
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens), slices=llguidance.LLTokenizer.json_slices())


@dataclass
class _Tokens:
    """What llguidance's TokenizerWrapper reads."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None


class Grammar:
    """What a request's plan allows. Compile it on the request's thread, since a large one is slow to compile.

    Raises InvalidArgument.
    """

    def __init__(self, plan: Plan, vocabulary: Vocabulary) -> None:
        self.vocabulary, self._plan, self._syntax = vocabulary, plan, vocabulary.syntax
        self._tools = plan.callable_tools
        self._required = plan.tool_choice == "required"
        self._after_text = bool(self._syntax.tag) and plan.json_schema is None and not self._required
        if self._tools and plan.json_schema is not None and not (self._required or self._syntax.tag):
            raise InvalidArgument(
                'json_schema with tool_choice "auto" is refused: this model writes its calls as bare JSON, which '
                'could not be told from an answer; set tool_choice to "required" or "none"'
            )
        # Each by its name in messages.
        schemas = {f"the parameters of the tool {shown(tool.name)}": _arguments(tool) for tool in self._tools}
        schemas |= {} if plan.json_schema is None else {"json_schema": plan.json_schema}
        rules = {place: _json_rule(schema, place) for place, schema in schemas.items()}
        self._matcher = self._compile("\n".join(self._rules(list(rules.values()))))
        if self._matcher.is_error():
            faults = ((place, self._compile(f"start: {rule}").get_error()) for place, rule in rules.items())
            place, fault = next((found for found in faults if found[1]), ("tools", self._matcher.get_error()))
            raise _unenforceable(place, _complaint(fault))

    def guide(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self.vocabulary.ends)

    def call_reader(self) -> CallReader | None:
        names = [tool.name for tool in self._tools]
        return CallReader(self._syntax, names, after_text=self._after_text) if names else None

    def _compile(self, rules: str) -> "LLMatcher":
        tokens = self.vocabulary.compiled
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(tokens, f"{_PREAMBLE}\n{rules}", log_level=0, limits=limits)

    def _rules(self, schemas: list[str]) -> Iterator[str]:
        """In llguidance's dialect of Lark. `schemas` has a rule for each tool, and then any for the answer."""
        syntax, lead = self._syntax, '" "?' if self.vocabulary.lead else ""
        yield from (f"json{number}: {schema}" for number, schema in enumerate(schemas))
        answer, opening = f"{lead} json{len(self._tools)}", f"{lead} {_literal(syntax.opening)}"
        if not self._tools:
            yield f"start: {answer}"
            return
        calls = (f"{_literal(tool.name + syntax.middle)} json{number}" for number, tool in enumerate(self._tools))
        # A model that never learnt the syntax cannot tell how to stop calling, and would go on to the limit.
        parallel = syntax is not TAGGED if self._plan.parallel_tool_calls is None else self._plan.parallel_tool_calls
        more = f"({_literal(syntax.separator)} call)*" if syntax.separator and parallel else ""
        yield f"call: {' | '.join(calls)}"
        yield f"calls: call {more} {_literal(syntax.closing)}"
        if self._required:
            yield f"start: {opening} calls"
        elif self._plan.json_schema is not None:
            yield f"start: {answer} | {opening} calls"
        elif self._after_text:
            yield f"tagged[lazy]: TEXT {_literal(syntax.tag)}"
            yield f"start: TEXT | tagged {_literal(syntax.opening.removeprefix(syntax.tag))} calls"
        else:
            yield f"OPENING: {opening}\nANSWER: TEXT & ~(OPENING TEXT)\nstart: ANSWER | OPENING calls"


class Guide:
    """One row's place in a grammar. It steps back when it is asked about another beam."""

    def __init__(self, matcher: "LLMatcher", ends: list[int]) -> None:
        self._matcher, self._ends = matcher, ends
        self._output: list[int] = []

    def mask(self, scores: Array, output: list[int]) -> None:
        """Rules out the tokens that cannot follow `output`. Raises InvalidArgument."""
        matcher, shared = self._matcher, len(self._output)
        while output[:shared] != self._output:
            shared -= 1
            self._output.pop()
            matcher.rollback(1)
        matcher.consume_tokens(output[shared:])
        self._output = output.copy()
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[: len(scores)]
        # A matcher that is stuck allows the end, which would pass off half an answer as a whole one.
        allowed[self._ends] = matcher.is_accepting()
        if matcher.is_error() or not allowed.any():
            fault = "" if "NoExtension" in matcher.get_error() else _complaint(matcher.get_error())
            fault = fault or "no token can continue the text"
            raise _unenforceable(f"the schema after {counted(len(output), 'token')}", fault)
        np.putmask(scores, allowed == 0, -math.inf)


def _arguments(tool: Tool) -> dict[str, Any]:
    schema = {"type": "object", **(tool.parameters or _NO_ARGUMENTS)}
    if schema["type"] != "object":
        raise InvalidArgument(
            f'the parameters of the tool {shown(tool.name)} have the "type" {shown(schema["type"])}; expected "object"'
        )
    # A function would not know what to do with arguments that it does not list.
    closed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "additionalProperties"}
    return schema | _NO_ARGUMENTS if closed else schema


def _json_rule(schema: dict[str, Any], place: str) -> str:
    """Refuses what llguidance would accept, and then not enforce."""
    if "x-guidance" in schema:
        raise _unenforceable(place, 'the keyword "x-guidance" is not supported')
    for keyword, number in _numbers(schema):
        # A grammar cannot keep a key from coming twice, and a parser would count the two as one.
        if keyword == "minProperties" and number > 1:
            raise _unenforceable(place, 'the keyword "minProperties" is supported only up to 1')
        if keyword in _OF_VALUES and abs(number) > _MAX_EXACT:
            raise _unenforceable(place, f'"{keyword}" has {shown(number)}, but numbers are exact only up to 2^53')
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def _numbers(value: object, keyword: str = "") -> Iterator[tuple[str, float]]:
    """Each number in a schema, with the keyword that holds it."""
    if isinstance(value, int | float):
        yield keyword, value
    elif isinstance(value, list):
        for item in value:
            yield from _numbers(item, keyword)
    elif isinstance(value, dict):
        for key, item in value.items():
            # Inside a value, and among the names of schemas, a key is not a keyword.
            yield from _numbers(item, keyword if keyword in _HOLD_VALUES else "" if keyword in _HOLD_NAMES else key)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _complaint(error: str) -> str:
    text = " ".join(_NOISE.sub("", error).split())[:_MAX_COMPLAINT_CHARS]
    text = re.sub(r"Unimplemented keys: \[(.*?)\]", r"opserve does not support the keyword \1", text)
    return next((f'in "{keyword}", {text}' for start, keyword in _KEYWORDS.items() if text.startswith(start)), text)


def _unenforceable(place: str, why: str) -> InvalidArgument:
    return InvalidArgument(f"{place} cannot be enforced: {why}. Change that part of the schema, or remove it")
