"""The interface between a pipeline and its ops, built-in and users' alike."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import TensorSpec
from opserve_server.base.config.schema import ModelSettings
from opserve_server.runtime.files import Files
from opserve_server.runtime.session import StopSignal

Tensors: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Setup:
    """What an op's constructor gets."""

    # The step's keys, other than op, name, after and rename.
    options: Mapping[str, Any]
    # The folder of the model's files, or of the configuration if the model has no source.
    model_dir: Path
    # "cpu" or "gpu:N".
    device: str
    _threads: int
    _files: Files
    _settings: ModelSettings
    _scratch: Path | None

    def file(self, name: str) -> Path:
        """A copy of a file in `model_dir` that cannot change. When the original does, the model is reloaded."""
        return self._files.file(str(self.model_dir / name))


@dataclass(frozen=True, slots=True)
class Context:
    """What an op knows about the request that it is running."""

    request_id: str
    parameters: Mapping[str, Any]
    # The outputs that the caller asked for. Empty for all.
    fetch: tuple[str, ...]
    # When the caller stops waiting, on the clock of `time.monotonic`.
    deadline: float | None
    _stop: StopSignal
    # How many rows went into each run of a model, over the request's whole batch.
    _batch_rows: list[int]
    # Whether cores are to spare, so that a run may use them all.
    _wide: bool
    # Starts the clock of `timeout_s` again. Any thread may call it.
    _progress: Callable[[], None] = lambda: None
    _truncated_rows: set[int] = field(default_factory=set)

    def mark_truncated(self, rows: Iterable[int]) -> None:
        """Have the reply say that the op read only a part of these rows."""
        self._truncated_rows.update(map(int, rows))


@dataclass(frozen=True)
class Signature:
    """The tensors that an op takes and gives."""

    takes: Sequence[TensorSpec] = ()
    gives: Sequence[TensorSpec] = ()


@dataclass(frozen=True)
class Demand:
    """What becomes of an op's outputs, by its own names for them, when a request fetches certain names."""

    unwanted: frozenset[str] = frozenset()
    # Those that nothing reads where the attention mask is 0.
    read_under_mask: frozenset[str] = frozenset()


class Unbatch(InvalidArgument):
    """A request's rows cannot share one tensor. If its ops are idempotent, each row runs by itself instead."""


class Op:
    """One step of a pipeline. Write `run`; the rest is optional.

    An op is made once in each worker process, before any request. Load what it needs in the
    constructor: an exception there keeps the model from loading.
    """

    # Set it to False if running one request twice would do harm. Such a request is never retried.
    idempotent: ClassVar[bool] = True
    # Set it to True if the op returns more or fewer rows than it gets. Otherwise that is a 500.
    changes_rows: ClassVar[bool] = False
    # Callers can fetch what this op and those after it give, and feed what it and those before it take.
    _runs_model: ClassVar[bool] = False
    # Its results are known to be sound tensors that match its signature.
    _built_in: ClassVar[bool] = False
    # It has no effect besides its outputs, so it need not run when nothing wants them.
    _skippable: ClassVar[bool] = False
    # It reads none of what it takes where the attention mask is 0.
    _ignores_padding: ClassVar[bool] = False
    # Inputs that it also takes joined, with their offsets, so that their rows need not run apart.
    _takes_offsets: ClassVar[frozenset[str]] = frozenset()
    # Optional tensors that it gives only when they are fetched. A response offers them wherever the step stands.
    _reports: ClassVar[Sequence[TensorSpec]] = ()
    # If not 0, the op steps this many requests together on threads of its own. Each blocks in `run` or `stream`.
    _slots: int = 0
    # A sentence on the memory that it has reserved for them.
    _reserved: str = ""
    # Set once the pipeline is wired.
    _demand: Callable[[tuple[str, ...]], Demand]

    def __init__(self, setup: Setup) -> None:
        pass

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature | None:
        """Declare the op's tensors, given those known to reach it. Called once, at start-up.

        The default declares nothing, so the tensors are taken to keep their types and shapes.
        """
        return None

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        """Handle one request, and return tensors to lay over `inputs`.

        `inputs` maps names to read-only arrays, batch axis first. This may be called from several
        threads at once. Raise InvalidArgument to blame the caller; any other exception is a 500.
        """
        raise NotImplementedError(f"{type(self).__name__} has no run method")

    def run_many(self, requests: Sequence[tuple[Tensors, Context]]) -> Sequence[Tensors | Exception]:
        """Handle a batch of requests, and return a result or an exception for each, in order."""
        results: list[Tensors | Exception] = []
        for inputs, ctx in requests:
            try:
                results.append(self.run(inputs, ctx))
            except Exception as failure:
                results.append(failure)
        return results

    def stream(self, inputs: Tensors, ctx: Context) -> Iterator[Tensors]:
        """Yield partial results, in place of `run`, for a caller that streams. The later steps run on each.

        `timeout_s` bounds the wait for each part. If the caller leaves, the generator is closed.
        """
        yield self.run(inputs, ctx)

    def close(self) -> None:
        """Release what the op holds. Called once, after the last request."""
