"""How a model wants its images prepared, and which of its files says so."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from opserve_server.base.config.parsing import as_mapping, parse
from opserve_server.base.config.schema import Count
from opserve_server.base.errors import StartupError
from opserve_server.base.json_files import read_settings
from opserve_server.ops.image.processors import processor_steps
from opserve_server.ops.image.timm_config import timm_steps


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The steps, in order. A size is [height, width], or one number for a square. None leaves a step out."""

    channels: Literal["rgb", "bgr", "gray"] | None = None
    resize: tuple[Count, ...] | None = None
    shortest_edge: Count | None = None
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] | None = None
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
