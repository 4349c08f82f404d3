"""Axes with round ticks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
_PREFIXES = (1e9, "G"), (1e6, "M"), (1e3, "k")
_MAX_MAGNITUDE = 1e300
"""A larger magnitude is drawn as infinite, since differences might overflow."""


def is_drawable(values: Values) -> NDArray[np.bool_]:
    return np.abs(values) <= _MAX_MAGNITUDE


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float

    @classmethod
    def from_values(cls, values: Values, from_zero: bool = False) -> "Axis":
        """Create an axis that covers the finite `values`, with a margin for infinite ones."""
        finite = values[is_drawable(values)]
        if from_zero or not len(finite):
            finite = np.append(finite, 0.0)
        low, high = float(finite.min()), float(finite.max())
        if high - low <= max(abs(low), abs(high)) * 1e-9 + 1 / _MAX_MAGNITUDE:
            low, high = (low - abs(low) / 2, high + abs(high) / 2) if abs(low) > 1e-200 else (0, 1)
        margin = (high - low) / 5
        low, high = (
            low - margin * any(values < -_MAX_MAGNITUDE),
            high + margin * any(values > _MAX_MAGNITUDE),
        )
        min_step = (high - low) / 5
        power = 10.0 ** math.floor(math.log10(min_step))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= min_step * (1 - 1e-9))
        if min_step < 1 and high - low >= 2 and not (finite % 1).any():
            step = 1.0
        return cls(math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step, step)

    def to_percent(self, values: Values) -> Values:
        """Return each value's position in percent of the axis, clipped to its ends."""
        return np.interp(values, [self.low, self.high], [0, 100])

    def list_ticks(self) -> list[tuple[float, str]]:
        """Return each tick's position in percent, and its label."""
        values = (
            np.arange(round(self.low / self.step), round(self.high / self.step) + 1) * self.step
        )
        unit, suffix = next((p for p in _PREFIXES if p[0] <= self.step < 1e12), (1, ""))
        labels = (f"{value / unit:,.10g}{suffix}" if value else "0" for value in values)
        return list(
            zip(self.to_percent(values.astype(float)).round(2).tolist(), labels, strict=True)
        )
