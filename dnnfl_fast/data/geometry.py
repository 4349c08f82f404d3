"""Move masks and boxes with an image's resize and crop."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dnnfl_fast.data.decoding import get_exif_orientation
from dnnfl_fast.data.recipe import Recipe
from dnnfl_fast.errors import InputError
from dnnfl_fast.trees import IGNORE_INDEX

_MIN_VISIBLE_FRACTION = 0.5
_ASPECT_RATIO_TOLERANCE = 0.02
_RAMP_TOLERANCE = 4
"""In 8-bit levels of a ramp from 0 to 255 across the image."""


def remove_guessed_crop(recipe: Recipe) -> Recipe:
    """If the size is a guess, resize the whole image to it, so that no label is cropped."""
    if not recipe.is_size_guessed or not recipe.crop:
        return recipe
    size = recipe.crop if isinstance(recipe.crop, tuple) else (recipe.crop, recipe.crop)
    return replace(recipe, size=size, crop=None)


def require_known_geometry(recipe: Recipe) -> None:
    """Raise `InputError` if a library's transform crops or pads in a way that `recipe` omits."""
    if recipe.is_resize_and_crop:
        return
    for shape in ((90, 120), (120, 60)):
        for ramp in np.meshgrid(*(np.linspace(0, 255, side) for side in shape)):
            image = Image.fromarray(ramp.astype(np.uint8))
            actual = recipe.prepare(image)[..., 0].numpy().astype(int)
            expected = np.asarray(image.resize(actual.shape[::-1], Image.Resampling.BILINEAR))
            if np.abs(actual - expected).max() > _RAMP_TOLERANCE:
                raise InputError(
                    "masks and boxes cannot follow the cropping or padding of this preprocessing "
                    f"({recipe.describe_steps()}): set --resize"
                )


def read_image_size(path: Path) -> tuple[int, int]:
    """Read the (width, height) after EXIF orientation, without decoding a JPEG's pixels."""
    with Image.open(path) as image:
        # Pillow applies a TIFF's orientation to its size.
        is_transposed = image.format != "TIFF" and get_exif_orientation(image) in (5, 6, 7, 8)
        return image.size[::-1] if is_transposed else image.size


def require_same_aspect_ratio(label_size: tuple[int, int], image_size: tuple[int, int]) -> None:
    """Raise `ValueError` unless the two (width, height) could describe the same image."""
    (label_width, label_height), (width, height) = label_size, image_size
    if not math.isclose(
        label_width * height, width * label_height, rel_tol=_ASPECT_RATIO_TOLERANCE
    ):
        raise ValueError(
            f"its labels are for {label_width}×{label_height} pixels, but it has "
            f"{width}×{height} after EXIF orientation"
        )


def transform_mask(
    mask: np.ndarray, recipe: Recipe, image_size: tuple[int, int], output_size: tuple[int, int]
) -> Tensor:
    """Resize `mask` by nearest neighbor and crop it; padding becomes `IGNORE_INDEX`.

    Args:
        mask: (height, width) integers.
        recipe: The preprocessing of the image.
        image_size: The image's (width, height) before it.
        output_size: Its (width, height) after it.
    """
    size = recipe.get_resized_size(*image_size) if recipe.crop else output_size
    image = Image.fromarray(mask.astype(np.int32) - IGNORE_INDEX)
    image = image.resize(size, Image.Resampling.NEAREST)
    image = image.crop(recipe.get_crop_box(*size)) if recipe.crop else image
    return torch.from_numpy(np.array(image)) + IGNORE_INDEX


def transform_boxes(
    boxes: Tensor, recipe: Recipe, image_size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Convert (x0, y0, x1, y1) from fractions of an image to fractions of its crop.

    Returns:
        The boxes, clipped to the crop; and whether at least half of each remains.
    """
    boxes = boxes.clamp(0, 1)
    if recipe.crop:
        size = recipe.get_resized_size(*image_size)
        left, top, right, bottom = recipe.get_crop_box(*size)
        boxes = boxes * torch.tensor(size * 2) - torch.tensor((left, top) * 2)
        boxes = boxes / torch.tensor((right - left, bottom - top) * 2)
    clipped = boxes.clamp(0, 1)
    area, visible_area = ((b[:, 2:] - b[:, :2]).prod(1) for b in (boxes, clipped))
    return clipped, (visible_area > 0) & (visible_area >= _MIN_VISIBLE_FRACTION * area)
