"""A load request that carries its own configuration or files, as a model's folder outside the repositories."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path

from google.protobuf import json_format, text_format

from opserve_protos import limits
from opserve_protos.errors import InvalidArgument, NotFound, PermissionDenied
from opserve_protos.v1 import model_config_pb2 as config_pb
from opserve_protos.v1 import open_inference_pb2 as pb
from opserve_protos.wording import shown
from opserve_server.base.storage import graphs_in
from opserve_server.compat.triton.format.files import CONFIG_FILE, inside, read_config

_FILE = "file:"
_RUNS_NO_CODE = {"", "onnxruntime", "onnxruntime_onnx", "ensemble"}


class LoadRequest:
    """Raises a ServingError for parameters that are unsound, or not allowed."""

    def __init__(self, parameters: Mapping[str, pb.ControlRequest.Value], *, allow_uploads: bool) -> None:
        self._allow_uploads = allow_uploads
        self._files: dict[str, bytes] = {}
        for key, value in sorted(parameters.items()):
            if key.startswith(_FILE) and not allow_uploads:
                raise PermissionDenied(
                    "this server takes no uploaded files; copy them into the repository, "
                    "or serve with --allow-model-uploads"
                )
            if key.startswith(_FILE) and value.HasField("bytes_param"):
                self._files[key.removeprefix(_FILE)] = value.bytes_param
            elif key != "config" or not value.HasField("string_param"):
                raise InvalidArgument(
                    f'cannot take the load parameter {shown(key)}; expected a text in "config", or bytes in "file:PATH"'
                )
        if "config" not in parameters:
            raise InvalidArgument('a load request with files needs the parameter "config" too')
        if len(self._files) > limits.MAX_NAMES:
            raise InvalidArgument(f"the request has {len(self._files)} files; the limit is {limits.MAX_NAMES}")
        if len(text := parameters["config"].string_param) > limits.MAX_PARAMETERS_BYTES:
            raise InvalidArgument(f'"config" has {len(text)} characters; the limit is {limits.MAX_PARAMETERS_BYTES}')
        try:
            self._config = json_format.Parse(text.removeprefix("\ufeff"), config_pb.ModelConfig())
        except json_format.ParseError as fault:
            reason = " ".join(str(fault).replace(f"{config_pb.DESCRIPTOR.package}.", "").split())
            raise InvalidArgument(f'"config" is not a model\'s configuration in JSON: {reason}') from None

    def check_steps(self, may_call: Callable[[str], bool]) -> None:
        """Otherwise a team could reach any model, as the step of an ensemble of its own."""
        for step in self._config.ensemble_scheduling.step:
            if not may_call(step.model_name):
                raise PermissionDenied(f"the step {shown(step.model_name)} is not among this team's `models`")

    def fill(self, folder: Path, stored: Path | None) -> None:
        """`stored` is the model's folder in the repositories. Uploaded files take the place of all that it holds."""
        (folder / CONFIG_FILE).write_text(text_format.MessageToString(self._config), "utf-8")
        if self._files:
            for name, contents in self._files.items():
                _write(inside(folder, name, "the path of an uploaded file"), name, contents)
            return
        if stored is None:
            raise NotFound(f"unknown model {shown(folder.name)}; the repository has no files for this configuration")
        if not self._allow_uploads:
            _check_reach(self._config, stored)
        for entry in stored.iterdir():
            if entry.name != CONFIG_FILE:
                (folder / entry.name).symlink_to(entry)


def _write(path: Path, name: str, contents: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(contents)
    except OSError as fault:
        raise InvalidArgument(f"cannot write the uploaded file {shown(name)}: {fault.strerror}") from None


def _check_reach(asked: config_pb.ModelConfig, folder: Path) -> None:
    """A caller who may not upload may not choose what code runs, steer that code, or have other files read out."""
    given, stored = _with_backend(asked, folder), _with_backend(read_config(folder), folder)
    keys = ["model_operations"] if given.model_operations.op_library_filename else []
    if _may_run_code(given) or _may_run_code(stored):
        keys += ["backend", "runtime", "default_model_filename", "parameters"]
    changed = [key for key in keys if getattr(given, key) != getattr(stored, key)]
    changed += ["platform"] if given.platform not in {*_RUNS_NO_CODE, stored.platform, stored.backend} else []
    changed += [key for key, _ in sorted(_files_named(given) - _files_named(stored))]
    if changed:
        raise PermissionDenied(
            f"a load request may not change {changed[0]}, since that chooses what the server runs or reads; "
            f"keep the value in the model's {CONFIG_FILE}, edit that file, or serve with --allow-model-uploads"
        )


def _with_backend(config: config_pb.ModelConfig, folder: Path) -> config_pb.ModelConfig:
    """If it names no backend, a model.py that is alone in its version runs."""
    completed = copy.deepcopy(config)
    if not (config.backend or config.platform) and any(
        not graphs_in(file.parent, ()) for file in folder.glob("*/model.py")
    ):
        completed.backend = "python"
    return completed


def _may_run_code(config: config_pb.ModelConfig) -> bool:
    return not {config.platform, config.backend} <= _RUNS_NO_CODE or config.default_model_filename.endswith(".py")


def _files_named(config: config_pb.ModelConfig) -> set[tuple[str, str]]:
    """Those whose contents could reach a caller, with the setting that names each."""
    named = {("label_filename", output.label_filename) for output in config.output}
    named |= {("data_file", each.data_file) for state in config.sequence_batching.state for each in state.initial_state}
    return {(key, name) for key, name in named if name}
