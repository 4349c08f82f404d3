"""The list of a model's sites."""

from collections.abc import Sequence

from rich import filesize

from dnnfl_fast.harness.inventory import Inventory, SiteDescription
from dnnfl_fast.report import records
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Page, Screen, Section, Table

_COLUMNS = ["layer", "kind", "shape", "channels", "neurons", "spectrum", "default"]


def contents(result: Inventory) -> Contents:
    default_sites = [layer for layer in result.layers if layer.default]
    summary = (
        f"{_format_total(result.layers)}, for inputs of {_format_shape(result.input_shape)}. "
        f"Observed by default: {_format_total(default_sites)}."
    )
    facts = {}
    if result.not_executed:
        facts["not executed, or not batch-first"] = ", ".join(result.not_executed)
    rows = [layer._asdict() for layer in result.layers]
    flat_rows = [row | {"shape": _format_shape(row["shape"])} for row in rows]

    def build_screen() -> Screen:
        return Screen("", [Table(_COLUMNS, [*map(_format_cells, result.layers)]), summary], facts)

    def build_page() -> Page:
        table = Table(SiteDescription._fields, [list(row.values()) for row in flat_rows])
        section = Section("Sites", "In the order in which they run.", [table])
        advice = "Choose among them with --layers: by name, glob or kind."
        return Page("layers", "sites", "neutral", summary, advice, [section], facts)

    record = {
        "input_shape": result.input_shape,
        "layers": rows,
        "not_executed": result.not_executed,
    }
    return Contents(
        record,
        build_screen,
        build_page,
        lambda: {"layers.csv": records.to_csv([*SiteDescription._fields], flat_rows)},
    )


def _format_cells(layer: SiteDescription) -> list[str]:
    numbers = f"{layer.channels:,}", f"{layer.neurons:,}", filesize.decimal(layer.bytes)
    return [
        layer.name,
        layer.kind,
        _format_shape(layer.shape),
        *numbers,
        "yes" if layer.default else "",
    ]


def _format_total(layers: Sequence[SiteDescription]) -> str:
    neurons, size = sum(layer.neurons for layer in layers), sum(layer.bytes for layer in layers)
    sites = "1 site" if len(layers) == 1 else f"{len(layers):,} sites"
    return f"{sites} with {neurons:,} neurons, or {filesize.decimal(size)} of counts"


def _format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))
