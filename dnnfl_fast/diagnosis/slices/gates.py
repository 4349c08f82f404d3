"""Learning a sparse gate in [0, 1] on each channel that fixes a slice, and testing it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.cases import Cases
from dnnfl_fast.diagnosis.slices.objective import BATCH_SIZE, LossWeights, SliceObjective
from dnnfl_fast.diagnosis.slices.reading import SliceCases, compute_class_logits, get_classes
from dnnfl_fast.diagnosis.slices.result import GateTrial
from dnnfl_fast.diagnosis.units import get_requested_layers
from dnnfl_fast.graph.units import UnitGroup, units_of
from dnnfl_fast.harness import Harness
from dnnfl_fast.runtime import BatchPlanner, TensorEdit
from dnnfl_fast.runtime.gradients import enable_gradients, enable_recurrent_gradients
from dnnfl_fast.significance import count_fixed_and_broken, is_significant
from dnnfl_fast.training import Network
from dnnfl_fast.trees import Tensors, concatenate_rows

STEP_COUNT = 40
_STEP_SIZE, _MOMENTUM, _L1_WEIGHT = 0.4, 0.7, 0.015
_LOSS_WEIGHTS = LossWeights(label=1.5, margin=0.0, distillation=3.0, logits=0.0)
_MAX_GATE, _MAX_GATE_COUNT = 0.85, 100
"""After two thirds of the steps, only the lowest gates below this value stay below 1."""
# A confirmed slice's members pass at least a third as often as other inputs, which lose at most
# 5 points of accuracy, and at least half of the predicted class still passes.
_MIN_FIXED_RATIO, _MAX_ACCURACY_DROP, _MAX_CLASS_BROKEN = 1 / 3, 0.05, 0.5
_MIN_CONTROL_RATIO = 2
"""With many members, gates beat a class bias significantly on an ordinary confusion too."""


@dataclass(frozen=True, eq=False)
class Gates:
    """Factors on the channels' pre-activations, which fold into the weights."""

    groups: Sequence[UnitGroup]
    values: Tensor
    """For the channels of all `groups`, in order."""

    def split_values(self) -> list[tuple[UnitGroup, Tensor]]:
        parts = self.values.split([group.channels for group in self.groups])
        return list(zip(self.groups, parts, strict=True))

    def scale_weights(self, closed_only: bool = False) -> dict[Tensor, Tensor]:
        """Return the model's tensors with their new values; optionally, only those that change."""
        weights = {}
        for group, gates in self.split_values():
            if closed_only and bool((gates == 1).all()):
                continue
            for role in _list_gated_roles(group):
                old = group.tensors[role]
                weights[old] = old * gates.to(old.dtype).view(-1, *[1] * (old.ndim - 1))
        return weights

    def create_edit(self) -> TensorEdit:
        keys = {t: group.keys[role] for group in self.groups for role, t in group.tensors.items()}
        return TensorEdit({keys[old]: new for old, new in self.scale_weights(True).items()})


def list_gated_layers(harness: Harness) -> list[UnitGroup]:
    """List the requested convolutions and dense layers, except the one that scores the classes."""
    layers = units_of(harness.model, harness.trace)
    requested = get_requested_layers(harness, layers)
    return [layer for name, layer in list(layers.items())[:-1] if name in requested]


def learn_gates(harness: Harness, groups: Sequence[UnitGroup], cases: SliceCases) -> Gates:
    """Minimize `SliceObjective` plus an L1 cost on 1 - gate, by projected gradient descent.

    Raises:
        InputError: If the model is not differentiable.
    """
    # The similar passes depend on the trigger, which the gates are meant to disable.
    objective = SliceObjective(
        harness, replace(cases, similar_passes=cases.others[:0]), _LOSS_WEIGHTS
    )
    generator = torch.Generator().manual_seed(0)
    values = torch.ones(sum(group.channels for group in groups), device=harness.device)
    network = create_network(harness, objective.inputs, Gates(groups, values).scale_weights())
    planner = BatchPlanner.for_backward_pass(harness.trace)

    def compute_gradient(rows: Tensor) -> Tensor:
        leaf = values.clone().requires_grad_()
        with enable_gradients("no gates can be learned"), enable_recurrent_gradients(harness.model):
            outputs = network(Gates(groups, leaf).scale_weights(), rows)
            loss = objective.compute_losses(outputs, rows).sum() / BATCH_SIZE
            return torch.autograd.grad(loss, leaf)[0].nan_to_num_(0.0, 0.0, 0.0)

    momentum, is_free = torch.zeros_like(values), values == 1
    for step in range(STEP_COUNT):
        rows = torch.randperm(len(network), generator=generator, device="cpu")[:BATCH_SIZE]
        rows = rows.to(harness.device)
        parts = planner.run_batches(len(rows), lambda *r, b=rows: compute_gradient(b[slice(*r)]))
        momentum.lerp_(sum(parts, torch.full_like(values, -_L1_WEIGHT)), 1 - _MOMENTUM)
        direction = momentum * (is_free & torch.where(momentum > 0, values > 0, values < 1))
        # One scale for all gates. Adam's scale per gate would lower every one that helps a little.
        step_size = _STEP_SIZE * min(1.0, 1.5 * (1 - step / STEP_COUNT))
        values.sub_(step_size * direction / direction.abs().max().clamp(min=1e-12)).clamp_(0, 1)
        if step == 2 * STEP_COUNT // 3:
            is_free = (values < _MAX_GATE) & (values.argsort().argsort() < _MAX_GATE_COUNT)
            values.masked_fill_(~is_free, 1)
    return Gates(groups, values)


