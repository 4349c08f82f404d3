"""The repair of a quantized model, for the terminal, JSON and a page."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from dnnfl_fast.repairs.quantization_result import QuantizationRepair
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Lines, Page, Screen, Section, Table, Tone

_FIELDS = (
    "repaired summary max_drop metric before after reference removed narrowed equalized "
    "rerounded nodes_to_exclude float_nodes ranges quantizer_count operation_count inputs"
)
_SUSPECT_FIELDS = ("layer", "kind", "node", "module", "score", "reason", "evidence")
_CHANGES = ("removed", "narrowed", "equalized", "rerounded")
_SCREEN_ROW_COUNT = 5


def contents(result: QuantizationRepair, checkpoint: Path | None = None) -> Contents:
    """Return the report of `result`. `checkpoint` is where its model was saved."""
    return Contents(
        _create_record(result, checkpoint),
        lambda: _create_screen(result, checkpoint),
        lambda: _create_page(result, checkpoint),
    )


def _create_record(result: QuantizationRepair, checkpoint: Path | None) -> dict[str, Any]:
    return {name: getattr(result, name) for name in _FIELDS.split()} | {
        "checkpoint": checkpoint and str(checkpoint),
        "suspects": [{name: getattr(s, name) for name in _SUSPECT_FIELDS} for s in result.suspects],
        "curve": [asdict(point) for point in result.curve],
        "costs": {name: asdict(cost) for name, cost in result.costs.items()},
    }


def _create_screen(result: QuantizationRepair, checkpoint: Path | None) -> Screen:
    changes, names = _create_change_table(result), result.nodes_to_exclude
    excluded = ", ".join(names[:_SCREEN_ROW_COUNT]) or "none"
    if len(names) > _SCREEN_ROW_COUNT:
        excluded += f" and {len(names) - _SCREEN_ROW_COUNT:,} more; result.json lists them"
    return Screen(
        f"{_format_verdict(result)}: {result.summary}",
        [Table(changes.columns, changes.rows[:_SCREEN_ROW_COUNT]), _create_cost_table(result)],
        {"model": str(checkpoint or "none was written"), "nodes_to_exclude": excluded}
        | _list_facts(result),
    )


def _create_page(result: QuantizationRepair, checkpoint: Path | None) -> Page:
    shares = [100 * point.float_share for point in result.curve]
    accuracies = [100 * point.accuracy for point in result.curve]
    target = 100 * max(0.0, result.reference - result.max_drop)
    series = {"searched": (shares, accuracies), "target": ([0, max(*shares, 1)], [target] * 2)}
    points = Table(
        ["in float", "adjusted quantizers", result.metric],
        [(f"{p.float_share:.1%}", p.adjusted_count, f"{p.accuracy:.1%}") for p in result.curve],
    )
    sections = [
        Section(
            f"{result.metric.capitalize()} against the share in float",
            "Each point is a model that ran on the inputs of the search. Adjustments raise "
            "the curve and move few operations or none to float.",
            [Lines(series, "operations in float, %", f"{result.metric}, %"), points],
        ),
        Section(
            "Before and after",
            "The latency is the fastest of a few runs on this machine.",
            [_create_cost_table(result)],
        ),
    ]
    if result.suspects:
        sections += [
            Section(
                "Changed quantizers",
                "The effect is each one's share of the error that all cause, injected singly.",
                [_create_change_table(result)],
            ),
            Section(
                "nodes_to_exclude",
                "To quantize again with your own tool, exclude these nodes.",
                [Table(["node"], [[name] for name in result.nodes_to_exclude])],
            ),
        ]
    figures = {
        f"held-out {result.metric} before": f"{result.before:.1%}",
        f"{result.metric} after": f"{result.after:.1%}",
        "operations in float": f"{len(result.float_nodes) / result.operation_count:.1%}",
    }
    tone: Tone = "good" if result.repaired else "unsure"
    advice, facts = _format_advice(result, checkpoint), _list_facts(result)
    return Page(
        "repair", _format_verdict(result), tone, result.summary, advice, sections, facts, figures
    )


def _create_change_table(result: QuantizationRepair) -> Table:
    changes = {name: change for change in _CHANGES for name in getattr(result, change)}
    rows = [
        (s.layer, s.kind, changes[s.layer], f"{s.score:.1%}", s.reason) for s in result.suspects
    ]
    return Table(["quantizer", "kind", "change", "effect", "reason"], rows)


def _create_cost_table(result: QuantizationRepair) -> Table:
    rates = {"before": result.before, "after": result.after}
    rows = [
        (name, f"{rates[name]:.1%}", f"{cost.size / 1e6:.3g} MB", f"{1e3 * cost.latency:.3g} ms")
        for name, cost in result.costs.items()
    ]
    return Table(["model", f"held-out {result.metric}", "size", "latency"], rows)


def _format_verdict(result: QuantizationRepair) -> str:
    if not result.repaired:
        return "target missed"
    return "repaired" if result.suspects else "within target"


def _format_advice(result: QuantizationRepair, checkpoint: Path | None) -> str:
    if not result.repaired:
        return (
            "The models differ in more than their precision. Run `dnnfl localize` with the same "
            "reference, or raise `--max-drop`."
        )
    if not result.suspects:
        return "Keep the model as it is."
    source = f"Use `{checkpoint}`" if checkpoint else "Take the result's `model`, or `save` it"
    return f"{source}, and measure it on the hardware that will run it."


def _list_facts(result: QuantizationRepair) -> dict[str, str]:
    counts = result.inputs
    return {"inputs": f"{counts['search']:,} for the search, {counts['held_out']:,} held out"}
