"""Combining the nomination and the trials into ranked suspects and a verdict."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from dnnfl_fast.diagnosis.candidates import FIRST_LAYER, STATISTICS
from dnnfl_fast.diagnosis.competition import TrialResult, select_winner
from dnnfl_fast.diagnosis.findings import (
    DiagnosedSuspect,
    Finding,
    UnitId,
    create_suspect,
    format_location,
    rank_suspects,
)
from dnnfl_fast.diagnosis.nomination import Nomination
from dnnfl_fast.diagnosis.symptoms import Symptom
from dnnfl_fast.runtime import ParameterEdit
from dnnfl_fast.significance import compute_z_score

# On weak evidence, a whole layer is more probable than any one unit only because it is larger.
_MIN_LAYER_PROBABILITY, _WEAK_LAYER_FACTOR = 0.4, 0.02
_FIRST_LAYER_CAVEAT = "Either the first layer or the inputs' contrast and brightness have changed"


@dataclass(frozen=True, eq=False)
class Ranker:
    """Draws the conclusion from everything that a diagnosis has measured."""

    nomination: Nomination
    results: Sequence[TrialResult]
    symptom: Symptom | None
    requested: Collection[str]
    top: int | None
    """The most suspects to list; None for the first of each layer."""

    def create_finding(self) -> Finding:
        winner = select_winner([result for result in self.results if self._may_win(result)])
        if winner and winner.candidate.verdict in ("inputs", "labels"):
            return create_data_finding(winner, self.results)
        if winner and winner.candidate.verdict == "localized":
            suspects = self._list_suspects(winner.candidate.locations, winner)
            location = format_location(suspects[0].layer, suspects[0].index)
            summary = (
                f"The fault is in {location}. " * (not winner.candidate.cause)
                + suspects[0].evidence
            )
            return Finding("localized", summary, suspects, winner=winner)
        symptom, nomination = self.symptom, self.nomination
        is_stale = nomination.has_stale_statistics
        is_anomalous = bool(symptom or nomination.is_anomalous or is_stale)
        is_anomalous |= winner is not None and winner.candidate.verdict == "anomalous"
        first = symptom.locations if symptom else ()
        if nomination.points_at(nomination.list_top(self.requested, 1, are_units=True)):
            first = ()
        elif not first and winner and winner.candidate.kind == FIRST_LAYER:
            first = winner.candidate.locations
        suspects = self._list_suspects(first, None)
        sentences = ["No component explains the failures, so the suspects are unconfirmed."]
        if is_anomalous and suspects:
            location = format_location(suspects[0].layer, suspects[0].index)
            sentences = [f"{symptom.description}."] if symptom else []
            if is_stale and not symptom:
                sentences.append("Most running statistics do not match their inputs.")
            if len(first) < 2:
                sentences.append(f"The evidence is strongest at {location}. {suspects[0].evidence}")
            sentences.append("No intervention confirms a cause.")
        remarks = [_format_remark(result) for result in self.results]
        summary = " ".join([*sentences, *list(filter(None, remarks))[:1]])
        return Finding("anomalous" if is_anomalous else "unlocalized", summary, suspects)

    def _may_win(self, result: TrialResult) -> bool:
        candidate, nomination = result.candidate, self.nomination
        if candidate.kind == STATISTICS:
            return candidate.verdict == "localized"
        if candidate.verdict == "inputs":
            # Far larger inputs drown the wrong offsets of a dead or saturated layer.
            terms = [nomination.terms[k] for k in ("dead", "saturated") if k in nomination.terms]
            best = nomination.probabilities.argmax()
            return not (nomination.excess_odds > 1 and any(term[best] > 1 for term in terms))
        if candidate.kind != "channel" or candidate.has_evidence:
            return True
        # An edit of one unit can offset a fault elsewhere, so the evidence must not contradict it.
        probabilities = nomination.layer_probabilities
        return probabilities[candidate.locations[0][0]] >= max(probabilities.values()) / 10

    def _list_suspects(
        self, first: Sequence[UnitId], winner: TrialResult | None
    ) -> list[DiagnosedSuspect]:
        """Rank `first`, then the rest by their probability and by how well an edit of them did."""
        nomination = self.nomination
        best: dict[UnitId, TrialResult] = {}
        for result in sorted(self.results, key=lambda each: compute_z_score(each.gains)):
            if result.candidate.kind in ("channel", "layer", FIRST_LAYER):
                best |= dict.fromkeys(result.candidate.locations, result)
        probabilities = nomination.probabilities.clone()
        no_fault = (1 - probabilities.sum()).clamp(min=0)
        # An edit also helps beside a fault, so it does not overrule evidence that is clear.
        is_clear = nomination.points_at([nomination.locations[int(probabilities.argmax())]])
        for location, result in () if is_clear else best.items():
            if result.candidate.kind != FIRST_LAYER and location in nomination.indices:
                z_score = max(0.0, compute_z_score(result.gains))
                probabilities[nomination.indices[location]] *= math.exp(z_score)
        probabilities /= probabilities.sum() + no_fault
        is_layer = torch.tensor([not index for _, index in nomination.locations])
        probabilities[is_layer & (probabilities < _MIN_LAYER_PROBABILITY)] *= _WEAK_LAYER_FACTOR
        is_requested = torch.tensor([name in self.requested for name, _ in nomination.locations])
        order = probabilities.argsort(descending=True, stable=True)
        indices = order[is_requested[order]][: self.top].tolist()
        if self.top is None:
            indices = list({nomination.locations[i][0]: i for i in reversed(indices)}.values())
        scores = {nomination.locations[index]: float(probabilities[index]) for index in indices}
        first = [location for location in first if location[0] in self.requested]
        highest = 1.0 if winner else max(scores.values(), default=0.0)
        for rank, location in enumerate(
            sorted(first, key=nomination.get_probability, reverse=True)
        ):
            # Above every other score, and for unconfirmed suspects still below 1.
            bonus = 1 if winner else (1 - highest) / 2 + 1e-12
            scores[location] = highest + bonus / (rank + 1)
        suspects = []
        for location, score in scores.items():
            is_confirmed = winner is not None and location in first
            tried = winner if is_confirmed else best.get(location)
            description = nomination.describe(location)
            if is_confirmed and winner and winner.candidate.cause:
                description = winner.candidate.cause
            elif self.symptom and location in self.symptom.locations:
                description = self.symptom.evidence
            trial = tried.trial if tried else None
            evidence = f"{description}; {trial}." if trial else f"{description}."
            suspect = create_suspect(location[0], location[1], score, evidence, is_confirmed)
            suspects.append(replace(suspect, trial=trial, edit=_get_edit(tried)))
        return rank_suspects(suspects)[: self.top]


def create_data_finding(winner: TrialResult, results: Sequence[TrialResult]) -> Finding:
    """Return the finding for a `winner` that changes the inputs or the order of the labels."""
    candidate, trial = winner.candidate, winner.trial
    summary = f"{candidate.cause}. {_capitalize(str(trial))}."
    rivals = (r for r in results if r.candidate.kind == FIRST_LAYER and r.is_confirmed)
    if (
        candidate.verdict == "inputs"
        and "first layer" not in summary
        and any(r.relative_gain >= 0.9 * winner.relative_gain for r in rivals)
    ):
        summary += " If the inputs are as in training, the first layer's weights may be wrong."
    evidence = "Either the labels of two classes or the units that score them are swapped."
    suspects = (
        replace(
            create_suspect(*location, 1 + 1 / (rank + 1), evidence),
            trial=trial,
            edit=_get_edit(winner),
        )
        for rank, location in enumerate(candidate.locations)
    )
    return Finding(candidate.verdict, summary, rank_suspects(suspects), winner=winner)


def _capitalize(text: str) -> str:
    return text[0].upper() + text[1:]


def _get_edit(result: TrialResult | None) -> ParameterEdit | None:
    if result is None or not result.trial or result.relative_gain <= 0:
        return None
    return result.candidate.edit if isinstance(result.candidate.edit, ParameterEdit) else None


def _format_remark(result: TrialResult) -> str:
    """Describe a significant gain that shifted data would explain as well as a fault."""
    trial = result.trial
    if not trial or not result.is_significant:
        return ""
    if result.subpopulation:
        locations = result.candidate.locations
        edit = f"An edit of {format_location(*locations[0])}" if locations else "Another recipe"
        return f"{edit} helps only {result.subpopulation}, which may be unlike the training data."
    if result.candidate.kind == STATISTICS:
        return f"{_capitalize(str(trial))}, as it also does after pruning, or for shifted data."
    if result.candidate.kind == FIRST_LAYER and result.is_confirmed:
        return f"{_FIRST_LAYER_CAVEAT}: in {result.candidate.locations[0][0]}, {trial}."
    return ""
