"""The regions that BET perturbs, and the schedule of their sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

SHRINK_FACTOR = 2


@dataclass(frozen=True, eq=False)
class Tiling:
    """Equal rectangles that cover every channel; those at an edge may be partial."""

    cells: Tensor
    """Slices × area: indices into the flattened input. A partial slice repeats some."""
    neighbors: Tensor
    """Slices × 4: the slices above, below, left and right; at an edge, the slice itself."""

    def __len__(self) -> int:
        return len(self.cells)


def get_plane_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    """Interpret one input's `shape` as (channels, height, width). A vector is a single row."""
    *channels, height, width = 1, *shape
    return math.prod(channels), height, width


def make_schedule(shape: Sequence[int], side: int | None = None) -> list[tuple[int, int]]:
    """Return each pass's (height, width): shrinking squares, then lines along both axes."""
    _, height, width = get_plane_shape(shape)
    side = side or max(1, max(height, width) // 4)
    sizes = [(side, side)]
    while (side := side // SHRINK_FACTOR) >= SHRINK_FACTOR:
        sizes.append((side, side))
    if sizes != [(1, 1)]:
        sizes += [(1, SHRINK_FACTOR), (SHRINK_FACTOR, 1)]
    return list(dict.fromkeys((min(rows, height), min(columns, width)) for rows, columns in sizes))


def make_tiling(shape: Sequence[int], size: tuple[int, int], device: torch.device) -> Tiling:
    channels, height, width = get_plane_shape(shape)

    def split_axis(length: int, step: int) -> Tensor:
        return torch.arange(-(-length // step) * step).clamp(max=length - 1).view(-1, step)

    rows, columns = split_axis(height, size[0]), split_axis(width, size[1])
    plane_indices = rows[:, None, :, None] * width + columns[None, :, None, :]
    cells = plane_indices.flatten(2) + torch.arange(channels).view(-1, 1, 1, 1) * height * width
    grid = torch.arange(cells[..., 0].numel()).view(cells.shape[:3])
    padded = F.pad(grid, (1, 1, 1, 1), mode="replicate")
    sides = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
    return Tiling(cells.flatten(0, 2).to(device), torch.stack(sides, -1).view(-1, 4).to(device))
