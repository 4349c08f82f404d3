"""Converting and validating the traces and predictions that a caller passes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnfl_fast.errors import InputError


def convert_traces(values: Any, train_traces: Tensor | None = None) -> Tensor:
    """Return a finite float32 or float64 row per input, of the width of `train_traces`."""
    traces = _convert_to_tensor("traces", values)
    if train_traces is not None and traces.shape == (0,):
        return train_traces[:0]
    if traces.ndim < 2 or 0 in traces.shape[1:]:
        raise InputError(f"traces must have shape (inputs, neurons), got {tuple(traces.shape)}")
    traces = traces.flatten(1)
    is_narrow = traces.is_floating_point() and traces.dtype != torch.float64
    traces = traces.to(torch.float32 if is_narrow else torch.float64)
    if len(traces) and not torch.stack(traces.aminmax()).isfinite().all():
        index = int(traces.isfinite().all(1).byte().argmin())
        raise InputError(f"trace {index} holds NaN or infinity")
    if train_traces is None:
        return traces
    if traces.shape[1] != train_traces.shape[1]:
        raise InputError(
            f"the traces have {traces.shape[1]} neurons, "
            f"but the training traces {train_traces.shape[1]}"
        )
    return traces.to(train_traces.device)


def convert_classes(values: Any, traces: Tensor) -> Tensor:
    """Return one class index per trace, on the device of `traces`."""
    classes = _convert_to_tensor("predictions", values)
    if classes.shape not in ((len(traces),), (len(traces), 1)):
        raise InputError(
            f"predictions must be one class index for each of {len(traces)} traces, "
            f"got shape {tuple(classes.shape)}"
        )
    indices = classes.long()
    if (indices < 0).any() or (classes.is_floating_point() and (indices != classes).any()):
        raise InputError("predictions must be class indices: whole numbers from 0")
    return indices.flatten().to(traces.device)


def _convert_to_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
