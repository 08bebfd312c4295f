"""API keys, which HTTP and gRPC both carry as a Bearer token. No message here shows one."""

import hashlib

from opserve_protos.callers import ANONYMOUS, Caller
from opserve_protos.errors import Unauthenticated


def key_hash(key: str) -> str:
    """A quick hash will do, since a key is random and long, unlike a password."""
    return f"sha256:{hashlib.sha256(key.encode(errors='replace')).hexdigest()}"


def unknown_key() -> Unauthenticated:
    return Unauthenticated("the API key is not one that this server takes")


class Keyring:
    """Tells callers apart by their keys. It compares only hashes, so its time shows nothing about a key."""

    def __init__(self, api_key: str | None, *, has_teams: bool) -> None:
        self.locked = bool(api_key) or has_teams
        # The name of each hash's team.
        self.teams: dict[str, str] = {}
        self._shared_hash = api_key and key_hash(api_key)

    def identify(self, authorization: str) -> Caller | Unauthenticated:
        """Who sends this Authorization header, or why they are refused."""
        if not self.locked:
            return ANONYMOUS
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            return Unauthenticated('this server needs an API key; send it as the header "Authorization: Bearer KEY"')
        if team := self.teams.get(hashed := key_hash(key := token.strip())):
            return Caller(team, hashed, key) if key.isascii() and key.isprintable() else unknown_key()
        return ANONYMOUS if hashed == self._shared_hash else unknown_key()
