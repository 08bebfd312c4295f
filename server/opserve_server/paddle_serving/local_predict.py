"""The client through which a service's code runs a model in its own worker."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve_protos import ragged
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.ragged import OFFSETS
from opserve_protos.validation import check_input_names
from opserve_protos.wording import shown
from opserve_server.base.errors import StartupError
from opserve_server.paddle_serving import host

# Keywords that choose how Paddle computes, and not what.
TUNING = (
    *("thread_num", "mem_optim", "ir_optim", "use_calib", "use_trt", "min_subgraph_size", "dynamic_shape_info"),
    *("use_mkldnn", "mkldnn_cache_capacity", "mkldnn_op_list", "mkldnn_bf16_op_list", "use_profile", "workdir"),
    *("gpu_multi_stream", "runtime_thread_num", "batch_infer_size", "use_feed_fetch_ops"),
)


def check_tuning(call: str, options: Mapping[str, Any]) -> None:
    """Refuses any other keyword that is set, such as use_xpu."""
    for key, value in options.items():
        if key not in TUNING and value:
            raise StartupError(f"{call}({key}={value!r}) is not supported")


class LocalPredictor:
    """Also stands in for the `Client` that a WebService or an Op has as `self.client`."""

    _loaded: host.Model | None = None

    def load_model_config(
        self, model_path: str, use_gpu: bool = False, gpu_id: int = 0, precision: str = "fp32", **tuning: Any
    ) -> None:
        """The model runs on the service's device, and at its precision."""
        check_tuning("load_model_config", tuning | {"precision": precision != "fp32" and precision})
        if host.open_model:
            self._loaded = host.open_model(os.path.abspath(model_path))  # noqa: PTH100  (Path's keeps "..")
            if use_gpu and (device := self._loaded.metadata.device) != f"gpu:{gpu_id}":
                raise StartupError(
                    f"{model_path} asks for GPU {gpu_id}, but the service runs on {device}; pass --device"
                )

    @property
    def _model(self) -> host.Model:
        if not self._loaded:
            raise StartupError("no model is loaded; call load_model_config as the service starts, and predict after it")
        return self._loaded

    def get_feed_names(self) -> list[str]:
        return list(self._model.metadata.inputs)

    def get_fetch_names(self) -> list[str]:
        return list(self._model.metadata.outputs)

    feed_names_, fetch_names_ = property(get_feed_names), property(get_fetch_names)

    def predict(
        self, feed: Any, fetch: str | Sequence[str] | None = None, batch: bool = False, log_id: int = 0
    ) -> dict[str, Array]:
        """`feed` is a batch if `batch` is set or it has offsets. Otherwise it is one sample, or a list of them.

        Like Paddle, this skips keys that the model lacks: a service often feeds and fetches more than its model has.
        """
        # A WebService passes on whatever its caller sent as `fetch`.
        model, asked = (
            self._model,
            [] if fetch is None else [*map(str, fetch if isinstance(fetch, list | tuple) else [fetch])],
        )
        known = [name for name in asked if name in model.metadata.outputs]
        samples = [feed] if isinstance(feed, Mapping) else feed
        if isinstance(samples, list) and len(samples) == 1 and isinstance(samples[0], Mapping):
            used = {key: value for key, value in samples[0].items() if key.removesuffix(OFFSETS) in self.feed_names_}
            samples = [used or samples[0]]
            batch = batch or any(key.endswith(OFFSETS) for key in used)
        else:
            batch = False
        outputs = model.predict(samples[0] if batch else self._joined(samples), known or asked)
        return {name: array.astype(np.int32) if name.endswith(OFFSETS) else array for name, array in outputs.items()}

    def _joined(self, samples: Any) -> dict[str, Array]:
        """One batch. An input that the prototxt marks as LoD, or whose rows differ in length, gets offsets."""
        if not (samples and isinstance(samples, list) and all(isinstance(sample, Mapping) for sample in samples)):
            raise InvalidArgument(f"feed is {shown(samples)}; expected an object of inputs, or a list of them")
        model, batch = self._model, dict[str, Array]()
        for place, sample in enumerate(samples):
            check_input_names(sample, model.metadata, f"feed[{place}]")
        for name in samples[0]:
            rows = [np.atleast_1d(sample[name]) for sample in samples]
            is_lod = name in model.feed_vars and model.feed_vars[name].is_lod_tensor
            if is_lod or len(set(map(len, rows))) > 1:
                batch |= ragged.join(name, rows)
            else:
                batch[name] = np.stack(rows)
        return batch
