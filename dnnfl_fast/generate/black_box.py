"""BET (Wang et al., ISSTA 2022): a greedy search that uses only output probabilities."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.generate import slices
from dnnfl_fast.generate.campaign import SearchFunction, SearchMethod
from dnnfl_fast.generate.originals import Originals
from dnnfl_fast.generate.pixels import compute_bounds
from dnnfl_fast.generate.state import SearchState
from dnnfl_fast.generate.subject import Subject

QUERIES = 20_000
_MAX_TARGET_COUNT = 50


@dataclass(frozen=True, kw_only=True)
class Bet(SearchMethod):
    """One search per original and target label. Each step queries all searches in one batch."""

    name: ClassVar[str] = "bet"
    queries: int = QUERIES
    targets: int | None = None
    side: int | None = None
    stop_after: int | None = None
    objective: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective not in (None, *OBJECTIVES):
            raise make_unknown_name_error("objective", self.objective, OBJECTIVES)
        for name in ("targets", "side", "stop_after"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))

    def resolve_defaults(self, subject: Subject) -> SearchMethod:
        if subject.harness.options.get("layers") is not None:
            raise InputError("layers is an option for DeepXplore: BET is a black-box search")
        default_objective = "boundary" if len(subject.implementations) > 1 else "published"
        return SearchMethod.resolve_defaults(
            replace(self, objective=self.objective or default_objective), subject
        )

    def count_searches(self, subject: Subject) -> int:
        """The number of target labels. By default each has the budget to try every slice once."""
        first_tiling = next(self._iterate_tilings(subject))
        max_target_count = min(_MAX_TARGET_COUNT, max(1, (self.queries - 1) // len(first_tiling)))
        return min(self.targets or max_target_count, subject.classes - 1, self.queries - 1)

    def create_search(self, subject: Subject) -> SearchFunction:
        return functools.partial(self._run_searches, subject)

    def _run_searches(self, subject: Subject, originals: Originals, state: SearchState) -> None:
        count = self.count_searches(subject)
        searches = _BetSearches(self, originals, count)
        # The remainder of the division goes to the most probable labels.
        budgets = (self.queries - 2 - searches.ranks) // count + 1
        for step, tiling in enumerate(searches.iterate_steps(self._iterate_tilings(subject))):
            is_active = budgets > step
            if self.stop_after:
                is_active &= state.wrong_labels[searches.rows] < self.stop_after
            if not len(active := is_active.nonzero()[:, 0]):
                return
            slice_indices, candidates = searches.propose_candidates(active, tiling)
            pixels = candidates.view(-1, *originals.pixels.shape[1:])
            scores = subject(pixels)
            state.record_queries(searches.rows[active], pixels, scores)
            searches.accept_candidates(active, tiling, slice_indices, candidates, scores)

    def _iterate_tilings(self, subject: Subject) -> Iterator[slices.Tiling]:
        shape, device = subject.shape, subject.harness.device
        sizes = slices.make_schedule(shape, self.side)
        return itertools.cycle(slices.make_tiling(shape, size, device) for size in sizes)


def compute_published_objective(scores: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    """p[target] + Σ_j |p[label] − p_j[label]|; for one model log p[target], to avoid underflow."""
    rows = torch.arange(len(targets), device=targets.device)
    target_scores = scores[0, rows, targets]
    if len(scores) == 1:
        return target_scores
    label_probabilities = scores[:, rows, labels].exp()
    return target_scores.exp() + (label_probabilities[0] - label_probabilities[1:]).abs().sum(0)


def compute_boundary_objective(scores: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    """The negated margin between the target and the best other class, 0 on the boundary."""
    best_other_scores = scores[0].scatter(1, targets[:, None], -torch.inf).amax(1)
    return -(scores[0].gather(1, targets[:, None])[:, 0] - best_other_scores).abs()


OBJECTIVES = {"published": compute_published_objective, "boundary": compute_boundary_objective}


class _BetSearches:
    """The state of concurrent searches, one per row. All are at the same step of the same pass."""

    def __init__(self, method: Bet, originals: Originals, count: int) -> None:
        self._objective = OBJECTIVES[str(method.objective)]
        search_indices = torch.arange(len(originals) * count, device=originals.labels.device)
        self.rows, self.ranks = search_indices // count, search_indices % count
        self._count, self._generators = count, originals.create_generators(method.seed)
        self._labels = originals.labels[self.rows]
        others = originals.scores[:, 0].scatter(1, originals.labels[:, None], torch.inf)
        self._targets = others.argsort(dim=1, descending=True, stable=True)[
            self.rows, self.ranks + 1
        ]
        self._bounds = torch.stack(compute_bounds(originals.pixels.flatten(1), method.epsilon), 1)
        self._best = originals.pixels.flatten(1)[self.rows]
        scores = originals.scores[self.rows].transpose(0, 1)
        self._scores = self._objective(scores, self._targets, self._labels)
        # ±2 where the best input has that sign, otherwise ±1 where that sign was last rejected.
        self._history = torch.zeros_like(self._best, dtype=torch.int8)

    def iterate_steps(self, tilings: Iterator[slices.Tiling]) -> Iterator[slices.Tiling]:
        """Yield each pass's tiling once per slice, resetting the queues and signs for each pass."""
        previous_signs: dict[slices.Tiling, Tensor] = {}
        for tiling in tilings:
            shape = 2, self._count, len(tiling)
            draws = [
                torch.rand(shape, generator=generator, device="cpu")
                for generator in self._generators
            ]
            self._queue, tie_breakers = torch.cat(draws, 1).to(self._best.device)
            history = self._history[:, tiling.cells]
            self._upward = history.sum(2) + tie_breakers < 0.5
            if tiling in previous_signs:
                # Otherwise the intervening passes could reselect a rejected sign indefinitely.
                self._upward = self._upward.where(
                    (history.abs() == 2).any(2), ~previous_signs[tiling]
                )
            previous_signs[tiling] = self._upward
            for self._step in range(1, len(tiling) + 1):
                yield tiling

    def propose_candidates(self, active: Tensor, tiling: slices.Tiling) -> tuple[Tensor, Tensor]:
        """Pop a slice from each `active` queue; return it and the best input with it perturbed."""
        slice_indices = self._queue.argmax(1)[active]
        self._queue[active, slice_indices] = -torch.inf
        cells, bound_index = (
            tiling.cells[slice_indices],
            self._upward[active, slice_indices, None].long(),
        )
        perturbed = self._bounds[self.rows[active, None], bound_index, cells]
        return slice_indices, self._best.index_select(0, active).scatter_(1, cells, perturbed)

    def accept_candidates(
        self,
        active: Tensor,
        tiling: slices.Tiling,
        slice_indices: Tensor,
        candidates: Tensor,
        scores: Tensor,
    ) -> None:
        """Accept the candidates that raise the objective, and prioritize unvisited neighbors."""
        values = self._objective(scores, self._targets[active], self._labels[active])
        is_better = values > self._scores[active]
        cells = active[:, None], tiling.cells[slice_indices]
        sign, old = (
            self._upward[active, slice_indices, None].to(torch.int8) * 2 - 1,
            self._history[cells],
        )
        self._history[cells] = torch.where(
            is_better[:, None], 2 * sign, old.where(old.abs() == 2, sign)
        )
        if len(improved := is_better.nonzero()[:, 0]):
            improved_searches = active[improved]
            self._best[improved_searches], self._scores[improved_searches] = (
                candidates[improved],
                values[improved],
            )
            neighbor_indices = improved_searches[:, None], tiling.neighbors[slice_indices[improved]]
            priorities = self._queue[neighbor_indices]
            self._queue[neighbor_indices] = torch.where(
                priorities < 0, priorities, priorities.frac() + self._step
            )
