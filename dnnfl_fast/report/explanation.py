"""The result of `explain`, for the terminal, JSON, CSV and the page."""

from collections import Counter
from dataclasses import asdict, fields
from typing import Any

from dnnfl_fast.explanations import Explanation, Pair, PairExample, Proportion
from dnnfl_fast.report import records
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import (
    Gallery,
    Lines,
    Page,
    Picture,
    Screen,
    Section,
    Table,
    Tone,
)

_COLUMNS = "relation", "violate", "agree", "other reasons", "violations", "hidden defects"
_RATES = (
    "Violations are a share of all pairs, and hidden defects of those that keep their class; "
    "95% intervals are in brackets."
)
_PAIR_COLUMNS = "input", "relation", "class", "IoU"
_TERMINAL_ROWS, _PAGE_ROWS, _BIN_COUNT = 5, 200, 10
_TONES: dict[str, Tone] = {"inconclusive": "unsure", "no-failures": "good"}


def contents(result: Explanation) -> Contents:
    columns = [field.name for field in fields(Pair)]
    pairs = [{name: getattr(pair, name) for name in columns} for pair in result.pairs]
    record = {
        "verdict": result.verdict,
        "summary": result.summary,
        "steps": result.steps,
        "min_iou": result.min_iou,
        "relations": {
            name: asdict(counts)
            | {"violations": _serialize_proportion(counts.violations)}
            | {"hidden_defects": _serialize_proportion(counts.hidden_defects)}
            for name, counts in result.relations.items()
        },
        "pairs": pairs,
    }
    return Contents(
        record,
        lambda: _build_screen(result),
        lambda: _build_page(result),
        lambda: {"pairs.csv": records.to_csv(columns, pairs)},
    )


def _serialize_proportion(proportion: Proportion) -> dict[str, Any]:
    return {"rate": proportion.rate, "interval": list(proportion.interval)}


def _build_screen(result: Explanation) -> Screen:
    tables = [
        Table(_COLUMNS, _format_relation_rows(result)),
        Table(_PAIR_COLUMNS, _format_defect_rows(result)[:_TERMINAL_ROWS]),
    ]
    return Screen(
        f"{result.verdict}: {result.summary}", tables, {"rates": _RATES} | _describe_method(result)
    )


def _build_page(result: Explanation) -> Page:
    total, table = result.total, Table(_COLUMNS, _format_relation_rows(result))
    sections = [Section("Pairs by relation", _RATES, [table])]
    descriptions = {
        "hidden": (
            "Same class, other reasons",
            "Each prediction depends on the outlined pixels. These pairs share the "
            "fewest, once the follow-up's mask is moved back onto the original.",
        ),
        "agreed": ("Same class, same reasons", "The best overlap under each relation."),
        "violated": ("Another class", "The first pairs whose prediction the relation changed."),
    }
    for outcome, (title, lead) in descriptions.items():
        examples = [example for example in result.examples if example.pair.outcome == outcome]
        if examples:
            examples.sort(key=lambda example: example.pair.iou or 0)
            sections.append(
                Section(title, lead, [Gallery([_build_gallery_group(result, e) for e in examples])])
            )
    if total.hidden_defects.denominator > total.blank:
        lead = f"Pairs below an IoU of {result.min_iou:g} are hidden defects."
        sections.append(
            Section("How far explanations overlap", lead, [_build_iou_histogram(result)])
        )
    if defect_rows := _format_defect_rows(result):
        lead = "Least overlap first. pairs.csv holds every pair."
        sections.append(Section("Hidden defects", lead, [Table(_PAIR_COLUMNS, defect_rows)]))
    figures = {
        "pairs": f"{len(result.pairs):,}",
        "change their class": f"{total.violated:,}",
        "keep it for other reasons": f"{total.hidden:,}",
    }
    return Page(
        "explain",
        result.verdict,
        _TONES.get(result.verdict, "bad"),
        result.summary,
        _get_advice(result),
        sections,
        _describe_method(result),
        figures,
    )


def _get_advice(result: Explanation) -> str:
    if result.verdict == "no-failures":
        return "Nothing to fix under these relations. More images narrow the intervals."
    if result.verdict == "inconclusive":
        return "Check the preprocessing, and look for NaN, with `dnnfl localize`."
    relations = result.relations
    if result.verdict == "violations":
        name = max(relations, key=lambda name: relations[name].violated)
        return (
            f"Rank the neurons behind them with `dnnfl localize --oracle {name} --method ochiai`."
        )
    name = max(relations, key=lambda name: relations[name].hidden_defects.rate or 0)
    return (
        "See below whether the masks leave the object for its background. To rank the neurons "
        f"behind these pairs, run `dnnfl localize --oracle hidden-{name} --method ochiai`."
    )


def _format_relation_rows(result: Explanation) -> list[tuple[str, ...]]:
    return [
        (
            name,
            *(f"{count:,}" for count in (counts.violated, counts.agreed, counts.hidden)),
            str(counts.violations),
            str(counts.hidden_defects),
        )
        for name, counts in result.relations.items()
    ]


def _format_defect_rows(result: Explanation) -> list[tuple[str, ...]]:
    hidden = sorted((p for p in result.pairs if p.outcome == "hidden"), key=lambda p: p.iou or 0)
    return [
        (pair.input, pair.relation, _get_class_name(result, pair.prediction), f"{pair.iou:.3f}")
        for pair in hidden[:_PAGE_ROWS]
    ]


def _build_gallery_group(result: Explanation, example: PairExample) -> tuple[str, list[Picture]]:
    pair = example.pair
    captions = (
        f"original: {_get_class_name(result, pair.prediction)}",
        f"{pair.relation}: {_get_class_name(result, pair.follow_up_prediction)}",
    )
    pictures = list(map(Picture, example.images, captions, example.masks or (None, None)))
    return pair.input if pair.iou is None else f"IoU {pair.iou:.2f}, {pair.input}", pictures


def _build_iou_histogram(result: Explanation) -> Lines:
    """Plot, for each relation, the share of compared pairs in each tenth of the range of IoU."""
    series = {}
    for name, counts in result.relations.items():
        if compared_count := counts.hidden_defects.denominator - counts.blank:
            ious = (p.iou for p in result.pairs if p.relation == name and not p.blank)
            bins = Counter(
                min(int(iou * _BIN_COUNT), _BIN_COUNT - 1) for iou in ious if iou is not None
            )
            shares = [100 * bins[index] / compared_count for index in range(_BIN_COUNT)]
            series[name] = [(index + 0.5) / _BIN_COUNT for index in range(_BIN_COUNT)], shares
    return Lines(series, "IoU of the two masks", "pairs, %")


def _get_class_name(result: Explanation, index: int) -> str:
    return result.class_names.get(index, f"class {index}")


def _describe_method(result: Explanation) -> dict[str, str]:
    method = (
        f"Integrated Gradients from black in {result.steps} steps; "
        f"reasons differ below an IoU of {result.min_iou:g}"
    )
    return {"explanations": method}
