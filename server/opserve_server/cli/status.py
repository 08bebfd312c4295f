"""The `opserve status` command."""

from typing import Any

import click

from opserve_client import ModelStatus, NotFound, Unavailable
from opserve_protos.wording import shown, sized
from opserve_server.cli.remote import QUICK_CALL_S, Remote, remote_options

_HEADINGS = ("MODEL", "VERSION", "STATE", "DEVICE", "PRECISION", "MEMORY", "INPUTS")


@click.command()
@remote_options
@click.pass_context
def status(ctx: click.Context, /, **flags: Any) -> None:
    """Print a running server's models. Exits with 0 if it is ready, 1 if it is not, and 2 if it does not answer.

    \b
    Examples:
      opserve status
      opserve status --server models.example.com:9293 --tls
    """
    remote = Remote(**flags)
    with remote.client() as client:
        found = client.status(timeout_s=QUICK_CALL_S)
    rows = [_HEADINGS, *(_row(remote, model) for model in found.models)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    click.echo(f"{remote.server} is {'ready' if found.ready else 'not ready'}")
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for model in found.models:
        for text in filter(None, (model.error, model.note)):
            click.echo(f"model {shown(model.name)}{model.version and f' version {model.version}'}: {text}")
    ctx.exit(0 if found.ready else 1)


def _row(remote: Remote, model: ModelStatus) -> tuple[str, ...]:
    details: tuple[str, ...] = ("-",) * 4
    if model.state == "ready":
        with remote.client(model.name, model.version) as client:
            try:
                about = client.metadata(timeout_s=QUICK_CALL_S)
                details = (about.device, about.precision, sized(about.memory_bytes), ", ".join(about.inputs))
            except (NotFound, Unavailable):
                # It has retired or failed since the server listed it.
                pass
    cells = (model.name, model.version or "-", model.state, *details)
    return tuple(cell if cell.isprintable() else shown(cell) for cell in cells)
