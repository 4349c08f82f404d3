"""A slice, the effect of gating its neurons, and its pictures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from dnnfl_fast.diagnosis.findings import DiagnosedSuspect
from dnnfl_fast.runtime import ParameterEdit

MAJORITY = 0.8
"""The share of a slice's members from which a class or a group describes them."""
# Set on the development subjects of benchmarks/slices, and on shifted inputs of healthy models.
_MIN_SCORE_LEAD, _MIN_AMPLIFICATION = 1.0, 2.0


class ClassConfusion(NamedTuple):
    expected: str
    predicted: str
    failures: int


@dataclass(frozen=True)
class ClassResponse:
    """How a cluster differs from other inputs, in their standard deviations."""

    class_share: float
    """Of the members, for the class that they are most often predicted as."""
    score_lead: float
    """The rise in that class's mean score, less the largest rise of another class."""
    input_distance: float
    """Between the means and deviations of the input elements; 0 for token indices."""

    @property
    def is_trigger(self) -> bool:
        """Whether the response is specific to one class, and large for the change in the inputs."""
        min_lead = max(_MIN_SCORE_LEAD, _MIN_AMPLIFICATION * self.input_distance)
        return self.class_share >= MAJORITY and self.score_lead >= min_lead


@dataclass(frozen=True)
class GateTrial:
    """The effect of a slice's gates on inputs that had no part in learning them."""

    members: int
    fixed: int
    control_fixed: int
    """By raising the most often expected class's score until as many other inputs break."""
    others: int
    """A uniform sample of the inputs outside the slice."""
    others_fixed: int
    others_broken: int
    class_passes: int
    """Passing inputs of the class that the members are most often predicted as."""
    class_broken: int


@dataclass(frozen=True, eq=False)
class SlicePictures:
    """Images are uint8 (channels, height, width), and maps (height, width)."""

    positions: Sequence[int]
    """Of the examples, in the data."""
    examples: Sequence[Tensor]
    heatmaps: Sequence[Tensor]
    """For each example, where its wrong class comes from, in [0, 1]; empty without gradients."""
    mean: Tensor
    """Of the members."""
    difference: Tensor
    """`mean` less that of other inputs, at full contrast around gray."""
    region: Tensor
    """A bool per pixel: whether that difference is significant."""


@dataclass(frozen=True, eq=False)
class SliceInputs:
    """The indices of a slice's training or held-out inputs, in random order."""

    members: Tensor
    others: Tensor
    """A uniform sample of the inputs outside the slice."""
    class_passes: Tensor
    """Passing inputs of the class that the members are most often predicted as."""
    similar_passes: Tensor
    """The passing inputs that resemble the members: they have the trigger and its class."""


@dataclass(frozen=True, eq=False)
class Slice:
    """Inputs that fail in one way under one oracle."""

    kind: Literal["cluster", "relation", "confusion"]
    """A "cluster" deviates from the passing inputs in the same channels. A "relation" holds a
    metamorphic relation's other failures, and a "confusion" those of one pair of classes."""
    oracle: str
    indices: tuple[int, ...] = field(repr=False)
    """Positions in the data; for a cluster, the most pronounced members first."""
    confusions: Sequence[ClassConfusion] = field(repr=False)
    """The most frequent first."""
    summary: str = ""
    suspects: Sequence[DiagnosedSuspect] = field(default=(), repr=False)
    confirmed: bool = False
    """Whether `response` is a trigger's, and gating `suspects` fixes held-out members beyond what
    a confusion allows."""
    separation: float | None = None
    """Of a cluster from the passing inputs, in their standard deviations."""
    response: ClassResponse | None = None
    """Of a cluster that was read again for a trial."""
    trial: GateTrial | None = None
    edit: ParameterEdit | None = field(default=None, repr=False)
    """The gates, if there was a trial."""
    pictures: SlicePictures | None = field(default=None, repr=False)
    halves: Sequence[SliceInputs] = field(default=(), repr=False)
    """The training inputs and the held-out inputs; empty for a confusion."""
