"""Layers that give the gradient of their input alone, and save little for the backward pass.

Autograd would keep each layer's input and pack its weights again for every batch. With constant
weights, the backward pass of a convolution is another convolution, and needs no activations.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast import kernels
from dnnfl_fast.graph import convolutions
from dnnfl_fast.graph.convolutions import Convolution


class _Affine(torch.autograd.Function):
    """layer(inputs) + residual, given the transpose of the layer's linear part."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: Callable[..., Tensor],
        transpose: Callable[[Tensor], Tensor],
        *inputs: Tensor,
    ) -> Tensor:
        ctx.transpose, ctx.residuals = transpose, len(inputs) - 1
        return layer(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, ctx.transpose(gradient), *[gradient] * ctx.residuals


class _Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, owns_inputs: bool, owns_gradient: bool) -> Tensor:
        result = _make_writable(inputs.detach(), owns_inputs)
        ctx.save_for_backward(kernels.rectify_in_place(result))
        ctx.owns_gradient = owns_gradient
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = _make_writable(gradient, ctx.owns_gradient)
        kernels.gate_gradient(gradient, *ctx.saved_tensors)
        return gradient, None, None


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, window: tuple[Any, ...]) -> Tensor:
        result, indices = torch.ops.aten.max_pool2d_with_indices(inputs, *window)
        ctx.save_for_backward(indices)
        ctx.shape, ctx.window = inputs.shape, window
        return result  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        # Of its input, torch reads only the shape and the layout.
        placeholder = torch.empty(
            ctx.shape,
            dtype=gradient.dtype,
            device=gradient.device,
            memory_format=get_memory_format(gradient),
        )
        return backward(gradient, placeholder, *ctx.window, *ctx.saved_tensors), None


def create_convolution(
    layer: Convolution, shape: tuple[int, ...], rectified: bool = False
) -> Callable[..., Tensor]:
    """A differentiable `layer`, with no activation, for inputs of `shape`.

    `rectified` states that only a ReLU reads the result. cuDNN then applies the ReLU early,
    because only its ReLU kernels fuse the bias and the residual. They can turn NaN into 0, so
    outputs that are computed without gradients, and reported, do not use them.
    """
    transpose = _create_transpose(layer, shape)
    if not (rectified and isinstance(layer, convolutions.Cudnn)):
        return functools.partial(_Affine.apply, layer, transpose)
    fused = copy.copy(layer)
    fused.activation = F.relu
    return lambda *inputs: _Affine.apply(
        fused if torch.is_grad_enabled() else layer, transpose, *inputs
    )


def run_dense(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layer = functools.partial(convolutions.dense, weight=weight, bias=bias)
    transpose = functools.partial(convolutions.dense, weight=weight.t(), bias=None)
    return _Affine.apply(layer, transpose, inputs)  # type: ignore[no-any-return]


def create_rectifier(owns_inputs: bool, owns_gradient: bool) -> Callable[[Tensor], Tensor]:
    """A ReLU that keeps a bit per element, and overwrites what nothing else will read."""
    return lambda inputs: _Rectifier.apply(inputs, owns_inputs, owns_gradient)


def run_max_pool(
    inputs: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """`F.max_pool2d`, keeping the indices of the maxima but not the inputs."""
    window = kernel_size, stride or kernel_size, padding, dilation, ceil_mode
    return _MaxPool.apply(inputs, window)  # type: ignore[no-any-return]


def compute_channel_means(inputs: Tensor) -> Tensor:
    """Autograd writes a mean's gradient out for every pixel, but a sum's is only broadcast."""
    sums = inputs.sum((2, 3), keepdim=True, dtype=torch.float32)
    return (sums / inputs.shape[2:].numel()).to(inputs.dtype)


def get_memory_format(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if tensor.ndim == 4 else torch.contiguous_format


def _create_transpose(layer: Convolution, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    if unstrided := layer.create_transpose(shape):
        return unstrided
    if isinstance(layer, convolutions.Native) and not any(layer.filter_extent + layer.padding):
        return _create_pointwise_transpose(layer, shape)
    weight, groups = layer.weight, layer.groups
    sides = zip(shape[1:], layer.padding, layer.filter_extent, layer.stride, strict=True)
    # The last rows and columns of the input, which the stride steps over.
    output_padding = [(side + 2 * pad - extent - 1) % stride for side, pad, extent, stride in sides]
    if not convolutions.supports_onednn(weight) or groups > 1:
        arguments = (
            weight,
            None,
            layer.stride,
            layer.padding,
            output_padding,
            groups,
            layer.dilation,
        )
        return lambda gradient: F.conv_transpose2d(gradient, *arguments)
    onednn, window = (
        torch.ops.mkldnn,
        (layer.padding, output_padding, layer.stride, layer.dilation, groups),
    )
    packed: list[Tensor] = []

    def run_strided(gradient: Tensor) -> Tensor:
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        if not packed:
            packed.append(
                onednn._reorder_convolution_transpose_weight(weight, *window, gradient.shape)
            )
        convolve = onednn._convolution_transpose_pointwise
        result: Tensor = convolve(gradient, *packed, None, *window, "none", [], None)
        return result

    return run_strided


def _create_pointwise_transpose(
    layer: Convolution, shape: tuple[int, ...]
) -> Callable[[Tensor], Tensor]:
    """For a strided 1 × 1 filter: the unstrided transpose, written to the pixels that it read."""
    unstrided = copy.copy(layer)
    unstrided.stride = [1, 1]
    transpose = _create_transpose(unstrided, shape)

    def run_transpose(gradient: Tensor) -> Tensor:
        result = gradient.new_zeros(len(gradient), *shape[1:], shape[0]).permute(0, 3, 1, 2)
        result[:, :, :: layer.stride[0], :: layer.stride[1]] = transpose(gradient)
        return result

    return run_transpose


def _make_writable(tensor: Tensor, is_owned: bool) -> Tensor:
    memory_format = get_memory_format(tensor)
    return (
        tensor.contiguous(memory_format=memory_format)
        if is_owned
        else tensor.clone(memory_format=memory_format)
    )
