"""The steps of transformers' image processors, with their Pillow backend, and of timm's evaluation transform."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from opserve_protos.wording import listed, shown
from opserve_server.base.config.parsing import fields_of, parse
from opserve_server.base.config.schema import Count
from opserve_server.base.errors import StartupError

Share = Annotated[float, Meta(gt=0)]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# In the order of Pillow's numbers for them, which the files use.
Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
_FILTERS = get_args(Filter)
# From this size on, ConvNext's processor squeezes an image instead of cropping it.
_CONVNEXT_WARPS = 384


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The fields that are honoured, with the defaults of most processors."""

    do_resize: bool = True
    size: Any = (224, 224)
    # Whether a size that is one number is both sides, and not the shortest edge.
    default_to_square: bool = True
    resample: Annotated[int, Meta(ge=0, lt=len(_FILTERS))] = 3
    do_center_crop: bool = False
    crop_size: Any = None
    do_rescale: bool = True
    rescale_factor: Share = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, ...] = (0.5,)
    image_std: tuple[float, ...] = (0.5,)
    # Only the processors that have a default of their own for these read them.
    crop_pct: Share | None = None
    do_flip_channel_order: bool = False
    rescale_offset: bool = False
    include_top: bool = False
    # The longest edge, beside a size that is one number.
    max_size: Count | None = None


_OWN_FIELDS = {"crop_pct", "do_flip_channel_order", "rescale_offset", "include_top", "max_size"}
_NO_EFFECT = {
    *("image_processor_type", "feature_extractor_type", "processor_class", "auto_map", "transformers_version"),
    # The model's input decides the channels and their place.
    *("do_convert_rgb", "data_format", "input_data_format"),
    # These are for segmentation maps, for a prompt, and for how torch does the work.
    *("do_reduce_labels", "reduce_labels", "image_seq_length", "return_tensors", "device", "disable_grouping"),
}
# These are for annotations, and for a batch of several sizes, whose images the server runs one by one.
_NO_EFFECT_ON_DETR = {"format", "do_convert_annotations", "do_pad", "pad_and_return_pixel_mask"}

_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_OPENAI = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_CROPPED = {"size": {"shortest_edge": 224}, "default_to_square": False, "do_center_crop": True, "crop_size": 224}
_MOBILENET = _CROPPED | {"size": {"shortest_edge": 256}, "resample": 2}
# What each processor assumes for the fields that a file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {"crop_size": 224},
    "Bit": _CROPPED | _OPENAI,
    "Blip": _OPENAI | {"size": (384, 384)},
    "ChineseCLIP": _CROPPED | _OPENAI,
    "CLIP": _CROPPED | _OPENAI,
    "ConvNext": {"size": {"shortest_edge": 384}, "default_to_square": False, "crop_pct": 224 / 256},
    "DeiT": {"size": (256, 256), "do_center_crop": True, "crop_size": 224},
    "Detr": _IMAGENET | {"size": 800, "max_size": 1333, "default_to_square": False, "resample": 2},
    "EfficientNet": {"size": (346, 346), "crop_size": 289, "rescale_offset": False, "include_top": True},
    "Levit": _CROPPED | _IMAGENET,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "Segformer": _IMAGENET | {"size": (512, 512), "resample": 2},
    "Siglip": {"default_to_square": False},
    "ViT": {"resample": 2},
}
# Steps that a processor never takes, whatever its file says.
_SKIPPED = {"MobileViT": {"do_normalize": False}, **{kind: {"do_center_crop": False} for kind in ("Detr", "Segformer")}}
# For a file that names no processor, the one that each model_type of config.json selects.
_KIND_OF_MODEL = {
    **{kind.lower(): kind for kind in _DEFAULTS},
    **{"chinese_clip": "ChineseCLIP", "mobilenet_v1": "MobileNetV1", "mobilenet_v2": "MobileNetV2"},
    **{"data2vec-vision": "Beit", "mobilevitv2": "MobileViT", "pvt_v2": "Pvt", "upernet": "Segformer"},
    "table-transformer": "Detr",
    **dict.fromkeys(("dinov2", "focalnet", "hiera"), "Bit"),
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("vit_mae", "vit_msn", "swin", "swinv2", "swiftformer", "dinat", "ijepa"), "ViT"),
}


