"""Render each type of block as markup, within a byte budget."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup

from dnnfl_fast.report import cells
from dnnfl_fast.report.html import charts
from dnnfl_fast.report.html.markup import load_macros
from dnnfl_fast.report.page import Bars, Block, Facts, Gallery, Lines, Picture, Table

_MAX_ROWS = 1000
_MAX_GROUPS = 100
_MAX_PICTURES = 24
"""In one group."""


def render_block(block: Block, byte_budget: int) -> Markup:
    """Truncate rows and pictures at about `byte_budget`. Charts are downsampled instead."""
    markup: Markup
    match block:
        case Table():
            markup = _render_table(block, byte_budget)
        case Facts(items):
            facts = _truncate_parts(
                (load_macros().fact(*item) for item in items.items()), byte_budget
            )
            markup = load_macros().facts(facts, len(items))
        case Gallery(groups):
            rendered = _truncate_parts(
                (_render_group(*group) for group in groups[:_MAX_GROUPS]), byte_budget
            )
            markup = load_macros().gallery(rendered, len(groups))
        case Bars():
            markup = charts.render_bars(block)
        case Lines():
            markup = charts.render_lines(block)
    return markup


def _render_table(table: Table, byte_budget: int) -> Markup:
    rows, numeric = cells.format_rows(table.rows[:_MAX_ROWS])
    marked = set(table.marked)
    rendered = _truncate_parts(
        (load_macros().row(r, numeric, i in marked) for i, r in enumerate(rows)), byte_budget
    )
    markup: Markup = load_macros().table(table.columns, numeric, rendered, len(table.rows))
    return markup


def _render_group(caption: str, group: Sequence[Picture]) -> Markup:
    from dnnfl_fast.report.html import pictures  # Imports torch, which `refactor` avoids.

    rendered = [
        (pictures.encode_picture(picture), picture.caption) for picture in group[:_MAX_PICTURES]
    ]
    markup: Markup = load_macros().group(caption, rendered, len(group))
    return markup


def _truncate_parts(parts: Iterable[Markup], byte_budget: int) -> list[Markup]:
    """Return the longest prefix of `parts` within `byte_budget`, and at least the first part."""
    kept: list[Markup] = []
    for part in parts:
        byte_budget -= len(part.encode())
        if kept and byte_budget < 0:
            break
        kept.append(part)
    return kept
