"""Decodes an image file, and brings it to a recipe's size."""

import io
import re

from PIL import Image, ImageOps

from opserve_common.base64_text import from_base64
from opserve_protos.errors import InvalidArgument
from opserve_protos.wording import shown
from opserve_server.ops.image.recipe import Recipe

# Pillow knows dozens more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_DATA_URL = re.compile(r"data:[\w/.+-]*;base64,")
_URL = re.compile(r"\s*\w+://")
_TEXT = re.compile(rb"[ -~\s]+")


def open_image(text: str, max_pixels: int, place: str) -> Image.Image:
    """Reads only the header. `place` names the image in messages."""
    data = _file_in(text, place)
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise InvalidArgument(f"{place} has too many pixels; the limit is {max_pixels}") from None
    except MemoryError:
        raise
    except Exception:
        twice = "; it holds text, so it may have been encoded twice" if _TEXT.fullmatch(data) else ""
        raise InvalidArgument(f"{place} is not an image in one of the formats {', '.join(_FORMATS)}{twice}") from None
    _check_pixels(image.size, max_pixels, f"{place} has")
    if image.mode.startswith(("I", "F")):
        raise InvalidArgument(f"{place} has more than 8 bits in a channel; save it with 8")
    return image


def prepare(image: Image.Image, recipe: Recipe, max_pixels: int, place: str) -> Image.Image:
    try:
        # A phone's JPEG can hold further pictures, but they are previews or depth maps of the first.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise InvalidArgument(
                f"{place} has several frames or pages; send each that you want as an image of its own"
            )
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if recipe.channels == "gray" else "RGB")
    except (MemoryError, InvalidArgument):
        raise
    except Exception as fault:
        raise InvalidArgument(f"{place} is damaged: {fault}") from None
    size = image.size
    if recipe.resize:
        size = recipe.resize[-1], recipe.resize[0]
    elif edge := recipe.shortest_edge:
        size = edge * size[0] // min(size), edge * size[1] // min(size)
        _check_pixels(size, max_pixels, f"{place} is so narrow that resizing it gives")
    image = image.resize(size, Image.Resampling[(recipe.resample or "bilinear").upper()])
    if recipe.crop:
        height, width = recipe.crop[0], recipe.crop[-1]
        left, top = _margin(size[0] - width, recipe), _margin(size[1] - height, recipe)
        image = image.crop((left, top, left + width, top + height))
    return image


def _margin(spare: int, recipe: Recipe) -> int:
    """`spare` is negative where the crop is larger than the image, which then gets a black border."""
    if recipe.centering == "torchvision":
        return round(spare / 2) if spare >= 0 else int(spare / 2)
    return spare // 2


def _file_in(text: str, place: str) -> bytes:
    if _URL.match(text):
        raise InvalidArgument(f"{place} is a URL, and the server fetches none; send the file itself, in base64")
    prefix = _DATA_URL.match(text)
    try:
        return from_base64(text[prefix.end() if prefix else 0 :])
    except ValueError:
        raise InvalidArgument(
            f"{place} is not base64: {shown(text)}; send an image file's contents in base64"
        ) from None


def _check_pixels(size: tuple[int, int], max_pixels: int, subject: str) -> None:
    if size[0] * size[1] > max_pixels:
        raise InvalidArgument(f"{subject} {size[0]} x {size[1]} pixels; the limit is {max_pixels}")
