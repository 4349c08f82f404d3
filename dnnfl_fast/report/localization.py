"""A localization, for the terminal, JSON and CSV."""

import sys
from dataclasses import asdict, fields
from typing import Any

from dnnfl_fast.diagnosis import Localization
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect
from dnnfl_fast.diagnosis.quantizers import QuantizerSuspect
from dnnfl_fast.report import records, slices
from dnnfl_fast.report.failures import list_failure_groups
from dnnfl_fast.report.frame import Contents
from dnnfl_fast.report.localization_page import create_page
from dnnfl_fast.report.page import Screen, Table
from dnnfl_fast.report.reference import serialize_comparison
from dnnfl_fast.report.text import format_index
from dnnfl_fast.spectra import Suspect


def contents(result: Localization, rows: int | None = None) -> Contents:
    """Return the report of `result`. The terminal shows `rows` suspects."""
    return Contents(
        _create_record(result),
        lambda: _create_screen(result, rows or (5 if result.method == "auto" else 10)),
        lambda: create_page(result),
        lambda: {
            "spectrum.safetensors": result.spectrum.save,
            "suspects.csv": _format_csv(result),
            **slices.create_input_files(result),
        },
    )


def _create_record(result: Localization) -> dict[str, Any]:
    spectrum = result.spectrum
    return {
        "verdict": result.verdict,
        "summary": result.summary,
        "method": result.method,
        "task": result.details.task,
        "unit": result.unit,
        "neurons": result.neurons,
        "passed": result.passed,
        "failed": result.failed,
        "excluded": spectrum.excluded,
        "nonfinite": spectrum.nonfinite,
        "tests": {name: tally._asdict() for name, tally in result.tests.items()},
        "confusions": list_failure_groups(result),
        **serialize_comparison(result.comparison),
        **slices.create_slice_record(result),
        "settings": spectrum.provenance.settings if spectrum.provenance else {},
        # JSON has no infinity; the largest finite number still sorts first.
        "suspects": [
            _serialize_suspect(suspect) | {"score": min(suspect.score, sys.float_info.max)}
            for suspect in result.suspects
        ],
    }


def _serialize_suspect(suspect: Suspect) -> dict[str, Any]:
    record = {field.name: getattr(suspect, field.name) for field in fields(Suspect)}
    if isinstance(suspect, DiagnosedSuspect):
        trial = asdict(suspect.trial) if suspect.trial else None
        record |= {"confirmed": suspect.confirmed, "evidence": suspect.evidence, "trial": trial}
    if isinstance(suspect, QuantizerSuspect):
        record |= {name: getattr(suspect, name) for name in ("kind", "node", "module", "reason")}
    return record


def _format_csv(result: Localization) -> str:
    rows = [_serialize_suspect(s) | {"index": " ".join(map(str, s.index))} for s in result.suspects]
    for row in rows:
        row.pop("trial", None)  # The evidence describes it.
    return records.to_csv(list(rows[0]) if rows else [f.name for f in fields(Suspect)], rows)


def _create_screen(result: Localization, rows: int) -> Screen:
    shown = result.suspects[:rows]
    if diagnosed := [s for s in shown if isinstance(s, DiagnosedSuspect)]:
        table = Table(
            ["rank", "layer", "index", "score", "confirmed", "evidence"],
            [
                (*_format_location_cells(s), f"{s.score:.3g}", s.confirmed, s.evidence)
                for s in diagnosed
            ],
        )
    else:
        table = Table(
            ["rank", "layer", "index", result.method, "rank in layer", "ties"],
            [
                (
                    *_format_location_cells(s),
                    f"{s.score:.6g}",
                    f"{s.layer_rank:,.10g}",
                    s.ties if s.ties > 1 else "",
                )
                for s in shown
            ],
        )
    facts = {}
    for name, (passed, failed, _) in result.tests.items():
        rate = f" ({failed / (passed + failed):.1%})" if passed + failed else ""
        facts[f"oracle {name}"] = f"{failed:,} of {passed + failed:,} tests failed{rate}"
    return Screen(
        f"{result.verdict}: {result.summary}", [table], facts | slices.list_slice_facts(result)
    )


def _format_location_cells(suspect: Suspect) -> tuple[str, str, str]:
    return f"{suspect.rank:,.10g}", suspect.layer, format_index(suspect.index)
