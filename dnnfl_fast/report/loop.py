"""The combined loop's result, for the terminal, JSON and a page."""

from dataclasses import asdict
from typing import Any

from dnnfl_fast.generate import Loop
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Lines, Page, Screen, Section, Table
from dnnfl_fast.significance import is_significant_gain

_COLUMNS = [
    "round",
    "parents",
    "generated",
    "FID",
    "failing",
    "kept",
    "LSC",
    "mutation score",
    "validation",
    "adopted",
]


def contents(result: Loop) -> Contents:
    return Contents(
        _build_record(result), lambda: _build_screen(result), lambda: _build_page(result)
    )


def _build_record(result: Loop) -> dict[str, Any]:
    field_names = "before", "after", "fixed", "broken", "validation", "stopped", "inputs"
    return {
        "verdict": _get_verdict(result),
        "summary": _format_summary(result),
        **{name: getattr(result, name) for name in field_names},
        "oracle": result.oracle and asdict(result.oracle),
        "rounds": [asdict(round_result) for round_result in result.rounds],
    }


def _get_verdict(result: Loop) -> str:
    if is_significant_gain(result.fixed, result.broken):
        return "improved"
    return "worse" if is_significant_gain(result.broken, result.fixed) else "no clear gain"


def _format_summary(result: Loop) -> str:
    return (
        f"The accuracy on {result.inputs['held_out']:,} held-out inputs went from "
        f"{result.before:.1%} to {result.after:.1%}. The loop stopped {result.stopped}."
    )


def _format_percent(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.1%}"


def _format_rows(result: Loop) -> list[list[str]]:
    return [
        [
            *(f"{count:,}" for count in (number, round_result.parents, round_result.generated)),
            "" if round_result.fid is None else f"{round_result.fid:.4g}",
            *(f"{count:,}" for count in (round_result.failing, round_result.kept)),
            *map(
                _format_percent,
                (round_result.coverage, round_result.mutation_score, round_result.validation),
            ),
            "yes" if round_result.adopted else "no",
        ]
        for number, round_result in enumerate(result.rounds, 1)
    ]


def _format_facts(result: Loop) -> dict[str, str]:
    facts = {
        "inputs": ", ".join(f"{n:,} {use.replace('_', ' ')}" for use, n in result.inputs.items())
    }
    if oracle := result.oracle:
        facts["majority"] = (
            f"decided {oracle.decided:,} of {oracle.inputs:,} labeled inputs: accuracy "
            f"{_format_percent(oracle.accuracy)}, "
            f"sensitivity {_format_percent(oracle.sensitivity)}, "
            f"specificity {_format_percent(oracle.specificity)}"
        )
    return facts


def _build_screen(result: Loop) -> Screen:
    headline = f"{_get_verdict(result)}: {_format_summary(result)}"
    return Screen(headline, [Table(_COLUMNS, _format_rows(result))], _format_facts(result))


def _build_page(result: Loop) -> Page:
    percent = [
        100 * x
        for x in (result.validation, *(round_result.validation for round_result in result.rounds))
    ]
    curve = Lines({"validation": (range(len(percent)), percent)}, "round", "accuracy, %")
    lead = "A round's model is adopted only if it is the best so far on the validation inputs."
    improved = _get_verdict(result) == "improved"
    return Page(
        "combined loop",
        _get_verdict(result),
        "good" if improved else "unsure",
        _format_summary(result),
        "Take the retrained `model`, and keep `tests`."
        if improved
        else "Keep your own weights, or try a larger pool or more `parents`.",
        [Section("Rounds", lead, [curve, Table(_COLUMNS, _format_rows(result))])],
        _format_facts(result),
        {
            "accuracy before": _format_percent(result.before),
            "accuracy after": _format_percent(result.after),
        },
    )
