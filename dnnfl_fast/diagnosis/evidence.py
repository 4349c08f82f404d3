"""Running the detectors, whose measurements nominate components before any edit is tried."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dnnfl_fast.diagnosis import collecting
from dnnfl_fast.diagnosis.cases import Cases, count_macs, create_sample_harness
from dnnfl_fast.diagnosis.consumers import compute_running_std, find_bypassed_nodes
from dnnfl_fast.diagnosis.drift import (
    DownstreamShift,
    Drift,
    compute_downstream_shifts,
    compute_drifts,
)
from dnnfl_fast.diagnosis.sensitivity import Sensitivity, measure_sensitivities
from dnnfl_fast.diagnosis.units import is_weighted_layer
from dnnfl_fast.diagnosis.weights import WeightSummary, summarize_weights
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.harness import Harness
from dnnfl_fast.runtime import BatchPlanner

# The backward pass gets this many inputs, or as many as these MACs allow. Drift gets twice as many.
_MIN_INPUT_COUNT, _MAC_BUDGET = 48, 1e10


@dataclass(frozen=True, eq=False)
class LayerEvidence:
    """What the detectors measured of one unit group. A detector that does not apply gives None."""

    is_layer: bool
    """Whether it multiplies its input by a matrix or a kernel."""
    is_bypassed: bool
    """Whether some of the data flows around it, as through a residual connection."""
    weights: WeightSummary
    gains: Tensor
    """The factor by which its batch normalization multiplies each unit, or ones."""
    sensitivity: Sensitivity | None
    drift: Drift | None
    downstream_shift: DownstreamShift | None

    def list_swap_partners(self, unit: int) -> list[int]:
        """List the units that the detectors would most likely find swapped with `unit`."""
        detectors = self.downstream_shift, self.sensitivity and self.sensitivity.alignment
        return [int(each.swap_partners[unit]) for each in detectors if each]


type Evidence = Mapping[str, LayerEvidence]
"""By group, with the layers first and in execution order."""


def collect_evidence(harness: Harness, groups: Mapping[str, UnitGroup], cases: Cases) -> Evidence:
    """Run every detector that applies. Only drift, which reads no target, sees held-out inputs."""
    graph = harness.trace.graph
    layers = {name: group for name, group in groups.items() if is_weighted_layer(group)}
    count = max(_MIN_INPUT_COUNT, int(_MAC_BUDGET / count_macs(harness.trace)))
    sensitivities = measure_sensitivities(harness, layers, cases.split_halves()[0][:count])
    inputs = cases.inputs[: 2 * count]
    planner = BatchPlanner.for_batch_statistics(harness.trace, len(inputs))
    sample_harness = create_sample_harness(harness, inputs, planner.batch_size)
    drifts = compute_drifts(graph, groups, collecting.sum_moments(sample_harness, groups))
    means = {name: each.mean for name, each in sensitivities.items()}
    shifts = dict(compute_downstream_shifts(graph, layers, drifts, means))
    bypassed = find_bypassed_nodes(graph.prune())

    def compute_gains(group: UnitGroup) -> Tensor:
        if not (group.norm and group.name in layers):
            return torch.ones(group.channels, device="cpu")
        return (group.tensors.get("scale", 1) / compute_running_std(graph, group)).abs().cpu()

    return {
        name: LayerEvidence(
            name in layers,
            not bypassed.isdisjoint(group.outputs),
            summarize_weights(group),
            compute_gains(group),
            sensitivities.get(name),
            drifts.get(name),
            shifts.get(name),
        )
        for name, group in groups.items()
    }
