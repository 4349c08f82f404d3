"""ONNX operators as torch calls. Parameters have the names of ONNX's inputs and attributes.

Where a later opset turned an attribute into an input, one parameter serves both.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.errors import ModelError
from dnnfl_fast.importers import onnx_layers as layers
from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.importers.program import Role, trace_as_one_node

type Integers = Tensor | Sequence[int]

_UNBOUNDED_INDEX = 1 << 62
"""Exporters bound an open slice by the limits of int64, for which torch warns."""


def get_torch_dtype(code: int) -> torch.dtype:
    """The torch dtype for an ONNX `TensorProto.DataType`."""
    return tensor_adapters.to_torch_dtype(ir.DataType(code))


def create_grid(
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    limits: tuple[int, int] = (0, 255),
    **unused_attributes: int,
) -> Grid:
    """The grid of QuantizeLinear or DequantizeLinear, whose integer type spans `limits`."""
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    return Grid(scale, zero_point, *limits, axis, block_size)


@trace_as_one_node
def quantize_linear(data: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if data.requires_grad:
        raise ModelError("quantized layers have no gradients: use the float model for this")
    grid = create_grid(*args, **kwargs)
    dtype = torch.int32 if grid.maximum > 255 else torch.int8 if grid.minimum else torch.uint8
    return grid.quantize(data).to(dtype)


@trace_as_one_node
def dequantize_linear(data: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return create_grid(*args, **kwargs).dequantize(data)


def quantize_dynamically(data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grid = Grid.from_range(data.min(), data.max(), 0, 255)
    return quantize_linear(data, grid.scale, grid.zero_point), grid.scale, grid.zero_point.byte()


def _to_list(values: Any) -> list[Any]:
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values)


def _get_shape(data: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(tuple(data.shape[start:end]), dtype=torch.int64, device=data.device)


def _reshape(data: Tensor, shape: Integers, allowzero: int = 0) -> Tensor:
    sizes = enumerate(_to_list(shape))
    return data.reshape([size if size or allowzero else data.shape[i] for i, size in sizes])


def _flatten(data: Tensor, axis: int = 1) -> Tensor:
    return data.reshape(-1, math.prod(data.shape[axis:]))


def _squeeze(data: Tensor, axes: Integers | None = None) -> Tensor:
    return data.squeeze() if axes is None else data.squeeze(tuple(_to_list(axes)))


def _unsqueeze(data: Tensor, axes: Integers) -> Tensor:
    rank = data.ndim + len(indices := _to_list(axes))
    for axis in sorted(index % rank for index in indices):
        data = data.unsqueeze(axis)
    return data


def _transpose(data: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    return data.permute(list(perm or reversed(range(data.ndim))))


def _expand(data: Tensor, shape: Tensor) -> Tensor:
    return data.expand(tuple(torch.broadcast_shapes(data.shape, _to_list(shape))))


def _slice(
    data: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    count = len(_to_list(starts))
    columns = (starts, ends, range(count) if axes is None else axes)
    for start, end, axis, step in zip(
        *map(_to_list, (*columns, [1] * count if steps is None else steps)), strict=True
    ):
        start = None if step > 0 and start <= -_UNBOUNDED_INDEX else start
        end = None if step > 0 and end >= _UNBOUNDED_INDEX else end
        if step < 0:
            indices = range(data.shape[axis])[start:end:step]
            data = data.index_select(axis, torch.tensor(indices, device=data.device).long())
        else:
            data = data[(*[slice(None)] * (axis % data.ndim), slice(start, end, step))]
    return data


def _split(
    data: Tensor, split: Integers | None = None, axis: int = 0, num_outputs: int = 1
) -> tuple[Tensor, ...] | Tensor:
    sizes = -(-data.shape[axis] // num_outputs) if split is None else _to_list(split)
    parts = torch.split(data, sizes, axis)
    return parts if len(parts) > 1 else parts[0]


def _gather(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= data.ndim
    if axis == 0 and data.ndim == 2 and data.is_floating_point() and indices.ndim > 1:
        return F.embedding(indices.where(indices >= 0, indices + len(data)), data)
    if not indices.ndim:
        return data.index_select(axis, indices % data.shape[axis]).squeeze(axis)
    index: list[Any] = [*[slice(None)] * axis, indices.long()]
    return data[tuple(index)]


def _gather_elements(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return data.gather(axis, indices.long() % data.shape[axis])


def _gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    ranges = [
        torch.arange(size, device=data.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(data.shape[:batch_dims])
    ]
    return data[(*ranges, *indices.unbind(-1))]


def _scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    layers.require_attribute("reduction", reduction, "none", "add")
    return data.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = indices.long() % data.shape[axis]
    if reduction == "none":
        return data.scatter(axis, indices, updates)
    names = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
    layers.require_attribute("reduction", reduction, *names)
    return data.scatter_reduce(axis, indices, updates, names[reduction])


def _pad(
    data: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    mode: str = "constant",
) -> Tensor:
    sizes, widths = _to_list(pads), [[0, 0] for _ in range(data.ndim)]
    for index, axis in enumerate(range(data.ndim) if axes is None else _to_list(axes)):
        widths[axis] = sizes[index :: len(sizes) // 2]
    flat = [width for pair in reversed(widths) for width in pair]
    if mode == "constant":
        return F.pad(data, flat, value=0 if value is None else float(value))
    layers.require_attribute("pads", flat[2 * (data.ndim - 2) :], [0] * 4)
    torch_mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    return F.pad(data, flat[: 2 * (data.ndim - 2)], torch_mode)


def _clip(data: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is None and max is None:
        return data
    if min is None or max is None or not data.is_floating_point():
        return torch.clamp(data, min, max)
    limits = float(min), float(max)
    return F.relu6(data) if limits == (0, 6) else F.hardtanh(data, *limits)


def _hard_sigmoid(data: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return F.hardsigmoid(data)
    return F.hardtanh(data * alpha + beta, 0, 1)


def _divide(dividend: Tensor, divisor: Tensor) -> Tensor:
    if dividend.is_floating_point():
        return torch.div(dividend, divisor)
    return torch.div(dividend, divisor, rounding_mode="trunc")


def _create_softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run_softmax(data: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
        axis = (-1 if opset >= 13 else 1) if axis is None else axis
        if opset >= 13 or axis % data.ndim == data.ndim - 1:
            return function(data, axis)
        return function(data.flatten(axis), -1).reshape(data.shape)

    return run_softmax


def _create_reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        data: Tensor, axes: Integers | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        dimensions = [] if axes is None else _to_list(axes)
        if not dimensions and noop_with_empty_axes:
            return data
        return function(data, dimensions or list(range(data.ndim)), bool(keepdims)).to(data.dtype)

    return reduce


def _multiply_along(data: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    for axis in sorted((axis % data.ndim for axis in axes), reverse=True):
        data = data.prod(axis, keepdims)
    return data


def _cumsum(data: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    dimension = int(axis)
    sums = data.flip(dimension) if reverse else data
    sums = sums.cumsum(dimension, dtype=data.dtype)
    sums = sums.flip(dimension) if reverse else sums
    return sums - data if exclusive else sums


def _create_arg_reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        data: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if select_last_index:
            return data.shape[axis] - 1 - function(data.flip(axis), axis, bool(keepdims))
        return function(data, axis, bool(keepdims))

    return reduce


def _create_variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(function, operands)


def _fill_shape(shape: Tensor, value: Tensor | None = None) -> Tensor:
    value = torch.zeros(()) if value is None else value
    return torch.full(_to_list(shape), value.item(), dtype=value.dtype, device=shape.device)


def _create_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    bounds = start.item(), limit.item(), delta.item()
    return torch.arange(*bounds, dtype=start.dtype, device=start.device)


def _move_depth_to_space(data: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        data = data.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(data, blocksize)


def _move_space_to_depth(data: Tensor, blocksize: int) -> Tensor:
    blocks = F.pixel_unshuffle(data, blocksize).unflatten(1, (-1, blocksize**2))
    return torch.flatten(blocks.transpose(1, 2), 1, 2)


def _skip_dropout(
    data: Tensor, ratio: Any = None, training_mode: Tensor | None = None, seed: int = 0
) -> Tensor:
    layers.require_attribute("training_mode", bool(training_mode), False)
    return data


def _select_triangle(data: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else int(k)
    return data.triu(diagonal) if upper else data.tril(diagonal)


def _is_infinite(data: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (data.isneginf() & bool(detect_negative)) | (data.isposinf() & bool(detect_positive))


_UNARY_NAMES = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg Reciprocal "
    "Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Mean": lambda data, *rest: (data if data.is_floating_point() else data.double()).mean(*rest),
    "Sum": torch.sum,
    "Max": torch.amax,
    "Min": torch.amin,
    "Prod": _multiply_along,
    "L1": lambda data, *rest: data.abs().sum(*rest),
    "L2": lambda data, *rest: torch.linalg.vector_norm(data, 2, *rest),
    "SumSquare": lambda data, *rest: data.square().sum(*rest),
    "LogSumExp": torch.logsumexp,
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _UNARY_NAMES.split()},
    **{f"Reduce{name}": _create_reduction(function) for name, function in _REDUCTIONS.items()},
    **layers.OPERATORS,
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": _divide,
    "Pow": lambda base, exponent: torch.pow(base, exponent).to(base.dtype),
    "Mod": lambda left, right, fmod=0: (torch.fmod if fmod else torch.remainder)(left, right),
    "Sum": _create_variadic(torch.add),
    "Max": _create_variadic(torch.maximum),
    "Min": _create_variadic(torch.minimum),
    "Mean": lambda *operands: functools.reduce(torch.add, operands) / len(operands),
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Not": torch.logical_not,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "IsInf": _is_infinite,
    "Where": torch.where,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "CumSum": _cumsum,
    "ArgMax": _create_arg_reduction(torch.argmax),
    "ArgMin": _create_arg_reduction(torch.argmin),
    "TopK": lambda data, k, axis=-1, largest=1, sorted=1: data.topk(int(k), axis, bool(largest)),
    "NonZero": lambda data: data.nonzero().T,
    # Activations.
    "Relu": F.relu,
    "Clip": _clip,
    "LeakyRelu": lambda data, alpha=0.01: F.leaky_relu(data, alpha),
    "PRelu": lambda data, slope: torch.where(data < 0, data * slope, data),
    "Elu": lambda data, alpha=1.0: F.elu(data, alpha),
    "Celu": lambda data, alpha=1.0: F.celu(data, alpha),
    "Selu": lambda data, alpha=1.67326319, gamma=1.05070102: gamma * F.elu(data, alpha),
    "Gelu": lambda data, approximate="none": F.gelu(data, approximate=approximate),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": F.hardswish,
    "Swish": lambda data, alpha=1.0: (
        F.silu(data) if alpha == 1 else data * (alpha * data).sigmoid()
    ),
    "Mish": F.mish,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Softmax": _create_softmax(torch.softmax),
    "LogSoftmax": _create_softmax(torch.log_softmax),
    "com.microsoft.Gelu": F.gelu,
    "com.microsoft.BiasGelu": lambda data, bias: F.gelu(data + bias),
    "com.microsoft.QuickGelu": lambda data, alpha=1.702: data * (alpha * data).sigmoid(),
    "com.microsoft.FastGelu": lambda data, bias=None: F.gelu(
        data if bias is None else data + bias, approximate="tanh"
    ),
    # Shapes and indexing.
    "Identity": lambda data: data,
    "Dropout": _skip_dropout,
    "Cast": lambda data, to, saturate=1, round_mode="up": data.to(get_torch_dtype(to)),
    "CastLike": lambda data, like, saturate=1, round_mode="up": data.to(like.dtype),
    "Shape": _get_shape,
    "Size": lambda data: torch.tensor(data.numel(), device=data.device),
    "ConstantOfShape": _fill_shape,
    "Range": _create_range,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": lambda data, repeats: data.repeat(_to_list(repeats)),
    "Concat": lambda *operands, axis: torch.cat(operands, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter_elements,
    "Pad": _pad,
    "Trilu": _select_triangle,
    "DepthToSpace": _move_depth_to_space,
    "SpaceToDepth": _move_space_to_depth,
    # Quantization. `onnx_expansion` rewrites the integer operators in terms of these.
    "QuantizeLinear": quantize_linear,
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": quantize_dynamically,
}
"""By operator type, prefixed with its domain unless that is ONNX's own."""

ROLES: dict[str, Role] = {
    **dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear"), "quantize"),
    "DequantizeLinear": "dequantize",
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), "reshape"),
    **dict.fromkeys(("Shape", "Size"), "shape"),
    **dict.fromkeys(
        "Identity Transpose Expand Split Slice Gather GatherElements MaxPool Resize DepthToSpace "
        "SpaceToDepth".split(),
        "movement",
    ),
}
