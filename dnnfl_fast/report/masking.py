"""The result of masking critical decision paths."""

from dataclasses import asdict

from dnnfl_fast.adequacy.paths import Masking
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Bars, Page, Screen, Section


def contents(result: Masking) -> Contents:
    summary = (
        f"Masking an input's path changes {result.path:.1%} of the predictions, and masking the "
        f"rest {result.rest:.1%}. A path holds {result.width:.1%} of a layer's neurons."
    )
    figures = {"inputs": f"{result.inputs:,}"}
    if result.unmatched:
        figures["without an abstract path"] = f"{result.unmatched:,}"

    def build_page() -> Page:
        widths = Bars(list(result.widths), list(result.widths.values()), "share on the path")
        section = Section("Width", "The share of each layer's neurons that a path holds.", [widths])
        advice = (
            "Paths explain the model if masking the rest changes little. If not, raise `alpha`."
        )
        return Page("masking", "masked", "neutral", summary, advice, [section], figures=figures)

    record = asdict(result) | {"width": result.width}
    return Contents(record, lambda: Screen(summary, facts=figures), build_page)
