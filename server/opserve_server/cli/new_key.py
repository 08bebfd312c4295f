"""The `opserve new-key` command."""

import dataclasses
import re
import secrets
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import yaml

from opserve_common.api_keys import key_hash
from opserve_protos.wording import shown
from opserve_server.base.config.keys_file import FORMAT, KEY_PREFIX, Team, parse_teams, read_teams
from opserve_server.base.errors import StartupError

_EMPTY = f"format: {FORMAT}\nteams:\n"


@click.command("new-key")
@click.argument("team")
@click.option("--model", "models", multiple=True, metavar="NAME", help="One that it may call, or a pattern with *.")
@click.option("--admin", is_flag=True, help="Let it load, unload, promote, roll back and use shared memory.")
@click.option("--rate-limit", metavar="N/s|min|hour|day", help="How many requests it may send.")
@click.option("--burst", type=int, metavar="N", help="How many may come at once.  [default: those of one period]")
@click.option("--keys-file", type=Path, metavar="FILE", help="Add the entry to this file, in place of printing it.")
def new_key(team: str, models: tuple[str, ...], keys_file: Path | None, **rights: Any) -> None:
    """Make a key for a team, and its entry for the keys file.

    Only the key goes to standard output, and nothing keeps it. A team that is in the file gets one more key.

    \b
    Example:
      opserve new-key search --model bert --model 'rerank-*' --rate-limit 100/s --keys-file keys.yaml
    """
    key = KEY_PREFIX + secrets.token_urlsafe(32)
    flags = {"models": list(models), **rights}
    given = {name: value for name, value in flags.items() if value or type(value) is int}
    present = read_teams(keys_file) if keys_file and _has_text(keys_file) else []
    known = next((each for each in present if each.name == team), None)
    if known and given:
        raise StartupError(
            f"team {shown(team)} is in {keys_file}; edit its rights there, or give no flags to add a key"
        )
    if not (known or given.get("models")):
        raise StartupError("say what the team may call, with --model NAME or --model '*'")
    entry = {team: {"keys": [key_hash(key)], **given}}
    if known:
        wanted = dataclasses.replace(known, keys=(key_hash(key), *known.keys))
    else:
        [wanted] = parse_teams({"format": FORMAT, "teams": entry})
    entry_text = yaml.safe_dump(entry, sort_keys=False)
    if keys_file:
        edit = partial(_with_key, key_hash(key), known) if known else partial(_with_team, entry_text)
        _rewrite(keys_file, edit, list({each.name: each for each in [*present, wanted]}.values()))
        click.echo(f"Added the key's hash to {keys_file}. The key itself is shown only now:", err=True)
    else:
        click.echo(f"# For the keys file:\n{_EMPTY}{textwrap.indent(entry_text, '  ')}# The key:", err=True)
    click.echo(key)


def _has_text(file: Path) -> bool:
    """People make an empty file first, to set its owner and its mode."""
    return file.exists() and file.stat().st_size > 0


def _rewrite(file: Path, edit: Callable[[str], Iterator[str]], wanted: list[Team]) -> None:
    """Edits the text, so that its comments stay. An edit is kept only if it reads as the teams `wanted`."""
    try:
        text = file.read_bytes().decode(errors="surrogateescape") if _has_text(file) else _EMPTY
        with tempfile.NamedTemporaryFile() as draft:
            for edited in edit(text):
                Path(draft.name).write_bytes(contents := edited.encode(errors="surrogateescape"))
                try:
                    if read_teams(Path(draft.name)) != wanted:
                        continue
                except StartupError:
                    continue
                # In place, so that its owner, its mode and any mount of it stay.
                file.write_bytes(contents)
                return
    except OSError as fault:
        raise StartupError(f"cannot write {file}: {fault.strerror}") from None
    raise StartupError(f"cannot tell where the entry goes in {file}; run this without --keys-file, and paste it in")


def _with_team(entry: str, text: str) -> Iterator[str]:
    for indent in ("  ", "    "):
        lines = "\n" + textwrap.indent(entry, indent)
        yield text.rstrip("\r\n") + (lines.replace("\n", "\r\n") if "\r\n" in text else lines)


def _with_key(hashed: str, team: Team, text: str) -> Iterator[str]:
    """Its keys may be a list of lines, a list in brackets, one alone, or blank."""
    if team.keys:
        first = rf"""["']?{team.keys[0]}["']?"""
        yield re.sub(rf"(?im)^( *- +)({first}.*?)(\r?)$", rf"\1{hashed}\3\n\1\2\3", text)
        yield re.sub(f"(?i){first}", rf"{hashed}, \g<0>", text)
        yield re.sub(f"(?i){first}", rf"[{hashed}, \g<0>]", text)
    for blank in re.finditer(r"\bkeys: *(\[ *\])?", text):
        yield f"{text[: blank.start()]}keys: [{hashed}] {text[blank.end() :]}"
