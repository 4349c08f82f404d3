"""Comparing one model's activation with another's, across dtypes, axis orders and widths."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dnnfl_fast.graph.scores import MASKED_SCORE
from dnnfl_fast.runtime.tolerance import get_rounding_tolerance

# One operation rounds this much less than a whole network.
LOCAL_ROUNDING_DIVISOR = 8
MAX_ADDITIVE_MASK = -1e9
# Reordered arithmetic can move a quantized value by a whole step.
_QUANTIZED_TOLERANCE = 0.02
_MAX_PERMUTED_RANK = 5
_SAMPLE_SIZE, _MATCHING_ERROR = 509, 1e-5


def dequantize(tensor: Tensor) -> Tensor:
    """Return a quantized tensor as float32, and any other unchanged."""
    return tensor.dequantize() if tensor.is_quantized else tensor


@dataclass(frozen=True)
class TensorSpec:
    """How a model stores one activation."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_quantized: bool

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.is_quantized)

    @property
    def is_real(self) -> bool:
        """Whether it approximates real numbers, unlike indices and masks."""
        return self.dtype.is_floating_point or self.is_quantized

    @property
    def is_half(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16)

    @property
    def tolerance(self) -> float:
        """The relative error that rounding explains for a whole network in this dtype."""
        if self.is_quantized:
            return _QUANTIZED_TOLERANCE
        return get_rounding_tolerance(self.dtype, self.device)

    def convert(self, tensor: Tensor) -> Tensor:
        """Convert another model's activation. Quantization uses the range of `tensor` itself."""
        if tensor.dtype == self.dtype:
            return tensor.to(self.device)
        tensor = dequantize(tensor).to(self.device)
        if self.is_quantized:
            return torch.quantize_per_tensor_dynamic(tensor.float(), self.dtype, False)
        if self.is_half and tensor.is_floating_point():
            # An additive mask stays finite, while a value that overflows does not.
            is_mask = (tensor <= MAX_ADDITIVE_MASK) & tensor.isfinite()
            return tensor.to(self.dtype).masked_fill(is_mask, torch.finfo(self.dtype).min)
        return tensor.to(self.dtype)


@dataclass(frozen=True, eq=False)
class Layout:
    """How the reference's tensor is rearranged into the subject's. The default changes nothing."""

    order: tuple[int, ...] | None = None
    """It is reshaped to `view_shape`, permuted by this order, and reshaped to `shape`."""
    view_shape: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    reference_shape: tuple[int, ...] = ()
    channels: Tensor | None = None
    """Or the subject has only these of the reference's channels, along `axis`."""
    axis: int = 1

    @property
    def is_identity(self) -> bool:
        return self.order is None and self.channels is None

    def to_subject(self, tensor: Tensor) -> Tensor:
        if self.channels is not None:
            return tensor.index_select(self.axis, self.channels.to(tensor.device))
        if self.order is None:
            return tensor
        return tensor.reshape(self.view_shape).permute(self.order).reshape(self.shape)

    def to_reference(self, tensor: Tensor) -> Tensor:
        """The inverse of `to_subject`, with zeros in the channels that the subject lacks."""
        if self.channels is not None:
            tensor = dequantize(tensor)
            widened = tensor.new_zeros(self.reference_shape)
            return widened.index_copy_(self.axis, self.channels.to(tensor.device), tensor)
        if self.order is None:
            return tensor
        permuted = tensor.reshape([self.view_shape[axis] for axis in self.order])
        return permuted.permute(_invert_order(self.order)).reshape(self.reference_shape)


