"""Convolutions and dense layers with constant weights, on a device's fastest operators."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast import kernels
from dnnfl_fast.kernels import winograd
from dnnfl_fast.kernels.convolution import PackedConvolution, is_faster

gelu_tanh = partial(F.gelu, approximate="tanh")
NATIVE_ACTIVATIONS: dict[Callable[..., Any] | None, str] = {
    None: "identity",
    F.relu: "relu",
    F.relu6: "relu6",
    F.hardswish: "hardswish",
    F.silu: "silu",
    F.gelu: "gelu",
    gelu_tanh: "gelu_tanh",
    torch.sigmoid: "sigmoid",
    Tensor.sigmoid: "sigmoid",
    F.hardsigmoid: "hardsigmoid",
}
"""The kernel's name for each function that it can fuse."""


class Convolution:
    """Computes activation(convolution(inputs) + residual), channels last."""

    activations: Collection[Callable[..., Any] | None] = ()
    """The activation functions that can be fused; `activation` may be set to one of them."""

    def __init__(self, kwargs: dict[str, Any]) -> None:
        self.weight: Tensor = kwargs["weight"]
        self.bias: Tensor | None = kwargs["bias"]
        self.stride, self.padding, self.dilation = (
            expand_to_pair(kwargs[name]) for name in ("stride", "padding", "dilation")
        )
        self.groups: int = kwargs["groups"]
        self.activation: Callable[..., Any] | None = None

    def can_fuse(self, activation: Callable[..., Any], residual: bool) -> bool:
        return activation in self.activations

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.run(
            _to_channels_last(inputs), None if residual is None else _to_channels_last(residual)
        )

    def run(self, inputs: Tensor, residual: Tensor | None) -> Tensor:
        result = self.convolve(inputs)
        return result if residual is None else result.add_(residual)

    def convolve(self, inputs: Tensor) -> Tensor:
        return F.conv2d(inputs, *self.get_arguments())

    def get_arguments(self) -> tuple[Any, ...]:
        self.weight = _to_channels_last(self.weight)
        return self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups

    @property
    def filter_extent(self) -> list[int]:
        """The distance from a filter's first element to its last, vertically and horizontally."""
        sizes = self.weight.shape[2:]
        return [dilation * (size - 1) for size, dilation in zip(sizes, self.dilation, strict=True)]

    def create_transpose(self, shape: tuple[int, ...]) -> "Convolution | None":
        """The transpose, as a convolution with flipped filters; None if there is a stride."""
        if isinstance(self.padding, str) or self.stride != [1, 1]:
            return None
        padding = [
            extent - pad for extent, pad in zip(self.filter_extent, self.padding, strict=True)
        ]
        if min(padding) < 0:
            return None
        weight = self.weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        kwargs = {"weight": weight.flip(2, 3) if any(self.filter_extent) else weight, "bias": None}
        geometry = {"stride": 1, "padding": padding, "dilation": self.dilation}
        return create_convolution(kwargs | geometry | {"groups": self.groups}, shape)


class Cudnn(Convolution):
    activations = (F.relu,)

    def can_fuse(self, activation: Callable[..., Any], residual: bool) -> bool:
        """Fuse only if a kernel back end can scan for the NaN that fusion may hide."""
        return activation in self.activations and bool(kernels.find_backend(self.weight.device))

    @property
    def hides_nan(self) -> bool:
        """Some of the algorithms behind cuDNN's fused ReLU turn NaN into 0."""
        return self.activation is not None

    def run(self, inputs: Tensor, residual: Tensor | None) -> Tensor:
        if self.activation is None:
            return super().run(inputs, residual)
        weight, *arguments = self.get_arguments()
        if residual is None:
            return torch.cudnn_convolution_relu(inputs, weight, *arguments)
        return torch.cudnn_convolution_add_relu(inputs, weight, residual, 1, *arguments)


class OneDnn(Convolution):
    # oneDNN's fused ReLU and clamps turn NaN into 0, so they are not fused.
    activations = _NAMES = {F.silu: "swish", F.hardswish: "hardswish"}  # noqa: RUF012

    def __init__(self, kwargs: dict[str, Any]) -> None:
        super().__init__(kwargs)
        self._packed: dict[bool, Tensor] = {}

    def can_fuse(self, activation: Callable[..., Any], residual: bool) -> bool:
        """Never fuse after a residual sum: a separate sum is faster than oneDNN's fused one."""
        return activation in self.activations and not residual

    def convolve(self, inputs: Tensor) -> Tensor:
        onednn = torch.ops.mkldnn
        geometry = self.padding, self.stride, self.dilation, self.groups
        # oneDNN lays weights out differently for a single input.
        if (is_single := len(inputs) == 1) not in self._packed:
            reorder = onednn._reorder_convolution_weight
            self._packed[is_single] = reorder(self.weight, *geometry, inputs.shape)
        arguments = self._packed[is_single], self.bias, *geometry
        name = self._NAMES[self.activation] if self.activation else "none"
        result: Tensor = onednn._convolution_pointwise.default(inputs, *arguments, name, [], None)
        return result


