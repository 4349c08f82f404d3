"""Finding the failures whose channel means deviate from the passing inputs' in one direction.

Distances are Mahalanobis distances under the passing inputs' covariance. An ordinary error lies
within their distribution; an input with a trigger lies far outside it, along a direction in which
they hardly vary.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.slices.result import MAJORITY

MIN_MEMBER_COUNT = 8
MIN_PASSING_COUNT = 40
# Set on the development subjects of benchmarks/slices, which prints what healthy models reach.
MIN_SEPARATION, _MIN_STANDARD_ERRORS, MIN_ODDS_RATIO = 4.0, 20.0, 4.0
_MIN_FAILURE_RATE = 0.25
_MAX_MAGNITUDE = 1e15
"""Sums of squares stay finite in float32, also after a flipped exponent bit."""
_SHRINKAGE = 0.1
"""Added to the diagonal of the correlation matrix."""
_LINEAR_RANGE = 4.0
"""Larger z-scores grow logarithmically, so that no rarely active channel decides a distance."""
# A member's score is this many deviations, within these fractions of the members' median score.
_MEMBER_DEVIATIONS, _MIN_FRACTION, _MAX_FRACTION = 3.5, 0.4, 0.8
_CERTAIN_SEPARATION, _SAME_CLASS_FRACTION = 8.0, 0.05
"""A failure that is predicted as the members are, and has both of these scores, is a member too."""
_MIN_CENTER_COUNT, _MAX_CENTER_COUNT, _MAX_CLASS_COUNT = 32, 512, 16
_MAX_SEED_COUNT, _MAX_CLUSTER_COUNT, _ITERATION_COUNT = 5, 3, 4
_NORMAL_90TH_PERCENTILE = 1.645


@dataclass(frozen=True, eq=False)
class Cluster:
    members: Tensor
    """Rows of the failures, the highest score first."""
    similar_passes: Tensor
    """One bool per passing row: whether it scores like a member."""
    separation: float
    """The members' median score, in robust standard deviations of the passing inputs' scores."""
    failure_rate: float
    """Estimated for all inputs that score like a member."""

    @property
    def is_separated(self) -> bool:
        """A few ordinary failures can be far from the passing inputs by chance."""
        min_separation = max(MIN_SEPARATION, _MIN_STANDARD_ERRORS / len(self.members) ** 0.5)
        return self.separation >= min_separation


def find_clusters(
    failing: Tensor, predicted: Tensor, confidences: Tensor, passing: Tensor, pass_weight: float
) -> list[Cluster]:
    """Find disjoint clusters of failures that are separated from the passing inputs.

    Args:
        failing: (failures, channels) channel means, on the CPU.
        predicted: The class that each failure is predicted as.
        confidences: The probability of that class.
        passing: Channel means for a sample of the passing inputs, in random order.
        pass_weight: How many passing inputs a row of `passing` stands for, divided by the same
            number for a row of `failing`.

    Returns:
        The clusters, the best separated first.
    """
    if len(failing) < MIN_MEMBER_COUNT or len(passing) < MIN_PASSING_COUNT:
        return []
    is_clustered = failing.new_zeros(len(failing), dtype=torch.bool)
    search = _ClusterSearch(failing, passing, pass_weight, passing.new_zeros(len(passing)).bool())
    odds = len(failing) / (len(passing) * pass_weight) * MIN_ODDS_RATIO
    min_rate = max(_MIN_FAILURE_RATE, odds / (1 + odds))
    candidates = []
    seeds = (s for s in search.iterate_seeds(predicted, confidences) if not is_clustered[s].all())
    for seed in itertools.islice(seeds, _MAX_SEED_COUNT):
        cluster = search.grow_cluster(seed, predicted)
        if cluster is None or cluster.failure_rate < min_rate:
            continue
        # Passing inputs with the trigger inflate the variance along its direction.
        if 0 < cluster.similar_passes.sum() <= len(passing) // 4:
            refitted = _ClusterSearch(failing, passing, pass_weight, cluster.similar_passes)
            cluster = refitted.grow_cluster(cluster.members, predicted)
        if cluster and cluster.is_separated and cluster.failure_rate >= min_rate:
            is_clustered[cluster.members] = True
            candidates.append(cluster)
    return _merge_clusters(candidates, predicted)[:_MAX_CLUSTER_COUNT]


def standardize_features(features: Tensor, passing: Tensor) -> Tensor:
    """Return the z-scores of `features` among `passing`, compressed above `_LINEAR_RANGE`."""
    features, passing = (
        each.float().nan_to_num(0).clamp_(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        for each in (features, passing)
    )
    mean = passing.mean(0)
    deviation = (passing - mean).square_().mean(0).sqrt_()
    deviation += 0.1 * deviation[deviation > 0].median().nan_to_num(1.0)
    scores = (features - mean).div_(deviation).clamp_(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    excess = (scores.abs() / _LINEAR_RANGE).clamp_(min=1)
    return scores.mul_(excess.log().add_(1).div_(excess))


class _ClusterSearch:
    """The even passing rows estimate the covariance, and the odd ones the scale of a score."""

    def __init__(
        self, failing: Tensor, passing: Tensor, pass_weight: float, is_excluded: Tensor
    ) -> None:
        rows = (~is_excluded).nonzero()[:, 0]
        scores = standardize_features(torch.cat([failing, passing]), passing[rows[::2]])
        self._failing, self._passing = scores.split([len(failing), len(passing)])
        self._unfitted_rows, self._pass_weight = rows[1::2], pass_weight
        self._whitened = _multiply_by_precision(self._failing, self._passing[rows[::2]])
        self._squared_norms = (self._whitened * self._failing).sum(1).clamp_(min=1e-6)

    def iterate_seeds(self, predicted: Tensor, confidences: Tensor) -> Iterator[Tensor]:
        """Yield disjoint sets of similar failures, the most promising first.

        They lie around the most distant failures. A faint trigger moves no input far, so the most
        confident failures of each often `predicted` class are seeds too.
        """
        norms = self._squared_norms
        count = min(len(norms), max(_MIN_CENTER_COUNT, len(norms) // 16), _MAX_CENTER_COUNT)
        classes, sizes = predicted.unique(return_counts=True)
        sizes, order = sizes.topk(min(len(sizes), _MAX_CLASS_COUNT))
        in_class = predicted == classes[order[sizes >= MIN_MEMBER_COUNT], None]
        similarities = self._whitened[norms.topk(count).indices] @ self._failing.T / norms.sqrt()
        scores = torch.cat([similarities, confidences.where(in_class, -1)])
        neighbors = scores.topk(MIN_MEMBER_COUNT).indices
        _, separations, rates, _ = self._evaluate_groups(neighbors)
        used: set[int] = set()
        # A rare kind of input is well separated too, but fails no more often than others.
        for rows in neighbors[(separations * rates.square()).argsort(descending=True, stable=True)]:
            if used.isdisjoint(rows.tolist()):
                yield rows
            used.update(rows.tolist())

    def grow_cluster(self, members: Tensor, predicted: Tensor) -> Cluster | None:
        """Alternate between the members' mean and the failures that score high along it."""
        for _ in range(_ITERATION_COUNT):
            [scores], separation, rate, [is_similar] = self._evaluate_groups(members[None])
            members = (scores > _get_member_limit(separation)).nonzero()[:, 0]
            if len(members) < MIN_MEMBER_COUNT or not separation > 0:
                return None
        limit = max(_SAME_CLASS_FRACTION, _CERTAIN_SEPARATION / float(separation))
        is_faint = (scores > limit) & (predicted == predicted[members].mode().values)
        members = ((scores > _get_member_limit(separation)) | is_faint).nonzero()[:, 0]
        order = scores[members].argsort(descending=True, stable=True)
        return Cluster(members[order], is_similar, float(separation), float(rate))

    def _evaluate_groups(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Score all inputs by their projection on the mean of each row of `groups`.

        Returns:
            For each row: the failures' scores as fractions of the members' median, and the
            `separation`, `failure_rate` and `similar_passes` of a `Cluster`.
        """
        size, directions = groups.shape[1], self._whitened[groups].mean(1)
        scores, passing_scores = directions @ self._failing.T, directions @ self._passing.T
        # A member is projected on the mean of the others, so that it cannot select itself.
        own_scores = (scores.gather(1, groups) * size - self._squared_norms[groups]) / (size - 1)
        medians, magnitudes = (
            own_scores.median(1).values,
            passing_scores[:, self._unfitted_rows].abs(),
        )
        percentiles = magnitudes.kthvalue(int(0.9 * magnitudes.shape[1])).values
        separations = medians / (percentiles / _NORMAL_90TH_PERCENTILE).clamp(min=1e-6)
        scale = medians.clamp(min=1e-6)[:, None]
        scores = scores.scatter_(1, groups, own_scores).div_(scale)
        limits = _get_member_limit(separations)[:, None]
        is_similar = passing_scores > limits * scale
        failure_counts = (scores > limits).sum(1)
        totals = failure_counts + is_similar.sum(1) * self._pass_weight
        return scores, separations, failure_counts / totals.clamp(min=1), is_similar


def _get_member_limit(separations: Tensor) -> Tensor:
    """Return the score from which a failure is a member, as a fraction of the members' median."""
    return (_MEMBER_DEVIATIONS / separations.clamp(min=1e-6)).clamp(_MIN_FRACTION, _MAX_FRACTION)


def _merge_clusters(candidates: list[Cluster], predicted: Tensor) -> list[Cluster]:
    """Give each failure to its best separated cluster, and join those predicted as one class.

    One trigger can form a cluster for each class of the inputs, or for each of its strengths.
    """
    clusters: dict[int | Cluster, Cluster] = {}
    is_assigned = torch.zeros_like(predicted, dtype=torch.bool)
    for new in sorted(candidates, key=lambda cluster: -cluster.separation):
        classes, members = predicted[new.members], new.members[~is_assigned[new.members]]
        usual_class = int(classes.mode().values)
        key = usual_class if (classes == usual_class).float().mean() >= MAJORITY else new
        if old := clusters.get(key):
            if new.separation < _CERTAIN_SEPARATION:  # It includes ordinary confusions.
                continue
            passes = old.similar_passes | new.similar_passes
            clusters[key] = replace(
                old, members=torch.cat([old.members, members]), similar_passes=passes
            )
        elif len(members) >= max(MIN_MEMBER_COUNT, len(classes) / 2):
            clusters[key] = replace(new, members=members)
        else:
            continue
        is_assigned[members] = True
    return list(clusters.values())


def _multiply_by_precision(rows: Tensor, fitted: Tensor) -> Tensor:
    """Return `rows` times the inverse of the shrunk covariance of `fitted`, which is centered."""
    scaled = fitted / (len(fitted) * _SHRINKAGE) ** 0.5
    is_wide = scaled.shape[1] > len(scaled)
    gram = scaled @ scaled.T if is_wide else scaled.T @ scaled
    factor = torch.linalg.cholesky(gram + torch.eye(len(gram), device=gram.device))
    if is_wide:  # The Woodbury identity.
        return rows.sub(scaled.mm(rows.T).cholesky_solve(factor).T @ scaled).div(_SHRINKAGE)
    return rows.T.cholesky_solve(factor).T.contiguous().div(_SHRINKAGE)
