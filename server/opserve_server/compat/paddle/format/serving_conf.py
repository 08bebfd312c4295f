"""What a Paddle Serving folder's prototxt says about the tensors of the graph beside it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from google.protobuf import text_format

from opserve_protos.metadata import shapes_agree
from opserve_protos.paddle.model_files_pb2 import ServingConf
from opserve_protos.wording import counted, listed, shown
from opserve_server.base.config.formats import Shapes
from opserve_server.base.config.schema import TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_text

_log = logging.getLogger(__name__)
SERVING_CONF = "serving_server_conf.prototxt"


def read_settings(folder: Path, inputs: Shapes, outputs: Shapes) -> dict[str, dict[str, TensorConfig]]:
    if not (folder / SERVING_CONF).is_file():
        return {}
    conf = _read(folder / SERVING_CONF)
    if unknown := [variable.name for variable in conf.feed_var if variable.name not in inputs]:
        raise StartupError(f"{SERVING_CONF} feeds {listed(unknown)}, but the model's inputs are {listed([*inputs])}")
    if len({variable.name for variable in conf.feed_var}) < len(conf.feed_var):
        raise StartupError(f"{SERVING_CONF} feeds an input twice: {listed([feed.name for feed in conf.feed_var])}")
    if len(conf.fetch_var) > len(outputs):
        raise StartupError(
            f"{SERVING_CONF} fetches {counted(len(conf.fetch_var), 'output')}, but the model has {len(outputs)}"
        )
    # Paddle matches outputs by position, so their names need not be the graph's.
    named = [variable.name for variable in conf.fetch_var]
    if {*named} <= {*outputs} and named != [*outputs][: len(named)]:
        raise StartupError(
            f"{SERVING_CONF} fetches {listed(named)}, but outputs are matched by position, and the model's are "
            f"{listed([*outputs])}; list them in that order"
        )
    fetched = zip(outputs, conf.fetch_var, strict=False)
    return {
        "input": {variable.name: _settings(variable, inputs[variable.name]) for variable in conf.feed_var},
        "output": {name: _settings(variable, outputs[name]) for name, variable in fetched},
    }


def variables_by_alias(file: Path) -> tuple[dict[str, ServingConf.Variable], dict[str, ServingConf.Variable]]:
    """The feed_var blocks, and the fetch_var blocks. There are none if the file is missing."""
    conf = _read(file) if file.is_file() else ServingConf()
    feeds, fetches = ({each.alias_name or each.name: each for each in side} for side in (conf.feed_var, conf.fetch_var))
    return feeds, fetches


def _read(file: Path) -> ServingConf:
    try:
        conf = text_format.Parse(read_text(file), ServingConf())
    except text_format.ParseError as fault:
        raise StartupError(f"{file.name}, at line {fault}") from None
    if not (conf.feed_var and conf.fetch_var):
        raise StartupError(f"{file.name} needs a feed_var and a fetch_var; it may be cut short")
    return conf


def _settings(variable: ServingConf.Variable, declared: tuple[int, ...] | None) -> TensorConfig:
    """The element type is left to the graph: Paddle wrote 0, for int64, where it had no code for the type."""
    alias = variable.alias_name or variable.name
    shape = None if variable.is_lod_tensor else _whole_shape(variable.shape, declared, alias)
    return TensorConfig(alias=alias or None, shape=shape)


def _whole_shape(stated: Sequence[int], declared: tuple[int, ...] | None, alias: str) -> tuple[int, ...] | None:
    """The prototxt drops every dynamic axis. It adds to the graph only where it gives all of a row's sizes."""
    if not stated or declared is None:
        return None
    sizes = [max(size, -1) for size in stated]
    for whole in ((-1, *sizes), tuple(sizes)):
        if shapes_agree(whole, declared):
            return whole
    if sizes != [size for size in declared if size != -1]:
        _log.warning("%s gives %s the shape %s; using the model's, %s", SERVING_CONF, shown(alias), sizes, [*declared])
    return None