class Native(Convolution):
    """The extension's kernel, which adds the residual and applies the activation in cache."""

    activations = NATIVE_ACTIVATIONS
    expansion: tuple[PackedConvolution, str] | None = None
    """For a depthwise layer: a pointwise layer and its activation, which are applied first."""

    @cached_property
    def packed(self) -> PackedConvolution:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return PackedConvolution(self.weight, self.bias, *geometry)

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._run_packed(inputs, residual)

    def run_scaled(self, inputs: Tensor, scale: Tensor, residual: Tensor | None = None) -> Tensor:
        """A pointwise layer on `inputs * scale`, with a factor per input and channel."""
        return self._run_packed(inputs.float(), residual, scale=scale.float())

    def run_with_means(
        self, inputs: Tensor, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The result, and its means over all pixels, as a single pixel."""
        means = inputs.new_empty(inputs.shape[0], self.weight.shape[0], 1, 1)
        return self._run_packed(inputs, residual, means=means), means

    def _run_packed(self, inputs: Tensor, residual: Tensor | None, **options: Any) -> Tensor:
        return self.packed(
            inputs,
            None if residual is None else residual.float(),
            NATIVE_ACTIVATIONS[self.activation],
            expansion=self.expansion,
            **options,
        )


class Winograd(Convolution):
    activations = (F.relu,)

    @cached_property
    def _multiply_patches(self) -> PackedConvolution:
        return winograd.transform_weights(self.weight)

    def run(self, inputs: Tensor, residual: Tensor | None) -> Tensor:
        relu = self.activation is not None
        return winograd.convolve(
            inputs,
            self.weight.shape,
            self.padding,
            self._multiply_patches,
            self.bias,
            residual,
            relu,
        )

    @staticmethod
    def is_faster(convolution: Convolution, shape: tuple[int, ...]) -> bool:
        """Whether it beats a direct convolution, which needs enough channels and pixels."""
        plain = convolution.stride == convolution.dilation == [1, 1] and convolution.groups == 1
        is_large = min(convolution.weight.shape[:2]) >= 32 and min(shape[1:]) >= 7
        return plain and is_large and winograd.is_supported(convolution.weight)


def create_convolution(kwargs: dict[str, Any], shape: tuple[int, ...]) -> Convolution:
    """The fastest implementation for `conv2d`'s `kwargs` and one input's output `shape`."""
    direct = create_direct_convolution(kwargs)
    is_eligible = isinstance(direct, Native | OneDnn) and Winograd.is_faster(direct, shape)
    return Winograd(kwargs) if is_eligible else direct


def create_direct_convolution(kwargs: dict[str, Any]) -> Convolution:
    """The fastest implementation that sums each output's own products, unlike Winograd's."""
    plain = Convolution(kwargs)
    if not isinstance(plain.padding, str):
        if plain.weight.is_cuda and torch.backends.cudnn.enabled and plain.groups == 1:
            return Cudnn(kwargs)
        if is_faster(plain.weight, plain.groups, plain.stride, plain.dilation):
            return Native(kwargs)
        if supports_onednn(plain.weight):
            return OneDnn(kwargs)
    return plain


def dense(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. On AMD processors, oneDNN's is over twice as fast as torch's default."""
    is_large = weight.ndim == 2 and len(weight) * inputs.numel() >= 1 << 22
    if is_large and supports_onednn(weight) and inputs.dtype == weight.dtype:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], None)
        return result
    return F.linear(inputs, weight, bias)


def create_packed_dense(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`dense` with a copy of `weight` in oneDNN's layout, which is faster for many rows."""
    if weight.ndim != 2 or not supports_onednn(weight):
        return lambda inputs: F.linear(inputs, weight, bias)
    onednn = torch.ops.mkldnn
    packed = onednn._reorder_linear_weight(weight.contiguous(), 256)
    return lambda inputs: onednn._linear_pointwise.default(inputs, packed, bias, "none", [], None)


def supports_onednn(weight: Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(usable) and weight.is_cpu and weight.dtype == torch.float32


def _to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def expand_to_pair(value: Any) -> Any:
    return value if isinstance(value, str) else np.broadcast_to(value, 2).tolist()
