"""Candidate explanations compete on the same inputs, and one paired test confirms them.

Successive halving on the selection half picks a few finalists. Only those see the held-out half.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.cases import Cases, count_macs, run_batched
from dnnfl_fast.diagnosis.findings import HeldOutTrial, UnitId
from dnnfl_fast.diagnosis.subpopulations import find_subpopulation
from dnnfl_fast.diagnosis.trial_losses import create_trial_loss
from dnnfl_fast.harness import Harness
from dnnfl_fast.runtime import BatchPlanner, Evaluator, Intervention
from dnnfl_fast.significance import (
    compute_z_score,
    count_fixed_and_broken,
    is_significant,
    is_significant_gain,
)
from dnnfl_fast.trees import Tensors

MAX_HEALTHY_GAIN = 0.15
"""The fraction of a healthy model's loss that an intervention can remove."""
_NEGLIGIBLE_GAIN = 0.02
_FINALISTS_PER_KIND = 2
# A candidate is dropped once its gain is this many standard errors below the one that it needs.
_FUTILE_Z_SCORE = 1.5
# The first round runs every candidate on as many inputs as these MACs allow, within the bounds.
_FIRST_ROUND_MACS, _MIN_ROUND_SIZE, _MAX_ROUND_SIZE = 2e10, 8, 128
# All rounds together get these MACs or, if that is more, this many passes over the selection half.
_SELECTION_MACS, _SELECTION_PASSES = 2e11, 3
# The held-out test ends early at this z-score, which is too rare to change the test's level.
_DECISIVE_Z_SCORE, _MIN_TEST_SIZE = 4.0, 64


@dataclass(frozen=True, eq=False)
class Candidate:
    """A possible explanation of the failures, with the intervention that would undo it."""

    kind: str
    """Such as "channel" or "recipe". Each kind sends its best candidates to the held-out test."""
    action: str
    """Such as "negating it"."""
    locations: tuple[UnitId, ...] = ()
    """The components that it blames, most suspicious first."""
    edit: Intervention | None = None
    convert_inputs: Callable[[Tensors], Tensors] | None = None
    """Instead of `edit`: other inputs for the unedited model."""
    convert_outputs: Callable[[Tensors], Tensors] | None = None
    """Instead of `edit`: a change to the unedited model's outputs."""
    verdict: str = "localized"
    """The verdict if it wins."""
    cause: str = ""
    """What is wrong if it wins, as a sentence without its period; by default, the evidence."""
    has_evidence: bool = False
    """Whether the detectors point at its locations. If so, any significant gain confirms it."""
    probability: float = 0.0
    """That the fault is at its locations, before any trial. It decides between similar gains."""
    min_gain: float | None = None
    """The fraction of the loss that it must remove, instead of what `has_evidence` implies."""
    needs_general_gain: bool = True
    """Whether it must also help beyond a subpopulation of the inputs to be confirmed."""
    list_controls: Callable[[], Sequence[Intervention]] = tuple
    """Returns the same intervention on randomly chosen components."""

    @property
    def is_conclusive(self) -> bool:
        """Whether its verdict names a cause."""
        return self.verdict in ("localized", "inputs", "labels")

    def get_min_gain(self) -> float:
        if self.min_gain is not None:
            return self.min_gain
        return 0.0 if self.has_evidence else MAX_HEALTHY_GAIN


@dataclass(frozen=True, eq=False)
class TrialResult:
    """What a candidate did. Only a finalist has a `trial`, and can be confirmed."""

    candidate: Candidate
    gains: Tensor
    """The decrease in loss on each input that it ran on."""
    relative_gain: float
    """The fraction of those inputs' loss that it removed."""
    trial: HeldOutTrial | None = None
    is_confirmed: bool = False
    is_significant: bool = False
    """Whether it passed the paired test, even if its gain is too small to confirm it."""
    subpopulation: str = ""
    """If not empty, the only inputs that it helps, which keeps it from being confirmed."""


