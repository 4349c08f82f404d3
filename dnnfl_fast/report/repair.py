"""The result of a repair, for the terminal, JSON and a page."""

from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from dnnfl_fast.repairs import Repair
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Bars, Page, Screen, Section, Table


def contents(result: Repair, checkpoint: Path | None = None) -> Contents:
    """Return the report of `result`. `checkpoint` is where the repaired weights were saved."""
    return Contents(
        _create_record(result, checkpoint),
        lambda: _create_screen(result, checkpoint),
        lambda: _create_page(result, checkpoint),
    )


def _create_record(result: Repair, checkpoint: Path | None) -> dict[str, Any]:
    return {
        "repaired": result.repaired,
        "summary": result.summary,
        "checkpoint": checkpoint and str(checkpoint),
        "verdict": result.verdict,
        "suspects": [
            {"layer": layer, "index": [] if channel is None else [channel]}
            for layer, channel in result.suspects
        ],
        "before": result.before,
        "after": result.after,
        "metric": result.metric,
        "loss_before": result.loss_before,
        "loss_after": result.loss_after,
        "task": result.task,
        "outcome": result.outcome and asdict(result.outcome),
        "baselines": {name: asdict(outcome) for name, outcome in result.baselines.items()},
        "slice_effects": {name: asdict(each) for name, each in result.slice_effects.items()},
        "inputs": result.inputs,
        "steps": result.steps,
    }


def _create_screen(result: Repair, checkpoint: Path | None) -> Screen:
    tables = [Table(_list_columns(result), _list_rows(result))] if result.outcome else []
    tables += _create_slice_tables(result)
    facts = {"checkpoint": str(checkpoint or "none was written")} | _list_facts(result)
    return Screen(f"{_format_verdict(result)}: {result.summary}", tables, facts)


def _create_page(result: Repair, checkpoint: Path | None) -> Page:
    figures, sections = {f"held-out {result.metric} before": f"{result.before:.1%}"}, []
    if result.repaired:
        figures[f"{result.metric} after"] = f"{result.after:.1%}"
    if result.outcome:
        rows, outcomes = _list_rows(result), [result.outcome, *result.baselines.values()]
        percent = [100 * rate for rate in (result.before, *(o.accuracy for o in outcomes))]
        lead = "On inputs that had no part in the training or in choosing the remedy."
        lead += " Each baseline had the same budget." if result.baselines else ""
        bars = Bars([row[0] for row in rows], percent, f"held-out {result.metric}, %", [1])
        changed = [
            [layer, "all" if channel is None else channel] for layer, channel in result.suspects
        ]
        sections = [
            Section(
                "Effect of each change",
                lead,
                [bars, Table(_list_columns(result), rows, [1]), *_create_slice_tables(result)],
            ),
            Section(
                "Suspects", "What the repair may change.", [Table(["layer", "channel"], changed)]
            ),
        ]
    return Page(
        "repair",
        _format_verdict(result),
        "good" if result.repaired else "unsure",
        result.summary,
        _format_advice(result, checkpoint),
        sections,
        _list_facts(result) | {"steps": f"{result.steps:,} in each training run"},
        figures,
    )


def _format_advice(result: Repair, checkpoint: Path | None) -> str:
    if result.repaired:
        load = (
            f"Load `{checkpoint}`" if checkpoint else "Take the new weights with `apply` or `save`"
        )
        return f"{load}, and run `dnnfl localize` on fresh data to see whether a fault remains."
    if result.verdict in ("inputs", "labels"):
        return f"Fix the {result.verdict}, not the weights."
    if result.outcome:
        return (
            "Keep the weights as they are, or try more data, more `--steps` or other `--suspects`."
        )
    return "Keep the weights as they are, or name what to change with `--suspects`."


def _format_verdict(result: Repair) -> str:
    return "repaired" if result.repaired else "no repair"


def _list_columns(result: Repair) -> list[str]:
    loss = [] if result.metric == "accuracy" else ["loss"]
    return ["change", "remedy", f"held-out {result.metric}", "fixed", "broken", *loss]


def _list_rows(result: Repair) -> list[tuple[str, ...]]:
    tried = ({"suspects": result.outcome} if result.outcome else {}) | result.baselines
    rows = (
        (
            name.replace("_", " "),
            ", ".join(outcome.actions) or "none helped",
            f"{outcome.accuracy:.1%}",
            f"{outcome.fixed:,}",
            f"{outcome.broken:,}",
            f"{outcome.loss:.3g}",
        )
        for name, outcome in tried.items()
    )
    unchanged = "nothing", "", f"{result.before:.1%}", "", "", f"{result.loss_before:.3g}"
    return [row[: len(_list_columns(result))] for row in (unchanged, *rows)]


def _create_slice_tables(result: Repair) -> list[Table]:
    rows = [
        [
            "nothing" if name == "before" else name.replace("_", " "),
            *(f"{rate:.1%}" for rate in astuple(effect)),
        ]
        for name, effect in result.slice_effects.items()
    ]
    columns = ["change", "slice's error", "same wrong class", "accuracy outside it"]
    return [Table(columns, rows, [1])] if rows else []


def _list_facts(result: Repair) -> dict[str, str]:
    split = ", ".join(f"{n:,} {use.replace('_', ' ')}" for use, n in result.inputs.items() if n)
    return {"inputs": split}
