"""Whether the callers of one version can call another."""

from opserve_protos.metadata import ModelMetadata, TensorSpec
from opserve_protos.wording import shown, suggestion


def breaking_changes(old: ModelMetadata, new: ModelMetadata) -> list[str]:
    """A phrase for each difference that would make `new` refuse a request that `old` takes."""
    changes = []
    for name, before in old.inputs.items():
        if (after := new.inputs.get(name)) is None:
            changes.append(f"it has no input {shown(name)}{suggestion(name, new.inputs.keys() - old.inputs.keys())}")
        elif not _takes_all_of(after, before):
            changes.append(f"its input {before} became {after}")
        elif before.nullable and not after.nullable:
            changes.append(f"its input {shown(name)} takes no missing values")
    added = [spec for name, spec in new.inputs.items() if name not in old.inputs and not spec.optional]
    changes += [f"it needs the new input {spec}" for spec in added]
    if not new.undeclared_outputs:
        changes += [f"it has no output {shown(name)}" for name in old.outputs if name not in new.outputs]
    return changes


def changes_for_canary(stable: ModelMetadata, canary: ModelMetadata) -> list[str]:
    """Callers read a canary's answers by the stable version's metadata, so its outputs must mean the same too."""
    changed = (name for name, spec in stable.outputs.items() if canary.outputs.get(name, spec) != spec)
    outputs = [f"its output {shown(name)} has another type, shape or list of classes" for name in changed]
    return breaking_changes(stable, canary) + outputs


def _takes_all_of(after: TensorSpec, before: TensorSpec) -> bool:
    if after.dtype != before.dtype or (before.optional and not after.optional):
        return False
    if after.shape is None or before.shape is None:
        return after.shape is None
    return len(after.shape) == len(before.shape) and all(
        new in (-1, old) for new, old in zip(after.shape, before.shape, strict=True)
    )
