"""The result of a vote among implementations."""

from dataclasses import asdict
from typing import Any

from dnnfl_fast.comparison import Comparison, Dispute
from dnnfl_fast.report import records
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import (
    Bars,
    Block,
    Cell,
    Facts,
    Gallery,
    Page,
    Picture,
    Screen,
    Section,
    Table,
)

_TERMINAL_ROW_COUNT, _PAGE_ROW_COUNT = 5, 200
_TONES_AND_ADVICE: dict[str, tuple[Any, str]] = {
    "agree": ("good", "A fault that all of them share would not show here."),
    "undecided": ("unsure", "Add an implementation, or widen the tolerance."),
    "dissent": (
        "bad",
        "Localize the most frequent dissenter's fault, with the majority as the oracle or one of "
        "the others as its reference. A majority can be wrong too.",
    ),
}


def contents(result: Comparison) -> Contents:
    standings = [asdict(standing) for standing in result.standings]
    record = {
        "verdict": result.verdict,
        "summary": result.summary,
        "dissenters": result.dissenters,
        "inputs": result.inputs,
        "disputed": result.disputed,
        "undecided": result.undecided,
        "tolerance": result.tolerance,
        "task": result.task,
        "standings": standings,
        "agreement": result.agreement.tolist(),
        "disputes": [
            {name: value for name, value in vars(dispute).items() if name != "pixels"}
            for dispute in result.disputes
        ],
    }

    def format_files() -> dict[str, str]:
        table = _build_dispute_table(result, len(result.disputes), prefix="answer of ")
        rows = (dict(zip(table.columns, row, strict=True)) for row in table.rows)
        return {
            "standings.csv": records.to_csv(list(standings[0]), standings),
            "disputes.csv": records.to_csv(list(table.columns), rows),
        }

    return Contents(
        record, lambda: _build_screen(result), lambda: _build_page(result), format_files
    )


def _build_voter_table(result: Comparison) -> Table:
    has_labels = result.standings[0].correct is not None
    return Table(
        ["implementation", "dissents", "crashes", *["correct"] * has_labels],
        [[s.name, s.dissents, s.crashes, *[s.correct] * has_labels] for s in result.standings],
    )


def _build_dispute_table(result: Comparison, row_count: int, prefix: str = "") -> Table:
    def format_cell(answer: int | float | None, default: str) -> Cell:
        if answer is None:
            return default
        return result.class_names.get(answer, answer) if isinstance(answer, int) else answer

    def format_row(dispute: Dispute) -> list[Cell]:
        return [
            dispute.input,
            ", ".join(dispute.dissenters) or "no majority",
            *[format_cell(dispute.expected, "")] * result.votes_on_classes,
            *[format_cell(dispute.label, "")] * has_labels,
            *(format_cell(answer, "crashed") for answer in dispute.answers.values()),
        ]

    has_labels = result.votes_on_classes and result.standings[0].correct is not None
    columns = ["input", "dissenters", *["majority"] * result.votes_on_classes]
    columns += [*["label"] * has_labels, *(prefix + standing.name for standing in result.standings)]
    return Table(columns, [format_row(dispute) for dispute in result.disputes[:row_count]])


def _list_facts(result: Comparison) -> dict[str, str]:
    facts = {f"{s.name} raised": s.error for s in result.standings if s.error}
    if len(result.disputes) < result.disputed:
        facts["listed"] = f"the first {len(result.disputes):,} of {result.disputed:,} disputes"
    return facts


def _build_screen(result: Comparison) -> Screen:
    facts = _list_facts(result)
    if len(result.disputes) > _TERMINAL_ROW_COUNT:
        facts["disputes"] = f"{result.disputed:,} in all; --json and --out list them"
    tables = [_build_voter_table(result), _build_dispute_table(result, _TERMINAL_ROW_COUNT)]
    return Screen(f"{result.verdict}: {result.summary}", tables, facts)


def _build_page(result: Comparison) -> Page:
    names = [standing.name for standing in result.standings]
    dissents = [standing.dissents for standing in result.standings]
    blocks: list[Block] = [_build_voter_table(result)]
    if result.dissenters:
        blocks.insert(0, Bars(names, dissents, "dissents", [names.index(result.dissenters[0])]))
    if facts := _list_facts(result):
        blocks.append(Facts(facts))
    pairs = [[name, *row] for name, row in zip(names, result.agreement.tolist(), strict=True)]
    sections = [
        Section("Implementations", "A dissent is an input with a majority against it.", blocks),
        Section(
            "Agreement",
            f"Of {result.inputs:,} inputs, those on which each pair gives the same answer.",
            [Table(["implementation", *names], pairs)],
        ),
    ]
    if result.disputes:
        pictures = [
            (
                dispute.input,
                [Picture(dispute.pixels, ", ".join(dispute.dissenters) or "no majority")],
            )
            for dispute in result.disputes
            if dispute.pixels is not None
        ]
        answer = "class" if result.votes_on_classes else "loss against the winning prediction"
        if result.tolerance is not None:
            answer = "largest difference from the winning output"
        table = _build_dispute_table(result, _PAGE_ROW_COUNT)
        lead = f"The first {len(table.rows):,}, with each implementation's {answer}."
        sections.append(
            Section("Disputes", lead, [Gallery(pictures), table] if pictures else [table])
        )
    tone, advice = _TONES_AND_ADVICE[result.verdict]
    return Page("compare", result.verdict, tone, result.summary, advice, sections)
