"""Surprise coverage (Kim, Feldt and Yoo, 2019), from the traces of the shared forward pass."""

from dataclasses import dataclass, fields

from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.adequacy import surprise
from dnnfl_fast.adequacy.activations import BatchActivations
from dnnfl_fast.adequacy.criteria.criterion import (
    BoundCriterion,
    Criterion,
    CriterionContext,
    ItemSpace,
    round_up_bound,
)
from dnnfl_fast.adequacy.profile import TRACES
from dnnfl_fast.errors import InputError, require_count


@dataclass(frozen=True)
class _SurpriseCriterion(Criterion):
    """The items are equal buckets of (lower, upper]. A surprise outside that hits none."""

    reads = "traces"
    profile_part = TRACES
    upper: float | None = None
    buckets: int = 1000
    lower: float | None = None

    def __post_init__(self) -> None:
        require_count(f"{self.key}: buckets", self.buckets)
        self._require_item_count(self.buckets)
        for field in fields(self):
            if getattr(self, field.name) != field.default:
                self._require_number(field.name)
        if self.lower is not None and self.upper is not None and self.upper <= self.lower:
            raise InputError(f"{self.key}: upper must be above {self.lower:g}, got {self.upper:g}")

    def _create_bound(
        self, scorer: surprise.LSA | surprise.DSA, scale: surprise.Scale, note: str | None = None
    ) -> BoundCriterion:
        def compute_marks(batch: BatchActivations) -> kernels.Marks:
            batch.scores[self.name] = scores = scorer.score(batch.traces, batch.predictions)
            return kernels.Marks(scale.compute_buckets(scores)[:, None].int(), scale.items)

        def describe_scores(scores: Tensor) -> str:
            return (
                f"scores range from {scores.min():.4g} to {scores.max():.4g}, with "
                f"{int((scale.compute_buckets(scores) < 0).sum()):,} of {len(scores):,} outside "
                f"({scale.lower:g}, {scale.upper:g}]"
            )

        return BoundCriterion(
            ItemSpace(scale.items, scale.items), compute_marks, note, describe_scores
        )


@dataclass(frozen=True)
class LSC(_SurpriseCriterion):
    """LSA has no scale of its own, so a bound that is not given is fitted to the training data."""

    key, title = "lsc", "likelihood-based surprise coverage"

    def bind(self, context: CriterionContext) -> BoundCriterion:
        scorer = surprise.LSA(*context.profile.get_traces(context.device))
        lower, upper, notes = self.lower, self.upper, [scorer.note]
        if lower is None or upper is None:
            low, high = scorer.usual_range()
            lower = -round_up_bound(-low, high - low) if lower is None else lower
            upper = round_up_bound(high, high - low) if upper is None else upper
            notes.append(f"with the training data, the bounds are lower={lower:g},upper={upper:g}")
        scale = surprise.Scale(lower, upper, int(self.buckets))
        return self._create_bound(scorer, scale, "; ".join(filter(None, notes)))


@dataclass(frozen=True)
class DSC(_SurpriseCriterion):
    key, title = "dsc", "distance-based surprise coverage"
    upper: float = 2.0
    lower: float = 0.0

    def bind(self, context: CriterionContext) -> BoundCriterion:
        scale = surprise.Scale(self.lower, self.upper, int(self.buckets))
        return self._create_bound(surprise.DSA(*context.profile.get_traces(context.device)), scale)
