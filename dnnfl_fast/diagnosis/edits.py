"""The edits that a trial can apply to some units of a layer, or to whole layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.evidence import LayerEvidence
from dnnfl_fast.diagnosis.transformations import Transformation, create_inverse_edit
from dnnfl_fast.graph.units import UnitGroup
from dnnfl_fast.runtime import Edit, ParameterEdit
from dnnfl_fast.runtime.interventions import State

type Rows = Mapping[str, Tensor]
"""Some units' rows of a layer's tensors, by role."""
type Action = Callable[[UnitGroup, LayerEvidence, list[int], Rows], Rows]
"""(layer, its evidence, units, their rows) -> the rows that change; none if it does not apply."""


def _zero_units(layer: UnitGroup, evidence: LayerEvidence, units: list[int], rows: Rows) -> Rows:
    roles = ("scale", "shift") if "scale" in rows else ("weight", "bias", "mean")
    return {role: torch.zeros_like(rows[role]) for role in roles if role in rows}


def _negate_units(layer: UnitGroup, evidence: LayerEvidence, units: list[int], rows: Rows) -> Rows:
    roles = ("weight", "bias", "mean", "shift") if evidence.is_layer else ()
    return {role: -rows[role] for role in roles if role in rows}


def _swap_units(layer: UnitGroup, evidence: LayerEvidence, units: list[int], rows: Rows) -> Rows:
    return {role: values.flip(0) for role, values in rows.items()}


def _rescale_weights(
    layer: UnitGroup, evidence: LayerEvidence, units: list[int], rows: Rows
) -> Rows:
    norms, weight = evidence.weights.norms, rows[layer.main_role]
    factors = (norms.median() / norms[units]).nan_to_num(1, 1, 1)
    if evidence.drift or factors.log2().abs().median() < 1:
        return {}
    factors = factors.to(weight.device).view(-1, *[1] * (weight.ndim - 1))
    return {layer.main_role: weight * factors}


def _clip_weights(layer: UnitGroup, evidence: LayerEvidence, units: list[int], rows: Rows) -> Rows:
    maxima = evidence.weights.maxima
    if maxima[units].max() < 2 * (limit := float(maxima.median())):
        return {}
    return {layer.main_role: rows[layer.main_role].clamp(-limit, limit)}


def _reestimate_statistics(
    layer: UnitGroup, evidence: LayerEvidence, units: list[int], rows: Rows
) -> Rows:
    drift = evidence.drift
    return {"mean": drift.mean[units], "variance": drift.variance[units]} if drift else {}


def _reset_affine(layer: UnitGroup, evidence: LayerEvidence, units: list[int], rows: Rows) -> Rows:
    roles = (role for role in ("scale", "shift") if role in rows)
    return {role: layer.get_rows(role).median(0).values.expand_as(rows[role]) for role in roles}


def _zero_offsets(layer: UnitGroup, evidence: LayerEvidence, units: list[int], rows: Rows) -> Rows:
    role = "shift" if "shift" in rows else "bias"
    return {role: torch.zeros_like(rows[role])} if role in rows else {}


ZERO, SWAP, REESTIMATE = "zeroing it", "swapping the two", "re-estimating its statistics"
RESCALE = "rescaling its weights to the layer's median norm"
UNIT_ACTIONS: dict[str, Action] = {
    ZERO: _zero_units,
    "negating it": _negate_units,
    RESCALE: _rescale_weights,
    "clipping its weights": _clip_weights,
    REESTIMATE: _reestimate_statistics,
    "giving it the layer's median scale and shift": _reset_affine,
}
LAYER_ACTIONS: dict[str, Action] = {
    ZERO: _zero_units,
    REESTIMATE: _reestimate_statistics,
    "zeroing its offsets": _zero_offsets,
}
_ACTIONS = UNIT_ACTIONS | LAYER_ACTIONS | {SWAP: _swap_units}


def create_edit(
    action: str, layer: UnitGroup, evidence: LayerEvidence, units: Sequence[int]
) -> Edit | None:
    """Return `action` on `units` of `layer`, or None if it would change nothing."""
    rows = {role: layer.get_rows(role)[list(units)] for role in layer.tensors}
    new_rows = _ACTIONS[action](layer, evidence, list(units), rows)
    if all(torch.equal(new.to(rows[role]), rows[role]) for role, new in new_rows.items()):
        return None
    return Edit.of(layer, units, **new_rows)


@dataclass(frozen=True, eq=False)
class InverseEdit(ParameterEdit):
    """Undoes a transformation in each of several layers. Its tensors exist only while in use."""

    steps: Sequence[tuple[Transformation, UnitGroup]]

    def get_targets(self, state: State) -> list[Tensor]:
        keys = (group.keys.get(role) for step, group in self.steps for role in step.roles)
        return [state[key] for key in keys if key]

    def compute_tensors(self, state: State) -> dict[Tensor, Tensor]:
        edited: dict[Tensor, Tensor] = {}
        for step, group in self.steps:
            current = replace(group, tensors={role: state[key] for role, key in group.keys.items()})
            edited |= create_inverse_edit(step, current).compute_tensors(state)
        return edited
