"""Refactored sources, for the terminal, JSON and a page."""

from collections import Counter
from typing import Any

from dnnfl_fast.code import OPERATORS, Variants
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Lines, Page, Screen, Section, Table

_COLUMNS = ["operator", "applied"]


def contents(result: Variants) -> Contents:
    record = {
        "verdict": _get_verdict(result),
        "summary": _format_summary(result),
        "history": list(result.history),
        "variants": _list_variant_records(result),
    }
    return Contents(record, lambda: _build_screen(result), lambda: _build_page(result))


def _list_variant_records(result: Variants) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "changed": result.changed and result.changed[index],
            "fitness": result.fitness and result.fitness[index],
            "steps": [step._asdict() for step in variant.steps],
            "source": variant.source,
        }
        for index, (name, variant) in enumerate(zip(result.names, result.variants, strict=True))
    ]


def _count_by_operator(result: Variants) -> list[tuple[str, str]]:
    counts = Counter(step.operator for variant in result.variants for step in variant.steps)
    return [(name, f"{counts[name]:,}") for name in OPERATORS]


def _get_verdict(result: Variants) -> str:
    return "unstable" if any(result.changed or ()) else "refactored"


def _format_summary(result: Variants) -> str:
    count, refactored_count = len(result.variants), sum(bool(v.steps) for v in result.variants)
    summary = f"Refactored {refactored_count:,} of {count:,} sources."
    if result.changed:
        summary = f"{sum(result.changed):,} of {count:,} predictions changed. {summary}"
    if result.history:
        summary += f" Mean fitness went from {result.history[0]:.3g} to {result.history[-1]:.3g}."
    return summary


def _build_screen(result: Variants) -> Screen:
    return Screen(_format_summary(result), [Table(_COLUMNS, _count_by_operator(result))])


def _build_page(result: Variants) -> Page:
    rows = [
        (row["name"], len(row["steps"]), row["changed"], row["fitness"])
        for row in sorted(_list_variant_records(result), key=lambda row: not row["changed"])
    ]
    columns = ["source", "refactorings", "prediction changed", "fitness"]
    column_indices = [index for index, cell in enumerate(rows[0]) if cell is not None]
    table = Table(
        [columns[index] for index in column_indices],
        [[row[index] for index in column_indices] for row in rows],
    )
    lead = "An operator is applied only where it is provably safe."
    sections = [
        Section("By operator", lead, [Table(_COLUMNS, _count_by_operator(result))]),
        Section("Sources", "result.json holds each variant's text and steps.", [table]),
    ]
    if result.history:
        curve = {"mean fitness": (range(len(result.history)), result.history)}
        lead = "Each generation keeps the fittest sources and refactors others at random."
        sections.insert(0, Section("Search", lead, [Lines(curve, "generation", "mean fitness")]))
    if (verdict := _get_verdict(result)) == "unstable":
        advice = "Train on the variants, or localize with the oracle of `Adapter.relation`."
        return Page("refactor", verdict, "bad", _format_summary(result), advice, sections)
    advice = "Test or train a model of source code on the variants; each keeps its label."
    return Page("refactor", verdict, "neutral", _format_summary(result), advice, sections)
