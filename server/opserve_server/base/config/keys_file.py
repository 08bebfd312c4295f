"""The file of teams: the hashes of their keys, and what each may do. No message here shows a key."""

import fnmatch
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opserve_protos.wording import shown
from opserve_server.base.config.parsing import as_mapping, check_keys, parse
from opserve_server.base.config.schema import Count
from opserve_server.base.config.yaml_file import read_yaml
from opserve_server.base.errors import StartupError

FORMAT = 1
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_HASH = re.compile(r"sha256:[0-9a-f]{64}")
KEY_PREFIX = "opserve_"
# A key from `opserve new-key`, which somebody may paste anywhere in the file.
_KEY = re.compile(rf"{KEY_PREFIX}[\w-]{{43}}")
_PERIODS_S = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
}


@dataclass(frozen=True)
class Rate:
    requests: Count
    period_s: int


def _rate(value: object) -> object:
    parts = re.fullmatch(r"([1-9]\d{0,14}) *(?:/| per ) *([a-z]+)", str(value).strip().lower(), re.ASCII)
    if not parts or parts[2] not in _PERIODS_S:
        raise ValueError("expected a number of requests for each s, min, hour or day, such as 100/s")
    return {"requests": parts[1], "period_s": _PERIODS_S[parts[2]]}


@dataclass(frozen=True)
class Team:
    name: str
    keys: tuple[str, ...]
    # Names, in which * stands for any text.
    models: tuple[str, ...]
    admin: bool = False
    rate_limit: Rate | None = field(default=None, metadata={"read": _rate})
    # How many requests may come at once. By default, those of one period.
    burst: Count | None = None

    @functools.cached_property
    def may_call(self) -> Callable[[str], bool]:
        """It remembers its answers, since each request asks several times."""
        literal = (re.sub(r"[?[]", r"[\g<0>]", pattern) for pattern in self.models)
        names = re.compile("|".join(map(fnmatch.translate, literal)) or "(?!)")
        return functools.lru_cache(1024)(lambda model: names.match(model) is not None)


def read_teams(path: Path) -> list[Team]:
    """Raises StartupError."""
    try:
        return parse_teams(read_yaml(path))
    except StartupError as fault:
        raise StartupError(f"the keys file {path}: {_KEY.sub('(a key)', str(fault))}") from None


def parse_teams(document: Any) -> list[Team]:
    if not isinstance(document, dict) or "format" not in document:
        raise StartupError(f"it must start with `format: {FORMAT}`; `opserve new-key` makes such a file")
    if str(document["format"]) != str(FORMAT):
        raise StartupError(f"its format is {shown(document['format'])}, but this opserve reads {FORMAT}")
    check_keys(document, ("format", "teams"), "")
    if not isinstance(document.get("teams"), dict | None):
        raise StartupError("teams must have each team's name, with its keys and models under that")
    teams = [_team(name, entry) for name, entry in as_mapping(document.get("teams"), "teams").items()]
    owners: dict[str, str] = {}
    for team in teams:
        for hashed in team.keys:
            if (owner := owners.setdefault(hashed, team.name)) != team.name:
                raise StartupError(f"teams {shown(owner)} and {shown(team.name)} have the same key; give each its own")
    return teams


def _team(name: str, entry: object) -> Team:
    where = f"teams.{name}"
    if not _NAME.fullmatch(name):
        raise StartupError(f"a team is named {shown(name)}; expected up to 64 letters, digits, and . _ - between them")
    if not isinstance(entry, dict) or "keys" not in entry:
        raise StartupError(f"{where} must have `keys` and `models` under it")
    # Deleting a team's last key leaves a blank, and has to take effect.
    given = entry["keys"] or []
    hashes = [str(each).strip().lower() for each in (given if isinstance(given, list) else [given])]
    for index, hashed in enumerate(hashes):
        if not _HASH.fullmatch(hashed):
            raise StartupError(
                f'{where}.keys[{index}] is not "sha256:" and 64 hex digits; list the hash that `opserve new-key` '
                "prints, and never the key itself"
            )
    blank: dict[str, object] = {"models": []} if entry.get("models", "") is None else {}
    team = parse(Team, entry | blank | {"keys": hashes}, where, name=name)
    for pattern in team.models:
        if re.search("[,\u2018\u2019\u201c\u201d]", pattern):
            raise StartupError(
                f"{where}.models has {shown(pattern)}; expected a list with plain quotes, such as "
                '[bert, "rerank-*"]. Write * for a comma or a curly quote that is part of a name'
            )
    if team.burst and not team.rate_limit:
        raise StartupError(f"{where}.burst needs a rate_limit too")
    return team
