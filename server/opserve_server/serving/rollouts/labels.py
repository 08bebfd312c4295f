"""Which of a model's versions is stable and which is the canary. Each change is a pure function."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Self

STABLE, CANARY = "stable", "canary"
_REMEMBERED = 32


@dataclass(frozen=True, kw_only=True)
class Trial:
    """A canary that an operator chose. A share that is None is left to the settings."""

    version: int
    canary_percent: float | None = None
    shadow_percent: float | None = None


@dataclass(frozen=True, kw_only=True)
class Labels:
    # Grows with each change, so that an older reading of the file cannot undo one.
    revision: int = 0
    stable: int | None = None
    # The versions that were stable before it, oldest first.
    earlier: tuple[int, ...] = ()
    trial: Trial | None = None
    # Why each of these may not become the canary by itself.
    withdrawn: dict[int, str] = field(default_factory=dict)

    def canary_among(self, stored: Collection[int]) -> int | None:
        """The operator's choice, or else the newest version, if it is newer than the stable one and has had no turn."""
        if self.stable is None or self.stable not in stored:
            return None
        if self.trial and self.trial.version in stored:
            return self.trial.version
        newest = max(stored)
        return newest if newest > self.stable and newest not in (*self.withdrawn, *self.earlier) else None

    def trying(self, trial: Trial, stable: int) -> Self:
        return self._changed(trial.version, stable=stable, trial=trial)

    def promoting(self, version: int, stable: int | None) -> Self:
        """`stable` is the version that has been the default, with or without the label."""
        earlier = self.earlier if stable in (None, version) else (*self.earlier, stable)[-_REMEMBERED:]
        trial = None if self.trial and self.trial.version == version else self.trial
        return self._changed(version, stable=version, earlier=earlier, trial=trial)

    def withdrawing(self, version: int, why: str) -> Self:
        withdrawn = dict([*self.withdrawn.items(), (version, why)][-_REMEMBERED:])
        return replace(self, revision=self.revision + 1, trial=None, withdrawn=withdrawn)

    def fallback_among(self, stored: Collection[int], stable: int) -> int | None:
        """What a rollback returns to: the last stable version, or else the one before this."""
        sound = [version for version in stored if version != stable and version not in self.withdrawn]
        remembered = [version for version in self.earlier if version in sound]
        return remembered[-1] if remembered else max((each for each in sound if each < stable), default=None)

    def rolling_back(self, version: int, stable: int) -> Self:
        earlier = tuple(each for each in self.earlier if each != version)
        return replace(self.withdrawing(stable, "it was rolled back"), stable=version, earlier=earlier)

    def _changed(self, pardoned: int, **changes: object) -> Self:
        withdrawn = {version: why for version, why in self.withdrawn.items() if version != pardoned}
        return replace(self, revision=self.revision + 1, withdrawn=withdrawn, **changes)  # type: ignore[arg-type]
