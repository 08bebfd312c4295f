"""The `opserve status` command."""

from collections.abc import Sequence
from typing import Any

import click

from opserve_client import ModelStatus, NotFound, Unavailable
from opserve_protos.metadata import CanaryReport
from opserve_protos.wording import counted, shown, sized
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
    click.echo(f"{remote.server} is {'ready' if found.ready else 'not ready'}")
    print_models(remote, found.models)
    ctx.exit(0 if found.ready else 1)


def print_models(remote: Remote, models: Sequence[ModelStatus]) -> None:
    _print_table([_HEADINGS, *(_row(remote, model) for model in models)])
    for model in models:
        title = f"model {shown(model.name)}{model.version and f' version {model.version}'}"
        for text in filter(None, (model.error, model.note)):
            click.echo(f"{title}: {text}")
        if model.canary:
            _print_comparison(title, model.canary)


def _print_comparison(title: str, report: CanaryReport) -> None:
    click.echo(f"{title} answers {report.canary_percent:g}% and shadows {report.shadow_percent:g}% of the rest:")
    sides = {"stable": report.stable, "canary": report.canary}
    rows = [
        (f"  {name}", str(side.requests), str(side.errors), f"{side.median_ms:.2f}") for name, side in sides.items()
    ]
    _print_table([("", "REQUESTS", "ERRORS", "MEDIAN MS"), *rows])
    distance = (
        f"{report.mean_distance:.3g} over {counted(report.compared, 'request')}" if report.compared else "unknown"
    )
    click.echo(f"  distance between outputs: {distance}; {counted(report.dropped_shadows, 'shadow request')} dropped")


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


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
    cells = (
        model.name,
        f"{model.version} ({model.label})" if model.label else model.version or "-",
        model.state,
        *details,
    )
    return tuple(cell if cell.isprintable() else shown(cell) for cell in cells)