class Competition:
    """Runs candidates on the halves of `cases.split_halves()`. `cases` must have an oracle."""

    def __init__(self, harness: Harness, cases: Cases) -> None:
        self._harness = harness
        self._selection, self._held_out = cases.split_halves()
        self._evaluator = Evaluator(harness.model, harness.trace, harness.settings.exact)
        self._loss = create_trial_loss(self._selection)
        self._macs = count_macs(harness.trace)
        # The evaluator sizes its own batches, so it gets all inputs at once while memory lasts.
        self._planner = BatchPlanner(len(cases))

    def run(self, candidates: Sequence[Candidate]) -> list[TrialResult]:
        """Return a result for each of `candidates`, which must not have seen the held-out half."""
        results, finalists = self._select_finalists(candidates)
        if finalists:
            baseline = self._measure_baseline(self._held_out)
            for each, table in self._measure_finalists(finalists, baseline).items():
                results[each] = self._test_finalist(results[each], table, baseline, len(finalists))
        return list(results.values())

    def _select_finalists(
        self, candidates: Sequence[Candidate]
    ) -> tuple[dict[Candidate, TrialResult], list[Candidate]]:
        """Each round doubles the inputs, and drops the futile candidates and the worse half."""
        cases, active = self._selection, list(candidates)
        baseline = self._measure_baseline(cases)
        tables = dict.fromkeys(candidates, baseline[:0])
        affordable = _FIRST_ROUND_MACS / self._macs / max(1, len(active))
        start, stop = 0, min(max(_MIN_ROUND_SIZE, int(affordable)), _MAX_ROUND_SIZE)
        budget = max(_SELECTION_MACS / self._macs, _SELECTION_PASSES * len(cases))
        results: dict[Candidate, TrialResult] = {}
        is_last = False

        def compute_upper_bound(candidate: Candidate) -> float:
            gains = results[candidate].gains
            return float(gains.sum() + (0 if is_last else gains.norm()))

        while active and not is_last:
            self._extend_tables(tables, active, cases[start:stop])
            budget -= len(active) * (stop - start)
            start, stop = stop, 2 * stop
            is_last = start >= len(cases) or budget < len(active) * (stop - start) / 2
            kinds: dict[str, list[Candidate]] = {}
            for candidate in active:
                gains, before = self._compute_gains(tables[candidate], baseline)
                results[candidate] = TrialResult(candidate, gains, _divide_sums(gains, before))
                min_gain = min(candidate.get_min_gain(), MAX_HEALTHY_GAIN)
                if compute_z_score(min_gain * before - gains) < _FUTILE_Z_SCORE and (
                    not is_last or results[candidate].relative_gain > min_gain / 2
                ):
                    kinds.setdefault(candidate.kind, []).append(candidate)
            active = []
            for rivals in kinds.values():
                count = max(_FINALISTS_PER_KIND, 0 if is_last else len(rivals) // 2)
                rivals.sort(key=compute_upper_bound, reverse=True)
                close = _list_close_results([results[each] for each in rivals])
                favorite = max((r.candidate for r in close), key=lambda each: each.probability)
                active += list(dict.fromkeys([rivals[0], favorite, *rivals]))[:count]
        # Each finalist raises the bar for the others.
        best_gain = max((results[each].relative_gain for each in active), default=0)
        return results, [
            each
            for each in active
            if not each.locations
            or each.has_evidence
            or results[each].relative_gain > best_gain / 2
        ]

    def _measure_finalists(
        self, finalists: Sequence[Candidate], baseline: Tensor
    ) -> dict[Candidate, Tensor]:
        """Return tables for doubling numbers of held-out inputs, until the outcome is clear."""
        cases, active = self._held_out, list(finalists)
        tables = dict.fromkeys(finalists, baseline[:0])
        affordable = _SELECTION_MACS / self._macs / max(1, len(active))
        start, stop = 0, max(_MIN_TEST_SIZE, int(affordable))
        while active and start < len(cases):
            self._extend_tables(tables, active, cases[start:stop])
            start, stop, z_scores = stop, 2 * stop, {}
            for candidate in active:
                gains, before = self._compute_gains(tables[candidate], baseline)
                min_gain = min(candidate.get_min_gain(), MAX_HEALTHY_GAIN)
                z_scores[candidate] = compute_z_score(gains - min_gain * before)
            if any(z >= _DECISIVE_Z_SCORE and c.is_conclusive for c, z in z_scores.items()):
                break
            active = [each for each in active if z_scores[each] > -_FUTILE_Z_SCORE]
        return tables

    def _test_finalist(
        self, selected: TrialResult, table: Tensor, baseline: Tensor, test_count: int
    ) -> TrialResult:
        """Confirm a candidate whose held-out `table` passes the paired test, beyond controls."""
        candidate, cases = selected.candidate, self._held_out[: len(table)]
        baseline = baseline[: len(table)]
        gains, losses = self._compute_gains(table, baseline)
        fixed, broken = count_fixed_and_broken(baseline[:, 0].bool(), table[:, 0].bool())
        is_helpful = is_significant_gain(fixed, broken, 1) and is_significant(gains, test_count)
        edits = candidate.list_controls() if is_helpful else ()
        controls = self._measure([replace(candidate, edit=edit) for edit in edits], cases)
        if controls:
            control_gains = [self._compute_gains(each, baseline)[0] for each in controls]
            if (mean_gains := torch.stack(control_gains).mean(0)).sum() > 0:
                # Where random edits help too, only evidence can single out one location.
                is_specific = candidate.has_evidence or not is_significant(mean_gains)
                is_helpful = is_specific and is_significant(gains - mean_gains, test_count)
        counts = [count_fixed_and_broken(baseline[:, 0].bool(), t[:, 0].bool()) for t in controls]
        trial = HeldOutTrial.from_counts(candidate.action, len(cases), (fixed, broken), counts)
        relative_gain, all_gains = _divide_sums(gains, losses), torch.cat([selected.gains, gains])
        result = TrialResult(candidate, all_gains, relative_gain, trial, False, is_helpful)
        if not is_helpful or relative_gain < candidate.get_min_gain():
            return result
        parts = [self._selection[: len(selected.gains)], cases]
        if candidate.needs_general_gain and (subpopulation := find_subpopulation(parts, all_gains)):
            return replace(result, subpopulation=subpopulation)
        compute_outputs = partial(self._compute_outputs, candidate)
        is_confirmed = candidate.has_evidence or self._loss.is_real_gain(
            cases, compute_outputs, candidate.get_min_gain()
        )
        return replace(result, is_confirmed=is_confirmed)

    def _extend_tables(
        self, tables: dict[Candidate, Tensor], candidates: Sequence[Candidate], cases: Cases
    ) -> None:
        for candidate, table in zip(candidates, self._measure(candidates, cases), strict=True):
            tables[candidate] = torch.cat([tables[candidate], table])

    def _compute_gains(self, table: Tensor, baseline: Tensor) -> tuple[Tensor, Tensor]:
        """Return the decrease in loss from `baseline`, and its loss, on the inputs of `table`."""
        before = self._loss.select_losses(baseline[: len(table)])
        return before - self._loss.select_losses(table), before

    def _measure(self, candidates: Sequence[Candidate], cases: Cases) -> list[Tensor]:
        """Return each candidate's table of failure flags and losses, on the CPU."""
        edited = [candidate for candidate in candidates if candidate.edit]

        def run_batch(start: int, stop: int) -> Tensor:
            part = cases[start:stop]
            edits = [candidate.edit for candidate in edited]
            return self._evaluator(edits, part.inputs, partial(self._loss, part))

        tables: dict[Candidate, Tensor] = {}
        if edited:
            parts = list(self._planner.run_batches(len(cases), run_batch))
            # The only synchronization, however many edits there are.
            tables = dict(zip(edited, torch.cat(parts, 1).cpu(), strict=True))
        return [
            tables[each]
            if each.edit
            else self._measure_baseline(replace(cases, outputs=self._compute_outputs(each, cases)))
            for each in candidates
        ]

    def _measure_baseline(self, cases: Cases) -> Tensor:
        rows = torch.arange(len(cases), device=cases.outputs.device)
        parts = [self._loss(cases, cases.outputs[s], rows[s]) for s in cases.list_chunks()]
        return torch.cat(parts).cpu()

    def _compute_outputs(self, candidate: Candidate, cases: Cases) -> Tensors:
        if candidate.convert_outputs:
            return candidate.convert_outputs(cases.outputs)
        executor, convert, edit = self._evaluator.original, candidate.convert_inputs, candidate.edit

        def run_batch(inputs: Tensors) -> Tensors:
            outputs: Tensors = (
                executor.run_modified(inputs, [edit])
                if edit
                else executor(convert(inputs) if convert else inputs)
            )
            return outputs

        return run_batched(self._harness, run_batch, cases.inputs)


def select_winner(results: Sequence[TrialResult]) -> TrialResult | None:
    """Return the confirmed result that regains most, or a simpler one that leaves about as little.

    Wrong inputs or labels are simpler than any fault in the model, and fewer components than more.
    """
    confirmed = [result for result in results if result.is_confirmed]

    def get_order(result: TrialResult) -> tuple[float, float, float]:
        candidate = result.candidate
        sizes = (1 if index else 1 << 20 for _, index in candidate.locations)
        size = {"inputs": -2, "labels": -1}.get(candidate.verdict, sum(sizes))
        return size, -candidate.probability, -result.relative_gain

    winner = min(_list_close_results(confirmed), key=get_order, default=None)
    if winner and winner.trial and winner.candidate.verdict == "inputs":
        # Recipes that differ only in the model's confidence go to the one that is listed first.
        net_count = winner.trial.fixed - winner.trial.broken
        recipes = (result for result in confirmed if result.candidate.verdict == "inputs")
        return next(r for r in recipes if r.trial and r.trial.fixed - r.trial.broken >= net_count)
    return winner


def _list_close_results(results: Sequence[TrialResult]) -> list[TrialResult]:
    """List those that leave about as little loss as the best of `results`."""
    min_loss = min((1 - result.relative_gain for result in results), default=0.0)
    limit = min_loss / (1 - MAX_HEALTHY_GAIN) + _NEGLIGIBLE_GAIN
    return [result for result in results if 1 - result.relative_gain <= limit]


def _divide_sums(gains: Tensor, losses: Tensor) -> float:
    return float(gains.sum()) / max(float(losses.sum()), math.ulp(1))
