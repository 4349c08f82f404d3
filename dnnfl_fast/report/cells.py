"""Display text and sort keys for table cells."""

import math
import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

from dnnfl_fast.report.page import Cell

# Such as "1,200", "-12.5%", "3.1x" or "12 (40%)", but not a sentence that begins with a number.
_QUANTITY = re.compile(r"([-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)(?:[%x×]?(?: .{,24})?)")
_MAX_LABEL_LENGTH = 40


class FormattedCell(NamedTuple):
    text: str
    number: str | None = None
    """The sort key, as a JavaScript number literal."""
    blank: bool = False
    """Whether the cell is empty or NaN, and so sorts last."""

    @property
    def is_prose(self) -> bool:
        return len(self.text) > _MAX_LABEL_LENGTH


def format_rows(rows: Sequence[Sequence[Cell]]) -> tuple[list[list[FormattedCell]], list[bool]]:
    """Return the formatted cells, and for each column whether it is numeric."""
    formatted = [[format_cell(value) for value in row] for row in rows]
    columns = zip(*formatted, strict=True)
    return formatted, [all(cell.number is not None or cell.blank for cell in c) for c in columns]


def format_cell(value: Cell) -> FormattedCell:
    if value is None or value == "":
        return FormattedCell("", blank=True)
    if isinstance(value, bool):
        return FormattedCell("yes" if value else "no")
    if not isinstance(value, Real):
        quantity = _QUANTITY.fullmatch(text := str(value))
        return FormattedCell(text, quantity[1].replace(",", "") if quantity else None)
    if math.isnan(value):
        return FormattedCell("NaN", blank=True)
    return FormattedCell(format_number(value), repr(float(value)).replace("inf", "Infinity"))


def format_number(value: float) -> str:
    """Format `value` to four significant digits, or to an integer from 1,000."""
    if isinstance(value, Integral) or 1e3 <= abs(value) < 1e15:
        return f"{round(value):,}"
    return f"{value + 0:.4g}".replace("inf", "∞").replace("nan", "NaN")
