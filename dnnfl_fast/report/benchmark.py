"""A benchmark's result, for the terminal, JSON, CSV and a page."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from dnnfl_fast.evaluation import Benchmark, CaseResult, Figures
from dnnfl_fast.evaluation.paper import DEPTHS
from dnnfl_fast.evaluation.results import BREAKDOWNS, LABELS, PREDICTIONS
from dnnfl_fast.report import records
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Bars, Page, Screen, Section, Table

_ORACLE_DESCRIPTIONS = {PREDICTIONS: "the original's predictions", LABELS: "the true labels"}
_METRIC_COLUMNS = ["method", "faults", *(f"@{n}" for n in DEPTHS), "mean EXAM", "median"]
_VERDICT_COLUMNS = ["kind of fault", "faults", "ranked first", "confirmed", "wrongly confirmed"]
_VERDICT_LEGEND = (
    "Confirmed: the verdict names the fault's location, preprocessing or class order. "
    "Wrongly confirmed: it names another."
)
_CONTROL_COLUMNS = ["data", "verdict", "failing"]
_CONTROLS_TITLE = "The original model, diagnosed by auto"
_METRICS_LEGEND = (
    "@n counts the faults ranked within the first n. EXAM is the share of the units that are "
    "examined to reach the fault."
)


def contents(result: Benchmark) -> Contents:
    rows = [_build_outcome_row(outcome) | outcome.ranks for outcome in result.outcomes]
    return Contents(
        _build_record(result),
        lambda: _build_screen(result),
        lambda: _build_page(result),
        lambda: {"ranks.csv": records.to_csv(list(rows[0]), rows)},
    )


def _build_record(result: Benchmark) -> dict[str, Any]:
    return {
        "methods": result.methods,
        "units": result.units,
        "inputs": result.inputs,
        "accuracy": result.accuracy,
        "candidates": result.candidates,
        "cases": result.cases,
        "figures": {
            oracle: {by: list(map(asdict, result.figures(oracle, by))) for by in BREAKDOWNS}
            for oracle in result.oracles
        },
        "controls": list(map(asdict, result.controls)),
        "outcomes": [
            _build_outcome_row(outcome)
            | {"locations": outcome.case.locations, "ranks": outcome.ranks}
            for outcome in result.outcomes
        ],
    }


def _build_screen(result: Benchmark) -> Screen:
    """The overall tables and the verdicts come last, so that they stay on the screen."""
    parts: list[Table | str] = []
    for by, title, figures in _iterate_breakdowns(result, BREAKDOWNS[::-1]):
        previous_groups = ["", *(row.group for row in figures)]
        rows = [
            ["" if row.group == previous_group else row.group, *_format_cells(row)]
            for row, previous_group in zip(figures, previous_groups, strict=False)
        ]
        parts += [title, Table([by, *_METRIC_COLUMNS], rows)]
    for title, table in _build_verdict_tables(result):
        parts += [title, table]
    if result.controls:
        parts += [_CONTROLS_TITLE, Table(_CONTROL_COLUMNS, _format_control_rows(result))]
    return Screen("", parts, _build_facts(result))


def _build_page(result: Benchmark) -> Page:
    oracle = result.oracles[-1]
    overall = result.figures(oracle)[: len(result.methods)]
    best = max(overall, key=lambda row: (row.e_inspect[1], -(row.mean_exam or 0)))
    percentages = [100 * row.e_inspect[1] / row.cases for row in overall]
    bars = Bars(result.methods, percentages, "ranked first, %", [overall.index(best)])
    sections = [Section("Faults ranked first", f"Against {_ORACLE_DESCRIPTIONS[oracle]}.", [bars])]
    figures = {"faults": f"{result.cases:,}", "ranked first": f"{max(percentages):.0f}%"}
    sections += [Section(title, _VERDICT_LEGEND, [t]) for title, t in _build_verdict_tables(result)]
    for row in overall:
        if row.confirmed is not None:
            figures["confirmed by auto"] = _format_count(row.confirmed, row.cases)
            figures["wrongly confirmed"] = _format_count(row.wrongly_confirmed, row.cases)
    if result.controls:
        alarms = [index for index, control in enumerate(result.controls) if control.false_alarm]
        figures["false alarms"] = f"{len(alarms)} of {len(result.controls)}"
        table = Table(_CONTROL_COLUMNS, _format_control_rows(result), alarms)
        sections.append(
            Section(_CONTROLS_TITLE, "It has no fault, so none should be localized.", [table])
        )
    for by, title, rows in _iterate_breakdowns(result, BREAKDOWNS):
        table = Table([by, *_METRIC_COLUMNS], [[row.group, *_format_cells(row)] for row in rows])
        sections.append(Section(title, _METRICS_LEGEND, [table]))
    return Page(
        "benchmark",
        "measured",
        "neutral",
        f"The best method, {best.method}, ranks {best.e_inspect[1]:,} of {best.cases:,} faults "
        f"first among {result.units:,} units.",
        "Pass the best method for the kinds of fault that you expect to `dnnfl localize --method`.",
        sections,
        _build_facts(result),
        figures,
    )


def _build_verdict_tables(result: Benchmark) -> Iterator[tuple[str, Table]]:
    for oracle in result.oracles if "auto" in result.methods else ():
        figures = result.figures(oracle, "operator") + result.figures(oracle)[: len(result.methods)]
        rows = [
            [
                row.group,
                f"{row.cases:,}",
                *(
                    _format_count(count, row.cases)
                    for count in (row.e_inspect[1], row.confirmed, row.wrongly_confirmed)
                ),
            ]
            for row in figures
            if row.method == "auto"
        ]
        title = f"The verdicts of auto, against {_ORACLE_DESCRIPTIONS[oracle]}"
        yield title, Table(_VERDICT_COLUMNS, rows)


def _iterate_breakdowns(
    result: Benchmark, order: Sequence[str]
) -> Iterator[tuple[str, str, list[Figures]]]:
    for by in order:
        for oracle in result.oracles:
            if figures := result.figures(oracle, by):
                name = "Overall" if by == "overall" else f"By {by}"
                yield by, f"{name}, against {_ORACLE_DESCRIPTIONS[oracle]}", figures


def _build_facts(result: Benchmark) -> dict[str, str]:
    accuracy = "" if result.accuracy is None else f", {result.accuracy:.2%} right in the original"
    return {
        "faults": f"{result.cases:,} kept of {result.candidates:,}",
        "units": f"{result.units:,} in {len(result.layers):,} layers",
        "inputs": f"{result.inputs:,}{accuracy}",
        "paper": "Deep-SBFL (Li et al., 2023), on its own MNIST network of 1,510 neurons",
    }


def _format_control_rows(result: Benchmark) -> list[list[str]]:
    return [
        [control.data, control.verdict, f"{control.failing:.1%}"] for control in result.controls
    ]


def _format_count(count: int | None, total: int) -> str:
    return "" if count is None else f"{count:,} ({count / total:.0%})"


def _format_cells(row: Figures) -> list[str]:
    return [
        row.method if row.source == "measured" else f"{row.source}: {row.method}",
        f"{row.cases:,}",
        *(_format_count(count, row.cases) for count in row.e_inspect.values()),
        *("" if exam is None else f"{exam:.3f}" for exam in (row.mean_exam, row.median_exam)),
    ]


def _build_outcome_row(outcome: CaseResult) -> dict[str, Any]:
    return {
        "case": outcome.case.name,
        "operator": outcome.case.operator,
        "layer": outcome.case.locations[0][0],
        "oracle": outcome.oracle,
        "failing": outcome.failing,
        "accuracy_drop": outcome.accuracy_drop,
        "verdict": outcome.verdict,
        "confirmation": outcome.confirmation,
    }
