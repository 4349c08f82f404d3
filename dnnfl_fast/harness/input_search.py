"""Inference of a guessed input size, normalization or class order from the labels.

Successive halving selects the best candidate. Each of its departures from the guess is then
adopted only if an exact McNemar test is significant and the effect is large, because a wrong
recipe can also partly mask a fault in the model.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.data import Normalization, Recipe
from dnnfl_fast.harness.batch_norm_fit import BATCH_NORM_TOLERANCE, MAX_BATCH_NORM_MISMATCH
from dnnfl_fast.harness.labeled_sample import Candidate, LabeledSample
from dnnfl_fast.significance import (
    SIGNIFICANCE_LEVEL,
    compute_binomial_cdf,
    compute_mcnemar_p_value,
)

COMMON_NORMALIZATIONS = {
    "ImageNet's normalization": Recipe().normalization,
    "mean 0.5 and std 0.5": Normalization.of((0.5, 0.5)),
    "pixels from 0 to 1": Normalization.of((0, 1)),
    "pixels from 0 to 255": Normalization.of((0, 1 / 255)),
    "pixels from 0 to 255 less ImageNet's mean": Normalization.of((Recipe().mean, 1 / 255)),
}
COMMON_SIDES = (28, 32, 48, 64, 96, 128, 224)
_MNIST_NORMALIZATION = Normalization.of((0.1307, 0.3081))
# Larger sizes are tried only with the guessed normalization, to limit the cost.
_MAX_JOINT_SEARCH_SIDE = 64
_MAX_NATIVE_SIDE = 384
_SCREENING_ROW_COUNT = 8
_RESCALING_FACTORS = (0.5, 0.7, 1, 1.4, 2)
"""The gains of the control candidates, relative to that of the candidate normalization."""


class Budget(NamedTuple):
    """The limits on the forward passes of a search."""

    initial_row_count: int
    accepted_failure_rate: float
    """Up to this rate on the initial rows, no other recipe is tried."""
    rounds: tuple[tuple[int, int], ...]
    """The (row count, candidate count) of each round of successive halving."""


SMALL_MODEL_BUDGET = Budget(32, 1 / 16, ((32, 6), (96, 3), (256, 2)))
LARGE_MODEL_BUDGET = Budget(12, 1 / 3, ((32, 3), (96, 2)))


class Evidence(NamedTuple):
    """A candidate that is significantly better than the guess in one setting."""

    setting: str
    candidate: Candidate
    is_adopted: bool
    is_ambiguous: bool
    """Whether it is not adopted, although the guess may be wrong: only the user can decide."""
    failure_count: int
    guess_failure_count: int
    row_count: int
    is_like_rescaling: bool
    """Whether multiplying the first layer's weights by a constant would do about as well."""


@dataclass(frozen=True)
class _Setting:
    name: str
    alternatives: Sequence[Candidate]
    copy_value: Callable[[Candidate, Candidate], Candidate]
    """Returns its first argument with this setting's value from the second."""
    is_large_effect: Callable[[float, float], bool]
    """Takes the class-balanced failure rates with the guess and with the candidate."""


