"""Convolutions and dense layers on a CPU, with a fused bias, residual and activation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.kernels import backends
from dnnfl_fast.kernels.arguments import ConvolutionJob, DepthwiseJob, DirectJob
from dnnfl_fast.kernels.geometry import Geometry

ACTIVATIONS = (
    "identity",
    "relu",
    "relu6",
    "hardswish",
    "silu",
    "gelu",
    "gelu_tanh",
    "sigmoid",
    "hardsigmoid",
)
"""In the order of `Activation` in csrc/cpu/activations.h."""
_PANEL_WIDTH = 16
_MAX_DIRECT_CHANNELS, _MAX_DIRECT_WEIGHTS = 64, 1 << 15
_MIN_DIRECT_WIDTH = 4
"""With fewer output channels in a group, oneDNN is faster."""
_LAYOUT = torch.channels_last
_CPU = torch.device("cpu")
# Those on which benchmarks/bench_convolution.py has measured the kernels to beat oneDNN.
_TUNED_INSTRUCTION_SETS = ("avx2",)


def is_tuned() -> bool:
    """Whether the CPU's back end has kernels for layers that are known to beat torch's."""
    return getattr(backends.find_backend(_CPU), "instruction_set", None) in _TUNED_INSTRUCTION_SETS


def is_faster(
    weight: Tensor,
    groups: int = 1,
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
) -> bool:
    """Whether `PackedConvolution` takes a layer with this weight, and beats torch's operators."""
    if not weight.is_cpu or weight.dtype != torch.float32 or not weight.numel() or not is_tuned():
        return False
    min_width = _MIN_DIRECT_WIDTH if _is_direct(weight, groups) else _PANEL_WIDTH
    fills_panels = groups == 1 or len(weight) // groups >= min_width
    return fills_panels or _is_depthwise(weight, groups, stride, dilation)


