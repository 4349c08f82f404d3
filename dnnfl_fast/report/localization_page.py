"""The page of a localization."""

import functools
from collections.abc import Callable
from typing import Any

from dnnfl_fast.diagnosis import DeepSbfl, Localization
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect, format_location
from dnnfl_fast.report.advice import format_advice
from dnnfl_fast.report.failures import create_failure_section, create_suspect_sections
from dnnfl_fast.report.page import (
    Bars,
    Cell,
    Page,
    Section,
    Table,
    Tone,
)
from dnnfl_fast.report.reference import create_comparison_sections
from dnnfl_fast.report.slices import (
    create_input_sections,
    create_slice_sections,
    is_slice_in_summary,
)
from dnnfl_fast.report.text import format_index
from dnnfl_fast.spectra import Spectrum, Sums, Suspect

_TONES: dict[str, Tone] = {
    "no-failures": "good",
    "anomalous": "unsure",
    "unlocalized": "unsure",
    "ranked": "neutral",
}


def create_page(result: Localization) -> Page:
    """Create the page, with the suspects first if the verdict names one."""
    suspect_sections = [
        *create_comparison_sections(result.comparison),
        *_create_layer_chart(result),
        *create_suspect_sections(result),
        *_create_suspect_table(result),
    ]
    failures, slices = create_failure_section(result), create_slice_sections(result)
    if result.is_from_slice:
        suspect_sections, slices = slices + suspect_sections, []
    failures = slices + failures if is_slice_in_summary(result) else failures + slices
    failures += create_input_sections(result)
    has_suspects_first = result.verdict in ("localized", "anomalous", "ranked")
    return Page(
        "localize",
        result.verdict,
        _TONES.get(result.verdict, "bad"),
        _format_headline(result) + result.summary,
        format_advice(result),
        [
            *(suspect_sections + failures if has_suspects_first else failures + suspect_sections),
            *_create_nonfinite_section(result),
        ],
        _describe_run(result),
        _list_figures(result),
    )


def _format_headline(result: Localization) -> str:
    """Return a sentence that names the first suspect, unless the summary begins with one."""
    if result.verdict not in ("localized", "ranked") or not result.suspects or result.is_from_slice:
        return ""
    best = result.suspects[0]
    location = format_location(best.layer, best.index)
    if result.verdict == "ranked":
        tied = f", tied with {best.ties - 1:,} more" if best.ties > 1 else ""
        return f"The first suspect is {location}{tied}. "
    return (
        "" if best.layer in result.summary.partition(". ")[0] else f"The fault is in {location}. "
    )


def _list_figures(result: Localization) -> dict[str, str]:
    failed = sum(tally.failed for tally in result.tests.values())
    tests = failed + sum(tally.passed for tally in result.tests.values())
    figures = {f"of {tests:,} tests fail": f"{failed / tests:.1%}"} if tests else {}
    if result.spectrum.excluded:
        figures["runs produced NaN or infinity"] = f"{result.spectrum.excluded:,}"
    if result.method == "auto" and result.verdict in ("localized", "anomalous", "unlocalized"):
        figures["confirmed among the suspects"] = f"{len(_list_confirmed_indices(result)):,}"
    if result.skipped:
        figures["files skipped"] = f"{len(result.skipped):,}"
    return figures


def _list_confirmed_indices(result: Localization) -> list[int]:
    return [
        index
        for index, s in enumerate(result.suspects)
        if isinstance(s, DiagnosedSuspect) and s.confirmed
    ]


