"""Inputs per second by stage, precision and batch size."""

from dataclasses import asdict
from typing import Any

from rich import filesize

from dnnfl_fast.report import records
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.page import Bars, Page, Screen, Section, Table
from dnnfl_fast.timing import Measurement, Throughput

_STAGE_LABELS = {
    "decoding": "decoding",
    "forward": "forward",
    "collecting": "collecting",
    "end_to_end": "end to end",
    "torch_forward": "torch",
    "torch_hooks": "torch hooks",
}
_LIMITS = {
    "decoding": (
        "decoding",
        "Raise `--workers`, or store the images at a smaller size or as an .npz file.",
    ),
    "forward": ("the forward pass", "Try a lower `--precision` or another `--batch-size`."),
    "counting": (
        "counting",
        "Observe fewer `--layers`, or count by channel instead of by element.",
    ),
}


def contents(result: Throughput) -> Contents:
    best = result.best
    limit, advice = _LIMITS[best.limiting_stage]
    summary = (
        f"Collects {_format_rate(best.overall)} inputs per second on {result.device}, in "
        f"{best.precision} at batch size {best.batch_size}. The limiting stage is {limit}."
    )
    if best.speedup:
        summary += (
            f" Without decoding, collecting has {best.speedup:.2f}× the speed of torch hooks."
        )
    stages = [s for s in _STAGE_LABELS if any(getattr(m, s) for m in result.measurements)]
    marked = [result.measurements.index(best)]
    rate_table = Table(
        ["precision", "batch", *(_STAGE_LABELS[stage] for stage in stages)],
        [
            [m.precision, m.batch_size, *(_format_rate(getattr(m, stage)) for stage in stages)]
            for m in result.measurements
        ],
        marked,
    )
    limit_table = Table(
        ["precision", "batch", "limited by", "peak memory", "with torch hooks"],
        [
            [m.precision, m.batch_size, m.limiting_stage, *_format_peaks(m)]
            for m in result.measurements
        ],
        marked,
    )
    facts = {"sites": f"{len(result.layers):,}, counted per element"}

    def build_page() -> Page:
        rates = {_STAGE_LABELS[s]: getattr(best, s) for s in stages if getattr(best, s)}
        chart = Bars(list(rates), list(rates.values()), "inputs per second")
        sections = [
            Section("Stages", f"In {best.precision} at batch size {best.batch_size}.", [chart]),
            Section("Inputs per second", "After a warm-up, and without set-up.", [rate_table]),
            Section("Limits", "Memory is that of tensors, besides the model.", [limit_table]),
        ]
        return Page("throughput", "measured", "neutral", summary, advice, sections, facts)

    rows = [_convert_to_row(measurement) for measurement in result.measurements]
    record = {
        "summary": summary,
        "device": result.device,
        "layers": result.layers,
        "measurements": rows,
        "best": _convert_to_row(best),
    }
    return Contents(
        record,
        lambda: Screen(summary, ["Inputs per second", rate_table, limit_table], facts),
        build_page,
        lambda: {"throughput.csv": records.to_csv(list(rows[0]), rows)},
    )


def _convert_to_row(measurement: Measurement) -> dict[str, Any]:
    derived = {"speedup": measurement.speedup, "limiting_stage": measurement.limiting_stage}
    return asdict(measurement) | derived


def _format_rate(rate: float | None) -> str:
    return "" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _format_peaks(measurement: Measurement) -> list[str]:
    sizes = measurement.peak_bytes, measurement.torch_hooks_peak_bytes
    return ["" if size is None else filesize.decimal(size) for size in sizes]
