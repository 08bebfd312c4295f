"""The `image_reader` op: a model's pixel tensor, from image files."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from opserve_protos import limits
from opserve_protos.dtypes import Array
from opserve_protos.errors import DeadlineExceeded, InvalidArgument
from opserve_protos.metadata import TensorSpec, shapes_agree
from opserve_protos.wording import listed, shown
from opserve_server.base.config.parsing import parse
from opserve_server.base.errors import StartupError
from opserve_server.ops.feeder import Feeder, FeederOptions, any_rows
from opserve_server.ops.image.pixels import open_image, prepare
from opserve_server.ops.image.recipe import PIXEL_VALUES, Recipe, channels_last, image_input, read_image_recipe, settled
from opserve_server.ops.interface import Context, DefaultStep, ModelInfo, Neighbours, Setup, Signature, Tensors, Unbatch

_log = logging.getLogger(__name__)
_IMAGE = "image"
# The part of each upright image that its pixels show: left, top, right and bottom.
REGIONS = TensorSpec("image_regions", "float32", (-1, 4))


@dataclass(frozen=True, kw_only=True)
class _Options(FeederOptions, Recipe):
    preprocessor_config: bool = True
    # If false, settings that cannot be followed fail only the requests that bring image files.
    required: bool = True
    # Pillow has a limit of its own, a little higher.
    max_pixels: Annotated[int, Meta(ge=1, le=89_000_000)] = 2**26
    regions: bool = False


class ImageReader(Feeder):
    """Fills the model's image input in its own type and layout. Ready pixels pass through."""

    _specs: Mapping[str, TensorSpec] = {PIXEL_VALUES: TensorSpec(PIXEL_VALUES, "float32", (-1, -1, -1, -1))}

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        try:
            takes_files = image_input(model.inputs.values()) and read_image_recipe(model.folder) != Recipe()
        except StartupError:
            takes_files = True
        return DefaultStep("preprocess", {"required": False}) if takes_files else None

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        return {**super().default_options(neighbours), "regions": any(step.op == "detect" for step in neighbours.after)}

    def __init__(self, setup: Setup) -> None:
        options = parse(_Options, setup.options, "")
        self._find_model(options, setup)
        specs = self._specs.values()
        target = image_input(specs)
        if not (target and target.shape):
            raise StartupError(
                f"cannot tell which of the model's inputs ({', '.join(map(str, specs))}) takes images; "
                f"give it the alias {PIXEL_VALUES}"
            )
        self._target = any_rows(target)
        # Paddle's image models call their pixels "image".
        self._files = _IMAGE if all(spec.name != _IMAGE for spec in specs) else "image_file"
        self._channels_last = channels_last(target.shape)
        self.row_wise = -1 not in target.shape[1:]
        self._max_pixels, self._gives_regions = options.max_pixels, options.regions
        self._refusal = ""
        try:
            stated = read_image_recipe(self._folder) if options.preprocessor_config else Recipe()
            self._recipe = settled(stated, options, target)
        except StartupError as fault:
            if options.required:
                raise
            self._refusal = f"the model takes only pixels, as {shown(target.name)}, and no image files: {fault}"
            _log.warning("%s", self._refusal)

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        files = TensorSpec(self._files, "string", (-1,), optional=True, base64=True)
        return Signature(
            [files, replace(self._target, optional=True)], [self._target, *[REGIONS] * self._gives_regions]
        )

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        name = self._target.name
        if (self._files in inputs) == (name in inputs):
            raise InvalidArgument(
                f"the model takes either image files as {shown(self._files)}, or pixels as {shown(name)}; "
                f"the request has {listed(inputs)}"
            )
        if name in inputs:
            pixels = inputs[name]
            height, width = pixels.shape[1:3] if self._channels_last else pixels.shape[2:]
            regions = np.tile(np.array([0, 0, width, height], np.float32), (len(pixels), 1))
        else:
            pixels, regions = self._read(inputs[self._files].tolist(), ctx)
        return {name: pixels, REGIONS.name: regions} if self._gives_regions else {name: pixels}

    def _read(self, files: list[str], ctx: Context) -> tuple[Array, Array]:
        if self._refusal:
            raise InvalidArgument(self._refusal)
        if not files:
            raise InvalidArgument(f"input {shown(self._files)} has no rows; expected an image or a list of them")
        batch, regions = np.empty(0), np.empty((len(files), 4), np.float32)
        for row, file in enumerate(files):
            if ctx.cancelled:
                raise DeadlineExceeded("the request's timeout passed while its images were read")
            place = f"row {row} of {shown(self._files)}"
            image = open_image(file, self._max_pixels, place)
            image, regions[row] = prepare(image, self._recipe, self._max_pixels, place)
            pixels = np.atleast_3d(np.asarray(image))
            if row == 0:
                batch = self._empty_batch(len(files), pixels.shape)
                if not shapes_agree(batch.shape, self._target.shape):
                    raise InvalidArgument(
                        f"{place} comes to {image.width} x {image.height} pixels under the model's image settings, "
                        f"but the model takes {self._target}; resize it first"
                    )
            slot = batch[row] if self._channels_last else batch[row].transpose(1, 2, 0)
            if slot.shape != pixels.shape:
                raise Unbatch(
                    f"{place} comes to {image.width} x {image.height} pixels, but row 0 to {slot.shape[1]} x "
                    f"{slot.shape[0]}; send images of different sizes in separate requests"
                )
            slot[:] = self._normalized(pixels[..., ::-1] if self._recipe.channels == "bgr" else pixels)
        return batch, regions

    def _empty_batch(self, rows: int, shape: tuple[int, ...]) -> Array:
        if rows * math.prod(shape) > limits.MAX_ELEMENTS:
            raise InvalidArgument(
                f"input {shown(self._files)} has {rows} images; at {shape[1]} x {shape[0]} pixels, "
                f"the limit is {limits.MAX_ELEMENTS // math.prod(shape)}"
            )
        return np.empty((rows, *(shape if self._channels_last else (shape[2], *shape[:2]))), self._target.dtype)

    def _normalized(self, pixels: Array) -> Array:
        recipe = self._recipe
        values: Array = pixels * np.float32(recipe.scale or 1)
        values -= np.array(recipe.mean or 0, np.float32)
        values /= np.array(recipe.std or 1, np.float32)
        return values
