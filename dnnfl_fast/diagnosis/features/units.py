"""The features of a unit, which compare it with the other units of its layer."""

import math

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.evidence import Evidence, LayerEvidence

_RANK = 4
"""An outlier is measured against the value of this rank, which one fault does not reach."""


def compute_unit_features(evidence: Evidence) -> dict[str, dict[str, Tensor]]:
    """Return, for each group, the features that apply to it, with one value per unit."""
    # Constant units in many layers indicate pruning, not a fault of any one.
    pruned_count = sum(bool(layer.weights.is_constant.any()) for layer in evidence.values())
    features = {
        name: {
            key: values.double().nan_to_num(0, 0, 0)
            for key, values in _compute_unit_features(layer, pruned_count).items()
        }
        for name, layer in evidence.items()
    }
    # It grows in every unit with the number of inputs, on shifted data, and after any fault.
    key = "score test"
    if columns := {name: each[key] for name, each in features.items() if key in each}:
        values = torch.cat(list(columns.values()))
        level = values.topk(min(_RANK, len(values))).values[-1]
        for name, column in columns.items():
            column -= level * ~evidence[name].weights.is_constant
    return features


def _compute_unit_features(layer: LayerEvidence, pruned_count: int) -> dict[str, Tensor]:
    weights, sensitivity = layer.weights, layer.sensitivity
    ones, log_norms = torch.ones_like(weights.norms), (weights.norms * layer.gains).log()
    excess = torch.maximum(
        _compute_excess(weights.norms.log()), _compute_excess(weights.maxima.log())
    )
    features = {"unit": ones, "layer size": ones * math.log(len(ones))}
    features["outlier"] = compress(excess - 1)
    if not layer.is_layer:
        return features | {"other group": ones}
    # The statistics of a unit that weight decay has almost removed are noise.
    influence = sensitivity.gradient_rms if sensitivity else ones
    live = (2 * influence / influence[influence > 0].median()).clamp(max=1).nan_to_num(0)
    live = live * (log_norms > log_norms.median() - 4)

    def standardize(values: Tensor, min_scale: float = 1e-3) -> Tensor:
        values = values.nan_to_num(0, 0, 0)
        center, scale = _measure_center_and_scale(values, live > 0.3, min_scale)
        return (values - center) / scale * live

    if not weights.is_constant.all():
        features["constant"] = weights.is_constant / max(1, pruned_count) ** 2
    if (atypicalities := weights.atypicalities) is not None:
        atypicalities = atypicalities.where(live > 0.3, atypicalities.median())
        features["atypical"] = compress(_compute_excess(atypicalities) - 0.5)
    if drift := layer.drift:
        shifts, ratios = standardize(drift.mean_shift), drift.log_std_ratio
        features["drift"] = compress(torch.hypot(shifts, standardize(ratios)) - 3)
        features["mean drift"] = compress(shifts.abs() - 2)
        features["drift magnitude"] = compress(_compute_excess(drift.magnitude * live, 0.05) - 0.5)
        # Shifted data also causes drift, but not in just the units whose weights are unusual.
        ratios, norms = (each - each.median() for each in (ratios, weights.norms.log()))
        agreement = ratios.abs().minimum(norms.abs()) * (ratios * norms > 0)
        features["scaled"] = compress(10 * agreement - 1) * live
        if atypicalities is not None:
            unusual = compress(standardize(atypicalities, 0.03) - 1)
            features["atypical drift"] = features["drift"].minimum(unusual)
    else:
        norm_scores = standardize(log_norms)
        features["large norm"], features["small norm"] = map(compress, (norm_scores, -norm_scores))
    if shift := layer.downstream_shift:
        t_statistics, negations = shift.t_statistics, shift.negation_t_statistics
        features["shift"] = compress(_compute_excess(t_statistics, 2) - 0.5)
        features["absolute shift"] = compress(t_statistics / 4 - 1) * shift.signal_fraction
        features["negation"] = compress(negations / 2 - 1) * (negations > 0.9 * t_statistics)
        features["swap"] = compress(_compute_excess(shift.swap_t_statistics, 2))
    if not sensitivity:
        return features
    contributions = sensitivity.compute_contributions()
    # The few units of a small layer can agree more closely than z-scores are expected to.
    min_scale = max(1.0, float(contributions.median().abs()) / 4)
    features["contribution"] = -standardize(contributions, min_scale).clamp(-8, 8)
    features["high mean"] = compress(standardize(sensitivity.mean / sensitivity.std, 0.1))
    if not drift:
        features["score test"] = sensitivity.compute_score_statistics().sqrt().clamp(max=8)
        features["gain"] = standardize(sensitivity.compute_gain_z_scores(), 1).clamp(-8, 8)
    if alignment := sensitivity.alignment:
        center, scale = _measure_center_and_scale(alignment.similarities, live > 0.3, 0.05)
        features["aligned"] = compress(alignment.similarities * center / scale**2)
        # Some layers of a healthy model have little alignment, and then it shows nothing.
        reliability = (center / scale / 3).clamp(0, 1)
        features["misaligned"] = compress(alignment.swap_gains / scale) * live * reliability
    return features


def compress(values: Tensor) -> Tensor:
    """Return log(1 + x) for the positive part of `values`, which is at most 1,000."""
    return values.nan_to_num(0).clamp(0, 1e3).log1p()


def _measure_center_and_scale(
    values: Tensor, is_reliable: Tensor, min_scale: float
) -> tuple[Tensor, Tensor]:
    reliable = values[is_reliable] if is_reliable.sum() > 2 else values
    center = reliable.median()
    return center, (1.48 * (reliable - center).abs().median()).clamp(min=min_scale)


def _compute_excess(values: Tensor, epsilon: float = 0.06) -> Tensor:
    """Return `values` less the fourth largest, over that one's distance from the median.

    Unlike a z-score, it stays small in a layer whose healthy values have a heavy tail.
    """
    if len(values) < 2 * _RANK:
        return torch.zeros_like(values)
    fourth = values.nan_to_num(0).topk(_RANK).values[-1]
    return (values - fourth) / (fourth - values.median() + epsilon)
