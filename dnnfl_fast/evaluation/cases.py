"""Benchmark cases: faults with known locations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from dnnfl_fast.diagnosis import Localization
from dnnfl_fast.evaluation.metrics import Location, Ranking, fault_rank, is_at_location
from dnnfl_fast.mutation import Mutant

CORRECT, WRONG, UNCONFIRMED = "correct", "wrong", "none"


@dataclass(frozen=True)
class Case:
    """A fault to inject, with its ground-truth location."""

    name: str
    build: Callable[[nn.Module], nn.Module]
    """Returns a faulty copy of the original model, which it must not modify."""
    locations: Sequence[Location]
    operator: str = "other"
    """The kind of fault, by which results are grouped."""
    verdict: str = "localized"
    """`inputs` or `labels` if that verdict is correct too, besides `localized` at `locations`."""
    preprocess: Callable[[Tensor], Tensor] | None = None
    """For a fault in the preprocessing: maps the inputs to those that the model receives."""

    def compute_rank(self, ranking: Ranking) -> float:
        """Return the fault's rank, or 1 for a correct `inputs` or `labels` verdict."""
        if isinstance(ranking, Localization) and ranking.verdict == self.verdict != "localized":
            return 1
        return fault_rank(ranking, self.locations)

    def grade_verdict(self, result: Localization) -> str:
        """Return whether `result` confirms this fault (`correct`), another (`wrong`) or `none`.

        `localized` is graded by its first suspect. A whole layer that contains the faulty channel
        is imprecise but not wrong, and counts as `none`. No layer is right for `preprocess`.
        """
        if result.verdict in ("inputs", "labels"):
            return CORRECT if result.verdict == self.verdict else WRONG
        if result.verdict != "localized":
            return UNCONFIRMED
        for suspect in () if self.preprocess else result.suspects[:1]:
            if is_at_location(suspect, self.locations):
                return CORRECT
            if not suspect.index and any(suspect.layer == layer for layer, _ in self.locations):
                return UNCONFIRMED
        return WRONG

    @classmethod
    def from_mutant(cls, mutant: Mutant, output_layer: str | None = None) -> "Case":
        """Convert `mutant`. Two switched units of `output_layer` are another class order."""
        name = " ".join([mutant.operator, mutant.layer, *map(str, mutant.units)])
        verdict = (
            "labels" if (mutant.operator, mutant.layer) == ("NS", output_layer) else "localized"
        )
        return cls(name, mutant.apply, mutant.locations, mutant.operator, verdict)
