"""The API key, which HTTP and gRPC both carry as a Bearer token. No message here shows it."""

import hashlib
import hmac

from opserve_protos.errors import Unauthenticated


class KeyCheck:
    def __init__(self, key: str) -> None:
        self._digest = _digest(key)

    def refusal(self, authorization: str) -> Unauthenticated | None:
        """Why a caller who sends this Authorization header is refused, if it is."""
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            return Unauthenticated('this server needs an API key; send it as the header "Authorization: Bearer KEY"')
        # Digests have one length, so the time shows neither the key's characters nor their count.
        if not hmac.compare_digest(_digest(token.strip()), self._digest):
            return Unauthenticated("the API key is not the one that this server takes")
        return None


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