def run_gate_trial(
    harness: Harness, gates: Gates, cases: SliceCases, test_count: int
) -> tuple[GateTrial, bool]:
    """Return the effect of `gates` on the held-out `cases`, and whether it confirms the slice.

    Args:
        harness: The open harness.
        gates: From `learn_gates`, on other cases.
        cases: The held-out cases.
        test_count: The number of slices that are tested, for Bonferroni's correction.
    """
    weights = gates.scale_weights(closed_only=True)
    still_failed, others_failed, class_failed = (
        find_failures(harness, p, weights) for p in cases.parts
    )
    others_passed, class_passed = (~part.find_failures() for part in cases.parts[1:])
    others_fixed, others_broken = count_fixed_and_broken(~others_passed, others_failed)
    class_broken = int((class_passed & class_failed).sum())
    control_fixed = _find_fixed_by_bias(cases, others_broken + class_broken)
    trial = GateTrial(
        len(cases.members),
        int((~still_failed).sum()),
        int(control_fixed.sum()),
        len(cases.others),
        others_fixed,
        others_broken,
        int(class_passed.sum()),
        class_broken,
    )
    excess_losses = others_failed.float() - (~others_passed).float() - _MAX_ACCURACY_DROP
    # Members of many classes are no ordinary confusion, so they get the benefit of sampling error.
    is_mixed = 2 * int(get_classes(cases.members).bincount().max()) < trial.members
    keeps_accuracy = not is_significant(excess_losses) if is_mixed else excess_losses.sum() <= 0
    is_confirmed = (
        is_significant((~still_failed).float() - control_fixed.float(), test_count)
        and trial.fixed / trial.members >= _MIN_FIXED_RATIO * float(others_passed.float().mean())
        and trial.fixed >= _MIN_CONTROL_RATIO * trial.control_fixed
        and keeps_accuracy
        and class_broken <= _MAX_CLASS_BROKEN * trial.class_passes
    )
    return trial, bool(is_confirmed)


def create_network(
    harness: Harness, inputs: Tensors, varying: Collection[Tensor], exact: bool = False
) -> Network:
    """Return the network that runs `inputs` with other values for the tensors in `varying`."""
    batch_size, exact = harness.settings.batch_size, exact or harness.settings.exact
    return Network(
        harness.model, harness.trace, inputs, varying, batch_size, exact, as_logits=False
    )


def find_failures(harness: Harness, cases: Cases, weights: Mapping[Tensor, Tensor]) -> Tensor:
    """Return one bool for each of `cases`: whether it fails with `weights`."""
    if not len(cases) or not weights:
        return cases.find_failures()
    return cases.find_failures(
        create_network(harness, cases.inputs, weights).compute_outputs(weights)
    )


def _list_gated_roles(group: UnitGroup) -> list[str]:
    roles = ("scale", "shift") if "scale" in group.tensors else ("weight", "bias")
    return [role for role in roles if role in group.tensors]


def _find_fixed_by_bias(cases: SliceCases, broken_count: int) -> Tensor:
    """Find the members that the largest bias toward one class fixes, within `broken_count`.

    That is all that gates achieve for an ordinary confusion.
    """
    logits = compute_class_logits(cases.members, concatenate_rows([p.outputs for p in cases.parts]))
    classes = torch.cat([*map(get_classes, cases.parts)])
    member_count = len(cases.members)
    favored = int(classes[:member_count].mode().values)
    margins = logits.amax(1) - logits[:, favored]
    at_risk = margins[(logits.argmax(1) == classes) & (classes != favored)].sort().values
    bias = at_risk[broken_count] if broken_count < len(at_risk) else torch.inf
    return ((classes == favored) & (margins < bias))[:member_count]
