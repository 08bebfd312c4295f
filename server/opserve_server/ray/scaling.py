"""How many replicas there should be, and what each takes. Nothing here imports Ray."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from opserve_protos.wording import shown
from opserve_server.base.config.schema import Config
from opserve_server.base.errors import StartupError
from opserve_server.ray.protocol import Plan

DEMAND = "opserve_demand"
# The rest is for bursts, and for the time that a new replica takes to load.
_TARGET_USE = 0.7


def plan_for(config: Config) -> Plan:
    """Raises StartupError."""
    settings, models = config.server, [config.shared, *config.models]
    address, count = (settings.ray or "").strip(), settings.replicas or "1"
    if not re.fullmatch(r"local|auto|(\[[\w:]+\]|[\w.-]+):\d{1,5}", address):
        raise StartupError(
            f"--ray is {shown(address)}; expected local, auto, or the HOST:PORT that `ray start --head` printed, "
            "such as 10.0.0.1:6379"
        )
    found = re.fullmatch(r"\s*(\d{1,6})\s*(?::\s*(\d{1,6})\s*)?", count)
    if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
        raise StartupError(f"--replicas is {shown(count)}; expected a number from 1, or a rising range such as 2:8")
    gpus = (
        int(model.device.partition(":")[2] or 0) + model.tensor_parallel_size
        for model in models
        if model.device.startswith("gpu")
    )
    return Plan(
        address=address,
        fewest=int(found[1]),
        most=int(found[2] or found[1]),
        cpus=settings.thread or max(model.tensor_parallel_size for model in models),
        gpus=max(gpus, default=0),
        gpu_if_any=any(model.device == "auto" for model in models),
        log_format=settings.log_format,
        log_level=settings.log_level,
        formats=config.formats,
    )


def room_for(needs: Mapping[str, float], nodes: Iterable[Mapping[str, float]]) -> int:
    """How many replicas fit, given each node's resources."""
    return sum(min(int(node.get(name, 0) // amount) for name, amount in needs.items() if amount) for node in nodes)


def follow_demand(context: Any) -> tuple[int, dict[str, Any]]:
    """Ray Serve's controller calls this, and applies the bounds and the delays."""
    reports = (context.aggregated_metrics or {}).get(DEMAND)
    if not reports:
        return context.target_num_replicas, {}
    return max(math.ceil(max(reports.values()) / _TARGET_USE), 1), {}
