"""Decides which of a model's versions to load and which to retire."""

from collections.abc import Callable, Collection, Mapping

from opserve_protos.metadata import State
from opserve_server.base.config.schema import VersionPolicy


def default_version(
    current: int | None, serving: Collection[int], stored: Collection[int], may_replace: Callable[[int], bool]
) -> int | None:
    """The version for requests that name none. While `current` is stored, only one that `may_replace` it does."""
    if current not in serving or current not in stored:
        return max([number for number in serving if number in stored] or serving, default=None)
    return max(number for number in serving if number == current or (number in stored and may_replace(number)))


def versions_to_keep(
    policy: VersionPolicy, stored: Collection[int], states: Mapping[int, State], default: int | None = None
) -> set[int]:
    """The versions that should be present: load those not in `states`, and retire the rest of `states`.

    A failed version stays, so that it shows in the status and is not loaded again and again.
    The `default` stays until another takes its place.
    """
    allowed = sorted(number for number in stored if not policy.listed or number in policy.listed)
    failed = {number for number in allowed if states.get(number) == "failed"}
    usable = [number for number in allowed if number not in failed]
    wanted = set(usable[-policy.latest :] if policy.latest else usable)
    if policy.latest and len(wanted) == policy.latest:
        failed = {number for number in failed if number > min(wanted)}
    # What serves now goes on serving until all that replaces it is ready.
    settled = wanted and all(states.get(number) == "ready" for number in wanted)
    serving = set() if settled or not allowed else {number for number, state in states.items() if state == "ready"}
    return wanted | failed | serving | {number for number in usable if number == default}
