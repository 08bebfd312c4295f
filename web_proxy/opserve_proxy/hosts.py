"""Which Host headers the proxy answers.

A web page can point its own name at our address (DNS rebinding), and the browser then takes us for that page's
server. The browser still sends the page's name as Host, and no page can choose an address or `localhost` as its name.
"""

import re
from collections.abc import Collection

from opserve_protos.errors import PermissionDenied
from opserve_protos.wording import shown

FIXED_HOST = re.compile(r"(localhost\.?|[\d.]+|\[.*\])(:\d*)?", re.IGNORECASE)


class Hosts:
    def __init__(self, allowed: Collection[str]) -> None:
        """Each of `allowed` is a name, `*.SUFFIX` or `*`, in lower case."""
        self._names = frozenset(allowed)
        self._suffixes = tuple(name[1:] for name in allowed if name.startswith("*"))

    def refusal(self, host: str | None) -> PermissionDenied | None:
        # A browser always sends the header. Some load balancers' health checks do not.
        if not host or FIXED_HOST.fullmatch(host):
            return None
        name = host.lower().partition(":")[0].removesuffix(".")
        if name in self._names or name.endswith(self._suffixes):
            return None
        return PermissionDenied(
            f"the request's Host is {shown(name)}, which is not a name that this server was given; call it by its "
            "IP address, or list the name with --allowed-host"
        )
