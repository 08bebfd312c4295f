"""Turns a model's folder, with its config.pbtxt, into the one configuration schema."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import shown
from opserve_server.base.config.formats import FolderConfig, ModelFormat
from opserve_server.base.config.loading import check_priorities
from opserve_server.base.config.schema import ModelConfig, StepConfig
from opserve_server.base.errors import StartupError, explaining
from opserve_server.base.locations import BUILTIN_DIR
from opserve_server.base.storage import generates, version_folders
from opserve_server.compat.triton.format import steps
from opserve_server.compat.triton.format.files import CONFIG_FILE, read_config
from opserve_server.compat.triton.format.settings import model_settings
from opserve_server.compat.triton.format.support import check_supported, ignored_settings

_MAX_STEPS = 256


class TritonFormat(ModelFormat):
    config_file = CONFIG_FILE
    data_folders = ("warmup", "initial_state", "configs")
    scalar_advice = f"; a {CONFIG_FILE} needs reshape {{ shape: [] }} for a scalar"

    def read_folder(self, folder: Path, defaults: ModelConfig, overrides: Mapping[str, Any]) -> FolderConfig:
        with explaining(f"{folder / CONFIG_FILE}: "):
            config = read_config(folder)
            check_supported(config)
            if config.name not in ("", folder.name):
                raise StartupError(
                    f"name is {shown(config.name)}, but the folder is {shown(folder.name)}; make them equal"
                )
            settings = model_settings(config)
            read = _ensemble if config.ensemble_scheduling.step else _model
            check_priorities(model := replace(defaults, **settings))
            versions = read(folder, config, model)
        versions = {number: replace(version, **overrides) for number, version in versions.items()}
        generating = any(generates(Path(version.source)) for version in versions.values() if version.source)
        python = any(step.op in steps.PYTHON_OPS for version in versions.values() for step in version.pipeline or ())
        ignored = ", ".join(ignored_settings(config, generates=generating, python=python))
        warning = f"these settings of its {CONFIG_FILE} have no effect: {ignored}" if ignored else ""
        return FolderConfig(replace(defaults, **{**settings, **overrides}), versions, warning, config)


def _model(folder: Path, config: pb.ModelConfig, model: ModelConfig) -> dict[int, ModelConfig]:
    read, versions = steps.read_member(folder, config), {}
    for number, version in version_folders(folder).items():
        member = steps.at_version(read, version)
        versions[number] = replace(model, source=str(member.source))
        if steps.is_python(member):
            # Its step reads its own files. A source would have to be an ONNX model.
            versions[number] = replace(model, source=None)
        elif config == pb.ModelConfig():
            # With no file, the default pipeline applies.
            continue
        versions[number] = _with_pipeline(versions[number], (steps.model_step(member),))
    return versions


def _ensemble(folder: Path, config: pb.ModelConfig, model: ModelConfig) -> dict[int, ModelConfig]:
    # Nested ensembles multiply.
    members = list(itertools.islice(steps.ensemble_members(folder, config, model.repositories), _MAX_STEPS + 1))
    if len(members) > _MAX_STEPS:
        raise StartupError(f"the ensemble has too many steps; the limit is {_MAX_STEPS}")
    own = [model_settings(member.config) for member in members]
    # A pipeline has one device: the first that a step names, other than the CPU.
    devices = sorted((settings["device"] for settings in own if "device" in settings), key="cpu".__eq__)
    model = replace(model, source=None, device=devices[0] if devices else model.device)
    model = _with_pipeline(model, steps.ensemble_pipeline(folder, config, members))
    if limits := [settings["max_batch_size"] for settings in own if "max_batch_size" in settings]:
        model = replace(model, max_batch_size=min(limits))
    if stateful := [settings for settings in own if "max_sequence_idle_s" in settings]:
        for key in ("max_sequence_idle_s", "max_open_sequences", "max_request_rows"):
            if limits := [settings[key] for settings in stateful if key in settings]:
                model = replace(model, **{key: min(limits)})
    # Its version folder is empty, and git does not keep such a folder.
    return dict.fromkeys(version_folders(folder) or [1], model)


def _with_pipeline(model: ModelConfig, pipeline: tuple[StepConfig, ...]) -> ModelConfig:
    # A pipeline's base_dir is searched for modules, and only a model.py imports from a repository, for itself.
    return replace(model, pipeline=pipeline, base_dir=BUILTIN_DIR)
