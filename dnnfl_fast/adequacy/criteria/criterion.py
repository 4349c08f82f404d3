"""A coverage criterion: parameters, which bind to a model as a function from batches to marks."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import ClassVar, Literal

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.adequacy.activations import BatchActivations
from dnnfl_fast.adequacy.profile import Profile
from dnnfl_fast.errors import InputError
from dnnfl_fast.harness import Harness
from dnnfl_fast.spectra import Layout

MAX_ITEMS = kernels.MAX_IDS


@dataclass(frozen=True)
class CriterionContext:
    """What a criterion is bound to."""

    layout: Layout
    device: torch.device
    profile: Profile
    """Empty if no criterion needs one."""
    harness: Harness | None = None


@dataclass(frozen=True)
class ItemSpace:
    """The items of a criterion. Saved coverage files record these fields."""

    count: int
    span: int
    """Every item's ID is below this. The IDs may have gaps."""
    layers: dict[str, list[list[int]]] = field(default_factory=dict)
    """Each layer's ranges of IDs, as [start, stop], if items belong to layers."""
    stride: int = 0
    """As in `kernels.Marks`."""


@dataclass(frozen=True)
class BoundCriterion:
    """A criterion that is bound to a model and a profile."""

    items: ItemSpace
    compute_marks: Callable[[BatchActivations], kernels.Marks]
    """Returns the items that each input hits. The result is valid until the next call."""
    note: str | None = None
    """Any deviation from the published definition, and any fitted bounds."""
    describe_scores: Callable[[Tensor], str] | None = None
    """Compares the `BatchActivations.scores` of all inputs with the criterion's bounds."""


@dataclass(frozen=True)
class Criterion:
    """A subclass's fields are its parameters. The first is the one that `name:VALUE` sets."""

    key: ClassVar[str]
    title: ClassVar[str]
    reads: ClassVar[Literal["neurons", "traces", "inputs"]]

    @property
    def profile_part(self) -> str | None:
        """The part of the training profile that this criterion needs, if any."""
        return None

    @property
    def needs_extremes(self) -> bool:
        return False

    @property
    def name(self) -> str:
        """The key, and each parameter that is not at its default, for `parse_criterion`."""
        changed = [
            f"{f.name}=" * (index > 0) + _format_value(getattr(self, f.name))
            for index, f in enumerate(fields(self))
            if getattr(self, f.name) != f.default
        ]
        return f"{self.key}:{','.join(changed)}" if changed else self.key

    def check_layout(self, layout: Layout) -> None:
        """Raise InputError, before any pass, if `layout` would give too many items."""

    def fit_profile_part(
        self, harness: Harness, criteria: "Sequence[Criterion]"
    ) -> dict[str, Tensor]:
        """Compute `profile_part` for the `criteria` that share it, if it reads inputs."""
        raise NotImplementedError

    def bind(self, context: CriterionContext) -> BoundCriterion:
        """Return the items, and the function that finds which of them a batch hits."""
        raise NotImplementedError

    def _require_number(self, name: str, minimum: float = -math.inf) -> None:
        value = getattr(self, name)
        if not (isinstance(value, numbers.Real) and math.isfinite(value) and value >= minimum):  # type: ignore[operator]
            bound = f" of at least {minimum:g}" if minimum > -math.inf else ""
            raise InputError(f"{self.key}: {name} must be a finite number{bound}, got {value!r}")

    def _require_item_count(self, item_count: int) -> None:
        if item_count > MAX_ITEMS:
            raise InputError(
                f"{self.name} would have {item_count:,} items, and the limit is {MAX_ITEMS:,}: "
                "use fewer sections, buckets or layers, or unit='channel'"
            )


def round_up_bound(bound: float, span: float) -> float:
    """Round `bound` up at the second significant digit of `span`, so that it is reproducible."""
    digits = 1 - math.floor(math.log10(span))
    return round((math.floor(bound * 10.0**digits) + 1) / 10.0**digits, digits)


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return "/".join(map(_format_value, value))
    return str(value).removesuffix(".0")
