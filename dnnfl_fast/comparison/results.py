"""The result of a vote among implementations."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from dnnfl_fast.data import Skipped
from dnnfl_fast.reported import Reported


@dataclass(frozen=True)
class VoterSummary:
    """One implementation's counts over all inputs."""

    name: str
    dissents: int
    """The inputs with a majority that it is not in, crashes included."""
    crashes: int
    """The inputs on which it raised an error or gave no finite answer."""
    error: str | None
    """The first error that it raised."""
    correct: int | None
    """The inputs on which it passes the test against the labels, if there are any."""


@dataclass(frozen=True)
class Dispute:
    """An input on which the implementations are not unanimous."""

    input: str
    """Its path within the directory, or else its index."""
    position: int
    dissenters: tuple[str, ...]
    """Empty if there is no majority."""
    expected: int | None
    """The majority's class; None without a majority, or if the vote is not on classes."""
    answers: Mapping[str, int | float | None]
    """Each implementation's class; or, against the winning answer, its largest difference (with a
    tolerance) or its loss (for another task). None for a crash."""
    label: int | None
    pixels: Tensor | None = field(default=None, repr=False, compare=False)
    """The image, for the first few disputes."""


@dataclass(frozen=True, eq=False)
class Comparison(Reported):
    reporter = "comparison"

    standings: list[VoterSummary]
    inputs: int
    disputed: int
    """The inputs without unanimity, whether or not all of them are listed."""
    undecided: int
    """Of those, the ones without a majority."""
    disputes: list[Dispute] = field(repr=False)
    agreement: Tensor = field(repr=False)
    """Implementations × implementations: the inputs on which both give the same answer."""
    tolerance: float | None
    class_names: Mapping[int, str] = field(repr=False)
    skipped: list[Skipped]
    notes: dict[str, str]
    task: str | None
    """The name of the task whose predictions were compared; None with a tolerance."""
    votes_on_classes: bool = field(repr=False)

    @property
    def dissenters(self) -> list[str]:
        """Those that depart from a majority on any input, the most frequent first."""
        return [standing.name for standing in self._list_dissenters()]

    @property
    def verdict(self) -> str:
        """dissent, undecided (they differ, but never with a majority) or agree."""
        return "dissent" if self.dissenters else "undecided" if self.undecided else "agree"

    @property
    def summary(self) -> str:
        subject = "the class" if self.votes_on_classes else f"the {self.task} prediction"
        if self.tolerance is not None:
            subject = f"the output, within {self.tolerance:g},"
        if not self.disputed:
            return f"All {len(self.standings)} agree on {subject} of {self.inputs:,} inputs."
        parts = [f"They differ on {subject} of {self.disputed:,} of {self.inputs:,} inputs."]
        if counts := [f"{each.name} on {each.dissents:,}" for each in self._list_dissenters()]:
            parts.append(f"Against the majority: {', '.join(counts)}.")
        if self.undecided:
            parts.append(f"No majority on {self.undecided:,}.")
        return " ".join(parts)

    def _list_dissenters(self) -> list[VoterSummary]:
        return sorted((s for s in self.standings if s.dissents), key=lambda s: -s.dissents)
