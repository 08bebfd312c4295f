"""What the commands that call a running server share: their flags for reaching it, and their exit codes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from opserve_client import Client, ServingError, Tls, Unauthenticated
from opserve_protos.certificates import read_tls

_Command = TypeVar("_Command", bound=Callable[..., Any])
# For calls that run no model, and so should answer at once.
QUICK_CALL_S = 10.0

_FLAGS: dict[str, dict[str, Any]] = {
    "server": {
        "metavar": "HOST:PORT",
        "default": "127.0.0.1:9293",
        "show_default": True,
        "help": "The server's gRPC address.",
    },
    "api-key": {"metavar": "KEY", "help": "The server's key, if it has one."},
    "tls": {"is_flag": True, "help": "Call it over TLS. The next three flags imply it."},
    "server-ca": {"metavar": "FILE", "help": "The CA that signed its certificate."},
    "client-cert": {"metavar": "FILE", "help": "The client certificate to show it."},
    "client-key": {"metavar": "FILE", "help": "That certificate's private key."},
}


class CannotRun(click.ClickException):
    """Exit code 1 is kept for a command that ran, and has bad news."""

    exit_code = 2


@dataclass(frozen=True)
class Remote:
    server: str
    api_key: str | None
    tls: bool
    server_ca: str | None
    client_cert: str | None
    client_key: str | None

    @contextlib.contextmanager
    def client(self, model: str | None = None, version: str | None = None) -> Iterator[Client]:
        """A ServingError that leaves the block ends the command."""
        if self.server.startswith(("http://", "https://")):
            raise CannotRun("--server is a URL; expected the server's gRPC address, such as 127.0.0.1:9293")
        try:
            client = Client([self.server], model, version=version, api_key=self.api_key, tls=self._tls())
        except ValueError as fault:
            raise CannotRun(str(fault)) from None
        try:
            with client:
                yield client
        except Unauthenticated:
            cause = "refused the API key" if self.api_key else "needs an API key"
            raise CannotRun(f"{self.server} {cause}; give its key with --api-key or OPSERVE_API_KEY") from None
        except ServingError as error:
            raise CannotRun(error.message) from None

    def _tls(self) -> Tls | None:
        # The client reads the files too, but its messages would not name our flags.
        read_tls(self.server_ca, self.client_cert, self.client_key, "--server-ca", "--client-cert", "--client-key")
        files = Tls(self.server_ca, self.client_cert, self.client_key)
        return files if self.tls or files != Tls() else None


def remote_options(command: _Command) -> _Command:
    """The command gets the fields of `Remote`."""
    for flag, settings in reversed(_FLAGS.items()):
        variable = f"OPSERVE_{flag.upper().replace('-', '_')}"
        command = click.option(f"--{flag}", envvar=variable, show_envvar=True, **settings)(command)
    return command
