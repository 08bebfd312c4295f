"""The op that a model with `backend: "python"` becomes."""

import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from opserve_common.open_inference.documents import as_document
from opserve_protos.errors import Internal, InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.base.storage import stamp_of
from opserve_server.compat.triton.format.instance_groups import instance_count
from opserve_server.compat.triton.format.member import Member
from opserve_server.compat.triton.format.tensors import declared
from opserve_server.compat.triton.ops.batches import merges, rows_of
from opserve_server.compat.triton.ops.python_backend.auto_complete import ModelConfig
from opserve_server.compat.triton.ops.python_backend.environment import use_environment
from opserve_server.compat.triton.ops.python_backend.imports import Modules
from opserve_server.compat.triton.ops.python_backend.instance import Instance
from opserve_server.compat.triton.ops.python_backend.instances import Instances
from opserve_server.compat.triton.ops.python_backend.job import Job
from opserve_server.compat.triton.ops.python_backend.utils_module import NAMES, utils_module
from opserve_server.compat.triton.ops.tensor_map import TensorMap, stated_signature
from opserve_server.compat.triton.ops.warmup import warm_up
from opserve_server.ops.interface import Batching, Context, LastPart, Op, Setup, Signature, Tensors

# How many requests a decoupled model may be answering at once.
_STREAMS = 64
# Each has a thread, and its own copy of what it loads.
_MAX_INSTANCES = 128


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
        if (count := instance_count(member.config)) > _MAX_INSTANCES:
            raise StartupError(f"instance_group has {count} instances; the limit is {_MAX_INSTANCES}")
        instances = [Instance(setup.settings, utils.InferenceRequest) for _ in range(count)]
        self._instances = Instances(instances, setup.settings.timeout_s, self._arranged)

        def read(path: str) -> bytes:
            return (setup.files.file(path) if self._loading else Path(path)).read_bytes()

        load_class = functools.partial(_model_class, member.folder, file, utils, read)
        first_class = instances[0].call(load_class)
        member = instances[0].call(_completed, member, first_class, setup.device)
        self._config = member.config
        self.decoupled = self.streams = member.config.model_transaction_policy.decoupled
        own = stated_signature(member)
        # Triton lets a response leave out any output.
        own = replace(own, gives=[replace(spec, optional=True) for spec in own.gives])
        self._map, self._outputs = TensorMap(own, member, checks_shapes=False), frozenset(member.outputs)
        # A worker has a slot for each thread, which may be too few. In an ensemble, slots would turn batching off.
        wants_slots = count > setup.threads and member.input_map is None
        rows = member.config.max_batch_size if merges(member.config) else 1
        self._slots = _STREAMS if self.decoupled else min(count * rows, _STREAMS) if wants_slots else 0

        try:
            for number, (instance, name) in enumerate(zip(instances, _instance_names(member), strict=True)):
                instance.config = member.config
                instance.model = instance.call(instance.call(load_class) if number else first_class)
                if hasattr(instance.model, "initialize"):
                    instance.call(instance.model.initialize, _arguments(member, name, setup.device))
                warm_up(member, member.inputs, functools.partial(self._warm_up, number))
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
        config = self._config
        reason = f"its configuration {'lets' if merges(config) else 'does not let'} requests share a batch"
        return Batching(merges(config), reason, self._slots, max_rows=config.max_batch_size)

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        jobs = [self._job(inputs, ctx) for inputs, ctx in requests]
        self._instances.submit([job for job in jobs if not job.ended])
        return [self._only_response(job) for job in jobs]

    def stream(self, inputs: Tensors, ctx: Context) -> Iterator[Tensors]:
        if not (job := self._job(inputs, ctx)).ended:
            self._instances.submit([job])
        for outputs, final in self._instances.responses(job):
            if isinstance(part := self._map.outwards(outputs), Exception):
                raise part
            ctx.reply_parameters.update(outputs.parameters)
            yield LastPart(part) if final else part

    def close(self) -> None:
        self._instances.close()

    def _arranged(self, batch: list[Job]) -> list[Job]:
        """What `execute` gets for a batch."""
        return batch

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
            responses = [outputs for outputs, _ in itertools.islice(self._instances.responses(job), 2)]
        except BaseException as failure:
            return failure
        if len(responses) == 1:
            job.ctx.reply_parameters.update(responses[0].parameters)
            return self._map.outwards(responses[0])
        if not self.decoupled:
            return Internal(
                f"{shown(self._name)} gave {'several responses' if responses else 'no response'}, but is not decoupled"
            )
        return InvalidArgument(
            f"{shown(self._name)} is decoupled, and gave {'several responses' if responses else 'no response'} where "
            "one was needed; call it over a gRPC stream. In an ensemble, only the last decoupled step streams"
        )

    def _warm_up(self, instance: int, inputs: Tensors, ctx: Context) -> None:
        self._instances.submit([job := Job(inputs, ctx, self._outputs, instance)])
        list(self._instances.responses(job))


def _model_class(folder: Path, file: Path, utils: ModuleType, read: Callable[[str], bytes]) -> Any:
    """Each call imports the model's modules afresh, since in Triton each instance has its own global variables."""
    # As in Triton, the version's folder is both a package and a place to look for modules.
    modules = Modules(folder, [file.parent, folder], dict.fromkeys(NAMES, utils), read)
    module = modules.load(".".join(file.relative_to(folder).with_suffix("").parts))
    if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
        raise StartupError(f"{file} needs a class TritonPythonModel with an execute method")
    return module.TritonPythonModel


def _completed(member: Member, model_class: Any, device: str) -> Member:
    """With what `auto_complete_config` adds, and the defaults that a model may read."""
    config = copy.deepcopy(member.config)
    config.name, config.backend, config.default_model_filename = member.folder.name, "python", member.source.name
    if not config.instance_group:
        config.instance_group.add(kind=pb.InstanceGroup.KIND_CPU if device == "cpu" else pb.InstanceGroup.KIND_GPU)
    for number, group in enumerate(config.instance_group):
        group.name, group.count = group.name or f"{config.name}_{number}", max(group.count, 1)
    if not hasattr(model_class, "auto_complete_config"):
        return replace(member, config=config)
    model_class.auto_complete_config(ModelConfig(config))
    inputs, outputs = (declared(config, role, member.folder) for role in ("input", "output"))
    return replace(member, config=config, inputs={**member.inputs, **inputs}, outputs={**member.outputs, **outputs})


def _instance_names(member: Member) -> list[str]:
    return [f"{group.name}_{number}" for group in member.config.instance_group for number in range(group.count)]


def _arguments(member: Member, instance_name: str, device: str) -> dict[str, str]:
    kind, _, number = device.partition(":")
    return {
        "model_config": json.dumps(as_document(member.config)),
        "model_instance_kind": kind.upper(),
        "model_instance_name": instance_name,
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
