"""Copies of a model in a lower precision, to test it against."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dnnfl_fast import models
from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.harness.settings import PRECISIONS
from dnnfl_fast.runtime import copy_model

VERSIONS = ("int8", "float16", "bfloat16")
_STOCK_FORWARDS = {kind.forward for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)}
_CALIBRATION_BATCH_SIZE = 16


def version(model: nn.Module, precision: str, calibration: Tensor | None = None) -> nn.Module:
    """Copy the model in a lower precision.

    int8 is simulated, so it runs on any device: torch's convolution and linear modules round their
    weights to 255 levels per output channel, and their inputs to 256 levels over the calibrated
    range. All other operations stay in floating point.

    Args:
        model: The module to copy. It is not modified.
        precision: "float16", "bfloat16" or "int8".
        calibration: Preprocessed inputs from which to measure the ranges. Required for "int8".

    Returns:
        An independent copy, in eval mode.
    """
    if precision not in VERSIONS:
        raise make_unknown_name_error("version", precision, VERSIONS)
    copy = copy_model(model).eval()
    if precision != "int8":
        if precision == "float16":
            for layer in _list_quantizable_layers(copy):
                layer.forward = functools.partial(_forward_float16, layer)
        return copy.to(PRECISIONS[precision])
    if not isinstance(calibration, Tensor) or not len(calibration):
        raise InputError("an int8 version needs a tensor of inputs for its calibration")
    ranges = _measure_input_ranges(copy, calibration)
    if not ranges:
        raise InputError("an int8 version needs a model that calls convolution or linear modules")
    for layer, (low, high) in ranges.items():
        _quantize_layer(layer, low, high)
    return copy


def _list_quantizable_layers(model: nn.Module) -> list[Any]:
    """Return the convolution and linear modules that do not override `forward`."""
    return [layer for layer in model.modules() if type(layer).forward in _STOCK_FORWARDS]


def _apply_weights(layer: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    operation = F.linear if isinstance(layer, nn.Linear) else layer._conv_forward
    return operation(inputs, weight, bias)


def _forward_float16(layer: Any, inputs: Tensor) -> Tensor:
    """Accumulate in float32, as float16 hardware does. torch's CPU emulation of it is slow."""
    dtype = torch.float32 if inputs.is_cpu else inputs.dtype
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return _apply_weights(layer, inputs.to(dtype), layer.weight.to(dtype), bias).to(inputs.dtype)


def _measure_input_ranges(model: nn.Module, inputs: Tensor) -> dict[nn.Module, tuple[float, float]]:
    """Return each layer's input range, extended to include zero so that padding is exact."""
    ranges: dict[nn.Module, tuple[float, float]] = {}

    def update_range(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        low, high = ranges.get(layer, (0.0, 0.0))
        ranges[layer] = min(low, float(arguments[0].min())), max(high, float(arguments[0].max()))

    with models.borrowed(model):
        for layer in _list_quantizable_layers(model):
            layer.register_forward_pre_hook(update_range)
        for part in inputs.split(_CALIBRATION_BATCH_SIZE):
            model(part.to(*models.get_device_and_dtype(model), copy=True))
    return ranges


def _quantize_layer(layer: Any, low: float, high: float) -> None:
    weight = layer.weight.detach().float()
    max_magnitudes = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    steps = torch.where(max_magnitudes > 0, max_magnitudes / 127, 1.0)
    step = (high - low) / 255 or 1.0
    layer.register_buffer("levels", (weight / steps).round())
    layer.register_buffer("scales", steps.squeeze(1) * step)
    # Without a hook, torch's transformer layers would read the float weights and call no module.
    layer.register_forward_pre_hook(functools.partial(_quantize_inputs, step, round(-low / step)))
    layer.forward = functools.partial(_forward_int8, layer)


def _quantize_inputs(
    step: float, zero_point: int, layer: nn.Module, arguments: tuple[Tensor]
) -> Tensor:
    levels = (arguments[0].float() / step).clamp_(-zero_point, 255 - zero_point)
    levels.data.round_()  # Gradients pass straight through.
    return levels


def _forward_int8(layer: Any, levels: Tensor) -> Tensor:
    """Compute on integers, whose sums are exact in any order and so at any batch size."""
    outputs: Tensor = _apply_weights(layer, levels, layer.levels, None).mul_(layer.scales)
    if layer.bias is not None:
        outputs += layer.bias.view(layer.scales.shape)
    return outputs.to(layer.weight.dtype)
