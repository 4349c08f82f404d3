"""Paired tests of whether a change helps, from its gain or its outcome on each input."""

import math
from statistics import NormalDist

from torch import Tensor

SIGNIFICANCE_LEVEL = 0.01
"""The probability of accepting a change that does not help, among all that are tested together."""


def compute_z_score(gains: Tensor) -> float:
    """Return the sum of `gains` in standard errors, if each gain's sign is random.

    For differences of failure flags this is McNemar's test. The variance includes one more input
    with a gain of 0.5, so that consistent gains of the size of rounding errors are not significant.
    """
    return float(gains.sum()) / math.sqrt(float(gains.square().sum()) + 0.25)


def get_critical_z_score(test_count: int = 1) -> float:
    """Return the one-sided limit at `SIGNIFICANCE_LEVEL`, with Bonferroni's correction."""
    return -NormalDist().inv_cdf(SIGNIFICANCE_LEVEL / max(1, test_count))


def is_significant(gains: Tensor, test_count: int = 1) -> bool:
    """Whether the mean of `gains` is positive, as one of `test_count` simultaneous tests."""
    return compute_z_score(gains) >= get_critical_z_score(test_count)


def count_fixed_and_broken(before: Tensor, after: Tensor) -> tuple[int, int]:
    """Count the inputs that fail only `before` an intervention, and only `after` it."""
    return int((before & ~after).sum()), int((after & ~before).sum())


def is_significant_gain(fixed: int, broken: int, min_z_score: float = 2) -> bool:
    """Whether `fixed - broken` exceeds `min_z_score` standard errors (McNemar's test)."""
    return fixed - broken > min_z_score * math.sqrt(fixed + broken)


def compute_mcnemar_p_value(before: Tensor, after: Tensor) -> float:
    """The exact one-sided test that the failure flags `after` are rarer than `before`."""
    fixed, broken = count_fixed_and_broken(before, after)
    return compute_binomial_cdf(broken, fixed + broken, 0.5)


def compute_binomial_cdf(count: int, trial_count: int, probability: float) -> float:
    """Return the probability of at most `count` successes, for `trial_count` up to 1,000."""
    return sum(
        math.comb(trial_count, k) * probability**k * (1 - probability) ** (trial_count - k)
        for k in range(count + 1)
    )