class PackedConvolution:
    """A float32 convolution on channels-last memory, with a copy of its weights."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        dilation: Sequence[int] = (1, 1),
        groups: int = 1,
        is_packed: bool = False,
    ) -> None:
        """The arguments are those of `F.conv2d`, with pairs for the geometry.

        With `is_packed`, the memory of `weight` is already in the order that `pack_panels` gives.
        """
        self._geometry = Geometry(weight.shape, stride, padding, dilation, groups)
        self._channels, out_channels = self._geometry.channels, len(weight)
        self.is_pointwise = self._geometry.is_pointwise
        self.is_depthwise = not is_packed and _is_depthwise(weight, groups, stride, dilation)
        self._is_direct = not self.is_depthwise and _is_direct(weight, groups)
        self.computes_means = self.is_depthwise or self._is_direct
        self._backend = backends.get_backend(_CPU)
        panel_groups = 1 if self.is_depthwise else groups
        self._bias = None
        if bias is not None:
            self._bias = _pad_to_panels(require_float32(bias, (out_channels,)), panel_groups)
        # The product of zero and a non-finite weight is NaN.
        self._may_skip_zeros = not is_packed and math.isfinite(weight.detach().sum().numpy())
        if is_packed:
            if out_channels // groups % _PANEL_WIDTH:
                raise ValueError(
                    f"packed weights must fill their panels: {weight.shape=} {groups=}"
                )
            self._weights = require_float32(weight)
            return
        taps = require_float32(weight.detach().permute(0, 2, 3, 1)).view(out_channels, -1)
        self._weights = pack_panels(_pad_to_panels(taps, panel_groups))

    def __call__(
        self,
        inputs: Tensor,
        residual: Tensor | None = None,
        activation: str = "identity",
        scale: Tensor | None = None,
        expansion: "tuple[PackedConvolution, str] | None" = None,
        means: Tensor | None = None,
    ) -> Tensor:
        """Return activation(convolution(inputs * scale) + bias + residual).

        Args:
            inputs: (images, channels, height, width); may be copied unless it is channels last.
            residual: In the shape of the result, which is channels last.
            activation: One of `ACTIVATIONS`.
            scale: (images, channels, 1, 1); only if the layer `is_pointwise`.
            expansion: A pointwise layer and its activation, which are applied to `inputs` first;
                only if this layer `is_depthwise`.
            means: (images, channels, 1, 1), contiguous, which receives the result's means over its
                pixels; only if this layer `computes_means`.
        """
        image_count, _, height, width = inputs.shape
        first = expansion[0] if expansion else self
        is_planar = self._is_direct and inputs.is_contiguous()
        layout = torch.contiguous_format if is_planar else _LAYOUT
        inputs = require_float32(inputs, (image_count, first._channels, height, width), layout)
        shape, strides, size_fields = self._geometry.get_sizes(image_count, height, width)
        if scale is not None and not self.is_pointwise:
            raise ValueError("scale requires a 1 × 1 filter without groups, stride or padding")
        if expansion and not (
            self.is_depthwise
            and first.is_pointwise
            and first._geometry.out_channels == self._channels
        ):
            raise ValueError("expansion requires a pointwise filter that feeds a depthwise one")
        if means is not None and not (
            self.computes_means and require_float32(means, (*shape[:2], 1, 1)) is means
        ):
            raise ValueError("means must be contiguous, and requires a filter on few channels")
        output = inputs.new_empty_strided(shape, strides)
        residual = None if residual is None else require_float32(residual, shape, _LAYOUT)
        scale = (
            None if scale is None else require_float32(scale, (image_count, self._channels, 1, 1))
        )
        job = ConvolutionJob(
            inputs.data_ptr(),
            output.data_ptr(),
            *self._get_addresses(),
            0 if residual is None else residual.data_ptr(),
            0 if scale is None else scale.data_ptr(),
            ACTIVATIONS.index(activation),
            *(*size_fields, self._may_skip_zeros),
        )
        means_address = 0 if means is None else means.data_ptr()
        if self._is_direct:
            self._backend.run("convolve_directly", DirectJob(job, is_planar, means_address), _CPU)
            return output
        if not self.is_depthwise:
            self._backend.run("convolve", job, _CPU)
            return output
        depthwise = DepthwiseJob(job, means_address)
        if expansion:
            fields = *first._get_addresses(), ACTIVATIONS.index(expansion[1]), first._channels
            depthwise = DepthwiseJob(job, means_address, *fields)
        self._backend.run("depthwise", depthwise, _CPU)
        return output

    def _get_addresses(self) -> tuple[int, int]:
        return self._weights.data_ptr(), 0 if self._bias is None else self._bias.data_ptr()


def pack_panels(weight: Tensor) -> Tensor:
    """Reorder (outputs, inputs, ...) to (outputs / 16, inputs, 16, ...), as the kernel reads it."""
    return torch.unflatten(weight, 0, (-1, _PANEL_WIDTH)).transpose(1, 2).contiguous()


def require_float32(
    tensor: Tensor,
    shape: Sequence[int] | None = None,
    layout: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Return `tensor` in `layout`; raise ValueError unless it is float32 `shape` on the CPU."""
    if (
        not tensor.is_cpu
        or tensor.dtype != torch.float32
        or tensor.shape != (shape or tensor.shape)
    ):
        raise ValueError(f"expected float32 {shape} on the CPU, got {tensor.dtype} {tensor.shape}")
    return tensor.contiguous(memory_format=layout)


def _pad_to_panels(tensor: Tensor, groups: int) -> Tensor:
    """Append rows of zeros to each of `groups` equal parts of `tensor`, to fill its last panel."""
    if not (missing_count := -(len(tensor) // groups) % _PANEL_WIDTH):
        return tensor
    rows = tensor.view(groups, len(tensor) // groups, -1)
    return F.pad(rows, (0, 0, 0, missing_count)).view(-1, *tensor.shape[1:])


def _is_direct(weight: Tensor, groups: int) -> bool:
    """Whether to use csrc/cpu/direct.h, which reads a group's weights for every few pixels."""
    is_small = weight.numel() // groups <= _MAX_DIRECT_WEIGHTS
    return is_small and weight.shape[1] <= _MAX_DIRECT_CHANNELS and weight.shape[2:] != (1, 1)


def _is_depthwise(
    weight: Tensor, groups: int, stride: Sequence[int], dilation: Sequence[int]
) -> bool:
    """Whether the kernel in csrc/cpu/depthwise.h supports the layer."""
    return (
        len(weight) == groups >= _PANEL_WIDTH
        and weight.shape[1:] in ((1, 3, 3), (1, 5, 5), (1, 7, 7))
        and tuple(stride) in ((1, 1), (2, 2))
        and tuple(dilation) == (1, 1)
    )
