"""One layer's counts, and their scores under a built-in formula or a function."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.errors import InputError
from dnnfl_fast.runtime.transfers import upload_tensor
from dnnfl_fast.spectra.arguments import convert_array

Formula = str | Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""A built-in formula's name, or a function from float64 `ef, ep, nf, np` to scores."""


@dataclass(frozen=True, eq=False)
class Counts:
    """One layer's counts, as int64 tensors in its logical shape."""

    ef: Tensor
    """Failing runs in which the neuron was active."""
    ep: Tensor
    """Passing runs in which it was active."""
    failed: int | Tensor
    """ef + nf: failing runs, times the positions that a channel pools. If masks or outcomes made
    it differ between the positions of elements, a tensor that broadcasts to `ef`."""
    passed: int | Tensor

    @property
    def nf(self) -> Tensor:
        return self.failed - self.ef

    @property
    def np(self) -> Tensor:
        return self.passed - self.ep


@dataclass(frozen=True, eq=False)
class GroupCounts:
    """One layer's counts, as int64 tensors whose first dimension runs over the groups."""

    active: Tensor
    """The group's runs in which each neuron was active."""
    total: Tensor
    """The group's runs in which it was counted; it broadcasts to `active`."""


def require_formula(formula: Formula) -> None:
    """Raise InputError unless `formula` is callable or names a built-in formula."""
    if not callable(formula):
        kernels.require_formula(formula)


def compute_scores(counts: GroupCounts, formula: Formula) -> Tensor:
    """Return one layer's float64 scores, from the counts of its passing and its failing runs."""
    if isinstance(formula, str):
        return _score_with_kernel(counts, formula)
    (ep, ef), (np, nf) = counts.active.double(), (counts.total - counts.active).double()
    result = formula(ef, ep, nf, np)
    scores = convert_array("the formula's result", result)
    if scores.shape != ef.shape or scores.is_complex():
        raise InputError(
            f"the formula must return a real score per neuron, of shape {tuple(ef.shape)}, got "
            f"{scores.dtype} of shape {tuple(scores.shape)}"
        )
    return upload_tensor(scores.detach(), ef.device).double()


def _score_with_kernel(counts: GroupCounts, formula: str) -> Tensor:
    """The kernel takes one pair of totals per span, so each span lies within one position."""
    shared = [dim for dim, size in enumerate(counts.total.shape) if size == 1]
    order = [dim for dim in range(counts.total.ndim) if dim not in shared] + shared
    active = counts.active.permute(order).contiguous()
    totals = counts.total.flatten(1)
    size, device = active[0].numel(), active.device
    length = size // totals.shape[1]
    offsets = torch.arange(0, length, kernels.TILE, device=device)
    starts = torch.arange(0, size, length, device=device)[:, None] + offsets
    columns = starts, (length - offsets).clamp(max=kernels.TILE), *totals[..., None], starts
    spans = torch.stack(torch.broadcast_tensors(*columns), -1).flatten(0, 1)
    scores = kernels.score_spans(active.view(2, size), spans, [formula], size)[formula].scores
    inverse = [order.index(dim) - 1 for dim in range(1, len(order))]
    return scores.view(active.shape[1:]).permute(inverse)
