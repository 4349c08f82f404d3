"""Whether a unit is used as its outputs suggest, which needs no labels and no normalization.

Training gives units with correlated outputs correlated gradients. The outputs come from a unit's
own weights, and the gradients from the later layers, so a fault on either side breaks that.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_REFERENCE_COUNT = 128
"""A unit is described by its correlations with at most this many units of its layer."""
# The search for swap partners is quadratic in the number of units.
_MIN_UNIT_COUNT, _MAX_UNIT_COUNT = 8, 4096
_BLOCK_PAIR_COUNT = 1 << 20


class Alignment(NamedTuple):
    """One value per unit."""

    similarities: Tensor
    """The correlation between its outputs' correlations and its gradients'."""
    swap_gains: Tensor
    """The largest increase in two units' `similarities` from swapping it with another."""
    swap_partners: Tensor
    """The index of that other unit."""


def sum_products(activations: Tensor, gradients: Tensor, row_count: int) -> Tensor:
    """Sum over `row_count` evenly spaced rows of both (rows, units) tensors.

    Returns:
        For both tensors and each unit: the count, Σx, Σx², and Σxy for each reference unit y. A
        layer of too many units gets an empty tensor.
    """
    if activations.shape[1] > _MAX_UNIT_COUNT:
        return activations.new_zeros(2, 0, 0)
    steps = torch.linspace(0, 1, min(row_count, len(activations)), device=activations.device)
    rows = (steps.double() * (len(activations) - 1)).round().long()
    # At unit norm, no input or position dominates the gradients' correlations.
    values = torch.stack([activations[rows], F.normalize(gradients[rows], dim=1, eps=1e-30)])
    values = values.nan_to_num(0, 0, 0)
    products = values.mT @ values[..., :: _get_reference_stride(values.shape[2])]
    moments = [torch.ones_like(values).sum(1), values.sum(1), values.square().sum(1)]
    return torch.cat([torch.stack(moments, 2), products], 2).double()


def compute_alignment(sums: Tensor) -> Alignment | None:
    """Compare the correlations in the total of `sum_products`; None if it has few units or none."""
    if (unit_count := sums.shape[1]) < _MIN_UNIT_COUNT:
        return None
    stride, means = _get_reference_stride(unit_count), sums / sums[..., :1]
    mean, variance = means[..., 1:2], means[..., 2:3] - means[..., 1:2] ** 2
    # A variance within float32 rounding of 0 is that of a constant unit.
    std = variance.where(variance > 1e-5 * means[..., 2:3], 0).sqrt()
    covariances = means[..., 3:] - mean * mean[:, ::stride].mT
    correlations = (covariances / (std * std[:, ::stride].mT)).nan_to_num(0, 0, 0).float()
    units = torch.arange(unit_count, device=sums.device)
    mask = units[:, None] != units[::stride]
    centers = (correlations * mask).sum(2, keepdim=True) / mask.sum(1, keepdim=True)
    outputs, gradients = F.normalize((correlations - centers) * mask, dim=2)
    similarities = (outputs * gradients).sum(1)

    gains, partners = torch.zeros_like(similarities), units.clone()
    for rows in units.split(_BLOCK_PAIR_COUNT // unit_count):
        swapped = outputs[rows] @ gradients.T + gradients[rows] @ outputs.T
        block = swapped - similarities[rows, None] - similarities
        gains[rows], partners[rows] = block.masked_fill_(rows[:, None] == units, -2).max(1)
    return Alignment(similarities.cpu(), gains.cpu(), partners.cpu())


def _get_reference_stride(unit_count: int) -> int:
    return -(-unit_count // _MAX_REFERENCE_COUNT)
