"""The conclusions of a diagnosis: ranked suspects with their evidence, and a verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TYPE_CHECKING, Self

import torch

from dnnfl_fast.diagnosis.differences import ReferenceComparison
from dnnfl_fast.runtime import ParameterEdit
from dnnfl_fast.spectra import Suspect
from dnnfl_fast.spectra.ranking import select_top_scores

if TYPE_CHECKING:
    from dnnfl_fast.diagnosis.competition import TrialResult

type UnitId = tuple[str, tuple[int, ...]]
"""A layer's name and (channel,), or () for the whole layer."""


@dataclass(frozen=True)
class HeldOutTrial:
    """The effect of one intervention on held-out inputs, which had no part in choosing it."""

    action: str
    """Such as "negating it"."""
    inputs: int
    fixed: int
    broken: int
    control_fixed: float
    """The mean for the same action on randomly chosen components."""
    control_broken: float
    control_count: int = 1
    """0 if the action does not help, or applies to the whole model or to the data."""

    @classmethod
    def from_counts(
        cls,
        action: str,
        input_count: int,
        counts: tuple[int, int],
        control_counts: Sequence[tuple[int, int]],
    ) -> Self:
        """Create it from the `count_fixed_and_broken` of the intervention and of each control."""
        fixed, broken = map(fmean, zip(*control_counts or [(0, 0)], strict=True))
        return cls(action, input_count, *counts, fixed, broken, len(control_counts))

    def __str__(self) -> str:
        controls = f" (random controls: {self.control_fixed:.3g} and {self.control_broken:.3g})"
        return (
            f"{self.action} fixed {self.fixed:,} and broke {self.broken:,} of {self.inputs:,} "
            f"held-out inputs{controls if self.control_count else ''}"
        )


@dataclass(frozen=True)
class DiagnosedSuspect(Suspect):
    """A suspect with its evidence."""

    evidence: str
    confirmed: bool
    """Whether an intervention, or a value that is certainly wrong, confirms it."""
    trial: HeldOutTrial | None = None
    edit: ParameterEdit | None = field(default=None, repr=False, compare=False)
    """The trial's change to the weights, if it is one and it helped."""


@dataclass(frozen=True)
class Finding:
    """The result of one step of a diagnosis."""

    verdict: str
    summary: str
    suspects: list[DiagnosedSuspect]
    comparison: ReferenceComparison | None = None
    """The details of a comparison with a reference, if that is the step."""
    winner: "TrialResult | None" = None
    """The confirmed candidate behind the verdict, if there is one."""
    is_from_slice: bool = False
    """Whether the suspects are the gates of the first slice."""


def create_suspect(
    layer: str, index: tuple[int, ...], score: float, evidence: str, confirmed: bool = True
) -> DiagnosedSuspect:
    """Create a suspect whose ranks are 0 until `rank_suspects` sets them."""
    return DiagnosedSuspect(layer, index, score, 0, 0, 0, evidence, confirmed)


def rank_suspects(suspects: Iterable[DiagnosedSuspect]) -> list[DiagnosedSuspect]:
    """Sort `suspects`, confirmed ones first and then by score. Ties share their mean rank."""
    by_layer: dict[str, list[DiagnosedSuspect]] = {}
    for suspect in suspects:
        by_layer.setdefault(suspect.layer, []).append(suspect)
    keys = sorted({(s.confirmed, s.score) for group in by_layer.values() for s in group})
    key_ranks = {key: rank for rank, key in enumerate(keys)}
    scores = {
        layer: torch.tensor([key_ranks[s.confirmed, s.score] for s in group], device="cpu")
        for layer, group in by_layer.items()
    }
    count = sum(map(len, by_layer.values()))
    return [
        replace(by_layer[s.layer][s.index[0]], rank=s.rank, layer_rank=s.layer_rank, ties=s.ties)
        for s in (select_top_scores(scores, count) if count else ())
    ]


def format_location(layer: str, index: tuple[int, ...]) -> str:
    """Return text such as "channel 3 of conv2", or "channel 3 of layer 2" in a Sequential."""
    layer = f"layer {layer}" if layer.isdecimal() else layer
    if len(index) > 1:
        return f"element {index} of {layer}"
    return f"channel {index[0]} of {layer}" if index else layer
