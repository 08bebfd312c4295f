"""Decodes an image file, and brings it to a recipe's size."""

import io
from typing import TypeAlias

from PIL import Image, ImageOps

from opserve_protos.errors import InvalidArgument
from opserve_server.ops.image.recipe import Recipe
from opserve_server.ops.sent_files import file_in, text_hint

# Pillow knows dozens more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")

# Left, top, right and bottom.
Region: TypeAlias = tuple[float, float, float, float]


def open_image(text: str, max_pixels: int, place: str) -> Image.Image:
    """Reads only the header. `place` names the image in messages."""
    data = file_in(text, place)
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise InvalidArgument(f"{place} has too many pixels; the limit is {max_pixels}") from None
    except MemoryError:
        raise
    except Exception:
        raise InvalidArgument(
            f"{place} is not an image in one of the formats {', '.join(_FORMATS)}{text_hint(data)}"
        ) from None
    _check_pixels(image.size, max_pixels, f"{place} has")
    if image.mode.startswith(("I", "F")):
        raise InvalidArgument(f"{place} has more than 8 bits in a channel; save it with 8")
    return image


def prepare(image: Image.Image, recipe: Recipe, max_pixels: int, place: str) -> tuple[Image.Image, Region]:
    """Also gives the part of the upright image that the result shows."""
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
    size = _resized(image.size, recipe)
    if recipe.shortest_edge:
        _check_pixels(size, max_pixels, f"{place} is so narrow that resizing it gives")
    across, down = image.width / size[0], image.height / size[1]
    image = image.resize(size, Image.Resampling[(recipe.resample or "bilinear").upper()])
    left = top = 0
    if recipe.crop:
        height, width = recipe.crop[0], recipe.crop[-1]
        left, top = _margin(size[0] - width, recipe), _margin(size[1] - height, recipe)
        image = image.crop((left, top, left + width, top + height))
    return image, (left * across, top * down, (left + image.width) * across, (top + image.height) * down)


def _resized(size: tuple[int, int], recipe: Recipe) -> tuple[int, int]:
    if recipe.resize:
        return recipe.resize[-1], recipe.resize[0]
    if not recipe.shortest_edge:
        return size
    short, long = sorted(size)
    edge: float = recipe.shortest_edge
    if recipe.longest_edge and long / short * edge > recipe.longest_edge:
        edge = recipe.longest_edge * short / long
    if round(edge) == short:
        return size
    short, long = max(round(edge), 1), int(edge * long / short)
    return (short, long) if size[0] < size[1] else (long, short)


def _margin(spare: int, recipe: Recipe) -> int:
    """`spare` is negative where the crop is larger than the image, which then gets a black border."""
    if recipe.centering == "torchvision":
        return round(spare / 2) if spare >= 0 else int(spare / 2)
    return spare // 2


def _check_pixels(size: tuple[int, int], max_pixels: int, subject: str) -> None:
    if size[0] * size[1] > max_pixels:
        raise InvalidArgument(f"{subject} {size[0]} x {size[1]} pixels; the limit is {max_pixels}")
