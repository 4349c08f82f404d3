"""Recipes that run a transformers image processor.

Each processor class interprets its configuration differently, so the normalization, the channel
order and the geometry are measured from the processor's output for synthetic images.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dnnfl_fast.data import Normalization, Recipe
from dnnfl_fast.data.recipe import LibraryTransform
from dnnfl_fast.errors import InputError

# (height, width): both orientations, with crop margins of several remainders modulo 4.
_PROBE_SHAPES = ((97, 131), (150, 101), (83, 120), (91, 73), (64, 77), (211, 300))
# In 8-bit levels: torchvision's fixed-point resampling against Pillow's, over two passes.
_RESAMPLING_TOLERANCE = 3


def infer_recipe(processor: Any, channel_count: int) -> Recipe:
    """Build the recipe whose inputs equal the `pixel_values` of `processor`.

    Args:
        processor: A transformers image processor.
        channel_count: The number of channels that the model takes.

    Raises:
        InputError: If the processor's output is not an image with an affine map from the pixels.
    """
    name = type(processor).__name__
    try:
        normalization = _measure_normalization(processor, channel_count)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot preprocess image files ({error}): pass preprocessed tensors"
        ) from error
    apply = partial(_compute_pixels, processor, normalization)
    # Mid-range values, since the clipping of bicubic overshoot depends on the order of the passes.
    generator = np.random.default_rng(0)
    probes = [
        _create_image(generator.integers(64, 192, (*shape, channel_count)))
        for shape in _PROBE_SHAPES
    ]
    outputs = [apply(probe) for probe in probes]
    apply_unnormalized = partial(_compute_unnormalized_pixels, processor, normalization.bgr)
    # Faster, but some processors reject these options or normalize regardless.
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if apply_unnormalized(probes[0]).equal(outputs[0]):
            apply = apply_unnormalized
    height, width, _ = outputs[0].shape
    recipe = Recipe(
        size=(height, width),
        crop=None,
        interpolation=_get_interpolation(processor),
        mean=normalization.mean,
        std=normalization.std,
        channels=channel_count,
        source=f"its {name}",
        bgr=normalization.bgr,
        reduce_labels=bool(getattr(processor, "do_reduce_labels", False)),
    )
    for candidate in _list_candidate_geometries(processor, recipe, apply):
        pairs = zip(probes, outputs, strict=True)
        if all(_is_close(candidate.prepare(probe), output) for probe, output in pairs):
            return replace(candidate, transform=LibraryTransform(apply, candidate.geometry))
    description = f"{name}'s resizing to {(height, width)} ({recipe.interpolation})"
    return replace(recipe, transform=LibraryTransform(apply, recipe.geometry, description))


def _run_processor(processor: Any, image: Image.Image) -> Tensor:
    inputs: Tensor | None = processor(image, return_tensors="pt").get("pixel_values")
    if inputs is None or inputs.ndim != 4 or inputs.shape[1] != len(image.getbands()):
        raise ValueError(f"it returns no pixel_values with {len(image.getbands())} channels")
    return inputs.float()


def _compute_pixels(processor: Any, normalization: Normalization, image: Image.Image) -> Tensor:
    """Run `processor` and invert its normalization, so that batches are transferred as uint8."""
    pixels = normalization.pixels(_run_processor(processor, image))[0]
    return pixels.mul_(255).round_().clamp_(0, 255).byte().permute(1, 2, 0)


def _compute_unnormalized_pixels(processor: Any, is_bgr: bool, image: Image.Image) -> Tensor:
    pixels = torch.as_tensor(processor(image, do_rescale=False, do_normalize=False).pixel_values[0])
    return (pixels.flip(0) if is_bgr else pixels).byte().permute(1, 2, 0)


def _measure_normalization(processor: Any, channel_count: int) -> Normalization:
    def process_color(color: Sequence[int]) -> Tensor:
        inputs = _run_processor(processor, _create_image(np.full((64, 64, channel_count), color)))
        return inputs[0, :, inputs.shape[2] // 2, inputs.shape[3] // 2].double()

    color = (40, 110, 200)[:channel_count]
    black, white, response = map(process_color, ([0], [255], color))
    measured_color = (response - black) / (white - black) * 255
    is_bgr = measured_color.flip(0).round().tolist() == list(color) and channel_count == 3
    if is_bgr:
        black, white = black.flip(0), white.flip(0)
    elif measured_color.round().tolist() != list(color):
        raise ValueError("its output is not an affine function of the pixels")
    mean, std = -black / (white - black), 1 / (white - black)
    # The configured values are exact, whereas the measured ones have float32 rounding errors.
    config = getattr(processor, "data_config", {})
    configured = (config.get(n, getattr(processor, f"image_{n}", None)) for n in ("mean", "std"))
    for values in (tuple(configured), (0, 1)):
        if all(value is not None for value in values):
            candidate = Normalization.of(values)  # type: ignore[arg-type]
            pairs = (candidate.mean, mean), (candidate.std, std)
            if all(
                len(a) in (1, len(b)) and np.allclose(a, b.numpy(), 1e-5, 1e-6) for a, b in pairs
            ):
                return replace(candidate, bgr=is_bgr)
    means, stds = (tuple(float(f"{value:.6g}") for value in part.tolist()) for part in (mean, std))
    return Normalization(means, stds, is_bgr)


def _list_candidate_geometries(processor: Any, recipe: Recipe, apply: Any) -> list[Recipe]:
    """List the resize-and-crop recipes that are consistent with the scale of a resized ramp."""
    ramp = np.broadcast_to(np.arange(256)[:, None, None], (256, 256, recipe.channels))
    vertical, horizontal = (apply(_create_image(r))[..., 0] for r in (ramp, ramp.swapaxes(0, 1)))
    height, width = vertical.shape
    resized = _measure_side(vertical[:, width // 2]), _measure_side(horizontal[height // 2])
    crop = height if height == width else (height, width)
    crops = (crop, None) if getattr(processor, "do_center_crop", False) else (None, crop)
    return [
        replace(recipe, size=size, crop=crop, floor_crop_offset=floor)
        for size, crop, floor in itertools.product(
            ((height, width), resized, resized[0], None), crops, (True, False)
        )
    ]


def _measure_side(ramp: Tensor) -> int:
    """Return the length to which a ramp from 0 to 255 was resized, given a centered part of it."""
    interior = ramp[len(ramp) // 8 : len(ramp) - len(ramp) // 8].numpy()
    slope = np.polyfit(np.arange(len(interior)), interior, 1)[0] if len(interior) > 1 else 0
    return max(1, round(256 / slope)) if slope > 0.01 else len(ramp)


def _get_interpolation(processor: Any) -> str:
    resample = getattr(processor, "resample", None)
    if isinstance(resample, int):
        return Image.Resampling(resample).name.lower()
    default = getattr(processor, "data_config", {}).get("interpolation", "bilinear")
    return str(getattr(resample, "value", default)).removesuffix("-exact")


def _create_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray((pixels if pixels.shape[2] > 1 else pixels[..., 0]).astype(np.uint8))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return int((actual.short() - expected.short()).abs().max()) <= _RESAMPLING_TOLERANCE
