"""Deciding which differences cause the failures, by injecting and restoring them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dnnfl_fast.diagnosis.differences import Difference
from dnnfl_fast.diagnosis.reference.diffing import ModelDiff
from dnnfl_fast.diagnosis.reference.trials import TrialRunner, compute_share

type Cause = list[Difference]
"""Differences that have one description."""

# The fraction of the loss that restoring must remove. Errors in other quantizers partly saturate.
_MIN_GAIN, _MIN_QUANTIZED_GAIN = 0.5, 0.3
# Each injection is a forward pass over the probes.
_MAX_INJECTED_ROW_COUNT = 160
_MAX_DOUBTFUL_COUNT = 12
_MIN_SHARE = 0.1
_SETTLED_GAIN, _SETTLED_COUNT = 0.95, 4
# Among many small differences, an outlier exceeds the others by these factors.
_ERROR_RATIO, _SHARE_RATIO, _MAX_OUTLIER_COUNT = 10, 4, 3
_FLOAT32_ERROR = 2.5e-5


@dataclass(frozen=True)
class Confirmation:
    """The confirmed causes, with the most harmful first, and every difference's share."""

    causes: list[Cause]
    shares: dict[Difference, float | None]
    """The fraction of the loss that it, or its cause, gives the reference; None if not measured."""
    gain: float
    """The fraction of the loss that restoring the selected differences removes."""
    min_gain: float


