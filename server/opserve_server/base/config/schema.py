"""The one configuration schema. Every format, flag and variable ends up in these classes."""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta

from opserve_protos.limits import MAX_MESSAGE_BYTES

FORMAT = 1

Count: TypeAlias = Annotated[int, Meta(ge=1)]
Bytes: TypeAlias = Annotated[int, Meta(ge=1, le=2**60)]
Port: TypeAlias = Annotated[int, Meta(ge=0, le=65535)]
Seconds: TypeAlias = Annotated[float, Meta(gt=0, le=1e6)]
Percent: TypeAlias = Annotated[float, Meta(ge=0, le=100)]
Shape: TypeAlias = tuple[Annotated[int, Meta(ge=-1)], ...]

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _byte_size(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("expected a number of bytes, such as 1048576, 64MiB or 2GB")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def _switch(value: object) -> object:
    return {"on": True, "yes": True, "off": False, "no": False}.get(str(value).strip().lower(), value)


def _device(value: object) -> str:
    device = str(value).strip().lower()
    if not re.fullmatch(r"cpu|auto|gpu(:\d+)?", device):
        raise ValueError("expected cpu, gpu, gpu:N or auto")
    return device


@dataclass(frozen=True, kw_only=True)
class VersionPolicy:
    """The `latest` few versions that load, or those `listed`. With neither, all."""

    latest: Count | None = None
    listed: tuple[int, ...] = ()


def _version_policy(value: object) -> object:
    if isinstance(value, dict):
        return value
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip().lower()
    if latest := re.fullmatch(r"latest[: ]*(\d*)", text):
        return {"latest": latest[1] or 1}
    if re.fullmatch(r"\d+( *, *\d+)*", text):
        return {"listed": re.findall(r"\d+", text)}
    if text != "all":
        raise ValueError("expected latest, latest:N, all, or a list of versions such as 1,3")
    return {}


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def _flag(default: Any, metavar: str, help: str, secret: bool = False, **metadata: Any) -> Any:
    """A setting that is also a flag and a variable. `read` reads a value; `path` makes it a location.

    `also` is another name for the flag. The flag of a tuple may be repeated. A `secret` is left out of repr.
    A port with a `wire` is a dialect's own, and speaks that protocol with no key and no TLS.
    """
    return field(default=default, repr=not secret, metadata={"metavar": metavar, "help": help, **metadata})


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    host: str = _flag("127.0.0.1", "ADDRESS", "Address to listen on.")
    port: Port = _flag(9292, "PORT", "HTTP port; 0 picks a free one.", also="--http-port")
    max_body_size: Annotated[int, Meta(ge=1, le=MAX_MESSAGE_BYTES)] = _flag(
        64 * 2**20, "BYTES", "Largest request, such as 1048576 or 64MiB.", read=_byte_size
    )
    upload_timeout_s: Seconds = _flag(10.0, "SECONDS", "How long an HTTP upload may stall.")
    proxy_processes: Count | None = _flag(None, "N", "Processes that answer HTTP.  [default: by the cores granted]")
    max_in_flight: Annotated[int, Meta(ge=2)] = _flag(
        8192, "REQUESTS", "How many requests each of them holds at once. One model may take half."
    )
    drain_timeout_s: Seconds = _flag(30.0, "SECONDS", "How long requests have to finish after SIGTERM or Ctrl-C.")
    log_format: Literal["text", "json"] = _flag("text", "text|json", "How the log is written.")
    log_level: Literal["debug", "info", "warning", "error"] = _flag(
        "info", "debug|info|warning|error", "At debug, each process logs each request."
    )
    api_key: str | None = _flag(None, "KEY", "Callers must send it as a Bearer token.  [default: none]", secret=True)
    keys_file: str | None = _flag(None, "FILE", "Teams' keys and rights; see `opserve new-key`. It reloads.", path=True)
    access_log: bool = _flag(False, "", "Log each request, with its caller's team.")
    no_auth: bool = _flag(False, "", "Listen beyond loopback with no key, open to whoever can reach the ports.")
    allowed_host: tuple[str, ...] = _flag(
        (), "NAME", "A name by which HTTP callers reach the server, or *.SUFFIX, or *. Repeat it."
    )
    tls_cert: str | None = _flag(None, "FILE", "Serve over TLS, with this PEM certificate chain.", path=True)
    tls_key: str | None = _flag(None, "FILE", "The certificate's private key.", path=True)
    tls_client_ca: str | None = _flag(None, "FILE", "Callers must show a certificate signed by this CA.", path=True)
    cors_origin: tuple[str, ...] = _flag((), "ORIGIN", "Let pages from this origin call the server. Repeat it.")


@dataclass(frozen=True, kw_only=True)
class ProxySettings(HttpSettings):
    upstream: str = _flag("127.0.0.1:9293", "HOST:PORT[,HOST:PORT]", "The gRPC servers to call.")
    upstream_tls: bool = _flag(False, "", "Call them over TLS. The next three flags imply it.")
    upstream_ca: str | None = _flag(None, "FILE", "The CA that signed their certificates.", path=True)
    upstream_cert: str | None = _flag(None, "FILE", "The client certificate to show them.", path=True)
    upstream_key: str | None = _flag(None, "FILE", "That certificate's private key.", path=True)


@dataclass(frozen=True, kw_only=True)
class ServerSettings(HttpSettings):
    grpc_port: Port = _flag(9293, "PORT", "gRPC port; 0 picks a free one.")
    brpc_port: Port | None = _flag(
        None, "PORT", "Port for Paddle Serving's default client.  [default: off]", wire="baidu_std"
    )
    metrics_port: Port | None = _flag(None, "PORT", "One more HTTP port, for /metrics alone.  [default: off]")
    ray: str | None = _flag(None, "ADDRESS|local", "Run the workers as replicas on Ray Serve.  [default: off]")
    replicas: str | None = _flag(None, "N|MIN:MAX", "How many replicas each model has on Ray.  [default: 1]")
    no_proxy: bool = _flag(False, "", "Run the gRPC half alone.")
    thread: Count | None = _flag(None, "N", "CPU threads for inference, over all models.  [default: the cores granted]")
    model_repository: tuple[str, ...] = _flag(
        (), "DIR", "Serve each DIR/NAME/VERSION/model.onnx. Repeat it.", path=True
    )
    storage_cache: str | None = _flag(
        None, "DIR", "Where objects from s3://, gs:// and az:// are kept.  [default: ~/.cache/opserve]", path=True
    )
    storage_cache_size: Bytes = _flag(20 * 10**9, "BYTES", "How much they may take.", read=_byte_size)
    storage_settle_s: Annotated[float, Meta(ge=0, le=1e6)] = _flag(
        10.0, "SECONDS", "How long a version's objects must have been unchanged before it loads."
    )
    storage_timeout_s: Seconds = _flag(20.0, "SECONDS", "How long a listing, or 8 MiB of a download, may take.")
    reload_interval: Annotated[float, Meta(ge=0, le=1e6)] = _flag(
        10.0, "SECONDS", "How often to look for new and changed models; 0 is never."
    )
    model_control_mode: Literal["poll", "explicit", "none"] = _flag(
        "poll", "poll|explicit|none", "After start-up, follow storage, load and unload on a call, or change nothing."
    )
    load_model: tuple[str, ...] = _flag((), "NAME", "In explicit mode, a model to load at start-up, or *. Repeat it.")
    memory_budget: Annotated[int, Meta(ge=300 * 10**6, le=2**60)] | None = _flag(
        None,
        "BYTES",
        "What the server may take in all. Models then load on demand, and idle ones leave.  [default: none]",
        read=_byte_size,
    )
    pin_model: tuple[str, ...] = _flag((), "NAME", "Under a memory budget, a model that stays loaded. Repeat it.")
    state_dir: str | None = _flag(
        None, "DIR", "Where the labels of versions are kept.  [default: ~/.local/state/opserve]", path=True
    )
    remote_admin: bool = _flag(False, "", "Beyond loopback, let every caller promote and roll back versions.")
    allow_model_uploads: bool = _flag(False, "", "Let a load call bring its own files, and so run any code here.")
    allow_client_shm: bool = _flag(False, "", "Let callers pass tensors in this machine's shared memory.")


def dialect_ports(settings: HttpSettings) -> list[tuple[str, int, str]]:
    """The key, the number and the protocol of each dialect's port that is on."""
    ports = ((each.name, getattr(settings, each.name), each.metadata.get("wire")) for each in fields(settings))
    return [(key, port, wire) for key, port, wire in ports if wire and port is not None]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What can be set for one model, or for all of them under `server:`."""

    device: str = _flag("cpu", "cpu|gpu|gpu:N|auto", "Where models run.", read=_device)
    tokenizer: str | None = _flag(
        None,
        "PATH|hf:OWNER/REPO",
        "A tokenizer.json, a WordPiece vocab.txt, or a folder with one.  [default: the one beside the model]",
        path=True,
    )
    max_length: Count | None = _flag(None, "TOKENS", "The longest text.  [default: the model's limit]")
    truncate: bool = _flag(False, "", "Cut a longer text, and say so in the reply, instead of refusing it.")
    allow_token_ids: bool = _flag(False, "", "Let /v1/embeddings take token ids, which must be this model's own.")
    python_env: str | None = _flag(
        None, "DIR", "An environment with the packages that Triton's model.py files import.", path=True
    )
    version_policy: VersionPolicy = _flag(
        VersionPolicy(latest=1),
        "latest[:N]|all|1,3",
        "Which versions to serve.  [default: latest]",
        read=_version_policy,
    )
    canary_percent: Percent | None = _flag(
        None, "PERCENT", "A new version is a canary, and answers this share.  [default: it takes over at once]"
    )
    shadow_percent: Percent | None = _flag(
        None, "PERCENT", "A new version is a canary, and gets a copy of this share.  [default: 10, for a canary]"
    )
    canary_max_error_percent: Percent = _flag(5.0, "PERCENT", "How many more of its requests a canary may fail.")
    canary_max_latency_ratio: Annotated[float, Meta(ge=1)] = _flag(2.0, "RATIO", "How much slower it may be.")
    canary_max_distance: Annotated[float, Meta(ge=0, le=2)] | None = _flag(
        None, "0..2", "How far its outputs may be from the stable version's.  [default: no limit]"
    )
    precision: Literal["fp32", "int8", "fp16"] = _flag("fp32", "fp32|int8|fp16", "int8 is for CPU, and fp16 for GPU.")
    batching: bool = _flag(
        True, "on|off", "Whether callers share a run, if that cannot change answers.  [default: on]", read=_switch
    )
    max_batch_size: Count | None = _flag(
        None, "ROWS", "Most rows in one run; a larger request is split.  [default: by the rows' size]"
    )
    max_request_rows: Count | None = _flag(None, "ROWS", "Refuse a request with more rows.  [default: no limit]")
    max_wait_ms: Annotated[float, Meta(ge=0, le=60_000)] = _flag(
        0.0, "MS", "How long a request may be held back for others to join it.  [default: 0]"
    )
    tensor_parallel_size: Count = _flag(1, "N", "Shard a decoder's weights over N processes, which MPI starts.")
    max_num_seqs: Count | None = _flag(
        None, "N", "How many sequences a model generates at once.  [default: by the memory there is]"
    )
    max_model_len: Count | None = _flag(
        None, "TOKENS", "The longest prompt and output together.  [default: by the model and the memory]"
    )
    timeout_s: Seconds = _flag(30.0, "SECONDS", "How long one request, or one step of a generation, may run.")
    max_queue_size: Count = _flag(4096, "REQUESTS", "How many requests may wait for a model.")
    max_queue_bytes: Bytes = _flag(256 * 2**20, "BYTES", "How much their tensors may take.", read=_byte_size)
    max_queue_wait_s: Seconds = _flag(30.0, "SECONDS", "How long one may wait.")
    priority_levels: Count = _flag(1, "N", "How many priorities the queue tells apart. Priority 1 goes first.")
    default_priority_level: Count | None = _flag(None, "N", "For a request that has none.  [default: the lowest]")
    max_open_sequences: Count = _flag(1024, "N", "How many sequences a worker of a stateful model holds at once.")
    max_sequence_idle_s: Seconds = _flag(60.0, "SECONDS", "How long a sequence may go without a request.")
    memory_limit: Bytes | None = _flag(
        None, "BYTES", "What a model's weights and running requests may take.  [default: no limit]", read=_byte_size
    )


@dataclass(frozen=True, kw_only=True)
class TensorConfig:
    """What a configuration says about one of an ONNX file's inputs or outputs."""

    alias: str | None = None
    dtype: str | None = None
    shape: Shape | None = None
    batch_axis: bool | None = None
    check_ids: bool = True
    # Whether a float input's values may be missing. The model gets NaN for them.
    optional: bool = False


@dataclass(frozen=True, kw_only=True)
class QueuePolicy:
    """The bounds on the requests of one priority or, with no `level`, of each priority that has no policy."""

    level: Count | None = None
    max_queue_size: Count | None = None
    timeout_s: Seconds | None = None
    # A request that has waited for `timeout_s` fails, or goes behind the others of its priority.
    timeout_action: Literal["reject", "delay"] = "reject"


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    op: str
    name: str | None = None
    # None is the step before.
    after: tuple[str, ...] | None = None
    rename: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict, metadata={"rest": True})


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelSettings):
    name: str
    # Relative paths, and the modules of users' ops, are looked for here.
    base_dir: Path
    source: str | None = None
    # Sources that run after it, each on the outputs of the one before.
    chain: tuple[str, ...] = ()
    optional: bool = False
    inputs: dict[str, TensorConfig] = field(default_factory=dict)
    outputs: dict[str, TensorConfig] = field(default_factory=dict)
    # Texts to put before a model's input, by name, and the one for a request that names none.
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    # How many of an embedding's values to keep.
    dimensions: Count | None = None
    pipeline: tuple[StepConfig, ...] | None = None
    queue_policies: tuple[QueuePolicy, ...] = ()
    # Where to look for another model that this one names. It is not a key of the file.
    repositories: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Config:
    server: ServerSettings
    models: tuple[ModelConfig, ...]
    # For the models that are found in a repository.
    shared: ModelSettings
    # Those of them that come from flags and variables, and so override a model's own file.
    overrides: dict[str, Any] = field(default_factory=dict)
