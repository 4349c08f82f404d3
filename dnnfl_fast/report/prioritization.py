"""An order of inputs, for the terminal, JSON, CSV and the page."""

import math
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dnnfl_fast.adequacy import Prioritization
from dnnfl_fast.report import records
from dnnfl_fast.report.coverage import get_profile_files, sample_curve_points
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Gallery, Lines, Page, Picture, Screen, Section, Table

_PAGE_ROWS = 100
_MAX_NAME_LENGTH = 32
_METHOD_COLUMNS = ["method", "APFD", "errors in the first tenth"]


def contents(result: Prioritization, rows: int = 10) -> Contents:
    """`rows` is how many inputs the terminal shows."""
    order, failed = _serialize_order(result), result.failed
    displayed = [_truncate_class_names(row) for row in order[: max(rows, _PAGE_ROWS)]]
    record = {
        "method": result.method,
        "inputs": len(order),
        "errors": None if failed is None else int(failed.sum()),
        "apfd": {name: ranking.apfd for name, ranking in result.rankings.items()},
        "order": order,
    }
    return Contents(
        record,
        partial(_build_screen, result, displayed[:rows]),
        partial(_build_page, result, displayed[:_PAGE_ROWS]),
        lambda: {
            "order.csv": records.to_csv(list(order[0]), order),
            **get_profile_files(result.profile),
        },
    )


def _serialize_order(result: Prioritization) -> list[dict[str, Any]]:
    first, *others = result.rankings
    order = result.rankings[first].order
    scores = result.rankings[first].scores[order]
    columns = {
        "rank": range(1, len(order) + 1),
        "input": result.files,
        # JSON has no infinity; the largest finite number still sorts first.
        "score": [min(score, sys.float_info.max) for score in scores.tolist()],
    }
    for name, classes in (("predicted", result.predictions), ("label", result.labels)):
        if classes is not None:
            columns[name] = [result.class_names.get(c, str(c)) for c in classes[order].tolist()]
    if (failed := result.failed) is not None:
        columns["error"] = failed[order].tolist()
    for name in others:
        columns[f"rank by {name}"] = (result.rankings[name].order.argsort()[order] + 1).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _truncate_class_names(row: dict[str, Any]) -> dict[str, Any]:
    """ImageNet's class names list their synonyms."""
    long_keys = (key for key in ("predicted", "label") if len(row.get(key, "")) > _MAX_NAME_LENGTH)
    return row | {key: f"{row[key][: _MAX_NAME_LENGTH - 1]}…" for key in long_keys}


def _build_table(order: list[dict[str, Any]]) -> Table:
    def format_cell(value: Any) -> Any:
        return math.inf if value == sys.float_info.max else "" if value is False else value

    return Table(list(order[0]), [list(map(format_cell, row.values())) for row in order])


def _count_cumulative_errors(result: Prioritization) -> dict[str, Tensor]:
    """Return, by method, the errors among its first 0, 1, 2, ... inputs. Empty without errors."""
    failed = result.failed
    if failed is None or not failed.any():
        return {}
    return {
        name: torch.nn.functional.pad(failed[ranking.order].cumsum(0), (1, 0))
        for name, ranking in result.rankings.items()
    }


def _get_decile_size(result: Prioritization) -> int:
    return -(-len(result.names) // 10)


def _format_method_rows(result: Prioritization) -> list[list[str]]:
    return [
        [
            name,
            f"{result.rankings[name].apfd:.3f}",
            f"{error_counts[_get_decile_size(result)] / error_counts[-1]:.1%}",
        ]
        for name, error_counts in _count_cumulative_errors(result).items()
    ]


def _summarize(result: Prioritization) -> str:
    ordered = f"{len(result.names):,} inputs are ordered by {result.method}"
    if result.failed is None:
        return (
            f"{ordered}, the likeliest errors first."
            if result.method != "random"
            else f"{ordered}."
        )
    if (error_counts := _count_cumulative_errors(result).get(result.method)) is None:
        return f"{ordered}. The model gets them all right, so APFD is undefined."
    return (
        f"The first tenth of the inputs holds "
        f"{int(error_counts[_get_decile_size(result)]):,} of the "
        f"{int(error_counts[-1]):,} errors. {ordered}, with an APFD of {result.apfd:.3f}; "
        "a random order expects 0.5."
    )


def _build_screen(result: Prioritization, order: list[dict[str, Any]]) -> Screen:
    tables = [_build_table(order)]
    if len(methods := _format_method_rows(result)) > 1:
        tables.append(Table(_METHOD_COLUMNS, methods))
    return Screen(_summarize(result), tables)


def _build_curve_section(result: Prioritization) -> Section:
    count = len(result.names)
    points = sample_curve_points(count)
    if not (error_counts := _count_cumulative_errors(result)):
        ranking, points = result.rankings[result.method], points[points > 0]
        scores = ranking.scores[ranking.order][points - 1].double()
        series = {
            result.method: (points[scores.isfinite()].tolist(), scores[scores.isfinite()].tolist())
        }
        lead = "Where the scores level off, the order barely distinguishes the inputs."
        return Section("Scores along the order", lead, [Lines(series, "rank", "score")])
    errors = int(error_counts[result.method][-1])
    series = {
        name: (points.tolist(), counts[points].tolist()) for name, counts in error_counts.items()
    }
    series["best possible"] = [0, errors, count], [0, errors, errors]
    series["chance"] = [0, count], [0, errors]
    return Section(
        "Errors found against inputs inspected",
        "The sooner a curve rises, the fewer labels it takes to find the errors. APFD is the share "
        "of the chart that lies under it.",
        [
            Lines(series, "inputs inspected", "errors found"),
            Table(_METHOD_COLUMNS, _format_method_rows(result)),
        ],
    )


def _build_page(result: Prioritization, order: list[dict[str, Any]]) -> Page:
    groups = [
        (f"{row['rank']}. {row['input']}", [Picture(pixels, _format_caption(row))])
        for row, pixels in zip(order, result.pictures, strict=False)
    ]
    first = Section(
        "Label these first",
        f"The first {len(order):,} inputs of the order. order.csv has them all.",
        [*([Gallery(groups)] if groups else []), _build_table(order)],
    )
    figures = {"inputs": f"{len(result.names):,}"}
    if (failed := result.failed) is not None:
        figures["errors"] = f"{int(failed.sum()):,}"
    if result.apfd is not None:
        figures["APFD"] = f"{result.apfd:.3f}"
    return Page(
        "prioritize",
        "ordered",
        "neutral",
        _summarize(result),
        "Label the inputs in the order of order.csv, then give the labelled ones to "
        "`dnnfl localize`. They are a biased sample, so do not estimate accuracy from them.",
        [_build_curve_section(result), first],
        figures=figures,
    )


def _format_caption(row: dict[str, Any]) -> str:
    return "; ".join(f"{key} {row[key]}" for key in ("predicted", "label") if key in row)
