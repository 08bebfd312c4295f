"""The `opserve canary`, `opserve promote` and `opserve rollback` commands."""

from typing import Any

import click

from opserve_protos.v1.inference_pb2 import RolloutRequest
from opserve_server.cli.remote import Remote, remote_options
from opserve_server.cli.status import print_models

_PERCENT = click.FloatRange(0, 100)


@click.command()
@click.argument("model")
@click.argument("version", default="")
@click.option("--percent", type=_PERCENT, help="The share of requests that it answers.")
@click.option("--shadow-percent", type=_PERCENT, help="The share of the others that it gets a copy of.")
@remote_options
def canary(model: str, version: str, percent: float | None, shadow_percent: float | None, **flags: Any) -> None:
    """Try a version beside the stable one, or change the shares of the canary that there is.

    \b
    Examples:
      opserve canary house 2 --shadow-percent 100
      opserve canary house --percent 25
    """
    _send(flags, action="CANARY", model=model, version=version, canary_percent=percent, shadow_percent=shadow_percent)


@click.command()
@click.argument("model")
@click.argument("version", default="")
@click.option("--force", is_flag=True, help="Promote it even if the present callers could not call it.")
@remote_options
def promote(model: str, version: str, force: bool, **flags: Any) -> None:
    """Make the canary, or another version, the stable one.

    \b
    Examples:
      opserve promote house
      opserve promote house 3
    """
    _send(flags, action="PROMOTE", model=model, version=version, force=force)


@click.command()
@click.argument("model")
@remote_options
def rollback(model: str, **flags: Any) -> None:
    """Withdraw the canary. If there is none, return to the version that was stable before.

    \b
    Example:
      opserve rollback house
    """
    _send(flags, action="ROLLBACK", model=model)


def _send(flags: dict[str, Any], **command: Any) -> None:
    remote = Remote(**flags)
    with remote.client() as client:
        print_models(remote, client._change_rollout(RolloutRequest(**command)).models)
