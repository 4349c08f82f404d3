"""Likelihood-based surprise adequacy (Kim, Feldt and Yoo, 2019)."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from dnnfl_fast.adequacy.surprise import whitening
from dnnfl_fast.adequacy.surprise.validation import convert_classes, convert_traces
from dnnfl_fast.errors import InputError

_MIN_EXPONENT = -700.0
"""Exponents are clamped to this, since exp is slow where it underflows."""
_TILE_ELEMENTS = 1 << 18
_QUERY_BLOCK_SIZE = 1024
_HELD_OUT_COUNT = 1000
_TOO_FEW_TRACES = "too few training traces to fit the bounds of LSC: set lower and upper"


class LSA:
    """LSA(x) = -log of a Gaussian kernel density, at x's trace, of its class's training traces.

    The bandwidth is Scott's: n^(-2/(d+4)) times the class's covariance, for n traces of d columns.
    Columns whose variance is below `min_variance` in any class are dropped. If the classes are too
    small for a covariance each, they share one, on at most `components` principal components, and
    `note` says so. Without predictions, as in regression, there is one density.

    Args:
        train_traces: A tensor or array with a row per training input.
        train_predictions: The predicted class of each row, or None.
        min_variance: The variance below which a column is dropped.
        components: The maximum number of principal components of a pooled covariance.
    """

    def __init__(
        self,
        train_traces: Any,
        train_predictions: Any = None,
        *,
        min_variance: float = 1e-5,
        components: int = 300,
    ) -> None:
        traces = convert_traces(train_traces)
        self._by_class = train_predictions is not None
        self._classes, order = self._convert_classes(train_predictions, traces).sort(stable=True)
        self._traces = traces.index_select(0, order)
        self._settings = min_variance, components
        labels, sizes = self._classes.unique_consecutive(return_counts=True)
        groups = self._traces.split(sizes.tolist()) if len(traces) else ()
        space = whitening.fit_projection(groups, min_variance, components)
        self.note = space.note
        """Any deviation from the published definition, or None."""
        self.dimensions = space.groups[0].shape[1]
        """The number of columns, or of principal components, that the densities have."""
        self._project = space.project
        self._densities = {
            label: _KernelDensity.fit(group, root)
            for label, group, root in zip(labels.tolist(), space.groups, space.roots, strict=True)
        }

    def score(self, traces: Any, predictions: Any = None) -> Tensor:
        """Compute the LSA of each trace.

        Args:
            traces: A tensor or array with a row per input.
            predictions: The predicted class of each row, if the training traces had classes.

        Returns:
            One float64 per trace. It may be negative, and is inf for a class without training
            traces.
        """
        traces = convert_traces(traces, self._traces)
        if self._by_class and predictions is None:
            raise InputError("this LSA has a density per class, so it needs predictions")
        classes = self._convert_classes(predictions, traces)
        scores: Tensor = traces.new_full((len(traces),), torch.inf, dtype=torch.float64)
        for block in classes.argsort(stable=True).split(_QUERY_BLOCK_SIZE) if len(traces) else ():
            labels, sizes = (t.tolist() for t in classes[block].unique(return_counts=True))
            parts = self._project(traces[block]).split(sizes)
            for label, rows, part in zip(labels, block.split(sizes), parts, strict=True):
                if (density := self._densities.get(label)) is not None:
                    scores[rows] = density.score_traces(part)
        return scores

    def usual_range(self) -> tuple[float, float]:
        """Fit bounds for LSC to the training traces.

        A density underestimates the surprise of its own traces, so a second fit holds some out.

        Returns:
            The minimum possible score, and the score twice as far from it as the 95th percentile
            of the held-out scores.
        """
        # Chosen by their values, so that the order of the training data does not matter.
        ranks = self._traces.sum(1).argsort(stable=True).argsort()
        stride = max(5, len(ranks) // _HELD_OUT_COUNT)
        is_held_out = ranks % stride == stride // 2
        masks = is_held_out, ~is_held_out
        held_out, kept = ((self._traces[mask], self._classes[mask]) for mask in masks)
        try:
            refitted = LSA(*kept, min_variance=self._settings[0], components=self._settings[1])
            scores = refitted.score(*held_out)
        except InputError as error:
            raise InputError(_TOO_FEW_TRACES) from error
        if not len(scores := scores[scores.isfinite()]):
            raise InputError(_TOO_FEW_TRACES)
        # The second fit may keep other columns, which shifts all its scores.
        extent = float(scores.quantile(0.95)) - min(self._min_score, refitted._min_score)
        return self._min_score, self._min_score + 2 * max(extent, 1)

    @property
    def _min_score(self) -> float:
        """The score of a trace at which all of a class's kernels peak."""
        return min(d.constant - math.log(len(d.points)) for d in self._densities.values())

    def _convert_classes(self, predictions: Any, traces: Tensor) -> Tensor:
        if self._by_class:
            return convert_classes(predictions, traces)
        return traces.new_zeros(len(traces), dtype=torch.int64)


class _KernelDensity(NamedTuple):
    centre: Tensor
    root: Tensor
    """The covariance's lower Cholesky factor."""
    bandwidth: float
    points: Tensor
    """Rows of (p, -|p|²/2, 1), for the training traces p in units of the kernel's deviation."""
    constant: float

    @classmethod
    def fit(cls, traces: Tensor, root: Tensor) -> Self:
        count, width = traces.shape
        bandwidth = count ** (-1 / (width + 4))
        centre = traces.mean(0)
        points = _whiten(traces - centre, root, bandwidth)
        volume = width * math.log(bandwidth * math.sqrt(math.tau)) + root.diagonal().log().sum()
        offsets = torch.linalg.vector_norm(points, dim=1, keepdim=True).square_().div_(-2)
        points = torch.cat([points, offsets, torch.ones_like(offsets)], 1)
        return cls(centre, root, bandwidth, points, math.log(count) + float(volume))

    def score_traces(self, traces: Tensor) -> Tensor:
        queries = _whiten(traces - self.centre, self.root, self.bandwidth)
        half_norms = queries.square().sum(1, keepdim=True) / 2
        # With these columns, a product with a point is the kernel's exponent, -|q - p|²/2.
        factors = torch.cat([queries, torch.ones_like(half_norms), -half_norms], 1)
        logs = self._compute_log_sums(factors)
        # The usual shift by the largest exponent takes a pass of its own, which few queries need.
        if (far := logs < _MIN_EXPONENT + 100).any():
            peaks = torch.stack(
                [tile.amax(0) for tile in self._iterate_exponents(factors[far])]
            ).amax(0)
            factors[far, -1] -= peaks
            logs[far] = self._compute_log_sums(factors[far]) + peaks
        return self.constant - logs

    def _compute_log_sums(self, factors: Tensor) -> Tensor:
        total = factors.new_zeros(len(factors))
        for tile in self._iterate_exponents(factors):
            total += tile.clamp_(_MIN_EXPONENT, 1).exp_().sum(0)
        return total.log_()

    def _iterate_exponents(self, factors: Tensor) -> Iterator[Tensor]:
        """Yield tiles of shape (points, queries), which share one buffer."""
        tiles = self.points.split(_TILE_ELEMENTS // len(factors))
        buffer = factors.new_empty((len(tiles[0]), len(factors)))
        return (torch.mm(points, factors.T, out=buffer[: len(points)]) for points in tiles)


def _whiten(centred: Tensor, root: Tensor, bandwidth: float) -> Tensor:
    whitened: Tensor = torch.linalg.solve_triangular(root, centred.T, upper=False).T
    return whitened.div_(bandwidth)
