"""Carries out `opserve canary`, `opserve promote` and `opserve rollback`."""

import asyncio
from dataclasses import replace

from opserve_protos.errors import InvalidArgument, NotFound, Unavailable
from opserve_protos.v1 import inference_pb2 as pb
from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError, without_folders
from opserve_server.serving.models.compatibility import breaking_changes, changes_for_canary
from opserve_server.serving.models.model import Model
from opserve_server.serving.models.version import Version
from opserve_server.serving.rollouts.labels import Labels, Trial


async def carry_out(model: Model, command: pb.RolloutRequest) -> None:
    """A label moves only to a version that has loaded. Raises a ServingError."""
    rollout = model.rollout
    decide = {command.CANARY: _canary, command.PROMOTE: _promote, command.ROLLBACK: _rollback}.get(command.action)
    if not decide:
        raise InvalidArgument("the action is not one of CANARY, PROMOTE and ROLLBACK")
    async with rollout.commanding:
        try:
            await rollout.refresh()
            await model.first_load()
            await rollout.command(await decide(model, command))
        except StartupError as fault:
            raise Unavailable(without_folders(str(fault))) from None
        finally:
            model.load_candidate(None)


async def _canary(model: Model, command: pb.RolloutRequest) -> Labels:
    shares = {key: getattr(command, key) for key in ("canary_percent", "shadow_percent") if command.HasField(key)}
    for key, percent in shares.items():
        if not 0 <= percent <= 100:
            raise InvalidArgument(f"{key} is {percent:g}; expected 0 to 100")
    stable, number = model.find(""), _named(model, command, "name the version to try")
    if number == stable.number:
        raise InvalidArgument(
            f"{stable.scheduler.label} already takes the model's traffic; "
            "give an older version the label with `opserve promote`, or `opserve rollback`, and then try this one"
        )
    if changes := changes_for_canary(stable.metadata, (await _loaded(model, number)).metadata):
        raise InvalidArgument(f"version {number} cannot share the callers of version {stable.number}: {changes[0]}")
    labels = model.rollout.labels
    trial = labels.trial if labels.trial and labels.trial.version == number else Trial(version=number)
    return labels.trying(replace(trial, **shares), stable.number)


async def _promote(model: Model, command: pb.RolloutRequest) -> Labels:
    number, before = _named(model, command, "name the version to promote"), model.default
    version = await _loaded(model, number)
    stable = next((each for each in model.serving if each.number == before), None)
    if stable and not command.force and (changes := breaking_changes(stable.metadata, version.metadata)):
        raise InvalidArgument(
            f"callers of version {before} could not call version {number}: {', '.join(changes)}. "
            "Give --force to promote it anyway"
        )
    return model.rollout.labels.promoting(number, before)


async def _rollback(model: Model, command: pb.RolloutRequest) -> Labels:
    rollout, stable = model.rollout, model.default
    if rollout.canary is not None:
        return rollout.labels.withdrawing(rollout.canary, "an operator withdrew it")
    if stable is None or (number := rollout.labels.fallback_among(_stored(model), stable)) is None:
        raise InvalidArgument(f"model {shown(model.name)} has no canary, and no earlier version to return to")
    await _loaded(model, number)
    return rollout.labels.rolling_back(number, stable)


def _named(model: Model, command: pb.RolloutRequest, advice: str) -> int:
    if not command.version and model.rollout.canary is not None:
        return model.rollout.canary
    stored = list(map(str, _stored(model)))
    if not command.version:
        raise InvalidArgument(f"model {shown(model.name)} has no canary, so {advice}; it has {listed(stored)}")
    if (number := command.version.lstrip("0") or "0") not in stored:
        raise NotFound(f"model {shown(model.name)} has no version {shown(command.version)}; it has {listed(stored)}")
    return int(number)


def _stored(model: Model) -> list[int]:
    if model.listing_fault:
        raise StartupError(f"model {shown(model.name)} cannot load another version now: {model.listing_fault}")
    return sorted(model.stored)


async def _loaded(model: Model, number: int) -> Version:
    model.load_candidate(number)
    while model.is_loading(number):
        await asyncio.sleep(0.02)
    return model.find(str(number))
