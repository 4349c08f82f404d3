"""The result of source-level mutation testing."""

from typing import Any

from dnnfl_fast.mutation import Scores, source
from dnnfl_fast.report import records
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Facts, Page, Screen, Section, Table


def contents(result: source.SourceAssessment) -> Contents:
    rows = _build_mutant_rows(result)
    record = {
        **_summarize_scores(result.scores),
        "controls": result.controls and _summarize_scores(result.controls),
        "inputs": result.scores.inputs,
        "correct": result.scores.correct,
        "max_error_rate": result.scores.max_error_rate,
        "mutants": rows,
        "failures": [
            {"operator": mutant.operator, "target": mutant.target, "error": error}
            for mutant, error in result.failures
        ],
    }
    return Contents(
        record,
        lambda: _build_screen(result),
        lambda: _build_page(result),
        lambda: {"mutants.csv": records.to_csv(list(rows[0]), rows)},
    )


def _summarize_scores(scores: Scores) -> dict[str, float | None]:
    names = "mutation_score", "average_error_rate", "label_change_rate"
    return {name: getattr(scores, name) for name in names}


def _build_mutant_rows(result: source.SourceAssessment) -> list[dict[str, Any]]:
    scores = result.scores
    return [
        {
            "operator": mutant.operator,
            "target": mutant.target,
            "errors": int(scores.errors[row]),
            "killed_classes": int(scores.killed[row].sum()),
            "kept": bool(scores.kept[row]),
        }
        for row, mutant in enumerate(result.mutants)
    ]


def _format_summary(result: source.SourceAssessment) -> str:
    scores, controls = result.scores, result.controls
    if not scores.correct:
        return "The original gets no input right, so there is no mutation score."
    if scores.mutation_score is None:
        return f"Every mutant's error rate is above {scores.max_error_rate:.0%}, so none counts."
    noise = f"; retraining without a fault scores {controls.mutation_score:.1%}" if controls else ""
    kept = int(scores.kept.sum())
    return f"The mutation score is {scores.mutation_score:.1%} over {kept:,} mutants{noise}."


def _build_table(result: source.SourceAssessment) -> Table:
    return Table(
        ["operator", "target", "errors", "killed classes", "counts"],
        [
            [*list(row.values())[:-1], "yes" if row["kept"] else "no"]
            for row in _build_mutant_rows(result)
        ],
    )


def _build_facts(result: source.SourceAssessment) -> dict[str, str]:
    scores = result.scores
    facts = {"inputs": f"{scores.inputs:,}, of which the original gets {scores.correct:,} right"}
    for mutant, error in result.failures:
        facts[f"not trained: {mutant.operator}, {mutant.target}"] = error
    return facts


def _build_screen(result: source.SourceAssessment) -> Screen:
    return Screen(_format_summary(result), [_build_table(result)], _build_facts(result))


def _build_page(result: source.SourceAssessment) -> Page:
    lead = "Errors are counted on the inputs that the original gets right."
    return Page(
        "source-level mutation",
        "unscored" if result.scores.mutation_score is None else "scored",
        "neutral",
        _format_summary(result),
        "Add test inputs that reveal the mutants with few killed classes.",
        [Section("Mutants", lead, [_build_table(result), Facts(_build_facts(result))])],
    )
