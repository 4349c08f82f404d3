"""Pixels in [0, 1]: normalization, 8-bit rounding, perturbation bounds and hashing."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from dnnfl_fast.data import Normalization, describe_non_pixel_range
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import Harness
from dnnfl_fast.trees import Tensors

LEVELS = 255
# The largest float32 error of a round trip through a normalization.
_ROUNDING_ERROR = 5e-7
_DICTIONARY_MESSAGE = "test generation needs images or vectors, not dictionaries of inputs"


def require_tensor(value: Tensors) -> Tensor:
    """Return `value`. Raises InputError if it is several tensors."""
    if not isinstance(value, Tensor):
        raise InputError(_DICTIONARY_MESSAGE)
    return value


def get_example_inputs(harness: Harness) -> Tensor:
    """Return the traced inputs. Raises InputError for a dictionary, even of one tensor."""
    if harness.source.input_name:
        raise InputError(_DICTIONARY_MESSAGE)
    return require_tensor(harness.trace.inputs)


def is_image(shape: Sequence[int]) -> bool:
    """Whether one input of this `shape` is a grayscale or color image."""
    return len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 3))


def convert_to_pixels(inputs: Tensor, normalization: Normalization | None) -> Tensor:
    """Undo the `normalization` of `inputs`. Raises InputError unless the result is in [0, 1]."""
    if not inputs.is_floating_point():
        raise InputError(f"inputs must be floating-point pixels in [0, 1], got {inputs.dtype}")
    pixels = normalization.pixels(inputs.float()) if normalization else inputs.float()
    if not pixels.isfinite().all():
        raise InputError("the inputs contain NaN or infinity")
    if span := describe_non_pixel_range(pixels, max(1e-3, torch.finfo(inputs.dtype).eps)):
        raise InputError(
            f"epsilon bounds values in [0, 1], but these span {span}: give the mean and std that "
            "made the inputs from such values (normalize=, or --normalized)"
        )
    return _snap_to_8_bits(pixels.clamp(0, 1))


def convert_to_inputs(pixels: Tensor, normalization: Normalization | None) -> Tensor:
    """Normalize `pixels` into a new tensor, which a model may modify in place."""
    return normalization.inputs(pixels) if normalization else pixels.clone()


def convert_to_bytes(pixels: Tensor) -> Tensor:
    return (pixels * LEVELS).round_().to(torch.uint8)


def round_to_8_bits(pixels: Tensor) -> Tensor:
    """Round `pixels` to multiples of 1/255."""
    # CUDA divides by a Python number through its reciprocal, which can be one ulp off.
    return (pixels * LEVELS).round_().div_(pixels.new_full((), LEVELS))


def compute_bounds(pixels: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the lower and upper bound of each pixel, within `epsilon` and [0, 1]."""
    return _snap_to_8_bits((pixels - epsilon).clamp_(min=0)), _snap_to_8_bits(
        (pixels + epsilon).clamp_(max=1)
    )


def hash_inputs(inputs: Tensor) -> Tensor:
    """Return a random linear hash of each input's bits, computed on the inputs' device."""
    bits = inputs.flatten(1).float().contiguous().view(torch.int32)
    return (bits * _get_hash_multipliers(bits.shape[1], bits.device)).sum(1)


@functools.lru_cache(maxsize=1)
def _get_hash_multipliers(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 62, (count,), generator=generator, device="cpu").to(device)


def _snap_to_8_bits(pixels: Tensor) -> Tensor:
    """Round the images that are 8-bit up to floating-point error, and leave the others."""
    grid = round_to_8_bits(pixels)
    is_near = (grid - pixels).abs().flatten(1).amax(1) <= _ROUNDING_ERROR
    return torch.where(is_near.view(-1, *[1] * (pixels.ndim - 1)), grid, pixels)
