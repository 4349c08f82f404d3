"""The content of a report, independent of its rendering. All strings are plain text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Cell = str | int | float | None
Tone = Literal["bad", "unsure", "good", "neutral"]


@dataclass(frozen=True)
class Table:
    """Sortable by any column. Text that begins with a number, such as "12.5%", sorts by it."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    """In descending importance: a page at its size limit omits the last rows."""
    marked: Sequence[int] = ()
    """The indices of the rows to highlight."""


@dataclass(frozen=True)
class Facts:
    items: Mapping[str, str]


@dataclass(frozen=True)
class Lines:
    """Curves over one axis: for each name, its x and y values."""

    series: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    x_label: str
    y_label: str


@dataclass(frozen=True)
class Bars:
    """Up to 16 bars are drawn horizontally with labels; more are drawn as columns."""

    labels: Sequence[str]
    values: Sequence[float]
    y_label: str
    marked: Sequence[int] = ()
    """The indices of the bars to highlight."""


@dataclass(frozen=True)
class Picture:
    pixels: "Tensor"
    """(1 or 3, height, width): floats in [0, 1], or uint8."""
    caption: str = ""
    overlay: "Tensor | None" = None
    """(height, width) at any resolution: a bool mask, or heat in [0, 1]."""
    point: tuple[float, float] | None = None
    """A point to circle, as fractions of the height and the width."""


@dataclass(frozen=True)
class Gallery:
    """Groups of related pictures, each with a caption."""

    groups: Sequence[tuple[str, Sequence[Picture]]]


Block = Table | Facts | Lines | Bars | Gallery


@dataclass(frozen=True)
class Section:
    title: str
    lead: str
    """A sentence on how to read the blocks."""
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Page:
    analysis: str
    """The command's name."""
    verdict: str
    """A word or two."""
    tone: Tone
    summary: str
    """The result. Its first sentence is the headline."""
    advice: str
    """What to do next. Text between backticks is set as code."""
    sections: Sequence[Section]
    run: Mapping[str, str] = field(default_factory=dict)
    """The settings that reproduce the run. `Report` adds the result's notes."""
    figures: Mapping[str, str] = field(default_factory=dict)
    """A few numbers to show beside the verdict, by name."""
    command: str = ""
    """The command line, which `Report` sets."""


@dataclass(frozen=True)
class Screen:
    """The short form of a page, for a terminal."""

    headline: str
    parts: Sequence[Table | str] = ()
    """Tables and their optional titles. Empty ones are omitted."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """`Report` adds the skipped files and the result's notes."""
