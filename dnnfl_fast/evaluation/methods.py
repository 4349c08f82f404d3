"""The methods that the benchmark compares. Each is a function from a trial to a ranking."""

from collections.abc import Callable
from functools import partial

import torch

from dnnfl_fast import kernels
from dnnfl_fast.api import localize
from dnnfl_fast.diagnosis import deep_sbfl
from dnnfl_fast.diagnosis.contributions import propagate_contributions
from dnnfl_fast.evaluation.metrics import Ranking
from dnnfl_fast.evaluation.trial import Trial

RankingMethod = Callable[[Trial], Ranking]


def _tie_without_both_outcomes(score: RankingMethod) -> RankingMethod:
    """Wrap `score` so that all units tie unless some tests pass and some fail, as in `localize`."""

    def rank_units(trial: Trial) -> Ranking:
        if trial.spectrum.passed and trial.spectrum.failed:
            return score(trial)
        return {name: torch.zeros(site.channels) for name, site in trial.units.items()}

    return rank_units


def _score_spectrum(formula: str, trial: Trial) -> Ranking:
    return trial.spectrum.scores(formula)


def _score_forward(trial: Trial) -> Ranking:
    return deep_sbfl.compute_normalized_log_scores(
        {name: trial.sums[name].sums for name in trial.units}
    )


def _score_backward(negatives: str, trial: Trial) -> Ranking:
    contributions = propagate_contributions(
        trial.graph, trial.units, trial.sums.predicted, negatives
    )
    return deep_sbfl.compute_normalized_log_scores(contributions)


def _score_randomly(trial: Trial) -> Ranking:
    generator = torch.Generator().manual_seed(trial.seed)
    return {
        name: torch.rand(site.channels, generator=generator, dtype=torch.float64)
        for name, site in trial.units.items()
    }


def _run_auto(trial: Trial) -> Ranking:
    return localize(trial.model, (trial.inputs, trial.expected), pictures=False, **trial.options)


METHODS: dict[str, RankingMethod] = {
    "auto": _run_auto,
    deep_sbfl.FORWARD: _tie_without_both_outcomes(_score_forward),
    deep_sbfl.BACKWARD: _tie_without_both_outcomes(partial(_score_backward, "move")),
    f"{deep_sbfl.BACKWARD}-keep": _tie_without_both_outcomes(partial(_score_backward, "keep")),
    **{
        formula: _tie_without_both_outcomes(partial(_score_spectrum, formula))
        for formula in kernels.FORMULAS
    },
    "random": _score_randomly,
}