def processor_steps(stated: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a Recipe. `config` is config.json. Raises StartupError, which names the field at fault."""
    kind, fields = _kind(stated, config), fields_of(_Settings)
    idle = _NO_EFFECT | (_NO_EFFECT_ON_DETR if kind == "Detr" else set())
    for key, value in stated.items():
        # A field that is switched off asks for nothing, and a leading underscore marks transformers' own notes.
        if value and key not in fields and key not in idle and not key.startswith("_"):
            raise StartupError(f"{key} is {shown(value)}, which image_reader cannot follow")
    defaults = _DEFAULTS[kind]
    read = fields.keys() - (_OWN_FIELDS - defaults.keys())
    given = {key: value for key, value in stated.items() if key in read and value is not None}
    # A null switches a step off, where a field that is left out has its default.
    given |= {key: False for key in (read & stated.keys()) - given.keys() if fields[key].type is bool}
    if kind == "PoolFormer" and stated.get("crop_pct", 0) is None:
        given["crop_pct"] = 1
    settings = parse(_Settings, defaults | given | _SKIPPED.get(kind, {}), "")
    steps = _resizing(settings, kind) if settings.do_resize else {}
    if settings.do_center_crop:
        crop = _sides(settings.crop_size, "crop_size")
        if steps.setdefault("crop", crop) != crop:
            raise StartupError(f"do_center_crop asks for a second crop, after the one that {kind} makes itself")
    channels = "bgr" if settings.do_flip_channel_order else None
    return steps | {"channels": channels, "resample": _FILTERS[settings.resample]} | _scaling(settings)


def _kind(stated: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    if re.search("AutoImageProcessor|AutoFeatureExtractor", str([stated.get("auto_map"), config.get("auto_map")])):
        raise StartupError("auto_map names an image processor in the model's own code, which the server does not run")
    for key in ("image_processor_type", "feature_extractor_type"):
        if name := stated.get(key) or config.get(key):
            kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name))
            if kind in _DEFAULTS:
                return kind
            raise StartupError(f"{key} is {shown(name)}; image_reader follows the processors {listed(_DEFAULTS)}")
    if (model_type := str(config.get("model_type"))) in _KIND_OF_MODEL:
        return _KIND_OF_MODEL[model_type]
    raise StartupError(
        f"there is no image_processor_type, and config.json's model_type, {shown(config.get('model_type'))}, "
        "selects no processor that image_reader follows"
    )


def _resizing(settings: _Settings, kind: str) -> dict[str, Any]:
    size, share = settings.size, settings.crop_pct or 1
    if type(size) is int and not settings.default_to_square:
        size = {"shortest_edge": size, "longest_edge": settings.max_size}
    if kind == "Detr" and _keys(size) == {"shortest_edge", "longest_edge"}:
        return {key: size[key] for key in _keys(size)}
    edge = size["shortest_edge"] if _keys(size) == {"shortest_edge"} else None
    if type(edge) is not int:
        height, width = _sides(size, "size")
        if kind == "ConvNext":
            raise StartupError("size has a height and a width, but ConvNext takes only a shortest_edge")
        if kind != "PoolFormer" or height != width:
            return {"resize": (int(height / share), int(width / share))}
        edge = height
    if kind == "ConvNext" and edge >= _CONVNEXT_WARPS:
        return {"resize": edge}
    resized = {"shortest_edge": int(256 / 224 * edge) if kind == "Levit" else int(edge / share)}
    return resized | {"crop": (edge, edge)} if kind == "ConvNext" else resized


def _scaling(settings: _Settings) -> dict[str, Any]:
    """EfficientNet's two extra steps are folded into the mean and the deviation."""
    mean, std = (settings.image_mean, settings.image_std) if settings.do_normalize else (None, None)
    if settings.do_rescale and settings.rescale_offset:
        mean = tuple(value + 1 for value in mean or (0,))
    if settings.include_top:
        std = tuple(value * value for value in std) if std else settings.image_std
    return {"scale": settings.rescale_factor if settings.do_rescale else 1, "mean": mean, "std": std}


def _keys(size: Any) -> set[str]:
    return {key for key, value in size.items() if value is not None} if isinstance(size, dict) else set()


def _sides(size: Any, field: str) -> tuple[int, int]:
    sides = (size["height"], size["width"]) if _keys(size) == {"height", "width"} else size
    match (sides, sides) if type(sides) is int else sides:
        case (int(height), int(width)):
            return height, width
    edge = ", or a shortest_edge alone" if field == "size" else ""
    raise StartupError(f"{field} is {json.dumps(size)}; image_reader follows a height and a width{edge}")


@dataclass(frozen=True, kw_only=True)
class _TimmSettings:
    """The fields that timm's `resolve_data_config` reads, with its defaults. The others describe the weights."""

    input_size: tuple[Count, ...] = (3, 224, 224)
    interpolation: Filter = "bicubic"
    crop_pct: Share = 0.875
    crop_mode: Literal["center", "squash"] = "center"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


def timm_steps(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a Recipe, from timm's `pretrained_cfg`. Raises StartupError, which names the field at fault."""
    settings = parse(_TimmSettings, {key: stated.get(key) for key in fields_of(_TimmSettings)}, "")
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