def search_candidates(
    sample: LabeledSample, recipe: Recipe | None, budget: Budget
) -> tuple[Candidate, list[Evidence]]:
    """Select the recipe and class order that the labels support.

    Args:
        sample: The labeled inputs.
        recipe: The current recipe; only the settings that it marks as guessed may change.
        budget: The limits on the number of forward passes.

    Returns:
        The selected candidate, and the evidence for each setting with a better alternative.
    """
    guess = Candidate(recipe, 0)
    if not (initial_rows := sample.get_rows(budget.initial_row_count)):
        return guess, []
    orders = [Candidate(recipe, order) for order in range(sample.class_order_count)]
    failure_rate = min(float(sample.get_failures(c, initial_rows).float().mean()) for c in orders)
    sizes, normalizations = [guess], [guess]
    if recipe and failure_rate > budget.accepted_failure_rate and not _is_prepared(sample, recipe):
        sizes += _list_sizes(sample, recipe, include_larger=failure_rate > 1 / 2)
        normalizations += _list_normalizations(recipe)
    grid = [
        _copy_class_order(_copy_normalization(size, normalization), order)
        for size in sizes
        for normalization in (normalizations if size is guess or _is_small(size) else [guess])
        for order in orders
    ]
    select_best = partial(_run_successive_halving, sample, budget)
    if (selected := select_best(guess, grid)) is None:
        return guess, []

    rows = sample.get_rows(budget.rounds[-1][0])
    # Bonferroni's correction, since the candidate is selected on the rows that test it.
    significance_level = SIGNIFICANCE_LEVEL / (len(sizes) * len(normalizations) * len(orders))
    evidence = []
    for setting in (
        _Setting("normalization", normalizations, _copy_normalization, _is_near_complete_gain),
        _Setting("size", sizes, _copy_size, _is_large_gain),
        _Setting("class order", orders, _copy_class_order, _is_large_gain),
    ):
        selected = setting.copy_value(selected, guess)
        best = select_best(
            selected, [setting.copy_value(selected, c) for c in setting.alternatives]
        )
        if best is None:
            continue
        if setting.name == "normalization" and _contradicts_batch_norm(sample, selected, best):
            continue
        before, after = (sample.get_failures(c, rows) for c in (selected, best))
        if compute_mcnemar_p_value(before, after) > significance_level:
            continue
        labels = sample.get_labels(guess, rows)
        rate_before, rate_after = (_compute_balanced_rate(f, labels) for f in (before, after))
        is_plausible = (
            len(labels.unique()) > 1
            and rate_after < rate_before
            and (best.recipe == selected.recipe or not _is_below_chance(sample, selected, rows))
        )
        is_adopted = is_plausible and setting.is_large_effect(rate_before, rate_after)
        is_like_rescaling = False
        if is_adopted and setting.name == "normalization":
            is_like_rescaling = _is_like_rescaling(sample, selected, best, rows)
            is_adopted = not is_like_rescaling and _fits_batch_norm(sample, best)
        counts = int(after.sum()), int(before.sum()), len(rows)
        is_ambiguous = is_plausible and not is_adopted
        evidence.append(
            Evidence(setting.name, best, is_adopted, is_ambiguous, *counts, is_like_rescaling)
        )
        selected = best if is_adopted else selected
    return selected, evidence


def resize_to_square(recipe: Recipe, side: int) -> Recipe:
    """Return the recipe that `--resize side` gives."""
    return replace(recipe, size=side, crop=side)


def list_control_gains(current: Normalization, target: Normalization) -> list[float]:
    """List the input multipliers that serve as controls for replacing `current` with `target`."""
    gain = statistics.mean(current.std) / statistics.mean(target.std)
    return [gain * factor for factor in _RESCALING_FACTORS]


def _run_successive_halving(
    sample: LabeledSample, budget: Budget, baseline: Candidate, candidates: Sequence[Candidate]
) -> Candidate | None:
    """Return the best candidate that has clearly fewer failures than `baseline` in every round."""
    initial_rows = sample.get_rows(budget.initial_row_count)
    candidates = [candidate for candidate in candidates if candidate != baseline]
    if not candidates:
        return None
    failing_rows = sample.get_failures(baseline, initial_rows).nonzero().flatten().tolist()
    # Slightly less than `_is_large_gain` requires, to allow for sampling error.
    max_failure_ratio = max(0.6, 1 - 0.2 * len(initial_rows) / max(1, len(failing_rows)))
    rows: Sequence[int] = failing_rows[:_SCREENING_ROW_COUNT]
    for next_row_count, candidate_count in (*budget.rounds, (0, 1)):
        if not rows or not (baseline_count := int(sample.get_failures(baseline, rows).sum())):
            return None
        limit = max_failure_ratio * baseline_count
        candidates = [c for c in candidates if sample.get_failures(c, rows).sum() <= limit]
        if not candidates:
            return None
        candidates.sort(key=partial(sample.get_score, rows=rows), reverse=True)
        candidates, rows = candidates[:candidate_count], sample.get_rows(next_row_count)
    return candidates[0]


def _list_sizes(sample: LabeledSample, recipe: Recipe, include_larger: bool) -> list[Candidate]:
    current = sample.get_pixels(recipe, 0)
    if not recipe.is_size_guessed or current is None:
        return []
    recipes = [resize_to_square(recipe, side) for side in COMMON_SIDES]
    if recipe.size is None:
        recipes = [r for r in recipes if (r.crop, r.crop) != current.shape[:2]]
    elif (native := sample.get_pixels(replace(recipe, size=None, crop=None), 0)) is not None:
        height, width, _ = native.shape
        if max(height, width) <= _MAX_NATIVE_SIDE and (
            height != width or height not in COMMON_SIDES
        ):
            recipes.append(replace(recipe, size=(height, width), crop=None))
    max_side = math.inf if include_larger else max(current.shape[:2])
    return [Candidate(r, 0) for r in recipes if not isinstance(r.crop, int) or r.crop <= max_side]


