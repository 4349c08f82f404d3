"""Deep-SBFL (Li et al., Journal of Software 34(5), 2023)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real

import torch
from torch import Tensor

from dnnfl_fast.diagnosis.contributions import NEGATIVES, propagate_contributions
from dnnfl_fast.diagnosis.formulas import create_ranking_result
from dnnfl_fast.diagnosis.localization import Localization
from dnnfl_fast.diagnosis.units import find_unit_sites
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.graph import select_sites
from dnnfl_fast.harness import Harness, accumulate
from dnnfl_fast.spectra import Sums
from dnnfl_fast.spectra.ranking import select_top_scores
from dnnfl_fast.trees import get_row_shape

METHODS = FORWARD, BACKWARD = "deep-sbfl", "deep-sbfl-backward"
EXPONENT = 33.0


def compute_log_deep_dstar(ep: Tensor, ef: Tensor, exponent: float = EXPONENT) -> Tensor:
    """Return the logarithm of DeepDStar, ef ** exponent / (ef + ep); -inf for a score of 0.

    A negative contribution is first moved to the other outcome, as its absolute value.
    """
    numerator = ef.clamp(min=0) - ep.clamp(max=0)
    log_scores = exponent * numerator.log() - (ef.abs() + ep.abs()).log()
    return torch.where(numerator > 0, log_scores, -math.inf)


def compute_normalized_log_scores(
    contributions: Mapping[str, Tensor], exponent: float = EXPONENT
) -> dict[str, Tensor]:
    """Return log(score / the layer's sum of scores), given each layer's (ep, ef)."""
    normalized = {}
    for name, (ep, ef) in contributions.items():
        log_scores = compute_log_deep_dstar(ep, ef, exponent)
        maximum, best = log_scores.max(0, keepdim=True)
        relative = torch.where(log_scores.isneginf(), log_scores, log_scores - maximum)
        # log1p keeps the other scores from rounding to 0, which would tie the layers' maxima.
        normalized[name] = relative - relative.exp().index_fill(0, best, 0).sum().log1p()
    return normalized


@dataclass(frozen=True)
class DeepSbfl:
    """The method and its validated options."""

    method: str = FORWARD
    unit: str = "channel"
    exponent: float = EXPONENT
    negatives: str = "move"

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise make_unknown_name_error("method", self.method, METHODS)
        if self.unit not in ("channel", "layer"):
            raise InputError(f"{self.method} takes unit 'channel' or 'layer', got {self.unit!r}")
        if not isinstance(self.exponent, Real) or not 0 < float(self.exponent) <= 1e6:
            raise InputError(f"exponent must be above 0 and at most 1e6, got {self.exponent!r}")
        if self.negatives not in NEGATIVES:
            raise make_unknown_name_error("negatives", self.negatives, NEGATIVES)

    def collect(self, harness: Harness) -> Sums:
        """Sum the outputs of the layers that the option `layers` selects, else of every unit."""
        model, trace, layers = harness.model, harness.trace, harness.options.get("layers")
        units = find_unit_sites(model, trace) if layers is None else {}
        sites = units or {site.name: site for site in select_sites(model, trace, layers)}
        classes, backward = trace.classes, self.method == BACKWARD
        if backward:
            harness.require_classes(BACKWARD)
            if not classes:
                raise InputError(
                    f"{BACKWARD} requires class scores as the only output, but the oracle reads "
                    f"the outputs {get_row_shape(trace.outputs)}"
                )
        sums = Sums(classes, "unit" if units else "site", self.negatives if backward else None)
        if backward:
            # With zero counts first, to refuse an unsupported graph before the data pass.
            propagate_contributions(
                trace.graph, sites, sums.predicted.to(harness.device), self.negatives
            )
        accumulate(harness, sites, sums)
        if backward:
            sums.keep_contributions(
                propagate_contributions(trace.graph, sites, sums.predicted, self.negatives)
            )
        return sums

    def rank(self, sums: Sums, top: int, notes: dict[str, str]) -> Localization:
        """Rank channels by their fraction of their layer's sum, or layers by their top channel."""
        require_count("top", top, least=0)
        backward = self.method == BACKWARD
        if backward and not sums.treatment:
            raise InputError(f"these sums have no backward contributions: localize with {BACKWARD}")
        totals = {name: sums[name] for name in sums.layers}
        log_scores = compute_normalized_log_scores(
            {name: t.contributions if backward else t.sums for name, t in totals.items()},
            self.exponent,
        )
        if self.unit == "layer":
            log_scores = {name: values.max() for name, values in log_scores.items()}
        best = select_top_scores(log_scores, top) if log_scores and top else []
        suspects = [replace(suspect, score=math.exp(suspect.score)) for suspect in best]
        notes = notes | {"exponent": f"{self.exponent:g}"}
        if backward:
            notes["negatives"] = str(sums.treatment)
        neurons = sum(values.numel() for values in log_scores.values())
        return create_ranking_result(sums, suspects, self.method, self.unit, neurons, notes)
