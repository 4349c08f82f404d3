"""Regression: real values for each input."""

from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError
from dnnfl_fast.runtime.transfers import upload_tensor
from dnnfl_fast.tasks.base import LabeledOutputs, Task
from dnnfl_fast.tasks.outputs import (
    flatten_rows,
    promote_to_float,
    require_label_tensor,
    select_output,
)
from dnnfl_fast.trees import Tensors

_FIT_ROW_COUNT = 1024
_FIT_ELEMENT_COUNT = 1 << 24


@dataclass(frozen=True)
class Regression(Task):
    """An input fails if its error exceeds the tolerance; the loss is the mean squared error.

    Targets have the shape of the output. Each value of a vector is tested by itself, and an output
    with more dimensions, such as a depth map, by its root-mean-square error.
    """

    name = "regression"
    fit_row_count = _FIT_ROW_COUNT
    tolerance: float | tuple[float, ...] | None = None
    """In the targets' units: one number, or one per value of a vector. `fit` sets a missing one."""
    std_tolerance: float = 0.5
    """What `fit` sets `tolerance` to, in standard deviations of the labels, else of the outputs."""

    def __post_init__(self) -> None:
        for name, value in (("tolerance", self.tolerance), ("std_tolerance", self.std_tolerance)):
            if value is not None and not (torch.as_tensor(value) >= 0).all():
                raise InputError(f"{name} must be at least 0, got {value!r}")

    def fit(self, batches: LabeledOutputs) -> Self:
        if self.tolerance is not None:
            return self
        parts: list[Tensor] = []
        for outputs, labels in batches:
            values = self.predict(outputs) if labels is None else self._convert(labels, outputs)
            parts.append(values.detach().cpu().double())
            row_count = sum(map(len, parts))
            if row_count >= _FIT_ROW_COUNT or row_count * values[0].numel() >= _FIT_ELEMENT_COUNT:
                break
        values = torch.cat(parts)[:_FIT_ROW_COUNT]
        values = values.reshape(-1, values.shape[1] if values.ndim == 2 else 1)
        values = values[values.isfinite().all(1)]
        deviations = (values - values.mean(0)).square().mean(0).sqrt()
        # A constant value has no deviation, and rounding alone would fail it.
        scales = deviations.where(deviations > 0, values.abs().mean(0))
        scales = scales.where(scales > 0, 1)
        tolerance = tuple(float(f"{self.std_tolerance * scale:.3g}") for scale in scales.tolist())
        return replace(self, tolerance=tolerance)

    def get_main_output(self, outputs: Tensors) -> Tensor:
        names = ("predicted_depth", "prediction", "out")
        return select_output(outputs, self.name, "(...)", range(1, 9), *names)

    def predict(self, outputs: Tensors, inputs: Tensors | None = None) -> Tensor:
        return promote_to_float(self.get_main_output(outputs))

    def check_labels(self, labels: Tensors, example_outputs: Tensors) -> None:
        if not require_label_tensor(labels, self.name).isfinite().all():
            raise InputError(f"task {self.name!r} requires finite labels, got NaN or infinity")

    def prepare_targets(self, inputs: Tensors, labels: Tensors | None, outputs: Tensors) -> Tensor:
        return self._convert(labels, outputs).to(outputs.device)

    def compute_loss(self, outputs: Tensors, targets: Tensors) -> Tensor:
        return flatten_rows(self.predict(outputs) - cast(Tensor, targets)).square().mean(1)

    def find_failures(self, outputs: Tensors, targets: Tensors) -> Tensor:
        if self.tolerance is None:
            raise InputError(f"task {self.name!r} requires tolerance=..., or a call of fit")
        errors = self.predict(outputs) - cast(Tensor, targets)
        if errors.ndim != 2:
            errors = flatten_rows(errors).square().mean(1, keepdim=True).sqrt()
        tolerance = torch.tensor(self.tolerance, dtype=errors.dtype)
        if tolerance.numel() not in (1, errors.shape[1]):
            raise InputError(
                f"tolerance must have 1 or {errors.shape[1]} values, got {tolerance.numel()}"
            )
        return ~(errors.abs() <= upload_tensor(tolerance, errors.device)).all(1)

    def _convert(self, labels: Tensors | None, outputs: Tensors) -> Tensor:
        values, predictions = require_label_tensor(labels, self.name), self.predict(outputs)
        shape = predictions.shape[1:]
        if [n for n in values.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            raise InputError(
                f"task {self.name!r} requires labels of the output's shape {tuple(shape)} per "
                f"input, got {tuple(values.shape[1:])}"
            )
        return values.reshape(len(values), *shape).to(predictions.dtype)
