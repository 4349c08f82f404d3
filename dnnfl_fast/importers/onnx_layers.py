"""ONNX's layers as torch calls: convolutions, pooling, normalization, attention and resizing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

type Sizes = Sequence[int] | None


def require_attribute(name: str, value: object, *supported: object) -> None:
    """Raise `NotImplementedError` unless the attribute `name` has a `supported` value."""
    if value not in supported:
        raise NotImplementedError(f"{name}={value!r} is not supported")


def _resolve_window(
    data: Tensor, kernel: Sequence[int], auto_pad: str, pads: Sizes, *options: Sizes
) -> tuple[list[int], list[int], list[int], list[int]]:
    """The padding at the start and at the end of each axis, the strides and the dilations."""
    rank = len(kernel)
    strides, dilations = (list(option or [1] * rank) for option in options)
    if not auto_pad.startswith("SAME"):
        widths = list(pads or [0] * 2 * rank)
        return widths[:rank], widths[rank:], strides, dilations
    totals = [
        max(0, (-(-size // stride) - 1) * stride + (width - 1) * dilation + 1 - size)
        for size, width, stride, dilation in zip(
            data.shape[2:], kernel, strides, dilations, strict=True
        )
    ]
    smaller, larger = [t // 2 for t in totals], [t - t // 2 for t in totals]
    starts, ends = (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)
    return starts, ends, strides, dilations


def _pad_spatially(data: Tensor, starts: list[int], ends: list[int], value: float = 0) -> Tensor:
    widths = [width for pair in zip(starts[::-1], ends[::-1], strict=True) for width in pair]
    return F.pad(data, widths, value=value)


def _convolve(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    starts, ends, strides, dilations = _resolve_window(
        data, weight.shape[2:], auto_pad, pads, strides, dilations
    )
    if starts != ends:
        data, starts = _pad_spatially(data, starts, ends), [0] * len(starts)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 3]
    return convolve(data, weight, bias, tuple(strides), tuple(starts), tuple(dilations), group)


def _convolve_transposed(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    require_attribute("auto_pad", auto_pad, "NOTSET", "VALID")
    starts, ends, strides, dilations = _resolve_window(
        data, weight.shape[2:], auto_pad, pads, strides, dilations
    )
    convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[weight.ndim - 3]
    padding = tuple(starts) if starts == ends else 0
    extra = tuple(output_padding or [0] * len(starts))
    result = convolve(data, weight, bias, tuple(strides), padding, extra, group, tuple(dilations))
    if starts == ends:
        return result
    return _pad_spatially(result, [-size for size in starts], [-size for size in ends])


def _is_native_padding(starts: list[int], ends: list[int], kernel: Sequence[int]) -> bool:
    """Whether torch's pooling functions accept this padding."""
    return starts == ends and all(2 * p <= k for p, k in zip(starts, kernel, strict=True))


def _max_pool(
    data: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: int = 0,
    strides: Sizes = None,
) -> Tensor:
    if not data.is_floating_point():
        options = auto_pad, ceil_mode, dilations, pads, storage_order, strides
        return _max_pool(data.float(), kernel_shape, *options).to(data.dtype)
    starts, ends, strides, dilations = _resolve_window(
        data, kernel_shape, auto_pad, pads, strides, dilations
    )
    if not _is_native_padding(starts, ends, kernel_shape):
        data, starts = _pad_spatially(data, starts, ends, -math.inf), [0] * len(starts)
    pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(kernel_shape) - 1]
    dilation = 1 if set(dilations) == {1} else tuple(dilations)
    window = tuple(kernel_shape), tuple(strides), tuple(starts)
    return pool(data, *window, dilation, ceil_mode=bool(ceil_mode))


def _average_pool(
    data: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    starts, ends, strides, dilations = _resolve_window(
        data, kernel_shape, auto_pad, pads, strides, dilations
    )
    require_attribute("dilations", set(dilations), {1})
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(kernel_shape) - 1]
    window = tuple(kernel_shape), tuple(strides)
    if _is_native_padding(starts, ends, kernel_shape):
        return pool(data, *window, tuple(starts), bool(ceil_mode), bool(count_include_pad))
    means = pool(_pad_spatially(data, starts, ends), *window, 0, bool(ceil_mode))
    if count_include_pad:
        return means
    is_inside = _pad_spatially(torch.ones_like(data[:, :1]), starts, ends)
    return means / pool(is_inside, *window, 0, bool(ceil_mode))


def _pool_globally(data: Tensor) -> Tensor:
    if data.ndim == 4:
        return F.adaptive_avg_pool2d(data, 1)
    return data.mean(list(range(2, data.ndim)), True)


