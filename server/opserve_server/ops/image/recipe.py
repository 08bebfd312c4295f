"""How a model wants its images prepared: what its files say, fitted to its image input."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from opserve_protos import dtypes
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_server.base.config.parsing import as_mapping, fields_of, parse
from opserve_server.base.config.schema import Count
from opserve_server.base.errors import StartupError
from opserve_server.base.text_files import read_settings
from opserve_server.ops.image.processors import Filter, processor_steps, timm_steps

PIXEL_VALUES = "pixel_values"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The steps, in order. A size is [height, width], or one number for a square. None leaves a step out."""

    channels: Literal["rgb", "bgr", "gray"] | None = None
    resize: tuple[Count, ...] | None = None
    shortest_edge: Count | None = None
    # It shrinks an image further, if `shortest_edge` would leave it longer than this.
    longest_edge: Count | None = None
    resample: Filter | None = None
    crop: tuple[Count, ...] | None = None
    # Whose way to centre a crop whose margins cannot be equal. The two can differ by a pixel.
    centering: Literal["transformers", "torchvision"] | None = None
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


def read_image_recipe(folder: Path) -> Recipe:
    """From the first file that has image settings, in transformers' order. An empty recipe if none has."""
    config = read_settings(folder / "config.json", {})
    try:
        if "pretrained_cfg" in config:
            place = "pretrained_cfg of config.json"
            return parse(Recipe, timm_steps(as_mapping(config["pretrained_cfg"], "it")), "")
        place = "processor_config.json"
        stated = read_settings(folder / place, {}).get("image_processor")
        if stated is None:
            place = "preprocessor_config.json"
            stated = read_settings(folder / place, {})
        return parse(Recipe, processor_steps(as_mapping(stated, "image_processor"), config), "") if stated else Recipe()
    except StartupError as fault:
        raise StartupError(
            f'in {place}, {fault}. To prepare images yourself, add an image_reader step with "preprocessor_config: '
            'false", and give the steps as its options'
        ) from None


def image_input(specs: Iterable[TensorSpec]) -> TensorSpec | None:
    fitting = {spec.name: spec for spec in specs if len(spec.shape or ()) == 4 and spec.dtype != "string"}
    return fitting.popitem()[1] if len(fitting) == 1 else fitting.get(PIXEL_VALUES)


def channels_last(shape: tuple[int, ...]) -> bool:
    return shape[3] in (1, 3) and shape[1] not in (1, 3)


def settled(stated: Recipe, options: Recipe, target: TensorSpec) -> Recipe:
    """Options override the file, and the model's input fills what is left."""
    # A processor that does not resize or crop means the image to keep its size.
    sized_by_file = stated != Recipe() and not options.shortest_edge
    shape = target.shape or ()
    # As height, width and channels.
    shape = shape[1:] if channels_last(shape) else (*shape[2:], shape[1])
    given = {key: value for key, value in asdict(options).items() if key in fields_of(Recipe) and value is not None}
    if options.resize and options.shortest_edge:
        raise StartupError('it has both "resize" and "shortest_edge"; keep one')
    if options.resize or options.shortest_edge:
        stated = replace(stated, resize=None, shortest_edge=None, longest_edge=None)
    recipe = replace(stated, **given)
    if recipe.longest_edge and not recipe.shortest_edge:
        raise StartupError('"longest_edge" needs a "shortest_edge" beside it')
    recipe = replace(recipe, channels=recipe.channels or ("gray" if shape[2] == 1 else "rgb"))
    if min(shape[:2]) > 0 and not (recipe.crop or recipe.resize or sized_by_file):
        recipe = replace(recipe, crop=shape[:2]) if recipe.shortest_edge else replace(recipe, resize=shape[:2])
    if dtypes.is_float(target.dtype):
        recipe = replace(recipe, scale=recipe.scale or 1 / 255)
    elif recipe.mean or recipe.std or recipe.scale not in (None, 1) or target.dtype in ("int8", "bool"):
        raise StartupError(f"the model takes {target}, which cannot hold pixels that are scaled or normalised")

    channels = 1 if recipe.channels == "gray" else 3
    for key, count in {"resize": 2, "crop": 2, "mean": channels, "std": channels}.items():
        if (values := getattr(recipe, key)) and len(values) not in (1, count):
            raise StartupError(f"{key} has {len(values)} numbers; expected 1{f' or {count}' if count > 1 else ''}")
    if 0 in (recipe.std or ()):
        raise StartupError("std cannot be 0")
    sides = recipe.crop or recipe.resize or (-1,)
    if not shapes_agree((sides[0], sides[-1], channels), shape):
        raise StartupError(
            f"images come to height {sides[0]}, width {sides[-1]} and {channels} channels, but the model takes {target}"
        )
    return recipe
