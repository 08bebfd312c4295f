"""One model's versions: loads them, swaps them and retires them, as its policy and its storage say."""

import asyncio
import logging
import math
from collections.abc import Callable, Collection, KeysView, Mapping
from typing import Any

from opserve_protos.errors import NotFound, Overloaded, ServingError, Unavailable
from opserve_protos.metadata import ModelStatus, State
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError, without_folders
from opserve_server.serving.models.compatibility import breaking_changes
from opserve_server.serving.models.discovery import Found
from opserve_server.serving.models.rollout import Rollout
from opserve_server.serving.models.slot import Slot
from opserve_server.serving.models.version import Host, Version
from opserve_server.serving.models.version_policy import default_version, versions_to_keep
from opserve_server.serving.models.waiting_room import WaitingRoom
from opserve_server.serving.object_storage.store import StorageFault
from opserve_server.serving.rollouts.labels import CANARY, STABLE
from opserve_server.serving.workers.memory_budget import NoRoom
from opserve_server.serving.workers.worker_handle import DiedLoading

_log = logging.getLogger(__name__)
# How long a version's files must have been still, or a copy to them may be under way.
_SETTLE_S = 1.0
# How long its whole folder must have been still, if it is to replace another.
_COPIED_S = 10.0
# How long a model's first callers wait for its canary.
_CANARY_WAIT_S = 5.0


class _StillChanging(StartupError):
    pass


