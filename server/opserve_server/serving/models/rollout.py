"""One model's labels, and the trial of its canary."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping

from opserve_protos.wording import shown
from opserve_server.base.config.schema import ModelConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.storage import off_loop
from opserve_server.serving.models.compatibility import changes_for_canary
from opserve_server.serving.models.version import Host, Version
from opserve_server.serving.rollouts.label_file import change_labels, label_file, read_labels
from opserve_server.serving.rollouts.labels import Labels
from opserve_server.serving.rollouts.traffic import Traffic

_log = logging.getLogger(__name__)
_SHADOW_PERCENT = 10.0


class Rollout:
    def __init__(self, model: ModelConfig, labels: Labels, host: Host, on_change: Callable[[], None]) -> None:
        self._model, self._host, self._on_change = model, host, on_change
        self.labels = labels
        self._file = label_file(model, host.settings.state_dir)
        # Whether it may move a label by itself. `opserve check` leaves the labels as it found them.
        self.decides = True
        # The labelled versions, if they are stored.
        self.stable: int | None = None
        self.canary: int | None = None
        self._stored: Collection[int] = ()
        # A version that a command is waiting to label, and that must be loaded first.
        self.candidate: int | None = None
        # None unless both labelled versions have loaded, and the canary can take the stable version's callers.
        self.traffic: Traffic | None = None
        self._obstacle = self._unsaved = self._unfollowed = ""
        # Held by a command from start to end, and for each write.
        self.commanding, self._writing = asyncio.Lock(), asyncio.Lock()

    @property
    def wanted(self) -> set[int]:
        """The versions to have loaded, whatever `version_policy` says."""
        return {number for number in (self.stable, self.canary, self.candidate) if number is not None}

    def label_of(self, number: int) -> str:
        return {self.stable: "stable", self.canary: "canary"}.get(number, "")

    def notes(self, number: int) -> list[str]:
        why = self.labels.withdrawn.get(number)
        own = {self.stable: self._unsaved or self._unfollowed, self.canary: self._obstacle}.get(number, "")
        return [own, f"it is withdrawn: {why}" if why else ""]

    def follow(self, saved: Labels, stored: Collection[int]) -> None:
        """Another server may have changed the file, and may see a version in storage before this one does."""
        if saved.revision < self.labels.revision or self._writing.locked():
            return
        if saved.stable in (self.labels.stable, *stored) or self.labels.stable not in stored:
            self.labels, self._unfollowed = saved, ""
        else:
            self._unfollowed = f"another server has made version {saved.stable} stable, but it is not stored here"

    async def refresh(self) -> None:
        """So that a command starts from what other servers have saved. Raises StartupError."""
        async with self._writing:
            saved = await off_loop(lambda: read_labels(self._file))
        self.follow(saved, self._stored)
        self._on_change()
        if self._unfollowed:
            raise StartupError(f"{self._unfollowed}; run the command against a server that has it")

    def find_labelled(self, stored: Collection[int]) -> None:
        self._stored = stored
        self.stable = self.labels.stable if self.labels.stable in stored else None
        self.canary = self.labels.canary_among(stored)

    def adopt(self, default: int) -> None:
        """A model that is set to roll out gives the label to a default version that has none."""
        configured = self._model.canary_percent is not None or self._model.shadow_percent is not None
        if self.stable is None and ((gone := self.labels.stable) is not None or configured):
            self._decide(lambda labels: labels.promoting(default, None) if labels.stable == gone else labels)

    def pair(self, loaded: Mapping[int, Version]) -> None:
        stable, canary = (None if number is None else loaded.get(number) for number in (self.stable, self.canary))
        changes = changes_for_canary(stable.metadata, canary.metadata) if stable and canary else []
        self._obstacle = f"it gets no traffic, since {', '.join(changes)}" if changes else ""
        if not (stable and canary) or changes:
            self.traffic = None
            return
        traffic = self.traffic
        if not traffic or (traffic.stable, traffic.canary) != (stable.scheduler, canary.scheduler):
            traffic = Traffic(stable.scheduler, canary.scheduler, canary.model, self._host.shadows, self._withdraw)
        trial = self.labels.trial
        sources = (trial, self._model) if trial and trial.version == canary.number else (self._model,)
        traffic.canary_percent = next((s.canary_percent for s in sources if s.canary_percent is not None), 0)
        traffic.shadow_percent = next(
            (s.shadow_percent for s in sources if s.shadow_percent is not None), _SHADOW_PERCENT
        )
        self.traffic = traffic

    async def command(self, labels: Labels) -> None:
        """An operator's choice takes effect only once it is saved. Raises StartupError."""
        known = self.labels

        def unless_outdated(latest: Labels) -> Labels:
            if latest != known:
                raise StartupError("another server moved the labels meanwhile; see `opserve status`, and try again")
            return labels

        async with self._writing:
            await off_loop(lambda: change_labels(self._file, known, unless_outdated))
            self.labels, self._unsaved = labels, ""
        self._on_change()

    def _withdraw(self, traffic: Traffic, why: str) -> None:
        if traffic is self.traffic and (canary := self.canary) is not None:
            _log.error("%s is withdrawn: %s", traffic.canary.label, why)
            self._decide(lambda labels: labels if labels.stable == canary else labels.withdrawing(canary, why))

    def _decide(self, change: Callable[[Labels], Labels]) -> None:
        """The server's own decision takes effect at once. It is made again on the file, which may be newer."""
        if self.decides:
            self._host.in_background(self._save(self.labels, change))
            self.labels = change(self.labels)
            self._on_change()

    async def _save(self, known: Labels, change: Callable[[Labels], Labels]) -> None:
        async with self._writing:
            try:
                saved = await off_loop(lambda: change_labels(self._file, known, change))
            except StartupError as fault:
                self._unsaved = "its labels could not be saved, so a restart will forget them; see the log"
                _log.error("model %s: %s", shown(self._model.name), fault)
                return
        self._unsaved = ""
        self.follow(saved, self._stored)
        self._on_change()
