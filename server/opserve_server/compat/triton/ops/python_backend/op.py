"""The op that a model with `backend: "python"` becomes."""

import contextlib
import copy
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opserve_common.open_inference.documents import as_document
from opserve_protos.errors import Internal, InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.base.storage import stamp_of
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.format.tensors import declared
from opserve_server.compat.triton.ops.batches import merges, rows_of
from opserve_server.compat.triton.ops.python_backend.auto_complete import ModelConfig
from opserve_server.compat.triton.ops.python_backend.environment import use_environment
from opserve_server.compat.triton.ops.python_backend.imports import Modules
from opserve_server.compat.triton.ops.python_backend.instance import Instance, Job
from opserve_server.compat.triton.ops.python_backend.utils_module import NAMES, utils_module
from opserve_server.compat.triton.ops.tensor_map import TensorMap, stated_signature
from opserve_server.compat.triton.ops.warmup import warm_up
from opserve_server.ops.interface import Batching, Context, LastPart, Op, Setup, Signature, Tensors

# How many requests a decoupled model may be answering at once.
_STREAMS = 64


class PythonModel(Op):
    runs_model = exact_signature = takes_bytes = True

    def __init__(self, setup: Setup) -> None:
        member: Member = setup.options["member"]
        self._demand, self._name, self._loading = setup.demand, member.folder.name, True
        file = Path(setup.options["source"])
        # It names a missing file, and has the server watch for it.
        setup.files.file(str(file))
        environment = use_environment(member, setup)
        stamps = {path: stamp_of(path, ()) for path in _data_files(member.folder, file.parent, environment)}
        utils = utils_module(setup, file.parent)
        self._instance = instance = Instance(setup.settings, utils.InferenceRequest)

        def read(path: str) -> bytes:
            return (setup.files.file(path) if self._loading else Path(path)).read_bytes()

        # As in Triton, the version's folder is both a package and a place to look for modules.
        modules = Modules(member.folder, [file.parent, member.folder], dict.fromkeys(NAMES, utils), read)
        module = instance.call(modules.load, ".".join(file.relative_to(member.folder).with_suffix("").parts))
        if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
            raise StartupError(f"{file} needs a class TritonPythonModel with an execute method")
        member = instance.call(_completed, member, module.TritonPythonModel, setup.device)
        instance.config = self._config = member.config
        self.decoupled = self.streams = member.config.model_transaction_policy.decoupled
        own = stated_signature(member)
        # Triton lets a response leave out any output.
        own = replace(own, gives=[replace(spec, optional=True) for spec in own.gives])
        self._map, self._outputs = TensorMap(own, member, checks_shapes=False), frozenset(member.outputs)

        instance.model = instance.call(module.TritonPythonModel)
        try:
            if hasattr(instance.model, "initialize"):
                instance.call(instance.model.initialize, _arguments(member, setup.device))
            warm_up(member, member.inputs, self._warm_up)
        except FileNotFoundError as missing:
            # The fix may be to add that file.
            setup.files.watch(Path(str(missing.filename)).absolute())
            raise
        finally:
            self._loading = False
            # A file that the model writes while it loads would otherwise reload it without end.
            for path, stamp in stamps.items():
                if stamp_of(path, ()) == stamp:
                    setup.files.watch(path)

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return self._map.signature

    def describe_batching(self) -> Batching:
        reason = f"its configuration has {'' if merges(self._config) else 'no '}dynamic_batching"
        return Batching(merges(self._config), reason, _STREAMS if self.decoupled else 0)

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        jobs = [self._job(inputs, ctx) for inputs, ctx in requests]
        self._instance.submit([job for job in jobs if not job.ended])
        return [self._only_response(job) for job in jobs]

    def stream(self, inputs: Tensors, ctx: Context) -> Iterator[Tensors]:
        if not (job := self._job(inputs, ctx)).ended:
            self._instance.submit([job])
        for outputs, final in self._instance.responses(job):
            if isinstance(part := self._map.outwards(outputs), Exception):
                raise part
            yield LastPart(part) if final else part

    def close(self) -> None:
        with contextlib.closing(self._instance) as instance:
            if hasattr(instance.model, "finalize"):
                instance.call(instance.model.finalize)

    def _job(self, inputs: Tensors, ctx: Context) -> Job:
        wanted = self._outputs - self._map.own_demand(self._demand(ctx.fetch)).unwanted
        job = Job(self._map.inwards(inputs), ctx, wanted)
        # The server does not know a limit that auto_complete_config sets, nor that of an ensemble's step.
        if 0 < (limit := self._config.max_batch_size) < (rows := rows_of(self._config, job.inputs)):
            job.end(
                InvalidArgument(
                    f"the request has {rows} rows; {shown(self._name)} takes at most {limit} (max_batch_size)"
                )
            )
        return job

    def _only_response(self, job: Job) -> Any:
        try:
            responses = [outputs for outputs, _ in itertools.islice(self._instance.responses(job), 2)]
        except BaseException as failure:
            return failure
        if len(responses) == 1:
            return self._map.outwards(responses[0])
        if not self.decoupled:
            return Internal(
                f"{shown(self._name)} gave {'several responses' if responses else 'no response'}, but is not decoupled"
            )
        return InvalidArgument(
            f"{shown(self._name)} is decoupled, and gave {'several responses' if responses else 'no response'} where "
            "one was needed; call it over a gRPC stream. In an ensemble, only the last decoupled step streams"
        )

    def _warm_up(self, inputs: Tensors, ctx: Context) -> None:
        self._instance.submit([job := Job(inputs, ctx, self._outputs)])
        list(self._instance.responses(job))


def _completed(member: Member, model_class: Any, device: str) -> Member:
    """With what `auto_complete_config` adds, and the defaults that a model may read."""
    config = copy.deepcopy(member.config)
    config.name, config.backend, config.default_model_filename = member.folder.name, "python", member.source.name
    if not config.instance_group:
        config.instance_group.add(kind=pb.InstanceGroup.KIND_CPU if device == "cpu" else pb.InstanceGroup.KIND_GPU)
    for number, group in enumerate(config.instance_group):
        group.name, group.count = group.name or f"{config.name}_{number}", group.count or 1
    if not hasattr(model_class, "auto_complete_config"):
        return replace(member, config=config)
    model_class.auto_complete_config(ModelConfig(config))
    inputs, outputs = (declared(config, role, member.folder) for role in ("input", "output"))
    return replace(member, config=config, inputs={**member.inputs, **inputs}, outputs={**member.outputs, **outputs})


def _arguments(member: Member, device: str) -> dict[str, str]:
    kind, _, number = device.partition(":")
    return {
        "model_config": json.dumps(as_document(member.config)),
        "model_instance_kind": kind.upper(),
        "model_instance_name": f"{member.config.instance_group[0].name}_0",
        "model_instance_device_id": number or "0",
        "model_repository": str(member.folder),
        "model_version": member.source.relative_to(member.folder).parts[0],
        "model_name": member.config.name,
    }


def _data_files(folder: Path, version: Path, environment: Path | None) -> Iterator[Path]:
    """The files that a model may read: those of its version, and those beside the versions."""
    for top in (version, *(path for path in folder.iterdir() if not path.name.isdecimal() and path != environment)):
        for path in top.rglob("*") if top.is_dir() else [top]:
            hidden = any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
            if path.is_file() and not hidden and path.suffix != ".log" and environment not in path.parents:
                yield path