def _gemm(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    left, weight = left.T if transA else left, right if transB else right.T
    if alpha == beta == 1 and (bias is None or bias.shape == weight.shape[:1]):
        return F.linear(left, weight, bias)
    product = alpha * F.linear(left, weight)
    return product if bias is None else product + beta * bias


def _normalize_batch(
    data: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    require_attribute("training_mode", training_mode, 0)
    return F.batch_norm(data, mean, variance, scale, shift, eps=epsilon)


def _normalize_layer(
    data: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if scale.shape == (shape := data.shape[axis:]):
        return F.layer_norm(data, tuple(shape), scale, shift, epsilon)
    scaled = F.layer_norm(data, tuple(shape), eps=epsilon) * scale
    return scaled if shift is None else scaled + shift


def _normalize_rms(
    data: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(data, list(data.shape[axis:]), eps=epsilon) * scale


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,
) -> Tensor:
    require_attribute("softcap", softcap, 0)
    require_attribute("is_causal", is_causal, 0, int(mask is None))
    if is_flat := query.ndim == 3:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (t.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for t in (key, value))
    is_grouped = query.shape[1] != key.shape[1]
    result = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=is_grouped
    )
    return result.transpose(1, 2).flatten(2) if is_flat else result


def _resize(
    data: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    *,
    opset: int,
) -> Tensor:
    require_attribute("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")
    require_attribute("antialias", antialias, 0)
    if not data.is_floating_point():
        arguments = antialias, coordinate_transformation_mode, cubic_coeff_a
        modes = {"mode": mode, "nearest_mode": nearest_mode, "opset": opset}
        return _resize(data.float(), roi, scales, sizes, *arguments, **modes).to(data.dtype)  # type: ignore[arg-type]
    transformation = coordinate_transformation_mode
    if opset < 11:
        scales, transformation, nearest_mode = roi, "asymmetric", "floor"
    options: dict[str, Any]
    if sizes is not None and sizes.numel():
        options = {"size": sizes.tolist()[2:]}
        require_attribute("sizes[1]", sizes.tolist()[1], data.shape[1])
    else:
        assert scales is not None
        options = {"scale_factor": scales.tolist()[2:]}
        require_attribute("scales[:2]", scales.tolist()[:2], [1, 1])
    if mode == "nearest":
        rules = {
            ("asymmetric", "floor"): mode,
            ("half_pixel", "round_prefer_ceil"): "nearest-exact",
        }
        # With whole factors, no coordinate lies halfway between two pixels.
        if all(factor % 1 == 0 for factor in options.get("scale_factor", [0.5])):
            rules["half_pixel", "round_prefer_floor"] = mode
        require_attribute("nearest_mode", (transformation, nearest_mode), *rules)
        options["mode"] = rules[transformation, nearest_mode]
    else:
        supported = "half_pixel", "pytorch_half_pixel", "align_corners"
        require_attribute("coordinate_transformation_mode", transformation, *supported)
        require_attribute("cubic_coeff_a", cubic_coeff_a if mode == "cubic" else -0.75, -0.75)
        options["mode"] = ("", "bi", "tri")[data.ndim - 3] + mode
        options["align_corners"] = transformation == "align_corners"
    return F.interpolate(data, **options)


def _create_recurrence(name: str, gate_order: Sequence[int]) -> Callable[..., tuple[Tensor, ...]]:
    """`gate_order` lists ONNX's gate indices in torch's order."""

    def recur(
        data: Tensor,
        weight: Tensor,
        recurrent_weight: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        *states: Tensor | None,
        hidden_size: int,
        direction: str = "forward",
        linear_before_reset: int = 0,
        input_forget: int = 0,
        layout: int = 0,
    ) -> tuple[Tensor, ...]:
        require_attribute("direction", direction, "forward", "bidirectional")
        require_attribute("linear_before_reset", linear_before_reset, int(name == "gru"))
        require_attribute("input_forget, layout", (input_forget, layout), (0, 0))
        require_attribute("sequence_lens, P", (lengths is None, len(states) < 3), (True, True))
        parameters = [
            tensor[index].unflatten(0, (-1, hidden_size))[list(gate_order)].flatten(0, 1)
            for index in range(len(weight))
            for tensor in (weight, recurrent_weight, *(() if bias is None else bias.chunk(2, 1)))
        ]
        zeros = data.new_zeros(len(weight), data.shape[1], hidden_size)
        initial = [zeros if state is None else state for state in (*states, None, None)[:2]]
        options = bias is not None, 1, 0.0, False, len(weight) == 2, False
        outputs, *final = getattr(torch, name)(
            data, initial if name == "lstm" else initial[0], parameters, *options
        )
        return outputs.unflatten(2, (-1, hidden_size)).transpose(1, 2), *final

    return recur


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": _convolve,
    "ConvTranspose": _convolve_transposed,
    "Gemm": _gemm,
    "MatMul": torch.matmul,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": _pool_globally,
    "GlobalMaxPool": lambda data: data.amax(list(range(2, data.ndim)), True),
    "BatchNormalization": _normalize_batch,
    "LayerNormalization": _normalize_layer,
    "RMSNormalization": _normalize_rms,
    "SimplifiedLayerNormalization": _normalize_rms,
    "InstanceNormalization": lambda data, scale, shift, epsilon=1e-5: F.instance_norm(
        data, weight=scale, bias=shift, eps=epsilon
    ),
    "GroupNormalization": lambda data, scale, shift, num_groups, epsilon=1e-5, stash_type=1: (
        F.group_norm(data, num_groups, scale, shift, epsilon)
    ),
    "LRN": lambda data, size, alpha=1e-4, beta=0.75, bias=1.0: F.local_response_norm(
        data, size, alpha, beta, bias
    ),
    "LpNormalization": lambda data, axis=-1, p=2: F.normalize(data, p, axis),
    "Attention": _attend,
    "Resize": _resize,
    "LSTM": _create_recurrence("lstm", (0, 2, 3, 1)),
    "GRU": _create_recurrence("gru", (1, 0, 2)),
}
