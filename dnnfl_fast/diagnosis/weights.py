"""Evidence from the weights alone, which costs no forward pass."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dnnfl_fast.diagnosis.transformations import has_default_values
from dnnfl_fast.graph.units import UnitGroup

_TINY = 1e-30
# Added to a variance, as a fraction of the mean variance, before dividing by it.
_RIDGE = 0.02
# Similarities are of at most this many channels, and from this many weights of each.
_MAX_CHANNEL_COUNT, _MAX_WEIGHT_COUNT = 64, 4096


@dataclass(frozen=True, eq=False)
class WeightSummary:
    """The statistics of one group's main tensor, after any pruning mask, on the CPU."""

    shape: tuple[int, ...]
    """With one row per unit."""
    norms: Tensor
    """The L2 norm of each unit's weights."""
    maxima: Tensor
    """The largest absolute weight of each unit."""
    column_norms: Tensor
    """The L2 norm of the weights on each input channel."""
    atypicalities: Tensor | None
    """For each unit of a layer: how much of its weights lies where the other units have little."""
    similarities: tuple[Tensor, Tensor]
    """The cosines between the weights of pairs of units, and between those of input channels."""
    dispersion: float
    """The variance of the rows' or the columns' squared norms, whichever is larger, over what it
    would be if the values were shuffled. Training raises it above 1."""
    sparsity: float
    """The fraction of the weights that are exactly 0."""
    is_constant: Tensor
    """For each unit: whether its weights or its scale are exactly 0."""
    default_roles: dict[str, bool]
    """For each of its tensors that starts as a constant: whether it still has that value."""


def summarize_weights(group: UnitGroup) -> WeightSummary:
    """Summarize the main tensor of `group`, whose values must be finite."""
    weight = group.get_rows(group.main_role)
    weight = weight * group.get_rows("mask") if "mask" in group.tensors else weight
    kernels = weight.reshape(len(weight), weight.shape[1] if weight.ndim > 1 else 1, -1)
    magnitudes = kernels.abs()
    maxima = magnitudes.flatten(1).amax(1).double()
    # In float64 where a square would overflow float32, as after a flipped exponent bit.
    squares = magnitudes.to(torch.float64 if maxima.max() > 1e9 else torch.float32).square().sum(2)
    rows, columns = squares.sum(1).double(), squares.sum(0).double()
    shuffled_variance = squares.var(correction=0).double() + _TINY
    ratios = [
        sums.var(correction=0) / (count * shuffled_variance)
        for sums, count in ((rows, len(columns)), (columns, len(rows)))
    ]
    return WeightSummary(
        tuple(weight.shape),
        rows.sqrt().cpu(),
        maxima.cpu(),
        columns.sqrt().cpu(),
        _measure_atypicalities(kernels, rows) if group.is_layer else None,
        (_compute_similarities(kernels), _compute_similarities(kernels.transpose(0, 1))),
        float(max(ratios)),
        1 - int(weight.count_nonzero()) / weight.numel(),
        ((rows == 0) | (group.tensors.get("scale", rows).flatten()[: len(rows)] == 0)).cpu(),
        {
            role: has_default_values(group, [role])
            for role in ("bias", "scale", "shift", "mean", "variance")
            if role in group.tensors
        },
    )


def _compute_similarities(kernels: Tensor) -> Tensor:
    """Return the cosine for each pair of some evenly spaced indices of the first axis."""
    channel_stride = -(-len(kernels) // _MAX_CHANNEL_COUNT)
    weight_stride = -(-kernels[0].numel() // _MAX_WEIGHT_COUNT)
    rows = F.normalize(kernels[::channel_stride, ::weight_stride].flatten(1).double()).cpu()
    return (rows @ rows.T)[*torch.triu_indices(len(rows), len(rows), 1, device="cpu")].float()


def _measure_atypicalities(weight: Tensor, squared_norms: Tensor) -> Tensor:
    """Return the logarithm of each unit's Mahalanobis norm, after scaling it to unit L2 norm.

    The covariance is the product of one over the kernel's positions, in which trained kernels are
    smooth, and a variance for each input channel, from the other units.

    Args:
        weight: Of shape (units, input channels, kernel positions).
        squared_norms: Of each unit's weights.
    """
    unit_count, _, kernel_size = weight.shape
    weight = weight * squared_norms.clamp(min=_TINY).rsqrt().float()[:, None, None]
    if kernel_size > 1:
        kernels = weight.flatten(0, 1)
        variances, basis = torch.linalg.eigh((kernels.T @ kernels).double())
        weight = weight @ (basis / (variances + _RIDGE * variances.mean() + _TINY).sqrt()).float()
    squares = weight.square_().sum(2)
    totals = squares.sum(0)
    ridge = totals.mean() * (_RIDGE + 2 / (unit_count * kernel_size)) + _TINY
    return (squares / (totals - squares + ridge)).sum(1).log().cpu()
