"""The parameters that put a tensor in shared memory, in place of the request or the reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import shown

REGION, OFFSET, BYTE_SIZE = PLACEMENT_PARAMETERS = (
    "shared_memory_region",
    "shared_memory_offset",
    "shared_memory_byte_size",
)


@dataclass(frozen=True)
class Placement:
    # The tensor, as a message names it.
    owner: str
    region: str
    offset: int
    byte_size: int


def is_placed(parameters: Mapping[str, Any]) -> bool:
    return not parameters.keys().isdisjoint(PLACEMENT_PARAMETERS)


def placement_of(parameters: Mapping[str, Any], owner: str) -> Placement | None:
    """Raises InvalidArgument."""
    if not is_placed(parameters):
        return None
    if not isinstance(region := parameters.get(REGION), str) or BYTE_SIZE not in parameters:
        raise InvalidArgument(f"{owner} is in shared memory, so it needs a name in {REGION} and a {BYTE_SIZE}")
    return Placement(owner, region, whole_number(parameters, OFFSET, owner), whole_number(parameters, BYTE_SIZE, owner))


def whole_number(parameters: Mapping[str, Any], key: str, owner: str) -> int:
    value = parameters.get(key, 0)
    if type(value) is not int or value < 0:
        raise InvalidArgument(f"parameter {shown(key)} of {owner} is {shown(value)}; expected a whole number")
    return value
