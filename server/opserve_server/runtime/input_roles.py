"""Tells, from their names, what a text model's inputs are for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from opserve_protos import dtypes
from opserve_protos.metadata import TensorSpec

Role = Literal["ids", "mask", "segments", "positions"]

_NAMES: dict[Role, tuple[str, ...]] = {
    "ids": ("input_ids", "input_word_ids", "token_ids", "src_ids", "ids", "tokens"),
    "mask": ("attention_mask", "input_mask", "padding_mask", "attn_mask", "attention_masks", "mask"),
    "segments": ("token_type_ids", "segment_ids", "input_type_ids", "sent_ids"),
    "positions": ("position_ids", "pos_ids"),
}
_LENGTHS = ("length", "lengths", "seq_len", "seq_lens", "seq_length", "seq_lengths", "sequence_length", "input_lengths")
_ROLES = {name: role for role, names in _NAMES.items() for name in names}


def role_of(name: str) -> Role | None:
    # TensorFlow exports end their names in ":0".
    return _ROLES.get(name.partition(":")[0].lower())


def is_length(name: str) -> bool:
    """Whether the input holds each row's length."""
    return name.partition(":")[0].lower() in _LENGTHS


def with_fillable_marked(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Marks `from_offsets` the inputs that follow from the lengths of a request's sequences.

    Where a mask or lengths let rows be padded to a fixed length, the ids are marked too.
    """
    roles = {name: role_of(name) for name, spec in specs.items() if spec.batch_axis and len(spec.shape or ()) > 1}
    fillable = {name for name, spec in specs.items() if is_length(name) and spec.batch_axis}
    if "ids" in roles.values():
        padded = bool(fillable) or "mask" in roles.values()
        for name, role in roles.items():
            free = (specs[name].shape or ())[1] == -1
            if role and -1 not in (specs[name].shape or ())[2:] and (role != "ids" if free else padded):
                fillable.add(name)
    return {name: replace(spec, from_offsets=name in fillable) for name, spec in specs.items()}


def input_roles(specs: Mapping[str, TensorSpec]) -> dict[str, Role]:
    """The role of each input that has one, by the keys of `specs`. Empty unless one takes token ids."""
    roles: dict[str, Role] = {
        key: role
        for key, spec in specs.items()
        if (role := role_of(spec.name) or role_of(key)) and spec.dtype != "string"
    }
    if "ids" not in roles.values():
        others = [key for key, spec in specs.items() if key not in roles and not spec.optional]
        if len(others) != 1 or not (specs[others[0]].id_limit and dtypes.is_integer(specs[others[0]].dtype)):
            return {}
        roles[others[0]] = "ids"
    return roles
