"""The projection of traces for LSA's densities, and each class's covariance after it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError, require_count

_BLOCK_ROWS = 4096
_SINGULAR_RATIO = 1e-12
"""A column is dependent if the previous columns explain all but this fraction of its variance."""


class Projection(NamedTuple):
    project: Callable[[Tensor], Tensor]
    """From traces to float64 coordinates."""
    groups: Sequence[Tensor]
    """Each class's projected training traces."""
    roots: list[Tensor]
    """The lower Cholesky factor of each class's covariance."""
    note: str | None


def fit_projection(groups: Sequence[Tensor], min_variance: float, components: int) -> Projection:
    """Select columns or principal components, given the training traces of each class."""
    require_count("components", components)
    if not min_variance > 0:
        raise InputError(f"min_variance must be above 0, got {min_variance}")
    sizes = [len(group) for group in groups]
    if max(sizes, default=0) < 2:
        raise InputError("LSA needs two or more training traces of the same predicted class")
    total = torch.zeros_like(groups[0][0], dtype=torch.float64)
    minima = total + torch.inf
    for group in groups:
        copy = group.to(torch.float64, copy=True)
        variances = copy.sub_(copy.mean(0)).square_().mean(0)
        minima, total = minima.minimum(variances), total + variances * len(group)
    varying = (total / sum(sizes) >= min_variance).nonzero()[:, 0]
    if not len(varying):
        raise InputError(
            f"LSA needs a neuron whose variance within classes reaches {min_variance:g}, "
            "but the training traces have none"
        )
    kept = (minima >= min_variance).nonzero()[:, 0]
    # In small classes most rectified neurons are constant somewhere, by chance alone.
    has_few_columns = min(sizes) <= len(varying) and 10 * len(kept) < len(varying)
    if not len(kept):
        return _fit_pooled_projection(groups, components, "no neuron varies within every class")
    if min(sizes) <= len(kept) or has_few_columns:
        reason = f"the smallest class has {min(sizes)} traces for {len(varying)} neurons"
        return _fit_pooled_projection(groups, components, reason)

    def project(traces: Tensor) -> Tensor:
        return traces.index_select(1, kept).double()

    projected = [project(group) for group in groups]
    factors = [
        _compute_cholesky(_compute_scatter_matrix([group]) / (len(group) - 1))
        for group in projected
    ]
    note = None
    if ridge_count := sum(ridge > 0 for _, ridge in factors):
        note = f"{ridge_count} of {len(groups)} covariances are singular, and got a small ridge"
    return Projection(project, projected, [root for root, _ in factors], note)


def _fit_pooled_projection(groups: Sequence[Tensor], components: int, reason: str) -> Projection:
    traces = torch.cat(list(groups))
    degrees_of_freedom = len(traces) - len(groups)
    centre = torch.stack([part.double().sum(0) for part in traces.split(_BLOCK_ROWS)]).sum(0)
    centre /= len(traces)
    # A covariance needs several samples for each dimension.
    axes = _compute_principal_axes(traces, centre, min(components, max(1, degrees_of_freedom // 4)))

    def project(traces: Tensor) -> Tensor:
        return (traces.double() - centre) @ axes

    sizes = [len(group) for group in groups]
    projected = torch.cat([project(part) for part in traces.split(_BLOCK_ROWS)]).split(sizes)
    root, _ = _compute_cholesky(_compute_scatter_matrix(projected) / degrees_of_freedom)
    count = axes.shape[1]
    note = f"{reason}, so the classes share one pooled covariance on {count} principal components"
    return Projection(project, projected, [root] * len(groups), note)


def _compute_principal_axes(traces: Tensor, centre: Tensor, count: int) -> Tensor:
    """At most `count` orthonormal columns, from the smaller of the two Gram matrices."""
    is_wide = len(traces) < traces.shape[1]
    if is_wide:
        centred = traces.double() - centre
        gram = centred @ centred.T
    else:
        gram = centre.new_zeros((len(centre), len(centre)))
        for part in traces.split(_BLOCK_ROWS):
            centred = part.double() - centre
            gram.addmm_(centred.T, centred)
    values, vectors = torch.linalg.eigh(gram)
    count = min(count, int((values > _SINGULAR_RATIO * values[-1]).sum()))
    axes: Tensor = vectors[:, -count:].contiguous()
    return centred.T @ axes / values[-count:].sqrt() if is_wide else axes


def _compute_scatter_matrix(groups: Sequence[Tensor]) -> Tensor:
    """The sum of outer products of each row's offset from its group's mean."""
    parts = [group - group.mean(0) for group in groups]
    centred = torch.cat(parts) if len(parts) > 1 else parts[0]
    return centred.T @ centred


def _compute_cholesky(covariance: Tensor) -> tuple[Tensor, float]:
    """The Cholesky factor, with the smallest ridge that makes it exist, and that ridge."""
    variances = covariance.diagonal()
    mean = float(variances.mean()) or 1.0
    for ridge in (0, *(mean * 10.0**power for power in range(-10, 1))):
        root, failed = torch.linalg.cholesky_ex(covariance.diagonal_scatter(variances + ridge))
        # Rounding lets the factorization of a singular matrix succeed, with a meaningless pivot.
        if not failed and (root.diagonal().square() > _SINGULAR_RATIO * variances).all():
            return root, ridge
    raise InputError("the training traces are too large for their covariance to be computed")
