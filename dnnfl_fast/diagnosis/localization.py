"""The result of `localize`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from dnnfl_fast.data import Skipped
from dnnfl_fast.diagnosis.differences import ReferenceComparison
from dnnfl_fast.diagnosis.slices import InputResults, Slice
from dnnfl_fast.reported import Reported
from dnnfl_fast.spectra import Accumulator, OutcomeCounts, Suspect
from dnnfl_fast.spectra.confusions import Confusion


@dataclass(frozen=True, eq=False)
class FailureExample:
    """One failing test. It has a run for its input, and under a relation one for the follow-up."""

    name: str
    confusion: Confusion
    images: Sequence[Tensor]
    """For each run, uint8 (channels, height, width); empty if the inputs are not images."""
    heatmaps: Sequence[Tensor] = ()
    """For each run, a suspect's activation in [0, 1]; empty if that has no height and width."""
    point: tuple[float, float] | None = None
    """The position of a suspect that is one element, as fractions of the height and the width."""
    mean_output: float | None = None
    """Of the suspect."""
    is_fixed: bool = False
    """Whether the suspect's trial edit makes the test pass."""


@dataclass(frozen=True, eq=False)
class ReportDetails:
    """What a localization keeps of its model and data, for its report."""

    run: Mapping[str, str] = field(default_factory=dict)
    """The model, data and options."""
    layers: Sequence[str] = ()
    """The layers that a diagnosis examined, in execution order."""
    suspect_examples: Sequence[tuple[Suspect, Sequence[FailureExample]]] = ()
    """For each top suspect, the examined failures that implicate it most."""
    examined_count: int = 0
    examples: Sequence[FailureExample] = ()
    """Of the most common confusions."""
    task: str | None = None
    """The name of the task, if an oracle used one."""


@dataclass(frozen=True, eq=False)
class Localization(Reported):
    """A verdict, the ranked suspects, and the spectrum of the run."""

    reporter = "localization"

    verdict: str
    """`localized`, `anomalous`, `inputs`, `labels`, `unlocalized`, `no-failures` or `ranked`."""
    summary: str
    """The verdict as a sentence."""
    suspects: Sequence[Suspect] = field(repr=False)
    method: str
    unit: str
    neurons: int
    """The number of units that were ranked."""
    spectrum: Accumulator = field(repr=False)
    notes: dict[str, str] = field(default_factory=dict, repr=False)
    """How the data was read and the model run."""
    details: ReportDetails = field(default_factory=ReportDetails, repr=False)
    comparison: ReferenceComparison | None = field(default=None, repr=False)
    """With a reference: the confirmed causes, and the errors along the network."""
    slices: Sequence[Slice] = field(default=(), repr=False)
    """Failures that belong together, the most suspicious first. Only a diagnosis finds them."""
    is_from_slice: bool = field(default=False, repr=False)
    """Whether the verdict and the suspects are those of the first of `slices`."""
    inputs: InputResults | None = field(default=None, repr=False)
    """The result of every input; None for a ranking of saved spectra."""

    @property
    def passed(self) -> int:
        return self.spectrum.passed

    @property
    def failed(self) -> int:
        return self.spectrum.failed

    @property
    def tests(self) -> dict[str, OutcomeCounts]:
        return self.spectrum.tests

    @property
    def skipped(self) -> list[Skipped]:
        return self.spectrum.skipped
