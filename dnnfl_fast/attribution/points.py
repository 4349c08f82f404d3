"""Interpolation points on straight paths, whose gradients are summed per path."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class PathPoints:
    """The same fractions of the way along each of some paths, numbered path by path.

    They slice like a batch, but take no memory until `materialize` is called.
    """

    starts: Tensor
    ends: Tensor
    """The points get this tensor's memory layout."""
    totals: Tensor
    """For each path, the sum of the gradients that have reached its points."""
    fractions: Tensor
    indices: range
    """Of these points, among those of all paths."""
    anchor: Tensor = field(default_factory=lambda: torch.empty(0, requires_grad=True))
    """The leaf for `backward`, so that no gradient is computed for unfrozen weights."""

    @classmethod
    def from_ends(cls, ends: Tensor) -> "PathPoints":
        """Only the end points, for their outputs."""
        return cls(ends, ends, ends, ends.new_ones(1), range(len(ends)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: slice) -> "PathPoints":
        return replace(self, indices=self.indices[rows])

    def materialize(self) -> Tensor:
        """The points. A gradient that flows back to them is added to `totals`."""
        points: Tensor = _Interpolation.apply(self.anchor, self)
        return points

    def iterate_blocks(self, values: Tensor) -> Iterator[tuple[Tensor, slice, slice]]:
        """Views of `values`, a row per point, as paths × fractions, with the slices of both."""
        steps, row = len(self.fractions), 0
        while remaining := len(self) - row:
            path, step = divmod(self.indices[row], steps)
            paths, length = 1 if step else max(1, remaining // steps), min(steps - step, remaining)
            block = values[row : row + paths * length].unflatten(0, (paths, length))
            yield block, slice(path, path + paths), slice(step, step + length)
            row += paths * length


class _Interpolation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, points: PathPoints) -> Tensor:
        ends, ctx.points = points.ends, points
        batch = torch.empty_permuted(
            (len(points), *ends.shape[1:]),
            (0, *(axis for axis in ends.dim_order() if axis)),
            dtype=ends.dtype,
            device=ends.device,
        )
        fractions = points.fractions.view(-1, *[1] * (ends.ndim - 1))
        for block, paths, steps in points.iterate_blocks(batch):
            torch.lerp(points.starts[paths, None], ends[paths, None], fractions[steps], out=block)
        return batch

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        for block, paths, _ in ctx.points.iterate_blocks(gradient):
            # A few large points add up faster one by one than through a temporary sum.
            for step in block.unbind(1) if block.shape[1] <= 4 else [block.sum(1)]:
                ctx.points.totals[paths].add_(step)
        return None, None
