"""A file's lines, and the rows that are made from them."""

import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NoReturn

from opserve_protos.errors import InvalidArgument

# What is left around rows that were copied from Markdown.
FENCE = re.compile(r"\s*```\w*\s*")


@dataclass(frozen=True)
class Row:
    # Raises InvalidArgument if the row is bad.
    feed: Callable[[], Any]
    # The line on which it starts, and the byte at which it ends.
    line: int = 0
    end: int = 0
    kept: dict[str, Any] = field(default_factory=dict)


def bad_row(fault: str, line: int, end: int) -> Row:
    def feed() -> NoReturn:
        raise InvalidArgument(fault)

    return Row(feed, line, end)


@dataclass(frozen=True)
class Line:
    number: int
    end: int
    text: str
    # Why `text` is not to be trusted.
    fault: str


class Lines:
    """Holds no more than `longest` characters of a line."""

    def __init__(self, file: BinaryIO, longest: int) -> None:
        self.longest = longest
        # 0 for a pipe.
        self.size = os.fstat(file.fileno()).st_size
        # With surrogates for bytes that are not UTF-8, so that only their own row fails.
        self._text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")

    def __iter__(self) -> Iterator[Line]:
        number = end = 0
        while text := self._text.readline(self.longest):
            number, end = number + 1, end + len(text.encode(errors="replace"))
            fault = "the row is not UTF-8 text; save the file as UTF-8" if re.search("[\udc80-\udcff]", text) else ""
            rest = text
            while not rest.endswith("\n") and (rest := self._text.readline(self.longest)):
                fault = f"the row is longer than the server's limit of {self.longest} bytes (max_body_size)"
                end += len(rest)
            yield Line(number, end, text, fault)
