"""Candidate ranges for an activation quantizer, from the values that it rounds."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dnnfl_fast.importers.grid import Grid

# The fractions of the lower and of the upper limit that make up a narrower range. Activations
# saturate for negative values, so the lower limit can often shrink further.
_RANGE_FRACTIONS = [
    (upper / ratio, upper) for upper in (1, 0.5, 0.25, 0.125) for ratio in (1, 4, 16)
]
_HEADROOM = 2
"""A new range spans at most this multiple of the observed one."""
_CHANNEL_HEADROOM = 3
"""The same for a channel, whose observed range rests on fewer values."""
_MAX_CHANNEL_RATIOS = (16, 256)
"""Limits on the ratio of two channels' scales, since a channel may be inactive on few inputs."""


@dataclass(frozen=True)
class ChannelStatistics:
    """Per channel, over `count` values."""

    count: int
    minimum: Tensor
    maximum: Tensor
    total: Tensor
    square_total: Tensor

    @classmethod
    def from_values(cls, values: Tensor, channel_axis: int | None) -> Self:
        """If `channel_axis` is None, all of `values` are one channel."""
        if channel_axis is None:
            low, high = values.aminmax()
            return cls(0, low, high, torch.zeros(()), torch.zeros(()))
        rows = values.movedim(channel_axis, -1).reshape(-1, values.shape[channel_axis])
        return cls(len(rows), rows.amin(0), rows.amax(0), rows.sum(0), rows.square().sum(0))

    def merge(self, other: "ChannelStatistics") -> "ChannelStatistics":
        return ChannelStatistics(
            self.count + other.count,
            self.minimum.minimum(other.minimum),
            self.maximum.maximum(other.maximum),
            self.total + other.total,
            self.square_total + other.square_total,
        )


def list_narrower_grids(grid: Grid, statistics: ChannelStatistics) -> list[Grid]:
    """Per-tensor grids for fractions of the range of `grid`, or of the observed one."""
    smallest, largest = float(statistics.minimum.min()), float(statistics.maximum.max())
    low, high = grid.get_range()
    if grid.is_symmetric:
        largest = max(largest, -smallest)
    low, high = max(low, _HEADROOM * smallest), min(high, _HEADROOM * largest)
    is_one_sided = -16 * low < high
    ranges = [
        (low if is_one_sided else low * lower, high * upper) for lower, upper in _RANGE_FRACTIONS
    ]
    grids = (grid.with_range(*limits) for limits in ranges if limits[0] < limits[1])
    return list({each.get_range(): each for each in grids}.values())


def list_equalized_grids(
    grid: Grid, statistics: ChannelStatistics, channel_axis: int, is_clamp: bool
) -> list[Grid]:
    """Grids with a scale for each channel and one zero point, as integer kernels require.

    Args:
        grid: The per-tensor grid. No channel's new range needs to exceed its range.
        statistics: Of the values that it rounds.
        channel_axis: The axis of the channels.
        is_clamp: Whether the range of `grid` stands in for an activation function.
    """
    low, high = grid.get_range()
    lows = (_CHANNEL_HEADROOM * statistics.minimum).clamp(low, 0)
    highs = (_CHANNEL_HEADROOM * statistics.maximum).clamp(0, high)
    zero_points = {int(grid.zero_point)}
    if low < 0 and not is_clamp and not grid.is_symmetric:
        # After SiLU, the negative range is a small part of a wide channel, but not of a narrow one.
        zero_points.add(grid.minimum + (grid.maximum - grid.minimum) // 4)
    grids = []
    for zero_point in sorted(zero_points):
        scales = torch.maximum(
            -lows / max(1, zero_point - grid.minimum), highs / max(1, grid.maximum - zero_point)
        )
        grids += [
            replace(
                grid,
                scale=scales.clamp(min=float(grid.scale) / ratio),
                zero_point=torch.tensor(float(zero_point)),
                axis=channel_axis,
            )
            for ratio in _MAX_CHANNEL_RATIOS
        ]
    return grids
