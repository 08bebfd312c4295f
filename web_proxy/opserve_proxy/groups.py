"""Answers small POSTs that arrive together, and have the same path and headers, in one Flask context.

Flask routes the group and runs its hooks once, on what all its members share.
The view sees `g.members`, and returns a GroupReply.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from flask import Response

from opserve_protos.errors import ServingError
from opserve_proxy.dialect import Environ

_View = TypeVar("_View", bound=Callable[..., Any])

# A status, headers and a body, as ASGI takes them.
WholeReply: TypeAlias = tuple[int, list[tuple[bytes, bytes]], bytes]
# What a request must share with the rest of its group, and what the view gets of its body.
Reading: TypeAlias = tuple[Hashable, Any]

MAX_MEMBER_BYTES = 8 * 1024


class Member(NamedTuple):
    environ: Environ
    shared: Any
    content: Any
    request_id: str
    arrived_at: float


class GroupReply(Response):
    """Its status and headers are those of every member."""

    automatically_set_content_length = False
    # For each member: its body, the error that it gets instead, or None if it has to be answered alone.
    bodies: Sequence[bytes | ServingError | None]


def takes_groups(read: Callable[..., Reading | None]) -> Callable[[_View], _View]:
    """Marks a view that can answer a group. `read` gets a body and the view's arguments; None sends it alone."""

    def mark(view: _View) -> _View:
        vars(view)["takes_groups"] = read
        return view

    return mark
