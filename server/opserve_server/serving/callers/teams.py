"""What the current caller may do, by the keys file as it is now. Nothing here is decided once for a whole stream."""

import asyncio
import math
import time
from collections.abc import Iterable
from typing import Any

from opserve_common.api_keys import Keyring, unknown_key
from opserve_protos.callers import CALLER, Caller
from opserve_protos.errors import PermissionDenied, RateLimited, ServingError
from opserve_protos.wording import counted, shown
from opserve_server.base.config.keys_file import Team
from opserve_server.base.config.schema import HttpSettings
from opserve_server.serving.callers.rate_limit import TokenBucket

# A caller with no key, at a method that is open to all.
STRANGER = Caller(key_hash="none")
# The team of such a caller, and of one whose key has been removed.
_NOBODY = Team("", (), ())


class Teams:
    def __init__(self, settings: HttpSettings) -> None:
        self.in_use = bool(settings.keys_file)
        # Whether the file's latest edit is in force.
        self.file_ok = True
        self.keyring = Keyring(settings.api_key, has_teams=self.in_use)
        self._by_hash: dict[str, Team] = {}
        self._buckets: dict[str, TokenBucket] = {}
        self._streams: dict[asyncio.Future[Any], str] = {}

    def replace(self, teams: Iterable[Team]) -> None:
        """A team whose limit is unchanged keeps what it has used of it."""
        limits = {team.name: (team.rate_limit, team.burst) for team in self._by_hash.values()}
        self._by_hash = {hashed: team for team in teams for hashed in team.keys}
        self.keyring.teams = {hashed: team.name for hashed, team in self._by_hash.items()}
        self._buckets = {
            team.name: self._buckets[team.name]
            if limits.get(team.name) == (team.rate_limit, team.burst)
            else TokenBucket(team.rate_limit, team.burst, time.monotonic())
            for team in self._by_hash.values()
            if team.rate_limit
        }
        for answer, hashed in self._streams.items():
            if hashed not in self._by_hash and not answer.done():
                answer.set_exception(unknown_key())

    def current(self) -> Team | None:
        """None for a caller who may do everything."""
        hashed = CALLER.get().key_hash
        return self._by_hash.get(hashed, _NOBODY) if hashed else None

    def current_name(self) -> str:
        return team.name if (team := self.current()) else CALLER.get().team

    def may_call(self, model: str) -> bool:
        return not (team := self.current()) or team.may_call(model)

    def key_refusal(self) -> ServingError | None:
        return unknown_key() if self.current() is _NOBODY else None

    def admin_refusal(self, method: str) -> ServingError | None:
        if (team := self.current()) and not team.admin:
            return PermissionDenied(f"{method} needs the key of a team with `admin: true`; {shown(team.name)} lacks it")
        return None

    def charge(self, team: Team, requests: int) -> ServingError | None:
        """Count them against the team's rate limit, or say why they may not run."""
        if team is _NOBODY:
            return unknown_key()
        if not (rate := team.rate_limit) or not (wait_s := self._buckets[team.name].take(requests, time.monotonic())):
            return None
        return RateLimited(
            f"team {shown(team.name)} is past its rate_limit of {counted(rate.requests, 'request')} in "
            f"{rate.period_s} s; try again in {math.ceil(wait_s)} s"
        )

    def refund(self, team: Team, requests: int) -> None:
        if bucket := self._buckets.get(team.name):
            bucket.give_back(requests)

    def end_with_key(self, answer: asyncio.Future[Any]) -> None:
        """Fail an answer that comes in parts, should the current caller's key be removed meanwhile."""
        self._streams[answer] = CALLER.get().key_hash
        answer.add_done_callback(self._streams.pop)