def _list_normalizations(recipe: Recipe) -> list[Candidate]:
    if not recipe.is_normalization_guessed:
        return []
    current = {*zip(recipe.mean, recipe.std, strict=False)}
    return [
        Candidate(replace(recipe, mean=normalization.mean, std=normalization.std), 0)
        for normalization in (*COMMON_NORMALIZATIONS.values(), _MNIST_NORMALIZATION)
        if len(normalization.mean) in (1, recipe.channels)
        and {*zip(normalization.mean, normalization.std, strict=False)} != current
    ]


def _copy_size(target: Candidate, origin: Candidate) -> Candidate:
    return _copy_normalization(origin, target)._replace(class_order=target.class_order)


def _copy_normalization(target: Candidate, origin: Candidate) -> Candidate:
    if not target.recipe or not origin.recipe:
        return target
    recipe = replace(target.recipe, mean=origin.recipe.mean, std=origin.recipe.std)
    return target._replace(recipe=recipe)


def _copy_class_order(target: Candidate, origin: Candidate) -> Candidate:
    return target._replace(class_order=origin.class_order)


def _is_small(candidate: Candidate) -> bool:
    crop = candidate.recipe and candidate.recipe.crop
    return isinstance(crop, int) and crop <= _MAX_JOINT_SEARCH_SIDE


def _is_prepared(sample: LabeledSample, recipe: Recipe) -> bool:
    """Whether the images are generated tests, which ignore resizing and are meant to fail."""
    pixels = sample.get_pixels(replace(recipe, size=(1, 1), crop=None), 0)
    return pixels is not None and pixels.shape[:2] != (1, 1)


def _is_large_gain(rate_before: float, rate_after: float) -> bool:
    return rate_after <= max(rate_before / 2, rate_before - 1 / 4)


def _is_near_complete_gain(rate_before: float, rate_after: float) -> bool:
    """Stricter than `_is_large_gain`, since rescaled inputs can mask a fault in the weights."""
    return rate_after <= min(rate_before / 2, 1 / 3)


def _contradicts_batch_norm(sample: LabeledSample, guess: Candidate, candidate: Candidate) -> bool:
    """Whether the first batch norm's running statistics fit the guess clearly better."""
    assert guess.recipe and candidate.recipe
    rows = sample.get_rows(2 * _SCREENING_ROW_COUNT)
    limit = sample.get_batch_norm_mismatch(guess.recipe, rows) + BATCH_NORM_TOLERANCE
    return sample.get_batch_norm_mismatch(candidate.recipe, rows) > limit


def _fits_batch_norm(sample: LabeledSample, candidate: Candidate) -> bool:
    """Whether the first batch norm, if any, receives about what it received in training."""
    assert candidate.recipe
    rows = sample.get_rows(2 * _SCREENING_ROW_COUNT)
    return sample.get_batch_norm_mismatch(candidate.recipe, rows) <= MAX_BATCH_NORM_MISMATCH


def _is_like_rescaling(
    sample: LabeledSample, guess: Candidate, candidate: Candidate, rows: Sequence[int]
) -> bool:
    """Whether `candidate` is not significantly better than the guessed inputs times a constant.

    That control equals rescaling the first layer's weights, so the fault may as well be in them.
    """
    assert guess.recipe and candidate.recipe
    recipe = guess.recipe
    controls = [
        guess._replace(recipe=replace(recipe, std=tuple(s / gain for s in recipe.std)))
        for gain in list_control_gains(recipe.normalization, candidate.recipe.normalization)
    ]
    control = max(controls, key=partial(sample.get_score, rows=rows[: 4 * _SCREENING_ROW_COUNT]))
    failures = (sample.get_failures(each, rows) for each in (control, candidate))
    return compute_mcnemar_p_value(*failures) > SIGNIFICANCE_LEVEL


def _is_below_chance(sample: LabeledSample, candidate: Candidate, rows: Sequence[int]) -> bool:
    """Whether the inputs were selected as failures, so that any other recipe would fix some."""
    predictions, labels = (
        sample.get_predictions(candidate, rows),
        sample.get_labels(candidate, rows),
    )
    chance = float((predictions[:, None] == labels).float().mean())
    pass_count = int((predictions == labels).sum())
    return compute_binomial_cdf(pass_count, len(rows), chance) < SIGNIFICANCE_LEVEL / 10


def _compute_balanced_rate(failures: Tensor, labels: Tensor) -> float:
    """Weight all classes equally, so that predicting the most frequent class gains nothing."""
    weights = 1 / torch.bincount(labels)[labels]
    return float((failures * weights).sum() / weights.sum())
