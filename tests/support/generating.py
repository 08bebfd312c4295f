"""A model that generates, in the test's own process."""

import numpy as np

from opserve_protos.errors import ServingError
from opserve_protos.messages import Request
from opserve_server.runtime.session import StopSignal
from tests.server.conftest import LocalPipeline
from tests.support.generators import END, encode


class Model:
    def __init__(self, folder, save, **config):
        self.twin = save(folder / "model")
        self.closing = [END] if (folder / "model/encoder_model.onnx").exists() else []
        self.local = LocalPipeline(folder, {"source": "model", **config})

    def prompt(self, text):
        return encode(text) + self.closing

    def parts(self, feed, fetch=(), *, stream=True, **parameters):
        feed = feed if isinstance(feed, dict) else {"words": feed}
        inputs = {name: np.array(rows, np.int64 if "input_ids" in name else object) for name, rows in feed.items()}
        request, parts = Request("model", inputs=inputs, fetch=fetch, parameters=parameters, stream=stream), []
        [outcome], _, _ = self.local.pipeline.run([request], StopSignal(), report=parts.append)
        if isinstance(outcome, ServingError):
            raise outcome
        return [part for part in (*parts, outcome) if part]

    def __call__(self, feed, fetch=(), **parameters):
        [whole] = self.parts(feed, fetch, stream=False, **parameters)
        return whole
