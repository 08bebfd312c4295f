"""For tests of what a text model's side files mean."""

import json

import numpy as np

from opserve_protos.errors import ServingError
from opserve_protos.messages import Request
from opserve_server.runtime.session import StopSignal
from tests.support.models import build, save


def save_token_echo(folder):
    """A model that gives back its tokens."""
    inputs = "(int64[N, L] input_ids, int64[N, L] attention_mask, int64[N, L] token_type_ids)"
    outputs = "(int64[N, L] ids, int64[N, L] seen, int64[N, L] segments)"
    body = "{ ids = Identity(input_ids)  seen = Identity(attention_mask)  segments = Identity(token_type_ids) }"
    save(build(f"{inputs} => {outputs} {body}"), folder / "model.onnx")


def write_files(folder, files):
    for name, document in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(document))


def modules(*kinds):
    """A modules.json, with these after the Transformer."""
    entries = [("Transformer", ""), *((kind, f"{place}_{kind}") for place, kind in enumerate(kinds, 1))]
    return [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in entries]


def ask(model, parameters=None, fetch=(), **texts):
    """Sends lists of texts to a model of the `pipeline` fixture."""
    inputs = {name: np.array(rows, object) for name, rows in texts.items()}
    request = Request("model", inputs=inputs, fetch=fetch, parameters=parameters or {})
    [outcome], *_ = model.pipeline.run([request], StopSignal())
    if isinstance(outcome, ServingError):
        raise outcome
    return outcome
