"""The public test generators."""

from dataclasses import fields, replace
from typing import Any, Unpack

from dnnfl_fast.errors import InputError, make_unknown_name_error
from dnnfl_fast.generate import black_box, white_box
from dnnfl_fast.generate.campaign import EPSILON, run_campaign
from dnnfl_fast.generate.findings import Findings
from dnnfl_fast.generate.subject import Against
from dnnfl_fast.harness import Options
from dnnfl_fast.oracles.voters import Implementation

METHODS = {
    method_class.name: method_class for method_class in (black_box.Bet, white_box.DeepXplore)
}


def bet(
    model: Implementation,
    data: Any,
    *,
    epsilon: float = EPSILON,
    queries: int = black_box.QUERIES,
    seed: int = 0,
    against: Against | None = None,
    objective: str | None = None,
    targets: int | None = None,
    side: int | None = None,
    stop_after: int | None = None,
    count: int | None = None,
    keep: int | None = None,
    recheck: bool | None = None,
    **options: Unpack[Options],
) -> Findings:
    """Find inputs within `epsilon` of the data that the model misclassifies, without gradients.

    For each target label l, BET perturbs one slice at a time by ±`epsilon`, and keeps the
    perturbation if it raises the objective.

    Args:
        model: A module, or a function from a batch to its probabilities or scores.
        data: The originals, in any form that `localize` accepts.
        epsilon: The maximum change of a pixel in [0, 1].
        queries: The budget per original. A misclassified original uses one query.
        seed: Seeds the order of the slices and their signs.
        against: Other models, or names of versions. An error is then a disagreement with any.
        objective: "published" is p[l] + Σ_j |p[l₀] − p_j[l₀]|. "boundary", the default with
            `against`, seeks a tie between l and the best other class.
        targets: The number of most probable wrong labels to search for.
        side: The side length of the first slices, in pixels.
        stop_after: Stop searching around an original after this many wrong labels.
        count: The number of originals, evenly spaced in the data; all by default.
        keep: The maximum number of findings to store.
        recheck: Whether to query each finding again after rounding it to 8 bits. By default,
            only if every model is a module.
        **options: How to read the data and run the model, as for `localize`.

    Returns:
        The findings, and the metrics over all errors.
    """
    method = black_box.Bet(
        epsilon=epsilon,
        queries=queries,
        seed=seed,
        targets=targets,
        side=side,
        stop_after=stop_after,
        objective=objective,
    )
    return run_campaign(method, model, data, options, against, count, keep, recheck)


def deepxplore(
    model: Implementation,
    data: Any,
    *,
    against: Against | None = None,
    epsilon: float = EPSILON,
    queries: int = white_box.QUERIES,
    seed: int = 0,
    constraint: str = "none",
    step: float | None = None,
    deviation_weight: float = 1.0,
    coverage_weight: float = 0.1,
    threshold: float = 0.0,
    count: int | None = None,
    keep: int | None = None,
    **options: Unpack[Options],
) -> Findings:
    """Find the errors that `bet` finds, by gradient ascent.

    For each model j, a search maximizes
    Σ_{i≠j} p_i[l₀] − deviation_weight · p_j[l₀] + coverage_weight · Σ a_i,
    where a_i is an uncovered neuron of model i. It ends at its first error.

    Args:
        model: A module.
        data: The originals, in any form that `localize` accepts.
        against: Other modules, or names of versions. An error is then a disagreement with any.
        epsilon: The maximum change of a pixel in [0, 1].
        queries: The budget of forward and backward passes per original.
        seed: Seeds the choice of neurons and rectangles.
        constraint: "none", "light", "occlusion" or "blackout".
        step: The step size; by default `epsilon` / 4, and at most 10/255.
        deviation_weight: The weight of the deviating model's probability.
        coverage_weight: The weight of the uncovered neurons.
        threshold: The activation above which a neuron is covered.
        count: The number of originals, evenly spaced in the data; all by default.
        keep: The maximum number of findings to store.
        **options: How to read the data and run the model, as for `localize`.

    Returns:
        The findings, and the metrics over all errors.
    """
    method = white_box.DeepXplore(
        epsilon=epsilon,
        queries=queries,
        seed=seed,
        constraint=constraint,
        step=step,
        deviation_weight=deviation_weight,
        coverage_weight=coverage_weight,
        threshold=threshold,
    )
    return run_campaign(method, model, data, options, against, count, keep)


def fuzz(
    model: Implementation,
    data: Any,
    *,
    method: str = "bet",
    against: Against | None = None,
    epsilon: float = EPSILON,
    queries: int | None = None,
    seed: int = 0,
    count: int | None = 100,
    keep: int | None = None,
    seconds: float | None = None,
    stop_after: int | None = None,
    objective: str | None = None,
    constraint: str | None = None,
    with_originals: bool = False,
    **options: Unpack[Options],
) -> Findings:
    """Find 8-bit images that the model misclassifies, which `write` can save without loss.

    Images are rounded to 8 bits, and `epsilon` down to a multiple of 1/255. Other inputs, such as
    vectors, are not rounded.

    Args:
        model: A module; for "bet", also a function from a batch to its probabilities or scores.
        data: The originals, in any form that `localize` accepts.
        method: "bet" or "deepxplore".
        against: Other models, or names of versions. An error is then a disagreement with any.
        epsilon: The maximum change of a pixel in [0, 1].
        queries: The budget per original; by default that of `method`.
        seed: Seeds the search.
        count: The number of originals, evenly spaced in the data; None for all.
        keep: The maximum number of findings to store.
        seconds: A timeout. It returns the partial result with a note, as KeyboardInterrupt does.
        stop_after: As for `bet`.
        objective: As for `bet`.
        constraint: As for `deepxplore`.
        with_originals: Whether `write` also saves the originals, as passing tests.
        **options: How to read the data and run the model, as for `localize`.

    Returns:
        The findings, and the metrics over all errors.
    """
    if method not in METHODS:
        raise make_unknown_name_error("method", method, METHODS)
    overrides = {
        "queries": queries,
        "stop_after": stop_after,
        "objective": objective,
        "constraint": constraint,
    }
    settings: dict[str, Any] = {
        name: value for name, value in overrides.items() if value is not None
    }
    for name in settings.keys() - {field.name for field in fields(METHODS[method])}:
        raise InputError(f"{name} is not an option of method {method!r}")
    search_method = METHODS[method](epsilon=epsilon, seed=seed, eight_bit=True, **settings)
    findings = run_campaign(
        search_method,
        model,
        data,
        options,
        against,
        count,
        keep,
        seconds=seconds,
        interruptible=True,
    )
    return replace(findings, with_originals=with_originals)
