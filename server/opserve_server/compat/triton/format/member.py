"""One model of a repository, as the step that runs it gets it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opserve_protos.v1 import model_config_pb2 as pb
from opserve_server.compat.triton.format.tensors import Declared


@dataclass(frozen=True)
class Member:
    folder: Path
    config: pb.ModelConfig
    source: Path
    inputs: Mapping[str, Declared]
    outputs: Mapping[str, Declared]
    # The contents of each input_data_file, by its name.
    warmup_data: Mapping[str, bytes]
    op_libraries: tuple[str, ...] = ()
    # In an ensemble: the pipeline's name for each of its tensors that shows, and the ensemble's own inputs and outputs.
    input_map: Mapping[str, str] | None = None
    output_map: Mapping[str, str] | None = None
    ends: Mapping[str, Declared] = field(default_factory=dict)
