"""Localizing with one of the published formulas."""

from dnnfl_fast.diagnosis.localization import Localization
from dnnfl_fast.spectra import Accumulator, Spectrum, Suspect


def rank_spectrum(spectrum: Spectrum, method: str, top: int, notes: dict[str, str]) -> Localization:
    """Rank the `top` neurons of `spectrum` by the formula `method`."""
    suspects = spectrum.top(top, method)
    return create_ranking_result(spectrum, suspects, method, spectrum.unit, spectrum.neurons, notes)


def create_ranking_result(
    spectrum: Accumulator,
    suspects: list[Suspect],
    method: str,
    unit: str,
    neurons: int,
    notes: dict[str, str],
) -> Localization:
    """Create a formula's result. It has suspects only if there are failing and passing runs."""
    passed, failed, excluded = spectrum.passed, spectrum.failed, spectrum.excluded
    if passed and failed:
        verdict = "ranked"
        summary = (
            f"Ranked {neurons:,} {unit}s in {len(spectrum.layers)} layers by "
            f"{method}, from {failed:,} failing and {passed:,} passing runs."
        )
    elif failed:
        verdict = "unlocalized"
        summary = f"All {failed:,} runs failed; with no passing run, there is nothing to rank by."
        if "reference" in spectrum.tests and "tolerance" in notes:
            summary += (
                " The outputs are compared with the reference's numerically. To compare "
                'predictions instead, name the task, such as task="classification" (--task '
                "classification), without a tolerance."
            )
    else:
        verdict = "unlocalized" if excluded else "no-failures"
        summary = f"None of {passed:,} runs failed, so there is nothing to rank."
    summary += format_exclusions(spectrum)
    shown = suspects if verdict == "ranked" else []
    return Localization(verdict, summary, shown, method, unit, neurons, spectrum, notes)


def format_exclusions(spectrum: Accumulator) -> str:
    """Return a sentence about the excluded runs, to append to a summary, or an empty string."""
    if not (excluded := spectrum.excluded):
        return ""
    if (first := next(iter(spectrum.nonfinite), None)) is None:
        return f" {excluded:,} more runs got no verdict from the oracle, and are excluded."
    return f" {excluded:,} more runs produced NaN or infinity, first in {first}, and are excluded."
