"""A 16-bit convolution on a GPU that packs its outputs' bits, in csrc/cuda/convolution.cuh."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.kernels import backends
from dnnfl_fast.kernels.arguments import (
    FORMATS,
    MAX_GRID_ROWS,
    WARP_CHANNELS,
    BitConvolutionJob,
    ConvolutionJob,
)
from dnnfl_fast.kernels.calls import encode_threshold
from dnnfl_fast.kernels.geometry import Geometry

VECTOR_ELEMENTS = 8
"""The elements in one load. The input channels must be a multiple of it."""
_STEP_DEPTH = 4 * VECTOR_ELEMENTS
_MAX_VECTOR_COUNT = 1 << 31


class BitTarget(NamedTuple):
    """Where the kernel that computes a site writes what `pack_bits` would read from it."""

    threshold: float
    bits: Tensor
    """uint8, a row per input: bit i of byte j is for the element 8 * j + i, channels last."""
    flags: Tensor
    """uint8, one per input: set if it has a non-finite element."""


def is_supported(weight: Tensor) -> bool:
    """Whether `BitConvolution` takes a layer without groups that has this weight."""
    return _has_supported_format(weight) and _passes_self_test(weight.device, weight.dtype)


class BitConvolution:
    """convolution(inputs) + bias + residual, with a ReLU if `relu`, on channels-last memory."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        dilation: Sequence[int] = (1, 1),
        relu: bool = False,
    ) -> None:
        """The other arguments are those of `F.conv2d`, with pairs for the geometry."""
        if not _has_supported_format(weight):
            raise ValueError(
                f"expected 16-bit weights with multiples of {WARP_CHANNELS} output and "
                f"{VECTOR_ELEMENTS} input channels, got {weight.dtype} {tuple(weight.shape)}"
            )
        self._geometry, self._relu = Geometry(weight.shape, stride, padding, dilation), relu
        self._weights = _arrange_fragments(weight.detach())
        bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()
        self._bias = self._require_operand(bias, weight.shape[:1])

    def accepts(self, input_shape: Sequence[int]) -> bool:
        """Whether the kernel's grid and 32-bit indices cover a batch of this shape."""
        image_count, _, height, width = input_shape
        output_shape = self._geometry.get_sizes(image_count, height, width).output_shape
        vector_count = max(math.prod(input_shape), math.prod(output_shape)) // VECTOR_ELEMENTS
        return image_count <= MAX_GRID_ROWS and vector_count < _MAX_VECTOR_COUNT

    def __call__(self, target: BitTarget, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return the outputs, and fill `target` with their bits and non-finite flags."""
        image_count, _, height, width = inputs.shape
        if not self.accepts(inputs.shape):
            raise ValueError(f"a batch of shape {tuple(inputs.shape)} is too large")
        geometry, device, dtype = self._geometry, self._weights.device, self._weights.dtype
        shape, strides, size_fields = geometry.get_sizes(image_count, height, width)
        inputs = self._require_operand(inputs, (image_count, geometry.channels, height, width))
        residual = None if residual is None else self._require_operand(residual, shape)
        _require_target(target, shape, device)
        output = inputs.new_empty_strided(shape, strides)
        layer = ConvolutionJob(
            inputs.data_ptr(),
            output.data_ptr(),
            self._weights.data_ptr(),
            self._bias.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            0,
            self._relu,
            *size_fields,
        )
        job = BitConvolutionJob(
            layer,
            FORMATS[dtype],
            encode_threshold(target.threshold, dtype),
            target.bits.data_ptr(),
            target.bits.stride(0),
            target.flags.data_ptr(),
            target.flags.stride(0),
        )
        backends.get_backend(device).run("convolve", job, device)
        return output

    def _require_operand(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """Return `tensor` dense, aligned and channels last; raise unless it suits the weights."""
        expected = tuple(shape), self._weights.dtype, self._weights.device
        if (actual := (tuple(tensor.shape), tensor.dtype, tensor.device)) != expected:
            raise ValueError(f"expected a tensor of {expected}, got {actual}")
        layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        tensor = tensor.contiguous(memory_format=layout)
        return tensor.clone() if tensor.data_ptr() % (2 * VECTOR_ELEMENTS) else tensor


def _has_supported_format(weight: Tensor) -> bool:
    is_aligned = len(weight) % WARP_CHANNELS == weight.shape[1] % VECTOR_ELEMENTS == 0
    return is_aligned and weight.dtype in (torch.float16, torch.bfloat16)


def _arrange_fragments(weight: Tensor) -> Tensor:
    """Order `weight` as the lanes load it, such that a lane's sums are consecutive channels."""
    rows = weight.permute(0, 2, 3, 1).flatten(1)
    rows = F.pad(rows, (0, -rows.shape[1] % _STEP_DEPTH))
    # Channels as (panel, half, lane of the sum, fragment, pair); terms as (step, lane, element).
    parts = rows.reshape(len(weight) // WARP_CHANNELS, 2, 4, 4, 2, -1, 4, VECTOR_ELEMENTS)
    return parts.permute(0, 5, 1, 3, 2, 4, 6, 7).contiguous()


def _require_target(target: BitTarget, shape: Sequence[int], device: torch.device) -> None:
    _, bits, flags = target
    expected = (shape[0], math.prod(shape[1:]) // 8), (shape[0],)
    is_valid = (
        (bits.shape, flags.shape) == expected
        and bits.dtype == flags.dtype == torch.uint8
        and bits.device == flags.device == device
        and bits.stride(1) == 1
        and bits.data_ptr() % 8 == bits.stride(0) % 8 == 0
    )
    if not is_valid:
        raise ValueError(
            f"expected aligned uint8 bits and flags of shapes {expected} on {device}, got "
            f"{tuple(bits.shape)} and {tuple(flags.shape)} on {bits.device}"
        )


@functools.cache
def _passes_self_test(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a small layer is computed exactly, which a build for an older chip fails to do."""
    generator, channel_count = torch.Generator("cpu").manual_seed(0), 2 * WARP_CHANNELS

    def draw_integers(*shape: int) -> Tensor:
        return torch.randint(-1, 2, shape, generator=generator, dtype=torch.float32, device="cpu")

    weight, bias = draw_integers(channel_count, 8, 3, 3), draw_integers(channel_count)
    inputs, residual = draw_integers(2, 8, 7, 9), draw_integers(2, channel_count, 5, 7)
    residual[1, 0, 0, 0] = math.nan
    expected = (F.conv2d(inputs, weight, bias) + residual).relu()
    is_active = (expected > 0).permute(0, 2, 3, 1).reshape(2, -1, 8)
    expected_bits = (is_active * (1 << torch.arange(8, device="cpu"))).sum(2).byte()
    bits = torch.zeros_like(expected_bits, device=device)
    flags = bits.new_zeros(2)
    weight, bias, inputs, residual = (t.to(device, dtype) for t in (weight, bias, inputs, residual))
    actual = BitConvolution(weight, bias, relu=True)(BitTarget(0.0, bits, flags), inputs, residual)
    return (
        torch.allclose(actual.cpu().float(), expected, 0, 0, equal_nan=True)
        and torch.equal(bits.cpu()[0], expected_bits[0])
        and flags.tolist() == [0, 1]
    )
