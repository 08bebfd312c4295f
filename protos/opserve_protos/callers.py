"""What is known about the caller of a request: its team, its routing key and its trace.

Each process sets `CALLER` where a request enters it, and the rest of the way reads it there. No dialect handles it.
"""

from contextvars import ContextVar
from typing import NamedTuple

from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import shown

# As HTTP headers, and as gRPC metadata.
ROUTING_KEY, TRACEPARENT, TRACESTATE = "x-routing-key", "traceparent", "tracestate"
# Metadata by which a proxy says that its caller is a team, whose limits the server has to enforce.
FOR_A_TEAM = "opserve-for-a-team"
# For work that one model asks of another, if it cannot be told which team that serves. No team can have this name.
UNKNOWN_TEAM = "?"

# Well within what HTTP and gRPC allow for headers.
_MAX_CHARS, _MAX_ROUTING_KEY_CHARS = 4096, 256


class Caller(NamedTuple):
    team: str = ""
    # Of a team's key. It is empty for a caller whom no team's limits bind.
    key_hash: str = ""
    # Only a proxy keeps the key itself, to call its servers with.
    api_key: str = ""
    routing_key: str = ""
    # W3C's trace context, for the span that new spans belong under.
    traceparent: str = ""
    tracestate: str = ""

    def __repr__(self) -> str:
        return f"Caller(team={self.team!r})"

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For a gRPC call whose message has no fields for these."""
        pairs = (ROUTING_KEY, self.routing_key), (TRACEPARENT, self.traceparent), (TRACESTATE, self.tracestate)
        return tuple(pair for pair in pairs if pair[1])


ANONYMOUS = Caller()
CALLER = ContextVar("caller", default=ANONYMOUS)


def read_routing_key(value: object, name: str) -> str:
    """One rule for every transport, so that a key means the same on each. Raises InvalidArgument."""
    key = str(value) if type(value) is int else value
    if isinstance(key, str) and key.isascii() and key.isprintable() and len(key) <= _MAX_ROUTING_KEY_CHARS:
        return key.strip()
    raise InvalidArgument(
        f"{name} is {shown(value)}; expected at most {_MAX_ROUTING_KEY_CHARS} printable ASCII characters"
    )


def read_api_key(value: object) -> str:
    """The key as it is sent. Raises ValueError, whose text follows the setting's name."""
    if not isinstance(value, str):
        raise ValueError("is not text; put it in quotes")
    # One that comes from a file ends in a newline.
    if not (key := value.strip()):
        raise ValueError("is empty; give a key, or leave the setting out")
    if not (key.isascii() and key.isprintable() and len(key) <= _MAX_CHARS):
        raise ValueError(f"cannot go in a header; expected at most {_MAX_CHARS} printable ASCII characters")
    return key
