"""What the ops that host a user's service share: the model that its code calls, and the blame when that code fails."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from opserve_common.paddle.tensors import to_inputs
from opserve_protos.dtypes import Array
from opserve_protos.errors import Internal, InvalidArgument, ServingError
from opserve_protos.messages import Request
from opserve_protos.metadata import shapes_agree
from opserve_protos.ragged import OFFSETS, check_offsets, check_ragged_shapes
from opserve_protos.validation import check_fetch, check_row_counts
from opserve_protos.wording import shown
from opserve_server.base.config.schema import StepConfig
from opserve_server.base.errors import DeviceLost, describe, without_folders
from opserve_server.ops import Batching, Context, Setup
from opserve_server.runtime.session import StopSignal
from opserve_server.worker.main import describe_model
from opserve_server.worker.pipeline.builder import build_pipeline

# A service's code calls its model with no context, and may do so while it loads.
_REQUEST = ContextVar[Context | None]("request", default=None)
ALONE = Batching(False, "the service's own code handles each request")


class HostedModel:
    """A model with the service's settings. Several threads may call `predict` at once."""

    def __init__(self, setup: Setup, source: str) -> None:
        config = replace(
            setup.settings, name=source.rpartition("/")[2], source=source, pipeline=(StepConfig(op="infer"),)
        )
        self._pipeline = build_pipeline(config, setup.threads, setup.files, setup.scratch_dir)
        self.metadata = describe_model(self._pipeline, config)
        self.folder = setup.files.model(source).folder

    def predict(self, feed: Mapping[str, Any], fetch: Sequence[str] = ()) -> dict[str, Array]:
        """Gives arrays that the caller may write to. Raises a ServingError."""
        ctx = _REQUEST.get() or Context("", {}, run_options=StopSignal())
        check_fetch(fetch, self.metadata.outputs)
        request = Request("", "", self._checked(feed), (*fetch,), request_id=ctx.request_id, deadline=ctx.deadline)
        [outcome], _, rows = self._pipeline.run(
            [request], ctx.run_options, ctx.spare_cores, lambda _: ctx.report_progress()
        )
        ctx.batch_rows.extend(rows)
        if isinstance(outcome, ServingError):
            raise outcome
        return {name: array.copy() for name, array in outcome.items()}

    def close(self) -> None:
        self._pipeline.close()

    def _checked(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """As the server checks a caller's own tensors."""
        specs, rows = self.metadata.inputs, {}
        try:
            # Views, since a pipeline makes its inputs read-only.
            inputs = {name: array.view() for name, array in to_inputs(feed.items(), self.metadata).items()}
            for name in inputs.keys() & specs.keys():
                spec, shape = specs[name], inputs[name].shape
                if (offsets := inputs.get(name + OFFSETS)) is not None:
                    rows[name] = check_ragged_shapes(spec, shape, "int64", offsets.shape)
                elif not shapes_agree(shape, spec.shape):
                    raise InvalidArgument(f"{shown(name)} has shape {list(shape)}; expected {list(spec.shape or ())}")
                elif spec.batch_axis:
                    rows[name] = shape[0]
            check_row_counts(rows, limited=False)
            check_offsets(inputs, specs)
        except InvalidArgument as error:
            raise InvalidArgument(f"the service feeds its model wrong input: {error.message}") from None
        return inputs


@contextlib.contextmanager
def users_code(name: str, ctx: Context) -> Iterator[None]:
    """Runs a part of a service for one request. An exception or an `exit` in it is a 500 that names the part."""
    token = _REQUEST.set(ctx)
    try:
        yield
    except (ServingError, MemoryError, DeviceLost):
        raise
    except (Exception, SystemExit) as fault:
        raise Internal(f"{name} failed: {without_folders(describe(fault))}") from fault
    finally:
        _REQUEST.reset(token)


def read_body(body: bytes, key: str) -> dict[str, Any]:
    """The proxy has checked its own callers' bodies, but a gRPC caller can send any bytes."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(body), dict) and key in document:
            return document
    raise InvalidArgument(f"the request is not a JSON object with the key {shown(key)}")
