"""The `id_reader` op: for callers that tokenise text themselves, and send only the ids."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.wording import counted, shown
from opserve_server.base.config.parsing import parse
from opserve_server.base.errors import StartupError
from opserve_server.ops.feeder import Feeder, FeederOptions, any_rows
from opserve_server.ops.interface import Context, Setup, Signature, Tensors
from opserve_server.runtime.batching.padding import with_length
from opserve_server.runtime.input_roles import Role, input_roles
from opserve_server.tokenization.architectures import read_architecture


@dataclass(frozen=True, kw_only=True)
class _Options(FeederOptions):
    pad_id: Annotated[int, Meta(ge=0)] | None = None


class IdReader(Feeder):
    """Makes the mask, segments and positions that a request leaves out, and pads to a fixed length."""

    row_wise = True

    def __init__(self, setup: Setup) -> None:
        options = parse(_Options, setup.options, "")
        if not options.source:
            raise StartupError('it needs an infer step after it, or a "source"')
        self._find_model(options, setup)
        specs = {role: self._specs[key] for key, role in input_roles(self._specs).items()}
        self._targets = {role: any_rows(spec) for role, spec in specs.items() if len(spec.shape or ()) > 1}
        # A model that takes flat ids, or ids for several tables, has nothing to fill in.
        if "ids" not in self._targets:
            self._targets = {}
        architecture = read_architecture(self._folder)
        self._pad_id = architecture.pad_id if options.pad_id is None else options.pad_id
        self._first_position = architecture.first_position

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        takes = [
            replace(spec, shape=(-1, -1, *(spec.shape or ())[2:]), optional=role != "ids")
            for role, spec in self._targets.items()
        ]
        return Signature(takes, list(self._targets.values()))

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        if not self._targets:
            return {}
        name, shape = self._targets["ids"].name, self._targets["ids"].shape or ()
        rows, length = inputs[name].shape[:2]
        if 0 < shape[1] < length:
            raise InvalidArgument(
                f"input {shown(name)} has {length} tokens in a row; the model takes at most {shape[1]}"
            )
        given = {}
        for role, spec in self._targets.items():
            if (array := inputs.get(spec.name)) is not None:
                if array.shape[1] != length:
                    raise InvalidArgument(
                        f"input {shown(spec.name)} has {counted(array.shape[1], 'value')} in a row, "
                        f"but {shown(name)} has {length}"
                    )
                given[role] = array
        mask = (given["mask"] != 0 if "mask" in given else given["ids"] != self._pad_id).reshape(rows, length)
        tensors, pads = token_tensors(self._targets, given, mask, self._first_position), {name: self._pad_id or 0}
        return {key: with_length(array, max(shape[1], length), pads.get(key, 0)) for key, array in tensors.items()}


def token_tensors(
    targets: Mapping[Role, TensorSpec], given: Mapping[Role, Array], mask: Array, first: int
) -> dict[str, Array]:
    """Those of `targets` that are not `given` follow from the mask. Positions count from `first`."""
    arrays = {"mask": mask, "segments": 0 * mask, "positions": (mask.cumsum(1) - 1 + first) * mask, **given}
    tensors = {}
    for role, spec in targets.items():
        array = arrays[role].astype(spec.dtype, copy=False)
        # Some models want [rows, length, 1].
        tensors[spec.name] = array.reshape(array.shape + (1,) * (len(spec.shape or ()) - array.ndim))
    return tensors
