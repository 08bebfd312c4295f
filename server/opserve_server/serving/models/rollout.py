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
from opserve_server.serving.rollouts.label_file import label_file, write_labels
from opserve_server.serving.rollouts.labels import Labels
from opserve_server.serving.rollouts.traffic import Traffic

_log = logging.getLogger(__name__)
_SHADOW_PERCENT = 10.0


class Rollout:
    def __init__(self, model: ModelConfig, labels: Labels, host: Host, on_change: Callable[[], None]) -> None:
        self._model, self._host, self._on_change = model, host, on_change
        self.labels = labels
        # The labelled versions, if they are stored.
        self.stable: int | None = None
        self.canary: int | None = None
        # A version that a command is waiting to label, and that must be loaded first.
        self.candidate: int | None = None
        # None unless both labelled versions have loaded, and the canary can take the stable version's callers.
        self.traffic: Traffic | None = None
        self._obstacle = self._unsaved = ""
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
        own = {self.stable: self._unsaved, self.canary: self._obstacle}.get(number, "")
        return [own, f"it is withdrawn: {why}" if why else ""]

    def follow(self, stored: Labels) -> None:
        """Another server may have changed the file."""
        if stored.revision >= self.labels.revision and not self._writing.locked():
            self.labels = stored

    def find_labelled(self, stored: Collection[int]) -> None:
        self.stable = self.labels.stable if self.labels.stable in stored else None
        self.canary = self.labels.canary_among(stored)

    def adopt(self, default: int) -> None:
        """A model that is set to roll out gives the label to a default version that has none."""
        configured = self._model.canary_percent is not None or self._model.shadow_percent is not None
        if self.stable is None and (configured or self.labels.stable is not None):
            self._decide(self.labels.promoting(default, None))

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
        async with self._writing:
            await off_loop(lambda: write_labels(label_file(self._model, self._host.settings.state_dir), labels))
            self.labels, self._unsaved = labels, ""
        self._on_change()

    def _withdraw(self, traffic: Traffic, why: str) -> None:
        if traffic is self.traffic and self.canary is not None:
            _log.error("%s is withdrawn: %s", traffic.canary.label, why)
            self._decide(self.labels.withdrawing(self.canary, why))

    def _decide(self, labels: Labels) -> None:
        """The server's own decision takes effect at once."""
        self.labels = labels
        self._on_change()
        self._host.in_background(self._save())

    async def _save(self) -> None:
        async with self._writing:
            file, labels = label_file(self._model, self._host.settings.state_dir), self.labels
            try:
                await off_loop(lambda: write_labels(file, labels))
                self._unsaved = ""
            except StartupError as fault:
                self._unsaved = "its labels could not be saved, so a restart will forget them; see the log"
                _log.error("model %s: %s", shown(self._model.name), fault)
