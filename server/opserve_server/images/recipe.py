"""How a model wants its images prepared, and what its preprocessor_config.json says about that."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from opserve_protos.wording import listed, shown
from opserve_server.config.parsing import parse
from opserve_server.config.schema import Count
from opserve_server.faults import StartupError
from opserve_server.text.settings_files import read_settings

# In the order of Pillow's numbers for them, which the file uses.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The steps, in order. A size is [height, width], or one number for a square. None leaves a step out."""

    channels: Literal["rgb", "bgr", "gray"] | None = None
    resize: tuple[Count, ...] | None = None
    shortest_edge: Count | None = None
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] | None = None
    crop: tuple[Count, ...] | None = None
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


_SQUARE = {"size": {"height": 224, "width": 224}, "resample": 2, "image_mean": 0.5, "image_std": 0.5}
_CROPPED = _SQUARE | {"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 224}
_CROPPED_SQUARE = _CROPPED | {"size": {"height": 256, "width": 256}, "resample": 3}
_CLIP = _CROPPED | {
    "size": {"shortest_edge": 224},
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# What each of transformers' processors assumes for the keys that a file leaves out.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": _SQUARE,
    "Siglip": _SQUARE | {"resample": 3},
    "DeiT": _CROPPED_SQUARE,
    "Beit": _SQUARE | {"resample": 3, "crop_size": 224},
    "CLIP": _CLIP,
    "Bit": _CLIP,
    "MobileNetV1": _CROPPED,
    "MobileNetV2": _CROPPED,
    "ConvNext": _SQUARE | {"size": {"shortest_edge": 384}, "resample": 3, "crop_pct": 224 / 256},
}
# From this size on, ConvNext's processor squeezes an image instead of cropping it.
_CONVNEXT_WARPS = 384


def read_image_recipe(folder: Path) -> Recipe:
    """An empty recipe if there is no file."""
    file = folder / "preprocessor_config.json"
    stated = {key: value for key, value in read_settings(file, {}).items() if value is not None}
    if not stated:
        return Recipe()
    name = str(stated.get("image_processor_type") or stated.get("feature_extractor_type") or "")
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name)
    if kind not in _PROCESSORS:
        raise StartupError(
            f"{file} is for {shown(name)}, and image_reader follows only the processors of {listed(_PROCESSORS)}; "
            'add an image_reader step with "preprocessor_config: false", and give the steps as its options'
        )
    usual = _PROCESSORS[kind]
    settings = usual | stated
    try:
        steps = _geometry(settings, kind, edge_by_default="shortest_edge" in usual["size"])
        steps["resample"] = _FILTERS[settings["resample"]]
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        raise StartupError(f"{file} has a size, crop or resample that {name} does not take") from None
    steps["scale"] = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    if settings.get("do_normalize", True):
        steps |= {"mean": settings["image_mean"], "std": settings["image_std"]}
    return parse(Recipe, steps, file.name)


def _geometry(settings: dict[str, Any], kind: str, edge_by_default: bool) -> dict[str, Any]:
    steps = {"crop": _sides(settings["crop_size"])} if settings.get("do_center_crop") else {}
    if not settings.get("do_resize", True):
        return steps
    size = settings["size"]
    if isinstance(size, int) and edge_by_default:
        size = {"shortest_edge": size}
    if not isinstance(size, dict) or size.keys() != {"shortest_edge"}:
        return steps | {"resize": _sides(size)}
    edge = size["shortest_edge"]
    if kind != "ConvNext":
        return steps | size
    return (
        {"resize": edge}
        if edge >= _CONVNEXT_WARPS
        else {"shortest_edge": int(edge / settings["crop_pct"]), "crop": edge}
    )


def _sides(size: Any) -> Any:
    return [size["height"], size["width"]] if isinstance(size, dict) else size
