"""timm's `pretrained_cfg`, as the steps of its evaluation transform."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from opserve_server.base.config.parsing import fields_of, parse
from opserve_server.base.config.schema import Count
from opserve_server.base.errors import StartupError
from opserve_server.ops.image.processors import IMAGENET_MEAN, IMAGENET_STD, Share


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The fields that timm's `resolve_data_config` reads, with its defaults. The others describe the weights."""

    input_size: tuple[Count, ...] = (3, 224, 224)
    interpolation: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bicubic"
    crop_pct: Share = 0.875
    crop_mode: Literal["center", "squash"] = "center"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


def timm_steps(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a Recipe. Raises StartupError, which names the field that cannot be followed."""
    settings = parse(_Settings, {key: stated.get(key) for key in fields_of(_Settings)}, "")
    if len(settings.input_size) != 3 or settings.input_size[0] not in (1, 3):
        raise StartupError(f"input_size is {list(settings.input_size)}; expected 1 or 3 channels, a height and a width")
    channels, *crop = settings.input_size
    height, width = (math.floor(side / settings.crop_pct) for side in crop)
    if settings.crop_mode == "center" and height != width:
        raise StartupError(
            f'input_size is {list(settings.input_size)}; crop_mode "center" is followed only for a square'
        )
    return {
        "channels": "gray" if channels == 1 else "rgb",
        **({"shortest_edge": height} if settings.crop_mode == "center" else {"resize": (height, width)}),
        "resample": settings.interpolation,
        "crop": crop,
        "centering": "torchvision",
        "scale": 1 / 255,
        "mean": settings.mean,
        "std": settings.std,
    }
