"""Telling a learned trigger from inputs that are merely unlike the training data.

A healthy model also fails on dark or noisy inputs, often as one class, and gates can adapt it to
them. But its scores move in proportion to the inputs, and for several classes. Training on a
trigger builds a detector: a small change in the inputs raises one class's score far above the rest.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.slices.reading import compute_class_logits, read_slice_cases
from dnnfl_fast.diagnosis.slices.result import ClassResponse, Slice
from dnnfl_fast.harness import Harness
from dnnfl_fast.trees import get_tensors

_MEMBER_COUNT, _OTHER_COUNT = 48, 128


def measure_response(harness: Harness, cluster: Slice) -> ClassResponse | None:
    """Compare some members' scores and inputs with others'; None if they cannot be read again."""
    indices = torch.cat([half.members for half in cluster.halves])
    inputs = replace(cluster.halves[0], members=indices, class_passes=indices[:0])
    cases = read_slice_cases(harness, cluster.oracle, inputs, _MEMBER_COUNT, _OTHER_COUNT)
    if cases is None:
        return None
    members, others = cases.members, cases.others
    logits, other_logits = (compute_class_logits(each, each.outputs) for each in (members, others))
    other_logits = other_logits[other_logits.isfinite().all(1)]
    predicted = logits.argmax(1)
    usual_class = predicted.mode().values
    variances, means = torch.var_mean(other_logits - other_logits.mean(1, keepdim=True), 0)
    shifts = (logits.mean(0) - means) / variances.mean().sqrt()
    lead = shifts[usual_class] - shifts.index_fill(0, usual_class, -torch.inf).max()
    # Token indices have no distance, so text is judged by its scores alone.
    distances = [
        _compute_distance(first, second)
        for first, second in zip(*map(get_tensors, (members.inputs, others.inputs)), strict=True)
        if first.is_floating_point()
    ]
    return ClassResponse(
        float((predicted == usual_class).float().mean()),
        float(lead.nan_to_num(0, 0, 0)),
        max(distances, default=0.0),
    )


def _compute_distance(inputs: Tensor, others: Tensor) -> float:
    """Return the 2-Wasserstein distance between diagonal Gaussians, over `others`' deviation."""
    (deviation, mean), (other_deviation, other_mean) = (
        torch.std_mean(each.float().nan_to_num(0, 0, 0), 0) for each in (inputs, others)
    )
    differences = torch.hypot(mean - other_mean, deviation - other_deviation)
    return float((differences.norm() / other_deviation.norm()).nan_to_num(0))
