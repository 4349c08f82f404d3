"""The probability that each unit or layer is the faulty one, before any trial.

It is a softmax over every unit, every layer and "no fault", of a weighted sum of `features`.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import torch
from torch import Tensor

from dnnfl_fast.diagnosis import calibration
from dnnfl_fast.diagnosis.evidence import Evidence
from dnnfl_fast.diagnosis.features import DESCRIPTIONS, INDIRECT_FEATURES, compute_features
from dnnfl_fast.diagnosis.findings import UnitId

MIN_INPUT_COUNT = 32
"""With fewer inputs, statistics and correlations look anomalous by chance."""
CONFIDENCE = 0.8
"""The probability from which the evidence counts as pointing at one location."""
# Unseen healthy models exceed the calibration's highest odds now and then, but seldom by this.
_ANOMALY_FACTOR = 3
# A model counts as pruned if most of its layers have this fraction of zeros.
_MIN_SPARSITY = 0.2


@dataclass(frozen=True, eq=False)
class Nomination:
    evidence: Evidence
    locations: list[UnitId]
    terms: dict[str, Tensor]
    """For each feature, its weighted value at each of `locations`."""
    probabilities: Tensor
    """For each of `locations`. What their sum lacks of 1 is the probability of no fault."""
    is_reliable: bool
    """Whether the limits for healthy models apply: there are enough inputs, and no pruning."""

    @cached_property
    def indices(self) -> dict[UnitId, int]:
        return {location: index for index, location in enumerate(self.locations)}

    @cached_property
    def layer_probabilities(self) -> dict[str, float]:
        """For each group, that the fault is in it or in one of its units."""
        totals = dict.fromkeys(self.evidence, 0.0)
        for (name, _), probability in zip(self.locations, self.probabilities.tolist(), strict=True):
            totals[name] += probability
        return totals

    @cached_property
    def excess_odds(self) -> float:
        """The odds of a fault, over the highest in a healthy model of the calibration."""
        return self._compute_excess_odds(self.terms)

    @cached_property
    def is_anomalous(self) -> bool:
        """Whether the evidence stands without a trial."""
        direct = [key for key in self.terms if key not in INDIRECT_FEATURES]
        return self._compute_excess_odds(direct) > _ANOMALY_FACTOR

    def _compute_excess_odds(self, keys: Collection[str]) -> float:
        odds = float(_sum_terms(self.evidence, [self.terms[key] for key in keys]).exp().sum())
        limit = calibration.MAX_HEALTHY_PROBABILITY
        return odds * (1 - limit) / limit if self.is_reliable else 0.0

    @property
    def has_stale_statistics(self) -> bool:
        """Whether most normalizations drift further than in the calibration's healthy models."""
        is_large = measure_model_drift(self.evidence) > calibration.MAX_HEALTHY_DRIFT
        return self.is_reliable and is_large

    def get_probability(self, location: UnitId) -> float:
        index = self.indices.get(location)
        return 0.0 if index is None else float(self.probabilities[index])

    def points_at(self, locations: Collection[UnitId]) -> bool:
        """Whether it exceeds healthy evidence, at `locations`. A layer includes its units."""
        total = sum(
            self.get_probability((name, index)) if index else self.layer_probabilities[name]
            for name, index in locations
        )
        return self.excess_odds > 1 and total >= CONFIDENCE

    def list_top(self, names: Collection[str], count: int, are_units: bool) -> list[UnitId]:
        """List the `count` most probable units, or whole layers, of the groups `names`."""
        order = self.probabilities.argsort(descending=True, stable=True).tolist()
        ranked = (self.locations[index] for index in order)
        return [each for each in ranked if each[0] in names and bool(each[1]) == are_units][:count]

    def describe(self, location: UnitId) -> str:
        """Return a sentence, without its period, on the strongest sign at `location`."""
        index = self.indices.get(location)
        terms = {
            k: float(t[index])
            for k, t in self.terms.items()
            if k in DESCRIPTIONS and index is not None
        }
        strongest = max(terms, key=terms.__getitem__, default="")
        # A term below 1 changes the odds by less than a factor of e.
        if terms.get(strongest, 0) < 1:
            return "Its statistics, weights and gradients are normal"
        return DESCRIPTIONS[strongest]


def nominate_components(evidence: Evidence, input_count: int) -> Nomination:
    """Score the components of `evidence`, which comes from a sample of `input_count` inputs."""
    locations, features = compute_features(evidence)
    coefficients = calibration.COEFFICIENTS
    terms = {
        key: coefficients[key] * values for key, values in features.items() if key in coefficients
    }
    logits = _sum_terms(evidence, list(terms.values()))
    probabilities = torch.cat([logits, logits.new_zeros(1)]).softmax(0)[:-1]
    is_reliable = input_count >= MIN_INPUT_COUNT and not is_pruned(evidence)
    return Nomination(evidence, locations, terms, probabilities, is_reliable)


def _sum_terms(evidence: Evidence, terms: list[Tensor]) -> Tensor:
    return torch.stack(terms).sum(0) + compute_prior(evidence)


def compute_prior(evidence: Evidence) -> float:
    """Return the log-odds that keep a deeper model from being more suspicious."""
    return -math.log(max(1, sum(layer.is_layer for layer in evidence.values())))


def measure_model_drift(evidence: Evidence) -> float:
    """Return the median drift of the normalizations after the first, which shifted data moves."""
    magnitudes = [layer.drift.layer_magnitude for layer in evidence.values() if layer.drift]
    return median(magnitudes[1:] or [0.0])


def is_pruned(evidence: Evidence) -> bool:
    """Whether most layers are sparse. Pruning leaves stale statistics and weak units on purpose."""
    flags = [
        layer.weights.sparsity >= _MIN_SPARSITY for layer in evidence.values() if layer.is_layer
    ]
    return 2 * sum(flags) > len(flags)
