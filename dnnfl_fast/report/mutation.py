"""The result of mutation testing, for the terminal, JSON, CSV and a page."""

import re
from functools import partial
from statistics import fmean
from typing import Any

from dnnfl_fast import mutation
from dnnfl_fast.report import records
from dnnfl_fast.report.frame import Content, Contents
from dnnfl_fast.report.page import Bars, Page, Screen, Section, Table
from dnnfl_fast.report.text import format_index

_OPERATOR_COLUMNS = ["operator", "mutants", "killed", "discarded", "label change rate"]


def contents(result: mutation.Assessment) -> Contents:
    return Contents(
        _build_record(result),
        lambda: _build_screen(result),
        lambda: _build_page(result),
        lambda: _build_files(result),
    )


def _build_record(result: mutation.Assessment) -> dict[str, Any]:
    scores = result.scores
    return {
        "mutation_score": scores.mutation_score,
        "average_error_rate": scores.average_error_rate,
        "label_change_rate": scores.label_change_rate,
        "threshold": scores.threshold,
        "inputs": scores.inputs,
        "correct": scores.correct if result.labelled else None,
        "task": result.task.name,
        "classes": scores.classes,
        "max_error_rate": scores.max_error_rate,
        "mutants": _build_mutant_rows(result),
    }


def _build_files(result: mutation.Assessment) -> dict[str, Content]:
    rows = [row | {"units": " ".join(map(str, row["units"]))} for row in _build_mutant_rows(result)]
    return {
        "mutants.json": partial(mutation.save, result.mutants),
        "mutants.csv": records.to_csv(list(rows[0]), rows),
    }


def _build_screen(result: mutation.Assessment) -> Screen:
    return Screen(
        "", [Table(_OPERATOR_COLUMNS, _summarize_operators(result))], _build_facts(result)
    )


def _build_page(result: mutation.Assessment) -> Page:
    scores, facts = result.scores, _build_facts(result)
    kept, killed = int(scores.kept.sum()), scores.killed[scores.kept]
    lead = "A mutant is killed if it fails on an input that the original model passes."
    if not result.labelled and scores.classes is None:
        lead = "A mutant is killed if it fails the task's test against the original's predictions."
    sections = [
        Section("By operator", lead, [Table(_OPERATOR_COLUMNS, _summarize_operators(result))])
    ]
    if scores.mutation_score is None:
        verdict = "no score"
        summary = (
            f"The mutation score is {facts['mutation score']}. On average, {len(result.mutants):,} "
            f"mutants change the prediction for {facts['label change rate']} of the inputs."
        )
        advice = "Use labelled data with inputs that the original model passes."
        if scores.correct:
            advice = "Draw milder mutants with a lower `--ratio`, or raise `--max-error-rate`."
    elif scores.classes is None:
        verdict = "scored"
        summary = (
            f"The mutation score is {scores.mutation_score:.2%}: the inputs kill "
            f"{int(killed.sum()):,} of {kept:,} mutants."
        )
        advice = (
            "Add inputs that exercise the layers of the surviving mutants, then score against the "
            "same mutants with `--mutants mutants.json`."
        )
    else:
        verdict, survivor_count = "scored", int((~killed.any(1)).sum())
        summary = (
            f"The mutation score is {scores.mutation_score:.2%}. That is the share of classes "
            f"whose inputs kill a mutant, on average over {kept:,} mutants, of which "
            f"{survivor_count:,} survive every input."
        )
        advice = (
            "Add inputs of the classes that kill the fewest mutants, then score against the same "
            "mutants with `--mutants mutants.json`."
        )
        percentages = 100 * killed.double().mean(0)
        names = [result.class_names.get(index, str(index)) for index in range(len(percentages))]
        weakest = percentages.argsort(stable=True)[: min(3, len(percentages) // 2)].tolist()
        bars = Bars(names, percentages.tolist(), "mutants killed, %", weakest)
        sections.insert(0, Section("By class", "The weakest classes are highlighted.", [bars]))
    figures = {name: value for name, value in facts.items() if re.fullmatch(r"[\d.]+%", value)}
    return Page(
        "mutate",
        verdict,
        "unsure" if scores.mutation_score is None else "neutral",
        summary,
        advice,
        [*sections, _build_mutants_section(result)],
        {name: value for name, value in facts.items() if name not in figures},
        figures,
    )


def _build_mutants_section(result: mutation.Assessment) -> Section:
    kill_key = "killed" if result.scores.classes is None else "killed_classes"
    kill_column = "killed" if result.scores.classes is None else "classes killed"
    columns = ["operator", "layer", "units", kill_column, "error rate", "label change rate"]
    rows = [
        [
            row["operator"],
            row["layer"],
            format_index(row["units"]),
            row[kill_key],
            None if row["error_rate"] is None else f"{row['error_rate']:.2%}",
            f"{row['label_change_rate']:.2%}",
            row["kept"],
        ]
        for row in sorted(
            _build_mutant_rows(result),
            key=lambda row: (row[kill_key] or 0, row["label_change_rate"]),
        )
    ]
    lead = "The mutants that the data detects least come first."
    return Section("Mutants", lead, [Table([*columns, "counted"], rows)])


def _summarize_operators(result: mutation.Assessment) -> list[tuple[str, ...]]:
    by_operator: dict[str, list[dict[str, Any]]] = {}
    for row in _build_mutant_rows(result):
        by_operator.setdefault(row["operator"], []).append(row)
    correct = result.scores.correct
    return [
        (
            operator,
            f"{len(rows):,}",
            f"{sum(row['killed'] for row in rows):,}" if correct else "",
            f"{sum(not row['kept'] for row in rows):,}" if correct else "",
            f"{fmean(row['label_change_rate'] for row in rows):.2%}",
        )
        for operator, rows in by_operator.items()
    ]


def _build_facts(result: mutation.Assessment) -> dict[str, str]:
    scores = result.scores
    limit = f"{100 * scores.max_error_rate:g}%"
    reason = f"every mutant's error rate is above {limit}"
    if not scores.correct:
        reason = "the model passes no input" if result.labelled else "the data has no labels"
    correct_note = f", of which the model gets {scores.correct:,} right" if result.labelled else ""
    facts = {
        "mutation score": _format_percent(scores.mutation_score, reason),
        "average error rate": _format_percent(scores.average_error_rate, reason),
        "label change rate": _format_percent(scores.label_change_rate, "there are no inputs"),
        "detection threshold": _format_percent(scores.threshold, "it requires two inputs"),
        "inputs": f"{scores.inputs:,}{correct_note}",
    }
    if discarded := int((~scores.kept).sum()):
        facts["discarded"] = f"{discarded:,}, for an error rate above {limit}"
    return facts


def _format_percent(fraction: float | None, reason: str) -> str:
    return f"undefined: {reason}" if fraction is None else f"{fraction:.2%}"


def _build_mutant_rows(result: mutation.Assessment) -> list[dict[str, Any]]:
    scores = result.scores
    killed, kept = scores.killed.sum(1).tolist(), scores.kept.tolist()
    errors = scores.error_rates
    return [
        {
            "operator": mutant.operator,
            "layer": mutant.layer,
            "units": list(mutant.units),
            "label_change_rate": int(scores.changes[row]) / scores.inputs,
            "error_rate": None if errors is None else float(errors[row]),
            "killed_classes": None if errors is None or scores.classes is None else killed[row],
            "kept": kept[row],
            "killed": None if errors is None else killed[row] > 0,
        }
        for row, mutant in enumerate(result.mutants)
    ]
