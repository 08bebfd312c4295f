import sys
import tempfile
from pathlib import Path

import pytest

from opserve_protos.errors import ServingError
from opserve_protos.messages import Request
from opserve_server.base.config.loading import load_config
from opserve_server.runtime.files import Files
from opserve_server.runtime.private_copy import PrivateCopy
from opserve_server.runtime.session import StopSignal
from opserve_server.worker.pipeline.builder import build_pipeline
from tests.support.servers import write_config


class LocalPipeline:
    """A pipeline in the test's own process."""

    def __init__(self, folder, model):
        [config] = load_config(write_config(folder, {"model": model}), (), (), {}).models
        private = PrivateCopy(Path(tempfile.mkdtemp(dir=folder)), filling=True, on_read=lambda *_: None)
        self.pipeline = build_pipeline(config, 1, Files(folder, private))
        self.inputs, self.outputs = self.pipeline.wiring.inputs, self.pipeline.wiring.outputs

    def run_batch(self, feeds, fetches=None):
        requests = [
            Request("model", inputs=feed, fetch=fetch)
            for feed, fetch in zip(feeds, fetches or [()] * len(feeds), strict=True)
        ]
        outcomes, _, self.batch_rows = self.pipeline.run(requests, StopSignal())
        return outcomes

    def __call__(self, **feed):
        [outcome] = self.run_batch([feed])
        if isinstance(outcome, ServingError):
            raise outcome
        return outcome


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    """Builds the model that its keywords configure, with paths relative to `tmp_path`."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return lambda **model: LocalPipeline(tmp_path, model)
