"""Renders a conversation with the model's chat template. A template is a stranger's code, so it runs in a sandbox."""

import contextlib
import datetime
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
import jinja2.meta
import msgspec
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from opserve_protos.errors import Internal, InvalidArgument, ServingError
from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError, describe
from opserve_server.generation.control_tokens import ControlTokens
from opserve_server.generation.settings import Tool
from opserve_server.generation.tool_calls import TAGGED, CallSyntax, Message, as_plain_chat, described
from opserve_server.tokenization.tokenizer import Tokenizer
from opserve_server.tokenization.tokenizer_config import read_tokenizer_config, token_text

# transformers' own tag, which marks the assistant's words for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# Any other class has tokens of its own, which apply where the files name none.
_PLAIN_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_SAMPLE_CHATS, _SAMPLE_CHARS = (("system", "user"), ("user", "assistant", "user")), 2**16
_MARK, _MARK_CHARS = re.compile(r"~(\d+)~"), 32


class ChatTemplate:
    def __init__(self, source: str, settings: dict[str, Any], tokenizer: Tokenizer) -> None:
        """`settings` are the tokenizer's."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
        source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        tree = environment.parse(source)
        unnamed = ({"bos_token", "eos_token"} & jinja2.meta.find_undeclared_variables(tree)) - settings.keys()
        if unnamed and settings.get("tokenizer_class") not in _PLAIN_CLASSES:
            raise StartupError(
                f"the chat template uses {min(unnamed)}, which tokenizer_config.json leaves to the default of "
                f"{settings['tokenizer_class']}; state it in that file"
            )
        self._template = environment.from_string(source, _special_tokens(settings) | names)
        literals = [node.data for node in tree.find_all(jinja2.nodes.TemplateData)]
        literals += [str(node.value) for node in tree.find_all(jinja2.nodes.Const)]
        # A template may also put a token together, as in '<|' + role + '|>'.
        for roles in _SAMPLE_CHATS:
            with contextlib.suppress(ServingError):
                literals.append(self._write([{"role": role, "content": "a"} for role in roles], [], "", _SAMPLE_CHARS))
        own = CallSyntax.learn(lambda messages, tools: self._write(messages, tools, "", _SAMPLE_CHARS, goes_on=False))
        self._knows_tools, self.call_syntax = own is not None, own or TAGGED
        self.control_tokens = ControlTokens(tokenizer, "\0".join(literals), settings.get("chat_control_tokens"))

    @classmethod
    def find(cls, folder: Path, tokenizer: Tokenizer) -> Self | None:
        """Raises StartupError."""
        file = folder / "tokenizer_config.json"
        settings = read_tokenizer_config(folder).fields
        source = settings.get("chat_template")
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next(named, {}).get("template")
        try:
            if (folder / "chat_template.jinja").is_file():
                file = folder / "chat_template.jinja"
                source = file.read_text("utf-8-sig")
            if source and not isinstance(source, str):
                raise StartupError(f"the chat_template in {file} is {shown(source)}; expected a text")
            return cls(source, settings, tokenizer) if source else None
        except jinja2.TemplateSyntaxError as fault:
            raise StartupError(
                f"cannot read the chat template in {file}, at its line {fault.lineno}: {fault}"
            ) from None
        # Python's own compiler refuses a `break` outside a loop, and nesting that is too deep.
        except (UnicodeDecodeError, SyntaxError, RecursionError) as fault:
            raise StartupError(f"cannot read the chat template in {file}: {fault}") from None

    def render(self, conversation: str, place: str, most_chars: int, tools: Sequence[Tool] = ()) -> str:
        """`conversation` is JSON, and `place` names it in messages. The text breaks off once it passes `most_chars`.

        Only `control_tokens.encode` can read it, since the tokens that the messages spell are hidden.
        """
        try:
            messages = _messages(conversation, place)
            if not self._knows_tools and (tools or any("tool_calls" in message for message in messages)):
                messages, tools = as_plain_chat(messages, tools), ()
            messages = list(map(self.control_tokens.hide, messages))
            offered = [self.control_tokens.hide(described(tool)) for tool in tools]
        except RecursionError:
            raise InvalidArgument(f"{place} is nested too deep") from None
        if len(text := self._write(messages, offered, place, most_chars)) <= most_chars:
            self._check_none_is_left_out(messages, place, most_chars)
        return text

    def _check_none_is_left_out(self, messages: list[dict[str, Any]], place: str, most_chars: int) -> None:
        """Many templates skip a role that they do not know. Others edit a text, so a mark stands in for each."""
        marked = [message | {"content": f"~{number}~"} for number, message in enumerate(messages)]
        written = set(_MARK.findall(self._write(marked, [], place, most_chars + _MARK_CHARS * len(marked))))
        for number, message in enumerate(messages):
            if str(number) not in written and message["content"].strip():
                raise InvalidArgument(
                    f"the model's chat template would leave out message {number} of {place}, whose role is "
                    f"{shown(message['role'])}; move its text into a message from the user"
                )

    def _write(
        self, messages: list[Message], tools: list[Message], place: str, most_chars: int, *, goes_on: bool = True
    ) -> str:
        text = io.StringIO()
        try:
            for piece in self._template.generate(
                messages=messages, add_generation_prompt=goes_on, tools=tools or None, documents=None
            ):
                text.write(piece)
                if text.tell() > most_chars:
                    break
        except SecurityError as fault:
            raise Internal(f"the model's chat template does what the sandbox forbids: {fault}") from None
        except (jinja2.TemplateError, TypeError, ValueError) as fault:
            reason = fault.message if isinstance(fault, jinja2.TemplateError) else describe(fault)
            raise InvalidArgument(f"the model's chat template refuses {place}: {reason}") from None
        except (ArithmeticError, AttributeError, LookupError, RecursionError) as fault:
            raise Internal(f"the model's chat template fails on {place}: {describe(fault)}") from None
        return text.getvalue()


def _messages(conversation: str, place: str) -> list[dict[str, Any]]:
    expected = 'expected a JSON array such as [{"role": "user", "content": "Hello"}]'
    try:
        messages = msgspec.json.decode(conversation, type=list[dict[str, Any]])
    except (msgspec.DecodeError, RecursionError) as fault:
        raise InvalidArgument(f"{place} is not a conversation ({fault}); {expected}") from None
    if not messages:
        raise InvalidArgument(f"{place} has no message; {expected}")
    for number, message in enumerate(messages):
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _calls(calls, f"in {place}, the tool_calls of message {number}")
            message["content"] = message.get("content") or ""
        for key in ("role", "content"):
            if not isinstance(value := message.get(key), str):
                raise InvalidArgument(f"in {place}, the {key} of message {number} is {shown(value)}; expected a string")
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def _calls(calls: Any, place: str) -> list[dict[str, Any]]:
    """Templates want each call's arguments as an object, and a reply gives them as text."""
    try:
        for function in (call["function"] for call in calls):
            msgspec.convert(function["name"], str)
            if not isinstance(function["arguments"], dict):
                function["arguments"] = msgspec.json.decode(function["arguments"] or "{}", type=dict)
    except (msgspec.DecodeError, LookupError, TypeError) as fault:
        raise InvalidArgument(
            f"{place} cannot be read ({describe(fault)}); expected a list such as "
            '[{"function": {"name": "add", "arguments": {"a": 1}}}], whose arguments may also be JSON as text'
        ) from None
    return list(calls)


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    extra = [settings.get(key) for key in ("extra_special_tokens", "model_specific_special_tokens")]
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= {key: value for tokens in extra if isinstance(tokens, dict) for key, value in tokens.items()}
    return {key: text for key, value in named.items() if (text := token_text(value)) is not None}


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
