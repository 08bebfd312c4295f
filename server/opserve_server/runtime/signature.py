"""An ONNX file's inputs and outputs, as the graph declares them and the configuration amends them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from opserve_protos import dtypes
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.wording import listed, shown, suggestion
from opserve_server.base.config.schema import TensorConfig
from opserve_server.base.errors import StartupError
from opserve_server.runtime.embedding_bounds import id_ranges
from opserve_server.runtime.files import LocalModel
from opserve_server.runtime.missing_values import handles_missing
from opserve_server.runtime.ports import input_ports, output_ports


def input_specs(model: LocalModel, configs: Mapping[str, TensorConfig]) -> dict[str, TensorSpec]:
    """By the graph's names. A spec's own name is its alias, if it has one."""
    graph = model.graph
    declared = [spec for port in input_ports(graph) for spec in port.specs]
    specs = configured(_with_one_batch_size(declared), configs, "input", model)
    for name, spec in specs.items():
        config = configs.get(name, TensorConfig())
        if config.optional and not dtypes.is_float(spec.dtype):
            raise StartupError(
                f'input {shown(name)} is marked "optional", but it is {spec.dtype}; only a float can be missing, as NaN'
            )
        whole = [found.rows for found in id_ranges(graph, name) if found.axis is None]
        specs[name] = replace(
            spec,
            id_limit=whole[0] if whole and config.check_ids else None,
            nullable=dtypes.is_float(spec.dtype) and (config.optional or handles_missing(graph, name)),
        )
    sizes = {spec.shape[0] for spec in specs.values() if spec.batch_axis and spec.shape}
    if len(sizes - {-1}) > 1:
        raise StartupError(f"the inputs with a batch axis have different fixed sizes on it: {sorted(sizes)}")
    return specs


def output_specs(model: LocalModel, configs: Mapping[str, TensorConfig]) -> dict[str, TensorSpec]:
    return configured((spec for port in output_ports(model.graph) for spec in port.specs), configs, "output", model)


def tensor_settings(model: LocalModel, role: str, given: Mapping[str, TensorConfig]) -> dict[str, TensorConfig]:
    """The settings of each "input" or "output", by the graph's names: those `given`, laid over the folder's."""
    settings = dict(model.stored_settings.get(role, {}))
    unset = vars(TensorConfig())
    for name, config in given.items():
        chosen = {key: value for key, value in vars(config).items() if value != unset[key]}
        settings[name] = replace(settings.get(name, config), **chosen)
    return settings


def configured(
    declared: Iterable[TensorSpec], configs: Mapping[str, TensorConfig], role: str, model: LocalModel
) -> dict[str, TensorSpec]:
    specs, file = {spec.name: spec for spec in declared}, model.onnx_file.name
    for name, config in tensor_settings(model, role, configs).items():
        if name not in specs:
            raise StartupError(f"{file} has no {role} {shown(name)}{suggestion(name, specs)}; it has {listed(specs)}")
        specs[name] = _amended(specs[name], config, f"{role} {shown(name)} of {file}", model)
    names = [spec.name for spec in specs.values()]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise StartupError(f"aliases give two {role}s the name {listed(repeated)}")
    return specs


def _amended(spec: TensorSpec, config: TensorConfig, label: str, model: LocalModel) -> TensorSpec:
    if config.dtype not in (None, spec.dtype):
        raise StartupError(f"{label} is {spec.dtype}, but the configuration says {config.dtype}")
    if not shapes_agree(config.shape, spec.shape):
        cure = "".join(format.scalar_advice for format in model.formats) if spec.shape == () else ""
        raise StartupError(
            f"{label} has shape {list(spec.shape or ())}, but the configuration says {list(config.shape or ())}{cure}"
        )
    shape, batch_axis = spec.shape, spec.batch_axis
    if shape is None:
        shape, batch_axis = config.shape, None
    elif config.shape is not None:
        shape = tuple(map(max, shape, config.shape))
    if config.batch_axis is not None:
        batch_axis = config.batch_axis
    if batch_axis and not shape:
        raise StartupError(f"{label} needs a shape of rank 1 or more to have a batch axis")
    return replace(spec, name=config.alias or spec.name, shape=shape, batch_axis=batch_axis)


def _with_one_batch_size(specs: list[TensorSpec]) -> list[TensorSpec]:
    """First axes that could not all count the same rows, as in [N, 3] and [3, 4], are not batch axes."""
    sizes = {spec.shape[0] for spec in specs if spec.batch_axis and spec.shape and not spec.optional}
    size = sizes.pop() if len(sizes) == 1 else -1
    # An optional input of fixed shape is a weight that the exporter left open.
    return [
        replace(spec, batch_axis=False)
        if spec.shape and (spec.shape[0] != size or (spec.optional and size != -1))
        else spec
        for spec in specs
    ]
