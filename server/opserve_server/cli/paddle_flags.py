"""Reads the command lines of Paddle Serving and FastDeploy: each flag is honoured, noted as idle, or refused."""

import re
from collections.abc import Sequence

from opserve_protos.wording import listed, shown
from opserve_server.base.errors import StartupError

# Joins the values of one --model. No argument can hold it.
CHAIN_SEPARATOR = "\0"

_RESPELT = {
    "--max_body_size": "--max-body-size",
    "--batch_infer_size": "--max-batch-size",
    "--op_max_batch": "--max-batch-size",
    "--served-model-name": "--name",
}
_NO_EFFECT = {
    flag: why
    for flags, why in (
        ("--workdir", "the log goes to standard error, and working files to the temporary folder"),
        ("--cpu_math_thread_num", "--thread sets the threads for all inference"),
        ("--runtime_thread_num --op_num", "requests are batched unless --batching is off"),
        ("--request_cache_size", "every request runs the model"),
        ("--enable_prometheus --prometheus_port", "metrics are always at /metrics, on --port"),
        ("--ir_optim --mem_optim --mem_optim_off --use_mkl", "ONNX Runtime optimises the model"),
        ("--use_calib", "no --precision needs calibration"),
        (
            "--use_trt --use_lite --use_xpu --use_ascend_cl --gpu_multi_stream --gpu_memory_mb --min_subgraph_size "
            "--trt_workspace_size --trt_use_static",
            "models run on ONNX Runtime, on --device",
        ),
        ("--use_multilang", "gRPC is always on, at --grpc-port"),
        ("--engine-worker-queue-port", "a model's worker is reached over a socket pair, which needs no port"),
        ("--cache-queue-port", "a model's worker holds its own cache"),
        ("--enable-prefix-caching --enable-chunked-prefill --enable-logprob", "that is on without a flag"),
        ("--product_name --container_id", "opserve reports to no one"),
    )
    for flag in flags.split()
}
_REFUSED = {
    r"--use_encryption_model|--encryption_rpc_port": "no caller would be asked for the key; decrypt the model first",
    r"--use_dist_model|--dist_\w+": "a part of a distributed model would answer as if it were the whole",
    r"--quantization": "a model runs as it was exported; use `opserve convert --quantize int8` or int4",
    r"--enable-expert-parallel": "--tensor-parallel-size gives each rank a share of every expert",
    r"--data-parallel-size": "start a server for each replica, or use --ray with --replicas",
}
_VERBS = {
    "stop": "send the server SIGTERM, or press Ctrl-C",
    "kill": "send the server SIGKILL",
    "check": "use `opserve check`",
}
_PLAIN_OPS = ("GeneralInferOp", "general_infer")


def translate(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments in opserve's own spelling, and notes for the user. Raises StartupError."""
    if arguments and arguments[0] in _VERBS:
        raise StartupError(f"there is no {shown(arguments[0])}; {_VERBS[arguments[0]]}")
    groups = _grouped(arguments[1:] if arguments and arguments[0] == "start" else arguments)
    translated, notes, gpu_ids, devices = [], [], [], []
    for flag, *values in groups:
        if why := next((why for pattern, why in _REFUSED.items() if re.fullmatch(pattern, flag)), None):
            raise StartupError(f"{flag} is not supported, and cannot be ignored: {why}")
        if flag in _NO_EFFECT:
            notes.append(f"{flag} has no effect here: {_NO_EFFECT[flag]}")
        elif flag == "--op":
            _check_ops(values)
        elif flag == "--gpu_ids":
            gpu_ids += [number.strip() for value in values for number in value.split(",") if number.strip()]
        elif flag == "--model" and values:
            translated += [flag, CHAIN_SEPARATOR.join(values)]
        elif flag in _RESPELT:
            translated += [_RESPELT[flag], *values[:1]]
            if len(set(values)) > 1:
                notes.append(f"{flag} has no effect past its first value, {values[0]}, which is for every model")
        else:
            devices += values if flag == "--device" else []
            translated += [flag, *values]
    if gpu_ids:
        translated += ["--device", _device(gpu_ids, devices)]
        if len(set(gpu_ids)) > 1:
            notes.append(f"--gpu_ids has no effect past its first GPU, {gpu_ids[0]}: start a server for each")
    return translated, notes


def _grouped(arguments: Sequence[str]) -> list[list[str]]:
    """Each flag, with the values that follow it."""
    groups: list[list[str]] = []
    for argument in arguments:
        if re.match(r"--\w[\w-]*=", argument):
            groups.append(argument.split("=", 1))
        elif not groups or re.match(r"-\D", argument):
            groups.append([argument])
        else:
            groups[-1].append(argument)
    return groups


def _check_ops(values: list[str]) -> None:
    if others := [op for value in values for op in value.split(",") if op not in ("", *_PLAIN_OPS)]:
        raise StartupError(
            f"--op {listed(others)} is not supported, and cannot be ignored: the answers would differ. "
            'Write its work as a step of a "pipeline"'
        )


def _device(gpu_ids: list[str], devices: list[str]) -> str:
    if set(gpu_ids) != {"-1"} and not all(map(str.isdecimal, gpu_ids)):
        raise StartupError(f"--gpu_ids is {shown(','.join(gpu_ids))}; expected numbers such as 0,1, or -1 for the CPU")
    device = "cpu" if gpu_ids[0] == "-1" else f"gpu:{gpu_ids[0]}"
    if devices and devices[-1].lower() not in (device, device.partition(":")[0]):
        raise StartupError(f"--device is {shown(devices[-1])}, but --gpu_ids means {device}; give one of them")
    return device
