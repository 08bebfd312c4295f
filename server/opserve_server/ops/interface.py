"""The interface between a pipeline and its ops, built-in and users' alike."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, Unavailable
from opserve_protos.messages import SequenceId, SequenceStep
from opserve_protos.metadata import TensorSpec
from opserve_server.base.config.schema import ModelConfig, StepConfig
from opserve_server.base.op_metrics import OpMetrics

if TYPE_CHECKING:
    from opserve_server.runtime.files import Files

Tensors: TypeAlias = Mapping[str, Array]


class Reply(dict[str, Array]):
    """A model's outputs, and the parameters that came with them."""

    def __init__(self, outputs: Tensors, parameters: Mapping[str, Any]) -> None:
        super().__init__(outputs)
        self.parameters = parameters


Parts: TypeAlias = Generator[Reply, None, None]


class Models:
    """The server's other models. Any thread may call them. Outside a server there are none."""

    def call(
        self,
        model: str,
        inputs: Tensors,
        *,
        version: str = "",
        fetch: Sequence[str] = (),
        parameters: Mapping[str, Any] = {},
        request_id: str = "",
        deadline: float | None = None,
        stream: bool = False,
        sequence: SequenceStep | None = None,
    ) -> Parts:
        """Sends a request now. The result yields its answer or, with `stream`, each part, or raises a ServingError.

        Closing the result drops the request. A call that would make models wait for each other is refused.
        """
        raise Unavailable("a call to another model needs a running server; try it with `opserve serve`")
        yield

    def is_ready(self, model: str, version: str = "") -> bool:
        return False


@dataclass(frozen=True)
class Setup:
    """What an op's constructor gets."""

    # The step's keys, other than op, name, after and rename.
    options: Mapping[str, Any]
    # The folder of the model's files, or of the configuration if the model has no source.
    model_dir: Path
    # "cpu" or "gpu:N".
    device: str
    threads: int
    # Gives watched copies of a `model`, a `tokenizer` or a `file`, each by its location.
    files: "Files"
    settings: ModelConfig
    # Where loading may write temporary files. None is the system's folder.
    scratch_dir: Path | None
    # Call it with a request's `fetch` to learn which of the op's outputs need not be computed.
    demand: Callable[[tuple[str, ...]], "Demand"]
    # Declares a `counter`, a `gauge` or a `histogram` of the op's own, for `/metrics`.
    metrics: OpMetrics
    models: Models

    def file(self, name: str) -> Path:
        """A copy of a file in `model_dir` that cannot change. When the original does, the model is reloaded."""
        return self.files.file(str(self.model_dir / name))


@dataclass(frozen=True, slots=True)
class Context:
    """What an op knows about the request that it is running."""

    request_id: str
    parameters: Mapping[str, Any]
    # The outputs that the caller asked for. Empty for all.
    fetch: tuple[str, ...] = ()
    # When the caller stops waiting, on the clock of `time.monotonic`.
    deadline: float | None = None
    # The batch's onnxruntime.RunOptions. A session's run that is given them ends when the batch is cancelled.
    run_options: Any = None
    # Append the number of rows in each run of a model, for the batch size metric. The batch shares this list.
    batch_rows: list[int] = field(default_factory=list)
    # Whether the worker is idle enough for this batch to use all of `Setup.threads`.
    spare_cores: bool = True
    # Restarts the clock of `timeout_s`. Any thread may call it.
    report_progress: Callable[[], None] = lambda: None
    truncated_rows: set[int] = field(default_factory=set)
    # The `id` of the request's sequence, and whether this is its `start` or its `end`.
    sequence: SequenceStep | None = None
    # For a stateful op: its own for the whole of the sequence, and empty at the start.
    state: dict[str, Any] = field(default_factory=dict)
    # The name of the caller's team, if the server has a keys file.
    team: str = ""
    # Texts, numbers and bools to send with the reply, or with a stream's next part.
    reply_parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def cancelled(self) -> bool:
        """Whether the server has told the request's batch to stop."""
        return self.run_options is not None and self.run_options.terminate

    def mark_truncated(self, rows: Iterable[int]) -> None:
        """Have the reply say that the op read only a part of these rows."""
        self.truncated_rows.update(map(int, rows))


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


@dataclass(frozen=True)
class Batching:
    """Whether an op gains from getting several callers' requests at once, and a sentence on why."""

    merges: bool
    reason: str
    # For continuous batching: how many requests it takes at once. Each blocks a thread in `run` or `stream`.
    slots: int = 0
    # A sentence on the memory that is reserved for them.
    cache: str = ""
    # The most rows that it takes at once, if it has such a limit of its own.
    max_rows: int = 0


@dataclass(frozen=True)
class ModelInfo:
    """A model that has no configured pipeline. One that `generates` shows no inputs or outputs."""

    settings: ModelConfig
    # A copy of the folder with its tokenizer and its settings files.
    folder: Path
    generates: bool
    # Inputs are keyed by the graph's names, and outputs by their aliases.
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]


