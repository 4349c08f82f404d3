"""Signed sums of each channel's outputs, in failing and in passing runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.errors import require_count
from dnnfl_fast.graph.calling import get_main_output
from dnnfl_fast.spectra.accumulator import Accumulator, Provenance
from dnnfl_fast.spectra.observation import Layout, MomentObservation, Observation, encode_outcomes


@dataclass(frozen=True, eq=False)
class Totals:
    """One layer's sums. Each has a row for the passing runs, then one for the failing runs."""

    sums: Tensor
    """Of each channel's outputs, over runs and positions: float64, 2 × channels."""
    squares: Tensor
    terms: Tensor
    """How many outputs each of a row's sums has: runs times positions."""
    contributions: Tensor
    """Deep-SBFL's backward contributions; zeros unless they were asked for."""


class Sums(Accumulator):
    """Each channel's Σx and Σx² by outcome, and the runs predicted as each of `class_count`.

    The other two arguments only prevent incompatible sums from merging. `naming` says whether
    layers are named by their "site", or by the module that owns the weights: as a "unit", or as the
    input of its "norm". `treatment` says how negative terms of the backward contributions were
    handled.
    """

    kind = "sums"

    def __init__(
        self, class_count: int = 0, naming: str = "site", treatment: str | None = None
    ) -> None:
        super().__init__()
        require_count("class_count", class_count, least=0)
        self.class_count = int(class_count)
        self.naming = naming
        self.treatment = treatment

    @property
    def options(self) -> dict[str, Any]:
        return {"class_count": self.class_count, "naming": self.naming, "treatment": self.treatment}

    @property
    def predicted(self) -> Tensor:
        """The passing, then the failing runs predicted as each class: int64, 2 × classes."""
        self._flush_updates()
        return self._state.get("predicted", torch.zeros(2, self.class_count).long()).clone()

    def __getitem__(self, layer: str) -> Totals:
        """A copy of the layer's sums."""
        index = self._get_layer_index(layer)
        self._flush_updates()
        columns = slice(*self.layout.starts[index : index + 2])
        return Totals(
            terms=self._state["positions"][:, index].clone(),
            **{kind: self._state[kind][:, columns].clone() for kind in self._sums},
        )

    def __repr__(self) -> str:
        return f"Sums(layers={len(self.layers)}, passed={self.passed}, failed={self.failed})"

    def keep_contributions(self, contributions: Mapping[str, Tensor]) -> None:
        """They are linear in `predicted`, so once they are kept they merge without the model."""
        for name, kept in self.layout.split(self._state["contributions"]).items():
            kept.copy_(contributions[name])

    @torch.inference_mode(False)
    def open(self, layout: Layout, device: torch.device, provenance: Provenance | None) -> None:
        super().open(layout, device, provenance)
        if self.class_count and self.layout.names and "predicted" not in self._state:
            self._state["predicted"] = self._state["runs"].new_zeros(2, self.class_count)

    def observe(
        self, layout: Layout, rows: int, device: torch.device, axes: Mapping[str, int]
    ) -> Observation:
        return MomentObservation(layout, rows, device, axes)

    def _allocate_sums(self, neurons: int, device: torch.device) -> dict[str, Tensor]:
        return {
            kind: torch.zeros(2, neurons, dtype=torch.float64, device=device)
            for kind in ("sums", "squares", "contributions")
        }

    def _add_observation(self, observation: MomentObservation, outcomes: Tensor) -> None:
        sums, squares = sum_by_outcome(observation, outcomes)
        self._state["sums"] += sums
        self._state["squares"] += squares
        if self.class_count:
            predicted = get_main_output(observation.outputs).argmax(1)
            self._state["predicted"].index_add_(1, predicted, encode_outcomes(outcomes).long())


def sum_by_outcome(observation: Observation, outcomes: Tensor) -> tuple[Tensor, ...]:
    """Each of its kinds of sum, over the passing and over the failing runs: 2 × neurons."""
    # An excluded run's NaN would survive its weight of zero.
    terms = observation.data.flatten(1).nan_to_num_(0.0, 0.0, 0.0)
    return tuple((encode_outcomes(outcomes).double() @ terms).split(observation.data.shape[-1], 1))
