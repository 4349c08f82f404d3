"""ATen operators as the public torch functions that the operator registry knows.

Any other operator runs as it is, and the registry treats it as unknown.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.importers.grid import Grid
from dnnfl_fast.importers.program import Role

_TORCH_NAMES = (
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d add sub mul div "
    "matmul mm bmm addmm cat stack mean sum amax permute transpose reshape flatten squeeze "
    "unsqueeze softmax log_softmax sigmoid tanh chunk unbind select masked_fill clamp neg abs roll "
    "flip clone"
)
_FUNCTIONAL_NAMES = (
    "linear relu relu6 hardtanh hardswish hardsigmoid silu gelu leaky_relu mish softplus prelu pad "
    "rms_norm scaled_dot_product_attention avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d "
    "max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d"
)


def _normalize_batch(
    data: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any
) -> Tensor:
    return F.batch_norm(data, mean, variance, weight, bias, *options[:3])


def _convolve(data: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, is_transposed, output_padding, groups = options
    rank = weight.ndim - 2
    if is_transposed:
        function = getattr(F, f"conv_transpose{rank}d")
        return function(data, weight, bias, stride, padding, output_padding, groups, dilation)  # type: ignore[no-any-return]
    return getattr(F, f"conv{rank}d")(data, weight, bias, stride, padding, dilation, groups)  # type: ignore[no-any-return]


def _slice(
    data: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    end = None if end == sys.maxsize else end  # torch warns about this bound.
    return data[(*[slice(None)] * (dim % data.ndim), slice(start, end, step))]


def _reshape(data: Tensor, shape: list[int] | torch.dtype) -> Tensor:
    return data.view(shape) if isinstance(shape, torch.dtype) else data.reshape(shape)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _TORCH_NAMES.split()},
    **{name: getattr(F, name) for name in _FUNCTIONAL_NAMES.split()},
    **{name: getattr(Tensor, name) for name in ("expand", "contiguous", "unflatten")},
    "convolution": _convolve,
    "batch_norm": _normalize_batch,
    "_native_batch_norm_legit_no_training": lambda *args: (
        _normalize_batch(*args[:5], False, *args[5:]),
    ),
    "layer_norm": lambda *args, **kwargs: F.layer_norm(*args[:5], **kwargs),
    "group_norm": lambda *args, **kwargs: F.group_norm(*args[:5], **kwargs),
    "embedding": lambda weight, indices, *options: F.embedding(indices, weight),
    "dropout": lambda data, p, train: F.dropout(data, p, train),
    "view": _reshape,
    "_unsafe_view": _reshape,
    "slice": _slice,
    "sym_size": lambda data, dim: data.shape[dim],
    "sym_numel": Tensor.numel,
    # Higher-order operators, which take a subgraph as a function.
    "wrap_with_set_grad_enabled": lambda is_enabled, body, *args: body(*args),
    "cond": lambda flag, if_true, if_false, args: (if_true if flag else if_false)(*args),
}
"""By operator name, without its namespace and overload."""

ROLES: dict[str, Role] = {
    **dict.fromkeys(("quantize_per_tensor", "quantize_per_channel"), "quantize"),
    **dict.fromkeys(
        ("dequantize", "dequantize_per_tensor", "dequantize_per_channel"), "dequantize"
    ),
    **dict.fromkeys(("sym_size", "sym_numel", "size", "dim", "getattr"), "shape"),
    **dict.fromkeys(
        "view _unsafe_view reshape flatten unflatten squeeze unsqueeze".split(), "reshape"
    ),
    **dict.fromkeys(
        "permute transpose t expand contiguous clone slice select getitem chunk split unbind "
        "split_with_sizes dropout max_pool1d max_pool2d max_pool3d".split(),
        "movement",
    ),
}


def create_grid(scale: Any, zero_point: Any, *options: Any, **unused_options: Any) -> Grid:
    """The grid of a `quantized_decomposed` operator, or of `torch.quantize_per_tensor`.

    Args:
        scale: A number or a tensor.
        zero_point: The same, or None.
        options: The axis if there is a scale per channel, the integer limits unless they are
            those of the dtype, and the dtype.
    """
    *integers, dtype = options
    *axis, minimum, maximum = integers or (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    scale = torch.as_tensor(scale).float()
    zero_point = torch.zeros_like(scale) if zero_point is None else torch.as_tensor(zero_point)
    return Grid(scale, zero_point.float(), minimum, maximum, *axis)
