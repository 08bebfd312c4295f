"""The `opserve refresh` command."""

from dataclasses import replace

import click

from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import hub_location
from opserve_server.convert import hub


@click.command()
@click.argument("source")
def refresh(source: str) -> None:
    """Bring the cached copy of SOURCE, hf:OWNER/REPO[@REVISION], up to date, and print its commit.

    A server uses the new copy from its next start.

    \b
    Example:
      opserve refresh hf:Xenova/all-MiniLM-L6-v2
    """
    if not (location := hub_location(source)):
        raise StartupError(f"{shown(source)} is not of the form hf:OWNER/REPO[@REVISION]")
    before, now = hub.refresh(location)
    change = "is up to date" if before == now else f"has moved from {before}" if before else "was not in the cache"
    click.echo(f"{location} {change}. To stay at this commit, name it as {replace(location, revision=now)}")
