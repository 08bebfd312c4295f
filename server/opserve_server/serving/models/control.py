"""Loads and unloads models when a caller asks, under `model_control_mode: explicit`."""

import asyncio
import functools
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from opserve_protos.errors import InvalidArgument, NotFound, Unavailable
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.errors import StartupError, without_folders
from opserve_server.base.locations import storage_url
from opserve_server.base.storage import model_folder, off_loop
from opserve_server.serving.models.discovery import Found, Listing, find_stored, with_labels
from opserve_server.serving.models.manager import ModelManager

# Fills a model's empty folder, given the one of that name in the repositories, if there is one. It may block.
Fill: TypeAlias = Callable[[Path, Path | None], None]


class Control:
    """It never writes to a repository, and a caller's name cannot lead out of one."""

    def __init__(self, manager: ModelManager) -> None:
        self._manager, self._mode = manager, manager.config.server.model_control_mode
        self._may_call = manager.teams.may_call
        # So that calls take effect in the order in which they came.
        self._turn = asyncio.Lock()
        self._own_folders: dict[str, list[Path]] = {}

    async def load(self, name: str, fill: Fill | None = None) -> None:
        """Returns once the model, as storage now has it, is serving. If it fails, what served goes on serving.

        With `fill`, the model comes from a folder of its own, until it is unloaded or loaded again.
        """
        await self._check(name)
        async with self._turn:
            found, made = await self._from_own_folder(name, fill) if fill else (await self._find(name), [])
            replaced = self._own_folders.get(name, [])
            self._own_folders[name] = replaced + made
            model = await self._manager.loader.take(found, retry=True)
        while model.loading:
            await asyncio.sleep(0.02)
        if self._manager.models.get(name) is not model:
            raise Unavailable(f"model {shown(name)} was unloaded while it loaded")
        await self._remove(name, made if model.fault else replaced)
        if model.fault:
            raise _failed(name, model.fault)

    async def unload(self, name: str) -> None:
        """Requests that the model has accepted still get their answers, and its open sequences go on."""
        await self._check(name)
        async with self._turn:
            if name in self._manager.models:
                self._manager.loader.drop(name)
                await self._remove(name, [*self._own_folders.get(name, ())])
            else:
                await self._find(name)

    async def not_loaded(self) -> list[str]:
        """The models that a caller could load."""
        if self._mode != "explicit":
            return []
        listing = await self._manager.loader.list_storage()
        return [name for name in listing.models if name not in self._manager.models and self._may_call(name)]

    async def _check(self, name: str) -> None:
        if self._mode != "explicit":
            raise InvalidArgument(
                "models are loaded and unloaded by a call only with --model-control-mode explicit; "
                f"this server's mode is {self._mode}"
            )
        if not self._may_call(name):
            raise self._unknown(name, await self._manager.loader.list_storage())

    async def _from_own_folder(self, name: str, fill: Fill) -> tuple[Found, list[Path]]:
        """The model, and the folders that were made for it."""
        config, scratch = self._manager.config, self._manager.scratch
        if "/" in name or name.startswith((".", "__")) or not name or not name.isprintable():
            raise InvalidArgument(f"a model cannot be named {shown(name)}; expected a plain name for a folder")
        if any(model.name == name for model in config.models):
            raise InvalidArgument(f"model {shown(name)} is set up by --model or --config, so a call cannot change it")

        def read() -> tuple[Found, list[Path]]:
            scratch.mkdir(0o700, exist_ok=True)
            parent = Path(tempfile.mkdtemp(dir=scratch))
            try:
                (parent / name).mkdir()
                on_disk = (Path(each) for each in config.server.model_repository if not storage_url(each))
                fill(parent / name, stored := model_folder(on_disk, name))
                found = find_stored([parent / name], config, self._manager.formats)
                # A model's labels go by where it is stored.
                found = replace(found, model=replace(found.model, base_dir=stored or parent / name))
                found = with_labels(Listing({name: found}), config.server.state_dir).models[name]
                if found.fault or not found.versions:
                    raise StartupError(found.fault or "it has no version folder, as in 1/model.onnx")
                return found, [parent]
            except BaseException:
                shutil.rmtree(parent, ignore_errors=True)
                raise

        try:
            return await off_loop(read)
        except (OSError, StartupError) as fault:
            raise _failed(name, str(fault)) from None

    async def _remove(self, name: str, folders: list[Path]) -> None:
        """Those of them that `_from_own_folder` made. A version that has loaded runs on its private copy."""
        own = self._own_folders.pop(name, [])
        if kept := [folder for folder in own if folder not in folders]:
            self._own_folders[name] = kept
        for folder in set(own).intersection(folders):
            await off_loop(functools.partial(shutil.rmtree, folder, ignore_errors=True))

    async def _find(self, name: str) -> Found:
        listing = await self._manager.loader.list_storage()
        if name in listing.models:
            return listing.models[name]
        if listing.outage and not listing.empty:
            raise Unavailable(without_folders(listing.outage))
        raise self._unknown(name, listing)

    def _unknown(self, name: str, listing: Listing) -> NotFound:
        names = list(filter(self._may_call, listing.models))
        return NotFound(f"unknown model {shown(name)}{suggestion(name, names)}; the repository has {listed(names)}")


def _failed(name: str, fault: str) -> InvalidArgument:
    return InvalidArgument(f"failed to load model {shown(name)}: {without_folders(fault)}")