def _create_layer_chart(result: Localization) -> list[Section]:
    if not result.suspects:
        return []
    spectrum, label = result.spectrum, f"its highest {result.method} score"
    marked = {result.suspects[0].layer}
    if result.method == "auto":
        best, label = dict.fromkeys(result.details.layers, 0.0), "the score of its first suspect"
        for suspect in result.suspects:
            best[suspect.layer] = max(suspect.score, best.get(suspect.layer, 0.0))
        marked = {result.suspects[index].layer for index in _list_confirmed_indices(result)}
    elif isinstance(spectrum, Sums):
        scoring = DeepSbfl(result.method, "layer", float(result.notes["exponent"]))
        best = dict.fromkeys(spectrum.layers, 0.0)
        best |= {s.layer: s.score for s in scoring.rank(spectrum, len(best), {}).suspects}
    else:
        assert isinstance(spectrum, Spectrum)
        best = {name: float(each.max()) for name, each in spectrum.scores(result.method).items()}
    highlighted = [index for index, name in enumerate(best) if name in marked]
    lead = f"Layers in execution order, each with {label}."
    bars = Bars(list(best), list(best.values()), "", highlighted)
    return [Section("Scores by layer", lead, [bars])]


def _create_suspect_table(result: Localization) -> list[Section]:
    if not result.suspects:
        return []
    format_outcomes = _create_outcome_formatter(result.spectrum)
    columns = ["rank", "layer", result.unit if result.unit == "channel" else "index", "score"]
    rows: list[list[Any]] = [
        [f"{s.rank:,.10g}", s.layer, format_index(s.index), s.score] for s in result.suspects
    ]
    for row, s in zip(rows, result.suspects, strict=True):
        row += (
            [s.confirmed, s.evidence]
            if isinstance(s, DiagnosedSuspect)
            else [s.ties, *format_outcomes(s)]
        )
    if result.method == "auto":
        lead = "A confirmed suspect scores at least 1. Any other score is a probability."
        columns += ["confirmed", "evidence"]
    else:
        lead = f"By {result.method}. Equal scores share their mean rank."
        measure = "mean output" if isinstance(result.spectrum, Sums) else "active"
        columns += ["ties", f"{measure} when failing", f"{measure} when passing"]
    return [Section("Suspects", lead, [Table(columns, rows, _list_confirmed_indices(result))])]


def _create_outcome_formatter(spectrum: Any) -> Callable[[Suspect], list[Cell]]:
    """Return a function that gives a suspect's cells for failing runs and for passing runs."""
    has_sums = isinstance(spectrum, Sums)
    get_layer = functools.cache(spectrum.__getitem__ if has_sums else spectrum.get_group_counts)

    def get_mean_outputs(suspect: Suspect) -> list[Cell]:
        totals = get_layer(suspect.layer)
        sums = totals.sums[:, *suspect.index].reshape(2, -1).mean(1)
        return list((sums / totals.terms).flip(0).tolist())

    def get_activity(suspect: Suspect) -> list[Cell]:
        counts = get_layer(suspect.layer)
        active, total = (
            each.expand_as(counts.active)[:, *suspect.index].reshape(2, -1).sum(1).tolist()
            for each in (counts.active, counts.total)
        )
        # With totals by position, an element may have no run of one outcome.
        return [f"{active[row] / total[row]:.1%}" if total[row] else "" for row in (1, 0)]

    return get_mean_outputs if has_sums else get_activity


def _create_nonfinite_section(result: Localization) -> list[Section]:
    if not (layers := result.spectrum.nonfinite):
        return []
    lead = "The layers that produced them, earliest first. These runs are in no count."
    return [Section("NaN and infinity", lead, [Table(["layer", "runs"], list(layers.items()))])]


def _describe_run(result: Localization) -> dict[str, str]:
    run, options = dict(result.details.run), {"method": result.method, "unit": result.unit}
    if isinstance(result.spectrum, Spectrum):
        threshold = result.spectrum.threshold
        options["threshold"] = "by layer" if isinstance(threshold, dict) else f"{threshold:g}"
    if provenance := result.spectrum.provenance:
        run["model"] = ", ".join(
            filter(None, [run.get("model"), f"fingerprint {provenance.model}"])
        )
        run["preprocessing"] = provenance.preprocessing or "none: the inputs were given as tensors"
        options["oracle"] = " ".join(provenance.oracles)
        run["settings"] = ", ".join(f"{k}={v}" for k, v in provenance.settings.items())
    return run | {"options": ", ".join(f"{k}={v}" for k, v in options.items())}
