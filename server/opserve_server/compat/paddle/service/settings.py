"""What a service's calls and its config.yml ask for. Each key is honoured, cannot change an answer, or is refused."""

import graphlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from opserve_protos.wording import listed, shown
from opserve_server.base.config.parsing import as_mapping, check_keys, fields_of, parse
from opserve_server.base.config.schema import Count, Port
from opserve_server.base.config.yaml_file import read_yaml
from opserve_server.base.errors import StartupError
from opserve_server.paddle_serving import Op, PipelineServer, RequestOp, ResponseOp, WebService
from opserve_server.paddle_serving.local_predict import TUNING

# These tune Paddle's processes, queues, batches and profiler.
_IDLE_TOP = ("worker_num", "build_dag_each_worker", "grpc_gateway_port")
_IDLE_DAG = (
    *("retry", "client_type", "channel_size", "channel_recv_frist_arrive"),
    *("use_profile", "tracer", "enable_prometheus", "prometheus_port"),
)
# Paddle Serving reads the last two only under local_service_conf, but its own examples also have them here.
_IDLE_OP = ("batch_size", "auto_batching_timeout", "device_type", "devices")
_CLIENT_CONF = "serving_client_conf.prototxt"
_REFUSED = {
    "use_encryption_model": "decrypt the model first",
    "encryption_key": "decrypt the model first",
}
_CPU, _GPU, _TENSOR_RT, _BY_DEVICES = 0, 1, 2, -1


@dataclass(frozen=True, kw_only=True)
class Settings:
    # A port that the service does not name is any free one.
    http_port: Port = 0
    rpc_port: Port = 0
    device: str = "cpu"
    precision: str = "fp32"


@dataclass(frozen=True, kw_only=True)
class _Model:
    model_config: str | None = None
    fetch_list: tuple[str, ...] = ()
    device_type: int = _BY_DEVICES
    devices: str = ""
    precision: str = "fp32"


@dataclass(frozen=True, kw_only=True)
class _DagSection:
    is_thread_op: bool = True


@dataclass(frozen=True, kw_only=True)
class _OpSection:
    concurrency: Count = 1
    # In milliseconds, for each try of `process`.
    timeout: float = -1
    retry: Count = 1
    fetch_list: tuple[str, ...] = ()
    server_endpoints: tuple[Annotated[str, Meta(pattern=r"^[^/\s]+:\d+$")], ...] = ()
    client_config: str | None = None
    # Not pipeline_grpc, which is for a call to another pipeline.
    client_type: Literal["brpc", "grpc", "local_predictor"] = "brpc"
    local_service_conf: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PlannedOp:
    op: Op
    folder: str | None
    fetch: tuple[str, ...]
    timeout_s: float | None
    concurrency: int
    # For a model on other servers: where they are, and its prototxt.
    endpoints: tuple[str, ...] = ()
    client_config: str = ""


@dataclass(frozen=True)
class Plan:
    settings: Settings
    request_op: RequestOp
    # Each comes after those that it follows.
    ops: list[PlannedOp]
    response_op: ResponseOp
    # Whether the requests in an op share its object. Otherwise Paddle Serving gives each a process.
    is_thread_op: bool


def web_settings(service: WebService) -> Settings:
    if service._device not in ("cpu", "gpu"):
        raise StartupError(f"prepare_server(device={shown(service._device)}) is not supported; use cpu or gpu")
    # Paddle Serving goes by the GPUs that are named, whatever `device` says.
    given = {"http_port": service.port, "device": _first_gpu(service._gpus) or "cpu", "precision": service.precision}
    return parse(Settings, given, "prepare_server")


