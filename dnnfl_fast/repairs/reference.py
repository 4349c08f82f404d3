"""Repair from a comparison with a reference, which gives the right weights without any search."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn

from dnnfl_fast.diagnosis.differences import ReferenceComparison, format_names
from dnnfl_fast.graph.units import get_model_state
from dnnfl_fast.repairs.remedies import EDIT, Remedy
from dnnfl_fast.runtime import TensorEdit


@dataclass(frozen=True)
class Restoration:
    """What a checkpoint can undo, and what it cannot."""

    edit: TensorEdit
    """It has no values if no fault lies in the weights."""
    remainder: str
    """A sentence, after a space, for each fault that needs a change to the code."""

    def create_remedy(self, model: nn.Module) -> Remedy:
        """The edit for the borrowed `model`. It has no rivals, so no validation results."""
        weights = self.edit.compute_tensors(get_model_state(model))
        return Remedy((EDIT,), weights, torch.zeros(0), torch.zeros(0))


def plan_restoration(
    comparison: ReferenceComparison | None, layers: Collection[str] | None = None
) -> Restoration | None:
    """Collect the reference's values for the confirmed differences.

    Args:
        comparison: From the diagnosis, if it made one.
        layers: The names of the unit groups that may change; None for all.

    Returns:
        None if nothing is confirmed, or if a layer's right weights are unknown, as for a layer and
        its normalization against a folded reference. A search may still find those.
    """
    causes = comparison.causes if comparison else []
    if not causes or any(c[0].kind == "code" and not c[0].is_specific for c in causes):
        return None
    edited = [
        each
        for cause in causes
        for each in cause
        if each.expected_state and (layers is None or each.name in layers)
    ]
    remainder = "".join(
        f" No checkpoint can repair {format_names(cause)}: {cause[0].description}."
        for cause in causes
        if cause[0].kind != "weights"
    )
    values = {key: tensor for each in edited for key, tensor in each.expected_state.items()}
    return Restoration(TensorEdit(values), remainder)
