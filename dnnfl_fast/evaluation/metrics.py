"""Rank metrics for fault localization."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from dnnfl_fast.diagnosis import Localization
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.spectra import Suspect

Location = tuple[str, tuple[int, ...]]
"""A layer and an index in it, as suspects are named; () stands for the whole layer."""
Ranking = Mapping[str, Tensor] | Localization
"""Every unit's score by layer, higher for the more suspicious; or a result of `localize`."""


def fault_rank(ranking: Ranking, locations: Sequence[Location]) -> float:
    """Compute the rank of the highest-ranked faulty unit.

    Ties are averaged over all orders, so two switched neurons that tie for the top have rank 1. NaN
    scores rank last. Units that a `Localization` does not list tie behind those that it lists.

    Args:
        ranking: Scores by layer, or a result of `localize`.
        locations: The faulty (layer, index) pairs. The index `()` matches any unit of the layer.

    Returns:
        The rank, starting at 1.
    """
    if not locations:
        raise InputError("locations is empty: expected at least one (layer, index) pair")
    distinct_locations = {(layer, tuple(index)) for layer, index in locations}
    if isinstance(ranking, Localization):
        matches = [s for s in ranking.suspects if is_at_location(s, distinct_locations)]
        if not matches:
            listed_count = len(ranking.suspects)
            return _compute_expected_rank(
                listed_count,
                max(ranking.neurons - listed_count, len(distinct_locations)),
                len(distinct_locations),
            )
        top = min(matches, key=lambda suspect: suspect.rank)
        faulty_count = sum(suspect.rank == top.rank for suspect in matches)
        return _compute_expected_rank(top.rank - (top.ties + 1) / 2, top.ties, faulty_count)
    scores = {
        layer: torch.as_tensor(values, dtype=torch.float64).nan_to_num(
            -math.inf, math.inf, -math.inf
        )
        for layer, values in ranking.items()
    }
    fault_scores = torch.cat(
        [_get_location_scores(scores, *location) for location in distinct_locations]
    )
    all_scores, best = (
        torch.cat([values.flatten() for values in scores.values()]),
        fault_scores.max(),
    )
    return _compute_expected_rank(
        int((all_scores > best).sum()),
        int((all_scores == best).sum()),
        int((fault_scores == best).sum()),
    )


def is_at_location(suspect: Suspect, locations: Iterable[Location]) -> bool:
    """Whether `suspect` is one of `locations`, or lies in a layer that is faulty as a whole."""
    return any(
        (suspect.layer, suspect.index) == (layer, tuple(index))
        if index
        else f"{suspect.layer}.".startswith(f"{layer}.")
        for layer, index in locations
    )


def e_inspect(ranks: Iterable[float], n: int) -> int:
    """Compute E_inspect@n.

    Args:
        ranks: The rank of each fault.
        n: The number of suspects inspected.

    Returns:
        The number of faults with a rank of at most `n`.
    """
    require_count("n", n)
    return sum(rank <= n for rank in ranks)


def exam(rank: float, units: int) -> float:
    """Compute the EXAM score.

    Args:
        rank: The fault's rank.
        units: The number of ranked units.

    Returns:
        The fraction of the units that are inspected up to and including the fault.
    """
    require_count("units", units)
    if not 1 <= rank <= units:
        raise InputError(f"rank must be from 1 to the number of units, {units}, got {rank!r}")
    return rank / units


def _compute_expected_rank(higher_count: float, tie_count: int, faulty_count: int) -> float:
    """Return the mean rank of the first of `faulty_count` units among `tie_count` tied units."""
    return higher_count + (tie_count + 1) / (faulty_count + 1)


def _get_location_scores(
    scores: Mapping[str, Tensor], layer: str, index: tuple[int, ...]
) -> Tensor:
    if layer not in scores:
        raise make_unknown_name_error("layer", layer, scores)
    shape = tuple(scores[layer].shape)
    if len(index) > len(shape) or not all(0 <= i < n for i, n in zip(index, shape, strict=False)):
        raise InputError(f"layer {layer!r} has shape {shape}, so it has no unit {tuple(index)}")
    return scores[layer][index].flatten()
