"""The result of `explain`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from torch import Tensor

from dnnfl_fast.data import Skipped
from dnnfl_fast.reported import Reported

PairOutcome = Literal["violated", "agreed", "hidden", "excluded"]
# The normal quantile of a two-sided 95% interval.
_Z = 1.959964


@dataclass(frozen=True, slots=True)
class Pair:
    """An input and its follow-up under one relation."""

    input: str
    """Its path within the directory, or else its index."""
    relation: str
    outcome: PairOutcome
    prediction: int
    follow_up_prediction: int
    iou: float | None
    """Of the two masks, where the predictions agree."""
    blank: bool
    """Whether the predictions agree and both masks are empty, which makes the IoU meaningless."""


@dataclass(frozen=True, eq=False)
class PairExample:
    pair: Pair
    images: tuple[Tensor, Tensor]
    """The original and its follow-up: uint8, (channels, height, width)."""
    masks: tuple[Tensor, Tensor] | None
    """Each in the coordinates of its own image; None for a violation."""


class Proportion(NamedTuple):
    numerator: int
    denominator: int

    @property
    def rate(self) -> float | None:
        return self.numerator / self.denominator if self.denominator else None

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% score interval for the rate."""
        variance = self.numerator * (self.denominator - self.numerator) / max(1, self.denominator)
        centre, half_width = self.numerator + _Z**2 / 2, _Z * math.sqrt(variance + _Z**2 / 4)
        low, high = ((centre + side * half_width) / (self.denominator + _Z**2) for side in (-1, 1))
        return low if self.numerator else 0.0, high if self.numerator < self.denominator else 1.0

    def __str__(self) -> str:
        if self.rate is None:
            return "none"
        low, high = self.interval
        return f"{self.rate:.1%} ({100 * low:.1f}–{100 * high:.1f})"


@dataclass(frozen=True)
class PairCounts:
    """One relation's pairs, by outcome."""

    violated: int = 0
    agreed: int = 0
    """Same class, and an IoU of at least `min_iou`."""
    hidden: int = 0
    """Same class, and an IoU below `min_iou`."""
    excluded: int = 0
    blank: int = 0
    """Those of `agreed` whose masks are both empty."""

    @classmethod
    def from_pairs(cls, pairs: Sequence[Pair]) -> "PairCounts":
        outcomes: Counter[str] = Counter(pair.outcome for pair in pairs)
        return cls(**outcomes, blank=sum(pair.blank for pair in pairs))

    @property
    def violations(self) -> Proportion:
        return Proportion(self.violated, self.violated + self.agreed + self.hidden)

    @property
    def hidden_defects(self) -> Proportion:
        """Among the pairs whose classes agree."""
        return Proportion(self.hidden, self.agreed + self.hidden)


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Reported):
    """The pairs that `explain` tested, with their counts by relation and the verdict."""

    reporter = "explanation"

    pairs: list[Pair]
    """In data order, one pair per input and relation."""
    examples: list[PairExample]
    """By relation: the hidden defects of lowest IoU, the first violations, the best agreement."""
    steps: int
    min_iou: float
    class_names: dict[int, str]
    skipped: list[Skipped]
    notes: dict[str, str]

    @cached_property
    def relations(self) -> dict[str, PairCounts]:
        names = dict.fromkeys(pair.relation for pair in self.pairs)
        return {
            name: PairCounts.from_pairs([p for p in self.pairs if p.relation == name])
            for name in names
        }

    @cached_property
    def total(self) -> PairCounts:
        return PairCounts.from_pairs(self.pairs)

    @property
    def verdict(self) -> str:
        """hidden-defects, else violations, else no-failures; inconclusive if no masks compare."""
        total = self.total
        if total.hidden or total.violated:
            return "hidden-defects" if total.hidden else "violations"
        return "no-failures" if total.agreed > total.blank else "inconclusive"

    @property
    def summary(self) -> str:
        total = self.total
        agreeing_count, tested_count = (
            total.hidden_defects.denominator,
            total.violations.denominator,
        )
        if total.hidden:
            name, worst = max(self.relations.items(), key=lambda r: r[1].hidden_defects.rate or 0)
            text = f"{total.hidden:,} of {agreeing_count:,} pairs that keep their class"
            text += " do so for other reasons"
            if len(self.relations) > 1:
                text += f", most often under {name} ({worst.hidden_defects.rate:.0%})"
            text += f". {total.violated:,} of all {tested_count:,} pairs change their class."
        elif total.violated:
            text = f"{total.violated:,} of {tested_count:,} pairs change their class."
            text += (
                " The others keep it for the same reasons." if agreeing_count > total.blank else ""
            )
        elif agreeing_count > total.blank:
            text = (
                f"Of {tested_count:,} pairs, none changes its class or keeps it for other reasons."
            )
        else:
            text = "No pair has explanations to compare."
        if total.blank:
            text += f" Both masks are empty in {total.blank:,} pairs, which count as agreeing."
        if total.excluded:
            text += f" {total.excluded:,} pairs had NaN or infinity, and are excluded."
        return text

    def __repr__(self) -> str:
        return f"Explanation({self.verdict}: {self.summary})"
