"""Ordering the changes to a quantized model by the error that each removes for its cost."""

import heapq
from collections import defaultdict
from collections.abc import Mapping

from dnnfl_fast.quantization.quantizers import Adjustment, Backend, Plan, Quantizer

# In float operations. An adjustment costs nothing at run time, but it is a change to review.
_ADJUSTMENT_COST = 0.05
_MULTIPLICATION_COST = 0.25
_MAX_EFFECT_RATIO = 0.7
"""An adjustment must leave at most this share of the effect, since it may clip unseen values."""
_CANDIDATE_COUNT = 48
_MAX_EFFECT = 1e30

type _Change = tuple[frozenset[str], Adjustment | None]
"""The operations to move to floating point, and the adjustment that needs them, if any."""


def list_plans(
    backend: Backend, effects: Mapping[Quantizer, float], ratios: Mapping[Adjustment, float]
) -> list[Plan]:
    """List plans from the unchanged model to one without quantizers, each one greedy step apart.

    A step removes or adjusts a quantizer, whichever lowers the sum of the effects most for each
    operation that it moves to floating point.

    Args:
        backend: The model.
        effects: The effect of each of its quantizers.
        ratios: For each possible adjustment, the fraction of its quantizer's effect that it leaves.
    """
    remaining = {quantizer: min(effect, _MAX_EFFECT) for quantizer, effect in effects.items()}
    adjusted_effects = {each: ratio * remaining[each.quantizer] for each, ratio in ratios.items()}
    by_operation: dict[str, list[Quantizer]] = defaultdict(list)
    for quantizer in remaining:
        for operation in quantizer.operations:
            by_operation[operation].append(quantizer)

    def rate_change(change: _Change) -> float:
        added, adjustment = change[0] - plan.float_operations, change[1]
        affected = dict.fromkeys(q for name in sorted(added) for q in by_operation[name])
        gains = {
            quantizer: remaining.get(quantizer, 0)
            for quantizer in affected
            if quantizer.operations - added <= plan.float_operations
        }
        if adjustment is None:
            return sum(gains.values()) / len(added)
        quantizer = adjustment.quantizer
        gains[quantizer] = remaining[quantizer] - adjusted_effects[adjustment]
        cost = _ADJUSTMENT_COST + _MULTIPLICATION_COST * adjustment.inserted_count
        return sum(gains.values()) / (len(added) + cost)

    plans = [plan := Plan(effect=sum(remaining.values()))]
    while remaining:
        candidates = heapq.nlargest(_CANDIDATE_COUNT, remaining, key=remaining.__getitem__)
        changes: list[_Change] = [(backend.get_required_operations(q), None) for q in candidates]
        changes += [
            (adjustment.float_operations, adjustment)
            for adjustment, effect in adjusted_effects.items()
            if effect < _MAX_EFFECT_RATIO * remaining.get(adjustment.quantizer, 0)
        ]
        operations, adjustment = max(changes, key=rate_change)
        operations, adjustments = operations | plan.float_operations, dict(plan.adjustments)
        if adjustment:
            adjustments[adjustment.quantizer] = adjustment
            remaining[adjustment.quantizer] = adjusted_effects[adjustment]
        remaining = {q: effect for q, effect in remaining.items() if q.operations - operations}
        adjustments = {q: each for q, each in adjustments.items() if q in remaining}
        plans.append(plan := Plan(operations, adjustments, sum(remaining.values())))
    return plans
