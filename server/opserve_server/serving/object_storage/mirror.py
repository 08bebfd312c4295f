"""Stands between object storage and the rest of the server, which sees only paths.

Discovery reads an outline of each place. A version that loads gets a download, with those paths moved into it.
"""

import asyncio
import dataclasses
import functools
import re
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from opserve_server.base.cache import cache_folder
from opserve_server.base.config.formats import Formats
from opserve_server.base.config.schema import Config, ModelConfig, ModelSettings, StepConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.locations import storage_url
from opserve_server.base.op_names import is_ours
from opserve_server.base.side_files import SETTINGS_FILES, TOKENIZER_FILES
from opserve_server.base.storage import GENAI_CONFIG
from opserve_server.serving.object_storage.cache import Cache
from opserve_server.serving.object_storage.download import Download
from opserve_server.serving.object_storage.outline import Outline
from opserve_server.serving.object_storage.place import Place, Role
from opserve_server.serving.object_storage.store import Store

# The settings, and the options of our own ops, that are locations.
_ROLES: dict[str, Role] = {
    "source": "source",
    "chain": "source",
    "tokenizer": "tokenizer",
    "label_file": "file",
    "table": "file",
}
_is_ours = functools.cache(is_ours)


class Mirror:
    def __init__(self, config: Config, formats: Formats, scratch: Path) -> None:
        """Raises StartupError for a URL that cannot be used."""
        self._config, self._formats, self._scratch = config, formats, scratch
        settings = config.server
        self._cache = Cache(Path(settings.storage_cache or cache_folder()), settings.storage_cache_size)
        self._store = functools.cache(lambda scheme: Store(scheme, settings.storage_timeout_s))
        # By the name of their folder under `_root`, and by what the configuration says.
        self._root = scratch / "listed"
        self._outlines: dict[str, Outline] = {}
        self._named: dict[tuple[str, Role], Outline] = {}
        self._local = re.compile(rf"{re.escape(str(scratch))}/(?:listed|download-\w+)/(\w+)-\d+/")
        self._localised()

    def __bool__(self) -> bool:
        """Whether the configuration names object storage at all."""
        return bool(self._outlines)

    @property
    def ok(self) -> bool:
        return not any(outline.place.fault for outline in self._outlines.values())

    async def look(self) -> Config:
        """List storage, and give the configuration with paths for URLs. Raises StartupError if the disk fails."""

        async def follow(outline: Outline) -> None:
            await outline.place.refresh()
            await outline.redraw()

        try:
            await asyncio.gather(*map(follow, self._outlines.values()))
        except OSError as fault:
            raise StartupError(f"cannot write in {self._scratch}: {fault.strerror}") from None
        return self._localised()

    def unlisted_repository(self) -> str:
        """Why nothing at all is known of one, or ""."""
        places = (outline.place for outline in self._outlines.values() if outline.place.role == "repository")
        return next((place.fault for place in places if not place.groups and not place.is_empty), "")

    def fault_of(self, model: ModelConfig) -> str:
        """Why the outline does not show what this model is, or ""."""
        for outline, path in self._paths_in(model):
            if fault := outline.unread.get(next(iter(outline.place.groups_of(path)), "/")):
                return fault
            if not outline.place.groups:
                return outline.place.fault or f"there is no {outline.place.role} at {outline.place.url}"
        return ""

    def places_of(self, model: ModelConfig) -> tuple[Place, ...]:
        return tuple(dict.fromkeys(outline.place for outline, _ in self._paths_in(model)))

    def holds(self, path: Path) -> bool:
        return path.is_relative_to(self._root)

    def as_urls(self, text: str) -> str:
        return self._local.sub(r"\1://", text)

    def download_for(self, model: ModelConfig, folder: Path | None) -> Download | None:
        """For a version, as discovery found it in this `folder`. None if it needs nothing from object storage."""
        root = self._scratch / f"download-{uuid.uuid4().hex}"
        needs: dict[tuple[Place, str], Path] = {}
        for outline, path in self._paths_in(model, folder):
            base = root / outline.path_of(outline.place.base).relative_to(self._root)
            needs |= {(outline.place, group): base for group in outline.place.groups_of(path)}
        if not needs:
            return None
        moved = _mapped(model, lambda _, text: text.replace(f"{self._root}/", f"{root}/", 1))
        return Download(moved, root, needs, self._cache, self._config.server.storage_settle_s)

    def _paths_in(self, model: ModelConfig, folder: Path | None = None) -> list[tuple[Outline, str]]:
        """Each path of a model that lies in an outline, from that place's base."""
        found = []

        def note(key: str, text: str) -> str:
            if key != "repositories" and text.startswith(f"{self._root}/"):
                outline = self._outlines[text.removeprefix(f"{self._root}/").partition("/")[0]]
                found.append((outline, text.removeprefix(str(outline.path_of(outline.place.base))).lstrip("/")))
            return text

        if self:
            _mapped((model, folder), note)
        return found

    def _localised(self) -> Config:
        config = self._config
        repositories = tuple(self._path("repository", each) for each in config.server.model_repository)
        parts: tuple[tuple[ModelConfig, ...], ModelSettings, dict[str, Any]] = _mapped(
            (config.models, config.shared, config.overrides),
            lambda key, text: self._path(_ROLES[key], text) if key in _ROLES else text,
        )
        return Config(replace(config.server, model_repository=repositories), *parts)

    def _path(self, role: Role, location: str) -> str:
        if not (url := storage_url(location)):
            return location
        if (url, role) not in self._named:
            scheme, formats = url.partition(":")[0], self._formats
            theirs = (name for format in formats for name in (*format.side_files, *format.reload_files))
            side_files = (*TOKENIZER_FILES, *SETTINGS_FILES, GENAI_CONFIG, *theirs)
            place = Place(url, role, self._store(scheme), self._cache, self._config.server, side_files)
            name, config_files = f"{scheme}-{len(self._outlines)}", [format.config_file for format in formats]
            outline = Outline(place, self._root / name, list(filter(None, config_files)))
            self._named[url, role] = self._outlines[name] = outline
        return str(self._named[url, role].path_of(url))


def _mapped(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A configuration with each text and path in it changed. `change` also gets the name of the setting."""
    if isinstance(value, StepConfig) and not _is_ours(value.op):
        # Only that op knows what its options mean: a URL may be where it writes.
        return value
    if isinstance(value, str | Path):
        return value if (text := change(key, str(value))) == str(value) else type(value)(text)
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, change, key) for each in value)
    if isinstance(value, dict):
        return {name: _mapped(each, change, key if key == "prompts" else name) for name, each in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        own = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
        return replace(value, **_mapped(own, change))
    return value
