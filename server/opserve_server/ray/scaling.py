"""How many replicas fit, and how many there should be. Nothing here imports Ray."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

DEMAND = "opserve_demand"
# The rest is for bursts, and for the time that a new replica takes to load.
_TARGET_USE = 0.7


def room_for(needs: Mapping[str, float], nodes: Iterable[Mapping[str, float]]) -> int:
    """How many replicas fit, given each node's resources."""
    return sum(min(int(node.get(name, 0) // amount) for name, amount in needs.items() if amount) for node in nodes)


def follow_demand(context: Any) -> tuple[int, dict[str, Any]]:
    """Ray Serve's controller calls this, and applies the bounds and the delays."""
    reports = (context.aggregated_metrics or {}).get(DEMAND)
    if not reports:
        return context.target_num_replicas, {}
    return max(math.ceil(max(reports.values()) / _TARGET_USE), 1), {}
