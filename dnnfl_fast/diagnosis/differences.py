"""What a comparison with a reference finds, for its verdict, its report and a repair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

_MAX_LISTED_NAMES = 6

type DifferenceKind = Literal["weights", "code", "overflow", "rounding", "quantization", "pruning"]


@dataclass(frozen=True, eq=False)
class Difference:
    """One layer, parameter or operation in which the model differs from the reference."""

    name: str
    kind: DifferenceKind
    description: str
    """What differs, as a clause. It is equal for the same fault in different layers."""
    error: float
    """The relative error of its result on the reference's inputs, else of its weights."""
    cut_ids: frozenset[int] = frozenset()
    """The cuts whose regions restore it."""
    expected_state: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    """By state_dict key, the values that remove it, if the model can hold them."""
    channel_shares: Mapping[int, float] = field(default_factory=dict)
    """Each channel's fraction of the error, if a few channels hold nearly all of it."""
    is_specific: bool = True
    """False if training, pruning or rounding could have caused it."""

    @property
    def location(self) -> str:
        """Such as "channel 3 of conv2", or "layer 2" in a Sequential."""
        name = f"layer {self.name}" if self.name.isdecimal() else self.name
        channels = ", ".join(map(str, self.channel_shares))
        plural = "s" * (len(self.channel_shares) > 1)
        return f"channel{plural} {channels} of {name}" if channels else name


class ErrorPoint(NamedTuple):
    """The relative errors at one value that both models compute."""

    name: str
    own: float
    """Of the operations since the previous points, on the reference's activations."""
    accumulated: float
    """Of the unchanged model."""
    is_confirmed: bool


@dataclass(frozen=True, eq=False)
class ReferenceComparison:
    """The details of a comparison with a reference."""

    causes: Sequence[Sequence[Difference]]
    """The confirmed differences, grouped by description, with the most harmful group first."""
    points: Sequence[ErrorPoint]
    """In execution order. Empty if only the weights could be compared."""


def format_names(cause: Sequence[Difference]) -> str:
    """The names in `cause`, abbreviated if there are many."""
    names = [each.location for each in cause]
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)
