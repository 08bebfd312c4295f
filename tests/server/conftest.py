import sys

import pytest

from opserve import testing
from opserve_protos.errors import ServingError
from opserve_protos.messages import Request
from opserve_server.base.config.loading import load_config
from opserve_server.compat.formats import FORMATS
from tests.support.servers import write_config


class LocalPipeline(testing.LocalPipeline):
    """Takes tensors as they are, so that tests can also send what the server would refuse."""

    def __init__(self, folder, model):
        super().__init__(*load_config(write_config(folder, {"model": model}), (), (), {}, FORMATS).models)
        self.inputs, self.outputs = self.metadata.inputs, self.metadata.outputs

    def run_batch(self, feeds, fetches=None):
        pairs = zip(feeds, fetches or [()] * len(feeds), strict=True)
        return self.run_requests([Request("model", inputs=feed, fetch=fetch) for feed, fetch in pairs])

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
