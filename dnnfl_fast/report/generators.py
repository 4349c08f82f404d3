"""The result of comparing generative models by FID."""

from typing import Any

from dnnfl_fast.comparison import GeneratorComparison
from dnnfl_fast.report import records
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Bars, Gallery, Page, Picture, Screen, Section, Table

_COLUMNS = ["name", "fid", "images", "flagged"]
_TONES_AND_ADVICE: dict[str, tuple[Any, str]] = {
    "agree": ("good", "FID compares whole sets, so it can miss a rare fault."),
    "undecided": ("unsure", "Measure a generator that you trust, and set the threshold from it."),
    "dissent": ("bad", "Look at the flagged generators' images, then at their inputs and losses."),
}


def contents(result: GeneratorComparison) -> Contents:
    rows = [{name: getattr(each, name) for name in _COLUMNS} for each in result.distances]
    record = {
        "verdict": result.verdict,
        "summary": result.summary,
        "flagged": result.flagged,
        "threshold": result.threshold,
        "real_images": result.real_images,
        "distances": rows,
    }
    return Contents(
        record,
        lambda: _build_screen(result),
        lambda: _build_page(result),
        lambda: {"distances.csv": records.to_csv(_COLUMNS, rows)},
    )


def _build_table(result: GeneratorComparison) -> Table:
    return Table(
        ["generator", "FID", "images", "flagged"],
        [
            [d.name, "not finite" if d.fid is None else d.fid, d.images, "yes" if d.flagged else ""]
            for d in result.distances
        ],
    )


def _build_screen(result: GeneratorComparison) -> Screen:
    facts = {"real images": f"{result.real_images:,}"}
    return Screen(f"{result.verdict}: {result.summary}", [_build_table(result)], facts)


def _build_page(result: GeneratorComparison) -> Page:
    bars = Bars(
        [each.name for each in result.distances],
        [each.fid or 0.0 for each in result.distances],
        "FID",
        [index for index, each in enumerate(result.distances) if each.flagged],
    )
    lead = f"From {result.real_images:,} real images. Features: {result.notes['features']}."
    sections = [Section("Distances", lead, [bars, _build_table(result)])]
    sets = [("real", result.real_pictures), *((d.name, d.pictures) for d in result.distances)]
    if groups := [(name, list(map(Picture, images))) for name, images in sets if images]:
        sections.append(Section("Images", "The first few of each set.", [Gallery(groups)]))
    tone, advice = _TONES_AND_ADVICE[result.verdict]
    return Page("compare", result.verdict, tone, result.summary, advice, sections)
