"""How a model writes its calls of tools, and how to read them back."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from opserve_protos.errors import ServingError
from opserve_server.generation.settings import Tool

Message: TypeAlias = dict[str, Any]
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class CallSyntax:
    """Calls are: opening, name, middle, arguments in JSON; then the same after each separator; and then closing."""

    opening: str
    middle: str
    # None if an answer has room for only one call.
    separator: str | None
    closing: str

    @classmethod
    def learn(cls, write: Callable[[list[Message], list[Message]], str]) -> Self | None:
        """Sees what a chat template makes of sample calls. None if it shows no tools, or no calls in this form.

        `write` renders finished messages, with tools.
        """
        tools = [described(Tool(name=name, description="~purpose~")) for name in ("name_0", "name_1")]
        # Mistral's templates insist on an id of nine characters.
        calls = [
            {"id": "000000000", "type": "function", "function": {"name": f"name_{n}", "arguments": {"key": n}}}
            for n in range(2)
        ]

        def answer(**message: Any) -> str:
            try:
                return write([{"role": "user", "content": "a"}, {"role": "assistant", **message}], tools)
            except ServingError:
                return ""

        before, _, after = answer(content="~answer~").partition("~answer~")
        start, end = re.escape(before.rstrip()) + r"\s*(.+?)name_0(.+?)", r"(.*?)\s*" + re.escape(after.lstrip())
        first, second = (rf'\{{\s*"key":\s*{n}\s*\}}' for n in range(2))
        one, two = (
            re.fullmatch(start + arguments + end, answer(content="", tool_calls=calls[:count]), re.DOTALL)
            for count, arguments in ((1, first), (2, rf"{first}(.+?)name_1\2{second}"))
        )
        return cls(one[1], one[2], two[3] if two else None, one[3]) if one and "~purpose~" in before else None

    @property
    def tag(self) -> str:
        """What sets calls apart from text. Without one, an answer is either text or calls."""
        return found[0] if (found := _TAG.match(self.opening)) else ""

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        return self.opening + (self.separator or "").join(map(self.middle.join, calls)) + self.closing


# For a template that knows no tools. Of all the forms, the most models have met this one.
TAGGED = CallSyntax(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)


def described(tool: Tool) -> Message:
    """As transformers gives it to a template."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def as_plain_chat(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Puts tools, calls and results into the text of messages, for a template that would leave them out."""
    plain: list[Message] = []
    for last, message in zip([{}, *messages], messages, strict=False):
        text = message["content"]
        if message["role"] == "tool":
            text = f"<tool_response>\n{text}\n</tool_response>"
            # Many templates want the roles to alternate.
            earlier = plain.pop()["content"] + "\n" if last.get("role") == "tool" else ""
            plain.append({"role": "user", "content": earlier + text})
            continue
        if calls := [call["function"] for call in message.get("tool_calls", ())]:
            text += TAGGED.write([(call["name"], _json(call["arguments"])) for call in calls])
        plain.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": text})
    if tools:
        # Not every template has a system role.
        listing = "\n".join(_json(described(tool)["function"]) for tool in tools)
        plain[0]["content"] = (
            f"You can call these functions:\n{listing}\n\nTo call one, write:\n"
            f"{TAGGED.write([('NAME', '{...}')])}\n\n{plain[0]['content']}"
        )
    return plain


class CallReader:
    """Takes the calls out of an output as it comes. A grammar has seen to it that they follow the syntax.

    Calls begin at the syntax's tag if they may come `after_text`, and otherwise only at the output's start.
    """

    def __init__(self, syntax: CallSyntax, names: Sequence[str], *, after_text: bool) -> None:
        self._after_text, self._start = after_text, syntax.tag if after_text else syntax.opening
        lead = "|".join(map(re.escape, filter(None, (syntax.opening, syntax.separator))))
        self._head = re.compile(f"(?:{lead})({'|'.join(map(re.escape, names))}){re.escape(syntax.middle)}")
        self.count = 0
        self._unread, self._news = "", list[dict[str, Any]]()
        self._may_call, self._calling = True, False
        # Where it is in a call's arguments.
        self._depth, self._in_string, self._escaped, self._in_arguments = 0, False, False, False

    def sift(self, new: str, *, last: bool) -> str:
        """Gives the text that is certain to be no part of a call."""
        self._unread += new
        text = "" if self._calling else self._cut(self._text_length(last=last))
        while self._calling and self._unread:
            if self._in_arguments:
                if not self._news:
                    self._news.append({"index": self.count - 1, "arguments": ""})
                self._news[-1]["arguments"] += self._cut(self._arguments_length())
            elif head := self._head.match(self._unread):
                self._news.append({"index": self.count, "name": head[1], "arguments": ""})
                self._cut(head.end())
                self.count, self._in_arguments = self.count + 1, True
            else:
                break
        return text

    def take(self) -> list[dict[str, Any]]:
        """What is new. An entry with no name continues the arguments of the call at its index."""
        news, self._news = self._news, []
        return news

    def _cut(self, length: int) -> str:
        text, self._unread = self._unread[:length], self._unread[length:]
        return text

    def _text_length(self, *, last: bool) -> int:
        for place in range(len(self._unread) if self._after_text else self._may_call):
            self._calling = self._unread.startswith(self._start, place)
            if self._calling or (not last and self._start.startswith(self._unread[place:])):
                return place
        self._may_call = False
        return len(self._unread)

    def _arguments_length(self) -> int:
        for length, letter in enumerate(self._unread, 1):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = letter == "\\", letter != '"'
            else:
                self._in_string = letter == '"'
                self._depth += (letter == "{") - (letter == "}")
                if not self._depth:
                    self._in_arguments = False
                    return length
        return len(self._unread)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