@dataclass(frozen=True)
class DefaultStep:
    """An op's place in a default pipeline."""

    phase: Literal["preprocess", "model", "postprocess"]
    options: Mapping[str, Any] = field(default_factory=dict)
    # The ops whose default steps are then left out.
    replaces: Sequence[str] = ()
    # Another op to run in this one's place.
    op: str | None = None


@dataclass(frozen=True)
class Neighbours:
    """A step, and the steps that lead to it and follow from it, nearest first."""

    settings: ModelConfig
    step: StepConfig
    before: Sequence[StepConfig]
    after: Sequence[StepConfig]

    def options_of(self, op: str, side: Literal["before", "after"], *keys: str) -> dict[str, Any]:
        """Some options of the nearest step with this op. Those that it lacks are None."""
        options: Mapping[str, Any] = next((step.options for step in getattr(self, side) if step.op == op), {})
        return {key: options.get(key) for key in keys}

    def next_model(self) -> dict[str, Any]:
        """The `source` and `inputs` of the model that the step feeds, unless it names one itself."""
        return {} if "source" in self.step.options else self.options_of("infer", "after", "source", "inputs")


class LastPart(dict[str, Array]):
    """What `stream` yields if it knows that nothing follows, so that the caller learns both at once."""


class Unbatch(InvalidArgument):
    """A request's rows cannot share one tensor. If its ops are idempotent, each row runs by itself instead."""


class Op:
    """One step of a pipeline. Write `run`; the rest is optional.

    An op is made once in each worker process, before any request. Load what it needs in the
    constructor: an exception there keeps the model from loading.
    """

    # Set it to False if running one request twice would do harm. Such a request is never retried.
    idempotent: ClassVar[bool] = True
    # It keeps `ctx.state` between the requests of a sequence. They then reach it one at a time, in order, and once.
    stateful: ClassVar[bool] = False
    # Set it to True if the op returns more or fewer rows than it gets. Otherwise that is a 500.
    changes_rows: ClassVar[bool] = False
    # Each row of each output depends only on that row of the inputs, and not on the request id. It has the same
    # dtype and shape alone or stacked, so several callers' rows may reach the op as one request.
    row_wise: bool = False
    # Callers can fetch what this op and those after it give, and feed what it and those before it take.
    runs_model: ClassVar[bool] = False
    # It reads no model output that it does not take, writes to no input, and returns just the arrays that it
    # declares. The pipeline then skips its checks on the op, and outputs that nothing uses.
    exact_signature: ClassVar[bool] = False
    # It has no effect besides its outputs, so it need not run when nothing uses them.
    skippable: ClassVar[bool] = False
    # It reads none of what it takes where the attention mask is 0.
    ignores_padding: ClassVar[bool] = False
    # It keeps nothing outside its own object and leaves no thread behind, so a small model of installed ops that
    # all say so may run in the shared worker.
    shares_process: ClassVar[bool] = False
    # It honours `tensor_parallel_size`.
    tensor_parallel: ClassVar[bool] = False
    # The precision of the model that it runs, such as "int4", for the metadata.
    model_precision: str = ""
    # It takes a string that is not UTF-8, as `bytes` among the `str`. Otherwise such a string is a 400.
    takes_bytes: ClassVar[bool] = False
    # Set it to False if this model has no use for the class's `stream` method.
    streams: bool = True
    # Its answer is any number of parts, so Triton's stream gives a reply for each.
    decoupled: bool = False
    # It is a pipeline's last step, and returns the reply.
    is_response: ClassVar[bool] = False
    # For the first or the last step: the only tensors that callers may send or fetch.
    listed_tensors: Sequence[str] | None = None
    # Inputs that it also takes ragged, with their offsets, so that their rows need not be unbatched.
    ragged_inputs: ClassVar[frozenset[str]] = frozenset()
    # If it takes position ids: the number that they count from, for a ragged request that leaves them out.
    first_position_id: int | None = None
    # Optional tensors that it gives only when they are fetched. A response offers them wherever the step stands.
    on_demand_outputs: ClassVar[Sequence[TensorSpec]] = ()
    # The request parameters that it reads. None if it may read any. If every step says, misspelt ones are refused.
    request_parameters: ClassVar[Sequence[str] | None] = None

    def __init__(self, setup: Setup) -> None:
        pass

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        """Join this model's default pipeline. Only built-in ops and those from entry points are asked."""
        return None

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        """Values for the options that a step leaves out. Ops that run a model are asked before the others."""
        return {}

    def describe_batching(self) -> Batching | None:
        """`max_wait_ms` applies if any op merges. By default, one that has its own `run_many` does."""
        return None if type(self).run_many is Op.run_many else Batching(True, "run_many takes a batch of requests")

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

    def forget(self, sequence_id: SequenceId) -> None:
        """For a stateful op: the sequence has ended or is lost. The worker hears nothing until this returns."""

    def close(self) -> None:
        """Release what the op holds. Called once, after the last request."""
