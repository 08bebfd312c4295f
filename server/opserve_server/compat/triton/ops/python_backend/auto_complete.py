"""The object through which `auto_complete_config` adds to a model's config.pbtxt."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format

from opserve_common.open_inference.documents import as_document
from opserve_protos.v1 import model_config_pb2 as pb
from opserve_protos.wording import shown


class ModelConfig:
    """Changes `config`. A method raises ValueError if it would contradict the file."""

    def __init__(self, config: pb.ModelConfig) -> None:
        self._config = config

    def as_dict(self) -> dict[str, Any]:
        return as_document(self._config)

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if max_batch_size < self._config.max_batch_size:
            raise ValueError(f"max_batch_size is {self._config.max_batch_size} in the file, so not {max_batch_size}")
        self._config.max_batch_size = max_batch_size

    def set_dynamic_batching(self) -> None:
        if self._config.HasField("sequence_batching"):
            raise ValueError("the file has sequence_batching, so the model cannot have dynamic_batching")
        self._config.dynamic_batching.SetInParent()

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        policy = json_format.ParseDict(dict(transaction_policy_dict), pb.TransactionPolicy())
        if self._config.HasField("model_transaction_policy") and self._config.model_transaction_policy != policy:
            raise ValueError(f"the file has another model_transaction_policy than {transaction_policy_dict}")
        self._config.model_transaction_policy.CopyFrom(policy)

    def add_input(self, input: Mapping[str, Any]) -> None:
        _add(self._config.input, json_format.ParseDict(dict(input), pb.Input()))

    def add_output(self, output: Mapping[str, Any]) -> None:
        _add(self._config.output, json_format.ParseDict(dict(output), pb.Output()))


def _add(tensors: Any, new: pb.Input | pb.Output) -> None:
    if not (new.name and new.data_type and new.dims):
        raise ValueError(f"tensor {shown(new.name)} needs a name, a data_type and dims")
    old = next((tensor for tensor in tensors if tensor.name == new.name), None) or tensors.add()
    if old.data_type not in (0, new.data_type) or (old.dims and old.dims != new.dims):
        kinds = (f"{pb.DataType.Name(tensor.data_type)} {tensor.dims}" for tensor in (old, new))
        raise ValueError(f"tensor {shown(new.name)} is {' in the file, so not '.join(kinds)}")
    old.ClearField("dims")
    old.MergeFrom(new)