def confirm_differences(
    runner: TrialRunner, diff: ModelDiff, tolerance: float | None, is_strict: bool
) -> Confirmation:
    """Select the differences that matter, and confirm them if restoring them removes the error.

    Args:
        runner: For the probes on which `diff` was found.
        diff: The differences between the models.
        tolerance: The distance between the outputs at which a test fails, if there is one.
        is_strict: Whether no test failed, so that a dominant share alone confirms nothing.
    """
    alignment, min_effect = diff.alignment, max(diff.rounding_tolerance, tolerance or 0)
    differences = _drop_consequences(runner, diff)
    # Training, pruning and quantization change most layers a little, which is no fault.
    unspecific = [each for each in differences if not each.is_specific]
    changed_count = sum(
        any(tensor.ndim > 1 for tensor in each.expected_state.values())
        if each.kind == "weights"
        else each.kind != "rounding"
        for each in unspecific
    )
    is_diffuse = changed_count > max(2, diff.layer_count / 2)
    background = [
        each for each in unspecific if is_diffuse or each.kind in ("quantization", "rounding")
    ]
    by_description = defaultdict[str, Cause](list)
    for each in differences:
        if each not in background:
            by_description[each.description if each.kind != "overflow" else each.kind].append(each)

    budget = max(16, _MAX_INJECTED_ROW_COUNT // len(runner.probes))
    ranked = sorted(by_description.values(), key=lambda cause: -max(each.error for each in cause))
    shares, selected = dict[Difference, float](), list[tuple[float, Cause]]()
    for index, cause in enumerate(ranked):
        # Beyond the budget, the remaining causes are injected together.
        if index <= budget:
            group = [each for c in ranked[index:] for each in c] if index == budget else cause
            distances = runner.measure_effect(group)
        share = compute_share(distances, runner.distances)
        shares |= dict.fromkeys(cause, share)
        if share >= _MIN_SHARE or float(distances.max()) > min_effect:
            selected.append((share, cause))
    for _, cause in selected:
        if len(cause) > 1 and len(differences) <= budget and not cause[0].is_specific:
            for each in cause:
                shares[each] = compute_share(runner.measure_effect([each]), runner.distances)
            cause.sort(key=lambda each: -shares[each])
    # Once named causes explain nearly everything, only the largest other errors are measured.
    named = [each for _, cause in selected for each in cause]
    if named and len(background) > _SETTLED_COUNT and runner.measure_gain(named) >= _SETTLED_GAIN:
        budget = _SETTLED_COUNT
    selected += _select_outliers(runner, background, shares, budget, diff, is_strict)

    causes = [cause for _, cause in sorted(selected, key=lambda item: -min(item[0], 1))]
    restored = [each for cause in causes for each in cause]
    gain = runner.measure_gain(restored) if restored else 0.0
    if gain < 0.9 and alignment and any(each.kind == "weights" for each in restored):
        # An edit also changes the other readers of a tensor that only this model shares.
        runner.uses_edits = False
        region_gain = runner.measure_gain(restored)
        runner.uses_edits, gain = region_gain < gain + _MIN_SHARE, max(gain, region_gain)
    is_quantized = any(each.kind == "quantization" for each in differences)
    min_gain = _MIN_QUANTIZED_GAIN if is_quantized else _MIN_GAIN
    all_shares = {each: shares.get(each) for each in differences}
    return Confirmation(causes if gain >= min_gain else [], all_shares, gain, min_gain)


def _select_outliers(
    runner: TrialRunner,
    background: Sequence[Difference],
    shares: dict[Difference, float],
    budget: int,
    diff: ModelDiff,
    is_strict: bool,
) -> list[tuple[float, Cause]]:
    """Measure the `shares` of `background`, and return the few that stand out."""
    measured, is_eligible = sorted(background, key=lambda each: -each.error)[:budget], {}
    for each in measured:
        distances = runner.measure_effect([each])
        shares[each] = compute_share(distances, runner.distances)
        is_beyond_rounding = min(each.error, float(distances.max())) > diff.rounding_tolerance
        is_eligible[each] = is_beyond_rounding and shares[each] >= _MIN_SHARE
    measured.sort(key=lambda each: -shares[each])
    ordered = [min(shares[each], 1) for each in measured] + [0.0]
    counts = range(1, min(_MAX_OUTLIER_COUNT, max(1, len(measured) // 2), len(measured)) + 1)
    count = next((n for n in counts if ordered[n - 1] > _SHARE_RATIO * ordered[n]), 0)
    return [
        (shares[each], [each])
        for index, each in enumerate(measured)
        if is_eligible[each]
        and ((index < count and not is_strict) or each.error > _ERROR_RATIO * diff.typical_error)
    ]


def _drop_consequences(runner: TrialRunner, diff: ModelDiff) -> list[Difference]:
    """Drop the differences in code that an earlier error may have caused, unless they matter.

    Once shapes or control flow depend on a wrong value, the recorded sizes and branches differ too.
    """
    if (alignment := diff.alignment) is None:
        return diff.differences
    differences = diff.differences
    errors, subject = alignment.accumulated_errors, alignment.subject
    first_id = next((id for id, error in errors.items() if error > _FLOAT32_ERROR), math.inf)
    has_later_read = any(id >= first_id for id in subject.value_read_ids)
    resized_ids = (
        id
        for id, cut in alignment.cuts.items()
        if cut.layout.is_identity
        and id not in alignment.cancelled_ids
        and subject.specs[id].shape != alignment.reference.specs[cut.reference_id].shape
    )
    last_id = first_id if has_later_read else next(resized_ids, math.inf)
    doubtful = defaultdict[str, Cause](list)
    kept = [each for each in differences if each.kind != "code" or min(each.cut_ids) <= last_id]
    descriptions = {each.description for each in kept}
    for each in differences:
        if each not in kept:
            (kept if each.description in descriptions else doubtful[each.description]).append(each)
    loss = 1 - runner.measure_gain(kept) if doubtful else 0.0
    floor = compute_share(runner.distances.clamp(max=diff.rounding_tolerance / 4), runner.distances)
    for cause in list(doubtful.values())[:_MAX_DOUBTFUL_COUNT]:
        if loss > floor and (new_loss := 1 - runner.measure_gain(kept + cause)) < 0.8 * loss:
            kept, loss = kept + cause, new_loss
    return [each for each in differences if each in kept]