def compute_error(actual: Any, expected: Any) -> float:
    """The norm of the difference of two tensors, relative to that of `expected`.

    Scores that both mask are left out. Between integers it is the root of the fraction that
    differ. It is infinite if the shapes differ, or if only one has a value that is not finite.
    """
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return math.inf
    if actual.shape != expected.shape or not actual.numel():
        return 0.0 if actual.shape == expected.shape else math.inf
    actual, expected = (dequantize(tensor).to(actual.device) for tensor in (actual, expected))
    if actual.is_complex() and expected.is_complex():
        actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
    if not (actual.is_floating_point() or expected.is_floating_point()):
        return math.sqrt(float((actual != expected).float().mean()))
    actual, expected = actual.float(), expected.float()
    norm = float(expected.norm())
    if not norm < -MASKED_SCORE / 2 and not MASKED_SCORE / 2 < expected.min() <= norm < math.inf:
        is_ignored = (actual < MASKED_SCORE / 2) & (expected < MASKED_SCORE / 2)
        is_ignored |= ~expected.isfinite() & actual.isclose(expected, equal_nan=True)
        actual, expected = (t.masked_fill(is_ignored, 0).double() for t in (actual, expected))
        norm = float(expected.norm())
    difference = float((actual - expected).norm())
    error = difference / norm if norm else float(difference != 0)
    return math.inf if math.isnan(error) else error


def compute_norm(value: Tensor) -> float:
    """NaN, which matches nothing, unless `value` holds real numbers."""
    value = dequantize(value)
    return float(value.float().norm()) if value.is_floating_point() else math.nan


def find_layout(actual: Tensor, expected: Tensor) -> Layout:
    """The axis order in which `expected` is closest to `actual`, which has as many elements."""
    shape, reference_shape = tuple(actual.shape), tuple(expected.shape)
    plain = Layout(tuple(range(len(shape))), shape, shape, reference_shape)
    plain = Layout() if shape == reference_shape else plain
    if not actual.numel():
        return plain
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(actual.numel(), (_SAMPLE_SIZE,), generator=generator, device="cpu")
    indices, expected = indices.to(actual.device), dequantize(expected).to(actual.device)
    sample = dequantize(actual).take(indices)

    def compute_sample_error(layout: Layout) -> float:
        permuted = expected.reshape(layout.view_shape).permute(layout.order or ())
        return compute_error(sample, permuted.take(indices))

    # If no order fits the values, the shapes decide.
    is_forced = len(shape) == len(reference_shape) and shape != reference_shape
    best, min_error = (
        plain,
        compute_error(sample, expected.take(indices)) * (1.2 if is_forced else 0.5),
    )
    for view_shape, order in _generate_orders(shape, reference_shape):
        if min_error < _MATCHING_ERROR:
            break
        layout = Layout(order, view_shape, shape, reference_shape)
        if (error := compute_sample_error(layout)) < min_error:
            best, min_error = layout, error
    return best


def find_kept_channels(actual: Tensor, expected: Tensor, axis: int) -> Tensor:
    """For each channel of `actual` along `axis`, a distinct nearest one in the wider `expected`."""
    rows, expected_rows = (
        dequantize(tensor).movedim(axis, 0).flatten(1).to(actual.device, torch.float32)
        for tensor in (actual, expected)
    )
    step = -(-rows.shape[1] // (8 * _SAMPLE_SIZE))
    distances = torch.cdist(rows[:, ::step].double(), expected_rows[:, ::step].double())
    distances = distances.nan_to_num(1e300, 1e300).cpu()
    channels = torch.zeros(len(rows), dtype=torch.long, device="cpu")
    for row in distances.amin(1).argsort(stable=True).tolist():
        channels[row] = distances[row].argmin()
        distances[:, channels[row]] = torch.inf
    return channels


def _generate_orders(
    shape: tuple[int, ...], reference_shape: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yield each `view_shape` and `order` by which the shape of higher rank gives the other."""
    is_split = len(shape) > len(reference_shape)
    fine, coarse = (shape, reference_shape) if is_split else (reference_shape, shape)
    boundaries = set(itertools.accumulate(coarse, operator.mul, initial=1))
    orders = itertools.permutations(range(len(fine))) if len(fine) <= _MAX_PERMUTED_RANK else ()
    for order in orders:
        permuted = tuple(fine[axis] for axis in order)
        moved = [axis for axis in order if fine[axis] > 1]
        if moved != sorted(moved) and boundaries.issubset(
            itertools.accumulate(permuted, operator.mul, initial=1)
        ):
            yield (permuted, _invert_order(order)) if is_split else (fine, order)


def _invert_order(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
