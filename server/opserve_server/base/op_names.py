"""Tells whose op a step names, without importing any."""

from importlib.metadata import EntryPoints, entry_points


def op_entry_points() -> EntryPoints:
    return entry_points(group="opserve.ops")


def is_users(name: str) -> bool:
    """Whether its module lies beside a configuration, where another model may have one of the same name."""
    return ":" in name and not name.startswith("opserve_server.")


def is_ours(name: str) -> bool:
    return not is_users(name) and name not in op_entry_points().names
