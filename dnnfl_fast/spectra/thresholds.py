"""Activation thresholds: one number, one for each layer, or one for each channel."""

import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.runtime.transfers import upload_tensor
from dnnfl_fast.spectra.arguments import convert_array

Threshold = float | Mapping[str, Any]
"""A number, or for each layer a number or an array with one per channel."""


class Thresholds:
    """A validated `threshold` option. Each is rounded to the activations' dtype when compared."""

    def __init__(self, threshold: Threshold) -> None:
        self.value: float | dict[str, float | list[float]]
        """As JSON values."""
        if isinstance(threshold, Tensor | np.ndarray) and not threshold.ndim:
            threshold = threshold.item()
        if isinstance(threshold, Mapping) and threshold:
            self.value = {name: _convert_threshold(name, each) for name, each in threshold.items()}
        elif isinstance(threshold, Real) and math.isfinite(threshold):
            self.value = float(threshold)
        else:
            raise InputError(
                "threshold must be a finite number, or a dict from layer names to a number or to "
                f"one per channel, got {threshold!r:.60}"
            )
        self._vectors: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}

    def require_layers(self, names: Collection[str]) -> None:
        """Raise InputError unless there is a threshold for exactly these layers."""
        if isinstance(self.value, dict):
            for name in self.value.keys() - names:
                raise make_unknown_name_error("layer in threshold", name, names)
            if missing := [name for name in names if name not in self.value]:
                raise InputError(f"threshold has no entry for layer {missing[0]!r}")

    def get_scalar(self, name: str) -> float | None:
        """Return the layer's threshold, or None if it has one per channel."""
        value = self.value[name] if isinstance(self.value, dict) else self.value
        return None if isinstance(value, list) else value

    def compare(self, name: str, tensor: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
        """Return `tensor > threshold` as ones and zeros of `dtype`; `axis` holds the channels."""
        key = name, tensor.dtype, tensor.device
        if (vector := self._vectors.get(key)) is None:
            value = self.value[name] if isinstance(self.value, dict) else self.value
            vector = torch.tensor(value, dtype=torch.float64, device="cpu").to(tensor.dtype)
            vector = self._vectors[key] = upload_tensor(vector, tensor.device)
        if vector.ndim and len(vector) != tensor.shape[axis]:
            raise InputError(
                f"{name!r}: {len(vector)} thresholds for shape {tuple(tensor.shape)}, which has "
                f"{tensor.shape[axis]} channels at channel_axis={axis}"
            )
        vector = vector.view(-1, *[1] * (tensor.ndim - 1 - axis % tensor.ndim))
        return torch.gt(tensor, vector, out=torch.empty_like(tensor, dtype=dtype))

    def prepare_scan(self, name: str, tensor: Tensor, axis: int) -> tuple[Tensor, float]:
        """Return a tensor and a scalar threshold on which a kernel finds the active elements."""
        scalar = self.get_scalar(name)
        if scalar is not None and tensor.dtype != torch.float64:
            return tensor, scalar
        dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
        tensor = tensor.detach()
        # 0 * tensor is NaN at every non-finite element, so the kernel still flags its row.
        return self.compare(name, tensor, axis, dtype).add_(tensor, alpha=0), 0.0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_vectors": {}}


def _convert_threshold(name: object, value: Any) -> float | list[float]:
    if not isinstance(name, str):
        raise InputError(f"threshold: layer names must be strings, got {name!r}")
    tensor = convert_array(f"threshold[{name!r}]", value)
    if tensor.ndim > 1 or not tensor.numel() or tensor.is_complex() or not tensor.isfinite().all():
        raise InputError(
            f"threshold[{name!r}] must be a finite number or a vector with one per channel, got "
            + (f"shape {tuple(tensor.shape)}" if tensor.ndim > 1 else f"{value!r:.60}")
        )
    return tensor.detach().cpu().double().tolist()