def pipeline_plan(server: PipelineServer, locate: Callable[[str], Path] = Path) -> Plan:
    """`locate` gives the file to read for a path."""
    if server._response_op is None or (config := server._config) is None:
        raise StartupError("call prepare_pipeline_config, or set_response_op and prepare_server, before the start")
    request_op, ops = _in_order(server._response_op)
    try:
        document = as_mapping(read_yaml(locate(_absolute(config))) if isinstance(config, str) else config, "the file")
        if isinstance(config, str) and not document:
            raise StartupError("the file is empty, so no op would have its model")
        check_keys(document, ("http_port", "rpc_port", "dag", "op", *_IDLE_TOP), "")
        dag = _section(_DagSection, as_mapping(document.get("dag"), "dag"), _IDLE_DAG, "dag")
        planned, models = [], []
        for op in ops:
            given = {**as_mapping(as_mapping(document.get("op"), "op").get(op.name), f"op.{op.name}"), **op._settings}
            section = _section(_OpSection, given, _IDLE_OP, f"op.{op.name}")
            model = _section(
                _Model, section.local_service_conf, (*TUNING, "client_type"), f"op.{op.name}.local_service_conf"
            )
            timeout_s = section.timeout * section.retry / 1000 if section.timeout > 0 else None
            if section.server_endpoints:
                remote = section.server_endpoints, _client_config(section.client_config, op.name)
                planned.append(PlannedOp(op, None, section.fetch_list, timeout_s, section.concurrency, *remote))
                continue
            folder = model.model_config and _absolute(model.model_config)
            planned.append(
                PlannedOp(op, folder, model.fetch_list or section.fetch_list, timeout_s, section.concurrency)
            )
            models += [model] if folder else []
        ports = {key: port for key in ("http_port", "rpc_port") if (port := document.get(key)) != -1}
        settings = parse(Settings, ports | _placement(models), "")
    except StartupError as fault:
        raise StartupError(f"{config if isinstance(config, str) else 'yml_dict'}: {fault}") from None
    return Plan(settings, request_op, planned, server._response_op, dag.is_thread_op)


def _absolute(path: str) -> str:
    """Paths are relative to the working folder, as they are in Paddle Serving."""
    return os.path.abspath(path)  # noqa: PTH100  (Path's keeps "..")


def _client_config(path: str | None, op: str) -> str:
    if not path:
        raise StartupError(f"op.{op} has server_endpoints, and so needs a client_config, the path of a {_CLIENT_CONF}")
    return _absolute(path if path.endswith(".prototxt") else f"{path}/{_CLIENT_CONF}")


def _section(schema: Any, given: Mapping[str, Any], idle: tuple[str, ...], where: str) -> Any:
    for key, cure in _REFUSED.items():
        if given.get(key):
            raise StartupError(f"{where}.{key} is not supported: {cure}")
    check_keys({key: None for key in given if key not in _REFUSED}, (*fields_of(schema), *idle), where)
    return parse(schema, {key: given[key] for key in given.keys() & fields_of(schema)}, where)


def _in_order(response_op: ResponseOp) -> tuple[RequestOp, list[Op]]:
    follows: dict[Op, list[Op]] = {}
    waiting = list(response_op.get_input_ops())
    for op in waiting:
        if op not in follows:
            follows[op] = op.get_input_ops()
            waiting += follows[op]
    if len(set(names := [op.name for op in follows])) < len(names):
        raise StartupError(f"two ops have one name, among {listed(names)}")
    starts = [op for op in follows if not follows[op]]
    if len(starts) != 1 or not isinstance(starts[0], RequestOp):
        raise StartupError(f"a pipeline starts at one RequestOp, but this one at {listed([op.name for op in starts])}")
    ordered = list(graphlib.TopologicalSorter(follows).static_order())
    for place, op in enumerate(ordered):
        if strays := [target.name for target in op.get_jump_to_ops() if target not in ordered[place:]]:
            raise StartupError(f"the jump_to_ops of op {shown(op.name)} has {listed(strays)}, which is not after it")
    return starts[0], ordered[1:]


def _placement(models: list[_Model]) -> dict[str, str]:
    """A service has one device, which is the first GPU that any of its models names, and one precision."""
    gpus = []
    for model in models:
        if model.device_type not in (_BY_DEVICES, _CPU, _GPU, _TENSOR_RT):
            raise StartupError(f"device_type {model.device_type} is not supported; use 0 for the CPU or 1 for a GPU")
        if model.device_type != _CPU:
            gpus.append(_first_gpu(model.devices) or (None if model.device_type == _BY_DEVICES else "gpu:0"))
    if len(precisions := {model.precision.lower() for model in models} or {"fp32"}) > 1:
        raise StartupError(f"the ops have the precisions {listed(sorted(precisions))}; give them all the same")
    return {"device": next(filter(None, gpus), "cpu"), "precision": precisions.pop()}


def _first_gpu(numbers: object) -> str | None:
    """Paddle Serving takes 0, "0,1" or ["0", "1"], and -1 or "" for none."""
    first = re.search(r"-?\d+", str(numbers))
    return f"gpu:{first[0]}" if first and first[0] != "-1" else None