class Model:
    def __init__(self, found: Found, host: Host) -> None:
        self.name = found.model.name
        self._found, self._host = found, host
        # Labels go on moving among these while its folder cannot be read, so that a canary can still be withdrawn.
        self._last_listed = self.stored
        self._slots: dict[int, Slot] = {}
        # Those that have loaded and are not retired: the default, then the newest first.
        self.serving: list[Version] = []
        self._default: int | None = None
        # Versions that were there from the start, or that a caller asked to load. They need not suit today's callers.
        self._chosen = set(found.versions)
        # For each newer version that is not the default, why.
        self._held: dict[int, str] = {}
        self._on_demand = bool(host.settings.memory_budget) and self.name not in host.settings.pin_model
        # Whether it waits for a first caller before it loads anything.
        self._dormant = self._on_demand
        # Whether the loads that its first caller began are still under way.
        self._woken = False
        self.waiting = WaitingRoom()
        self.rollout = Rollout(found.model, found.labels, host, self._reconcile)
        self._reconcile()
        if found.warning:
            _log.warning("model %s: %s", shown(self.name), found.warning)
        if self.optional and not self._slots and self.fault:
            _log.error("model %s: %s", shown(self.name), self.fault)

    @property
    def optional(self) -> bool:
        return self._found.model.optional

    @property
    def warning(self) -> str:
        return self._found.warning

    @property
    def ready(self) -> bool:
        if self.awaits_first_load:
            return True
        return any(not version.fault and self._takes_default_calls(version) for version in self.serving)

    @property
    def loading(self) -> bool:
        return any(slot.loading for slot in self._slots.values())

    @property
    def storage_failed(self) -> bool:
        return any(slot.fault and slot.storage_failed for slot in self._slots.values())

    @property
    def default(self) -> int | None:
        return self._default

    @property
    def stored(self) -> KeysView[int]:
        return self._found.versions.keys()

    @property
    def listing_fault(self) -> str:
        """Why `stored` is empty though versions may be there, or ""."""
        return self._found.fault

    def is_loading(self, number: int) -> bool:
        return number in self._slots and self._slots[number].state == "loading"

    def load_candidate(self, number: int | None) -> None:
        """Load a version that is about to get a label, or stop holding one for that."""
        self.rollout.candidate = number
        self._reconcile()

    @property
    def awaits_first_load(self) -> bool:
        """Whether callers are to `wait` for it."""
        return bool(self._first_choice()) if self._dormant else self._woken

    def wait(
        self,
        answer: asyncio.Future[Any],
        deadline: float | None,
        size: int,
        proceed: Callable[[], object],
        count: Callable[[str], object] = lambda code: None,
    ) -> None:
        """Load it, and call `proceed` once that has worked or failed. Raises Overloaded."""
        self.waiting.admit(self._found.model, answer, deadline, size, proceed, count)
        self.wake()

    async def first_load(self, deadline: float | None = None) -> None:
        """`wait`, for a caller that has no request to queue. Raises a ServingError."""
        if self.awaits_first_load:
            loaded: asyncio.Future[None] = asyncio.Future()
            self.wait(loaded, deadline, 0, lambda: loaded.set_result(None))
            await loaded

    def wake(self) -> None:
        if self._dormant:
            self._dormant, self._woken = False, True
            self._reconcile()

    @property
    def fault(self) -> str:
        """What is wrong with it or with any of its versions, in full, or ""."""
        return next((status.error for status in reversed(self.statuses(in_full=True)) if status.error), "")

    async def update(self, found: Found, *, retry: bool = False) -> None:
        """With `retry`, which a caller asks for, a failed version loads again and the newest becomes the default."""
        if found.warning and found.warning != self.warning:
            _log.warning("model %s: %s", shown(self.name), found.warning)
        if found.fault and found.fault != self._found.fault:
            _log.error("model %s: %s", shown(self.name), found.fault)
        self._found = found
        if not found.fault:
            self._last_listed = self.stored
        self.rollout.follow(found.labels, self._last_listed)
        if retry:
            self._chosen = set(found.versions)
        for number, slot in list(self._slots.items()):
            model = found.versions.get(number)
            if model and await slot.needs_load(model, retry=retry) and self._slots.get(number) is slot:
                slot.abandon_load()
                self._load_anew(slot)
        if retry:
            self.wake()
        self._reconcile()
        if not self._dormant:
            self._chosen &= {number for number, slot in self._slots.items() if slot.loading}

    def retire(self) -> None:
        self._found = Found(self._found.model)
        self._last_listed = self.stored
        self._reconcile()

    def find(self, number: str) -> Version:
        """A version that can answer. `number` may be a label, or empty for the default."""
        if number in (STABLE, CANARY):
            if number == CANARY and self.rollout.canary is None:
                raise NotFound(f"model {shown(self.name)} has no canary")
            number = str(self.rollout.canary) if number == CANARY else ""
        for version in self.serving:
            if not version.fault and (number == str(version.number) if number else self._takes_default_calls(version)):
                return version
        statuses = self.statuses()
        number = number or ("" if self._default is None else str(self._default))
        status = next((status for status in reversed(statuses) if number in ("", status.version)), None)
        if status is None:
            numbers = listed([status.version for status in statuses if status.version])
            stored = number.isdecimal() and len(number) < 20 and int(number) in self._found.versions
            why = ". That one is stored, but --version-policy leaves it out" if stored else ""
            raise NotFound(f"model {shown(self.name)} has no version {shown(number)}; it has {numbers}{why}")
        raise Unavailable(f"model {shown(self.name)} {f'failed: {status.error}' if status.error else 'is loading'}")

    def statuses(self, *, in_full: bool = False) -> list[ModelStatus]:
        """Oldest version first. Only `in_full` do the errors hold paths, which are not for callers."""

        def status(number: str, state: State, fault: str, default: bool = False, note: str = "") -> ModelStatus:
            error = fault if in_full else without_folders(fault)
            label, traffic = self.rollout.label_of(int(number)) if number else "", self.rollout.traffic
            report = traffic.report() if traffic and label == CANARY else None
            return ModelStatus(self.name, number, state, error, self.optional, default, note, label, report)

        numbers = self._first_choice() if self._dormant else []
        default = max(numbers, default=None) if self.rollout.stable is None else self.rollout.stable
        statuses = [status(str(number), "unloaded", "", number == default, self.warning) for number in numbers]
        for number, slot in sorted(self._slots.items()):
            fault = (slot.serving.fault if slot.serving else "") or slot.fault or self._found.fault
            asleep = slot.serving and slot.serving.scheduler.workers.asleep
            state: State = "unloaded" if asleep else slot.state
            statuses.append(status(str(number), state, fault, number == self._default, self._note(number, fault)))
        stored = ", ".join(map(str, sorted(self.stored)))
        if not stored:
            why_none = "it has no version folder"
        elif self.stored <= self.rollout.labels.withdrawn.keys():
            why_none = f"all its versions ({stored}) are withdrawn; publish another, or use `opserve promote`"
        else:
            why_none = f"its version_policy allows none of its versions ({stored})"
        return statuses or [status("", "failed", self._found.fault or why_none, note=self.warning)]

    def _first_choice(self) -> list[int]:
        return [] if self._found.fault else sorted(self._to_keep(self._found.versions, {}))

    def _to_keep(self, stored: Collection[int], states: Mapping[int, State]) -> set[int]:
        eligible = [number for number in stored if number not in self.rollout.labels.withdrawn]
        by_policy = versions_to_keep(self._found.model.version_policy, eligible, states, self._default)
        if stored and not eligible:
            # The default's folder is gone, and its private copy is better than a version that was withdrawn.
            by_policy = {number for number in states if number == self._default}
        return by_policy | {number for number in self.rollout.wanted if number in stored}

    def _takes_default_calls(self, version: Version) -> bool:
        """While the default has a fault, another stands in only if the same callers can call it."""
        if self.rollout.stable is not None:
            return version.number == self._default
        default = self.serving[0]
        return version is default or not breaking_changes(default.metadata, version.metadata)

    def _note(self, number: int, fault: str) -> str:
        slot = self._slots[number]
        notes = [self._held.get(number), slot.latest.awaiting, *self.rollout.notes(number)]
        if slot.serving and number not in self._found.versions and not self._found.fault:
            notes.append("its folder is gone; the copy that loaded earlier serves until another version can")
        elif fault and slot.state == "ready":
            notes.append("the copy that loaded earlier still serves")
        elif fault and self._default not in (None, number):
            notes.append(f"version {self._default} serves in its place")
        if number == (max(self._slots) if self._default is None else self._default):
            if unloaded := sorted(self.stored - self._slots.keys() - self.rollout.labels.withdrawn.keys()):
                numbers = ", ".join(map(str, unloaded[-8:]))
                notes.append(f"--version-policy leaves out the stored version{'s' * (len(unloaded) > 1)} {numbers}")
            gone = [
                pair for pair in self.rollout.labels.withdrawn.items() if pair[0] in self.stored - self._slots.keys()
            ]
            notes += [f"version {each} is withdrawn: {why}" for each, why in gone[-3:]]
            notes.append(self.warning)
        return "; ".join(filter(None, notes))

    def _choose_default(self) -> None:
        loaded = {number: slot.serving for number, slot in self._slots.items() if slot.serving}
        if (stable := self.rollout.stable) is not None:
            # When another server has moved the label, the last default serves until the new one has loaded.
            self._default, self._held = (
                self._default if stable not in loaded and self._default in loaded else stable,
                {},
            )
            return
        policy, barred = self._found.model.version_policy, {self.rollout.candidate, *self.rollout.labels.withdrawn}
        allowed = [number for number in self.stored if not policy.listed or number in policy.listed]
        stored = [number for number in allowed if number not in barred or number == self._default]
        loaded = {number: each for number, each in loaded.items() if number not in barred or number == self._default}

        def changes(number: int) -> list[str]:
            if number in self._chosen or self._default not in loaded:
                return []
            return breaking_changes(loaded[self._default].metadata, loaded[number].metadata)

        self._default = default = default_version(self._default, loaded, stored, lambda number: not changes(number))
        held = {
            number: f"it is not the default, since callers of version {default} could not call it: {', '.join(found)}. "
            f"Call it by its number; to make it the default, remove version {default}"
            for number in loaded
            if number > (default or 0) and (found := changes(number))
        }
        for number, why in held.items() - self._held.items():
            _log.warning("%s: %s", loaded[number].scheduler.label, why)
        self._held = held

    def _reconcile(self) -> None:
        found = self._found
        self.rollout.find_labelled(self._last_listed)
        if not self._dormant and (not found.fault or self.rollout.stable is not None):
            self._choose_default()
        if not found.fault and not self._dormant:
            states = {number: slot.state for number, slot in self._slots.items()}
            keep = self._to_keep(found.versions, states)
            if self._woken:
                # Its first callers do not wait for a copy, if an older version can answer them.
                keep |= self._to_keep(self.stored - {n for n, slot in self._slots.items() if slot.late}, states)
            for number in states.keys() - keep:
                if (slot := self._slots.pop(number)).serving:
                    _log.info("%s is retiring", slot.serving.scheduler.label)
                slot.close()
            for number in keep - states.keys():
                slot = self._slots[number] = Slot(self._host, self._new_version(number))
                slot.loading = asyncio.create_task(self._load(slot))
        loaded = (slot.serving for slot in self._slots.values() if slot.serving)
        self.serving = sorted(loaded, key=lambda version: (version.number != self._default, -version.number))
        self.rollout.pair({version.number: version for version in self.serving})
        if self._woken and not any(slot.loading and not slot.late for slot in self._slots.values()):
            self._woken = False
            self.waiting.let_in()
        if self.serving and not self.loading and self._default in found.versions:
            self.rollout.adopt(self.serving[0].number)

    def _new_version(self, number: int) -> Version:
        version = Version(self._found, number, self._host)
        version.scheduler.workers.on_trial = lambda: number in (self.rollout.canary, self.rollout.candidate)
        return version

    def _load_anew(self, slot: Slot) -> None:
        slot.latest = self._new_version(slot.latest.number)
        slot.loading = asyncio.create_task(self._load(slot))

    async def _load(self, slot: Slot) -> None:
        version = slot.latest
        try:
            await self._load_in_turn(slot, version)
        except Exception as fault:
            self._host.retire(version)
            if isinstance(fault, _StillChanging) and version.number in self._found.versions:
                self._load_anew(slot)
                return
            # Its first callers get no older version in this one's place, and no error on account of a canary.
            awaited = self._on_demand and (self._woken or not self.serving) and version.number != self.rollout.canary
            if isinstance(fault, NoRoom) and awaited:
                self._give_way(slot, Overloaded, str(fault))
                return
            if isinstance(fault, StorageFault) and self._on_demand and self._is_last_chance(slot):
                self._give_way(slot, Unavailable, str(fault))
                return
            slot.fail(fault)
            # Otherwise start-up ends with this as its one message.
            if self.optional or self.serving or self._on_demand:
                _log.error("%s did not load: %s", version.scheduler.label, slot.fault)
        else:
            slot.take_over()
            _log.info("%s is ready", version.scheduler.label)
        version.metrics.loads["failed" if slot.fault else "ok"] += 1
        slot.loading, slot.late = None, False
        self._reconcile()
        self._chosen.discard(version.number)

    def _is_last_chance(self, failing: Slot) -> bool:
        """Whether no other version can stand in, and no later look at storage will try this one again."""
        if self._host.settings.reload_interval and self._host.settings.model_control_mode == "poll":
            return False
        states: dict[int, State] = {n: "failed" if slot is failing else slot.state for n, slot in self._slots.items()}
        return all(states.get(number) == "failed" for number in self._to_keep(self.stored, states))

    def _give_way(self, failed: Slot, error: type[ServingError], fault: str) -> None:
        """Nothing is wrong with the model, so its next caller tries again."""
        failed.loading = None
        for slot in self._slots.values():
            slot.close()
        self._slots, self._dormant, self._woken = {}, True, False
        self._reconcile()
        self.waiting.let_in(error(f"model {shown(self.name)} cannot load: {fault}; try again later"))

    async def _load_in_turn(self, slot: Slot, version: Version) -> None:
        if self._woken and version.number == self.rollout.canary:
            asyncio.get_running_loop().call_later(_CANARY_WAIT_S, self._go_on_without, slot)
        # With no other version to answer them, its first callers wait for the upload.
        await version.download(slot.serving, lambda: self._go_on_without(slot) if len(self.stored) > 1 else None)
        await version.start(self._host.turns, on_demand=self._on_demand)
        settle_s = min(_SETTLE_S, self._host.settings.reload_interval or math.inf)
        # One that is to replace another always waits, to show that its worker stays up.
        await asyncio.sleep(settle_s - (0 if self.serving else min(await version.still_for_s(), settle_s)))
        if (self.serving or self._on_demand) and version.number not in self._chosen:
            await version.until_copied(
                min(_COPIED_S, self._host.settings.reload_interval), lambda: self._go_on_without(slot)
            )
        if await version.files_changed():
            raise _StillChanging("its files changed while it loaded")
        if self.serving and (how := version.scheduler.workers.early_exit()):
            raise DiedLoading(f"its worker {how} just after loading")

    def _go_on_without(self, slot: Slot) -> None:
        if slot.loading:
            slot.late = True
            self._reconcile()
