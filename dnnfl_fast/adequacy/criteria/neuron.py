"""The criteria of DeepXplore (Pei et al., 2017) and DeepGauge (Ma et al., 2018)."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from dnnfl_fast import kernels
from dnnfl_fast.adequacy.activations import BatchActivations
from dnnfl_fast.adequacy.criteria.criterion import (
    BoundCriterion,
    Criterion,
    CriterionContext,
    ItemSpace,
)
from dnnfl_fast.adequacy.profile import RANGES
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.spectra import Layout

SCALINGS = ("none", "minmax", "sigmoid")
MAX_TOP = 1000
_ROUNDING_TOLERANCE = 1e-5
"""Relative to a neuron's magnitude: the rounding difference between two batch sizes."""


@dataclass(frozen=True)
class NC(Criterion):
    """A neuron is covered when its value is above the threshold.

    `scaling` is applied first: "minmax" maps each input's layer to [0, 1] before channels are
    averaged, as DeepXplore does, and "sigmoid" maps the average to (0, 1), as DeepGini does.
    """

    key, title, reads = "nc", "neuron coverage", "neurons"
    threshold: float = 0.0
    scaling: str = "none"

    def __post_init__(self) -> None:
        self._require_number("threshold")
        if self.scaling not in SCALINGS:
            raise make_unknown_name_error("scaling", self.scaling, SCALINGS)
        if self.scaling != "none" and not 0 <= self.threshold < 1:
            raise InputError(f"nc: with scaling, threshold must be in [0, 1), got {self.threshold}")

    @property
    def needs_extremes(self) -> bool:
        return self.scaling == "minmax"

    def bind(self, context: CriterionContext) -> BoundCriterion:
        bound = self.threshold
        if self.scaling == "sigmoid":
            bound = math.log(bound / (1 - bound)) if bound else -math.inf
        threshold = torch.tensor([bound], dtype=torch.float32, device=context.device)
        bounds = threshold.repeat(context.layout.starts[-1])

        compute_marks = _create_mark_function(
            kernels.mark_exceeding, bounds, scaled=self.needs_extremes
        )
        return BoundCriterion(_create_plane_items(context.layout, 1), compute_marks)


@dataclass(frozen=True)
class KMNC(Criterion):
    """Each neuron's training range is divided into equal sections, which are the items."""

    key, title, reads = "kmnc", "k-multisection neuron coverage", "neurons"
    profile_part = RANGES
    sections: int = 1000

    def __post_init__(self) -> None:
        _require_at_most("kmnc: sections", self.sections, kernels.MAX_SECTIONS)

    def check_layout(self, layout: Layout) -> None:
        self._require_item_count(self.sections * layout.starts[-1])

    def bind(self, context: CriterionContext) -> BoundCriterion:
        self.check_layout(context.layout)
        count = int(self.sections)
        low, high = context.profile.compute_bounds(context.device)
        compute_marks = _create_mark_function(kernels.mark_sections, low, high, count)
        return BoundCriterion(_create_neuron_items(context.layout, count), compute_marks)


@dataclass(frozen=True)
class NBC(Criterion):
    """Two items per neuron: over `margin` standard deviations above or below its training range."""

    key, title, reads = "nbc", "neuron boundary coverage", "neurons"
    profile_part = RANGES
    corner_count: ClassVar[int] = 2
    margin: float = 0.0

    def __post_init__(self) -> None:
        self._require_number("margin", minimum=0)

    def bind(self, context: CriterionContext) -> BoundCriterion:
        low, high = context.profile.compute_bounds(context.device, self.margin)
        if context.harness:
            tolerance = _ROUNDING_TOLERANCE * low.abs().maximum(high.abs())
            low, high = low - tolerance, high + tolerance
        compute_marks = _create_mark_function(
            kernels.mark_exceeding, *(high, low)[: self.corner_count]
        )
        return BoundCriterion(_create_plane_items(context.layout, self.corner_count), compute_marks)


@dataclass(frozen=True)
class SNAC(NBC):
    """NBC's upper corners alone."""

    key, title, corner_count = "snac", "strong neuron activation coverage", 1


@dataclass(frozen=True)
class TKNC(Criterion):
    """A neuron is covered when it is among its layer's k largest. Ties go to the lowest index."""

    key, title, reads = "tknc", "top-k neuron coverage", "neurons"
    k: int = 1

    def __post_init__(self) -> None:
        _require_at_most("tknc: k", self.k, MAX_TOP)

    def bind(self, context: CriterionContext) -> BoundCriterion:
        layout = context.layout
        count = min(int(self.k), max(layout.sizes))
        return BoundCriterion(
            replace(_create_neuron_items(layout, 1), stride=0),
            lambda batch: kernels.mark_top_neurons(batch.neurons.values, count),
        )


def _create_mark_function(
    kernel: Callable[..., kernels.Marks], *arguments: object, scaled: bool = False
) -> Callable[[BatchActivations], kernels.Marks]:
    """Wrap `kernel` so that each call reuses the buffer of the previous call."""
    previous = None

    def compute_marks(batch: BatchActivations) -> kernels.Marks:
        nonlocal previous
        values = batch.neurons.scale_min_max() if scaled else batch.neurons.values
        previous = kernel(values, *arguments, spare=previous)
        return previous

    return compute_marks


def _require_at_most(name: str, value: int, maximum: int) -> None:
    require_count(name, value)
    if value > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, got {value}")


def _create_neuron_items(layout: Layout, items_per_neuron: int) -> ItemSpace:
    """Neuron n has the IDs from n * `items_per_neuron`."""
    edges = [start * items_per_neuron for start in layout.starts]
    ranges = ([list(pair)] for pair in itertools.pairwise(edges))
    return ItemSpace(
        edges[-1], edges[-1], dict(zip(layout.names, ranges, strict=True)), items_per_neuron
    )


def _create_plane_items(layout: Layout, plane_count: int) -> ItemSpace:
    """As in `kernels.mark_exceeding`: each plane has every neuron, and fills whole words."""
    size = kernels.count_words(layout.starts[-1]) * kernels.WORD_BITS
    ranges = (
        [[plane * size + start, plane * size + stop] for plane in range(plane_count)]
        for start, stop in itertools.pairwise(layout.starts)
    )
    layers = dict(zip(layout.names, ranges, strict=True))
    return ItemSpace(plane_count * layout.starts[-1], plane_count * size, layers)
