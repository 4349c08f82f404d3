"""Coverage, for the terminal, JSON, CSV and the page."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnfl_fast.adequacy import ItemCounts, Measurement, Profile
from dnnfl_fast.report import records
from dnnfl_fast.report.frame import Content, Contents
from dnnfl_fast.report.page import Lines, Page, Screen, Section, Table

_CURVE_POINT_COUNT = 150
_COLUMNS = ["criterion", "coverage", "covered", "items", "from the last tenth"]


def contents(result: Measurement) -> Contents:
    criteria = {name: _serialize_criterion(result, name) for name in result.growth}
    record = {
        "inputs": result.inputs,
        "earlier_inputs": result.coverage.inputs - result.inputs,
        "unit": result.coverage.schema.unit,
        "criteria": criteria,
        "impartiality": result.impartiality,
    }
    return Contents(
        record,
        partial(_build_screen, result, criteria),
        partial(_build_page, result, criteria),
        partial(_build_files, result, criteria),
    )


def sample_curve_points(count: int) -> Tensor:
    """Return integers from 0 to `count` inclusive: evenly spaced, and denser near 0."""
    fractions = torch.linspace(0, 1, _CURVE_POINT_COUNT, dtype=torch.float64, device="cpu")
    points: Tensor = (torch.cat([fractions, fractions**4]) * count).round().long().unique()
    return points


def get_profile_files(profile: Profile | None) -> dict[str, Content]:
    return {"profile.safetensors": profile.save} if profile else {}


def _serialize_counts(counts: ItemCounts) -> dict[str, Any]:
    return {"coverage": counts.share, "covered": counts.covered, "items": counts.items}


def _serialize_criterion(result: Measurement, name: str) -> dict[str, Any]:
    counts, growth = result[name], result.growth[name]
    criterion = result.coverage.criteria[name]
    return {
        "title": criterion.title,
        "parameters": {key: np.asarray(value).tolist() for key, value in vars(criterion).items()},
        **_serialize_counts(counts),
        "saturated_after": int((growth < growth[-1]).sum()),
        "from_last_tenth": int(growth[-1] - growth[result.inputs * 9 // 10]),
        "inputs_without_items": result.inputs_without_items[name],
        "layers": {
            layer: _serialize_counts(layer_counts) for layer, layer_counts in counts.layers.items()
        },
    }


def _format_rows(criteria: dict[str, Any]) -> list[list[str]]:
    return [
        [
            name,
            f"{record['coverage']:.2%}",
            *(f"{record[key]:,}" for key in ("covered", "items", "from_last_tenth")),
        ]
        for name, record in criteria.items()
    ]


def _list_facts(result: Measurement) -> dict[str, str]:
    earlier = result.coverage.inputs - result.inputs
    facts = {"inputs": f"{result.inputs:,}" + (f", after {earlier:,} earlier" if earlier else "")}
    if any(criterion.reads == "neurons" for criterion in result.coverage.criteria.values()):
        layout, unit = result.coverage.schema.layout, result.coverage.schema.unit
        facts["neurons"] = f"{layout.starts[-1]:,} {unit}s in {len(layout.names):,} layers"
    if result.impartiality is not None:
        facts["impartiality"] = (
            f"{result.impartiality:.3f} (1 if all classes are predicted equally often)"
        )
    return facts


def _build_screen(result: Measurement, criteria: dict[str, Any]) -> Screen:
    return Screen("", [Table(_COLUMNS, _format_rows(criteria))], _list_facts(result))


def _compute_curves(
    result: Measurement, criteria: dict[str, Any]
) -> dict[str, tuple[list[int], list[float]]]:
    points = sample_curve_points(result.inputs)
    return {
        name: (points.tolist(), (growth[points].double() / criteria[name]["items"]).tolist())
        for name, growth in result.growth.items()
    }


def _build_files(result: Measurement, criteria: dict[str, Any]) -> dict[str, Content]:
    columns = ["coverage", "covered", "items"]
    coverage_rows = (
        {"criterion": name, "layer": layer, **{key: layer_counts[key] for key in columns}}
        for name, record in criteria.items()
        for layer, layer_counts in [("", record), *record["layers"].items()]
    )
    growth = (
        {"criterion": name, "inputs": inputs, "coverage": share}
        for name, curve in _compute_curves(result, criteria).items()
        for inputs, share in zip(*curve, strict=True)
    )
    return {
        "coverage.csv": records.to_csv(["criterion", "layer", *columns], coverage_rows),
        "growth.csv": records.to_csv(["criterion", "inputs", "coverage"], growth),
        "coverage.safetensors": result.coverage.save,
        **get_profile_files(result.profile),
    }


def _build_page(result: Measurement, criteria: dict[str, Any]) -> Page:
    growing = [name for name, record in criteria.items() if record["from_last_tenth"]]
    shares = ", ".join(f"{name} {record['coverage']:.1%}" for name, record in criteria.items())
    curves = {
        name: (points, [100 * share for share in covered])
        for name, (points, covered) in _compute_curves(result, criteria).items()
    }
    sections = [
        Section(
            "Criteria",
            "An item is covered once any input hits it. The last column counts the items that only "
            "the last tenth of the inputs hit.",
            [Table(_COLUMNS, _format_rows(criteria))],
        ),
        Section(
            "Coverage growth",
            "The inputs are in data order, so a directory is read class by class. Where "
            "a curve is flat, more such inputs exercise nothing new.",
            [Lines(curves, "inputs", "coverage (%)")],
        ),
    ]
    if layer_records := {
        name: record["layers"] for name, record in criteria.items() if record["layers"]
    }:
        rows = [
            [layer, *(f"{layers[layer]['coverage']:.1%}" for layers in layer_records.values())]
            for layer in next(iter(layer_records.values()))
        ]
        lead = "Each criterion's coverage within each layer, in execution order."
        sections.append(Section("Layers", lead, [Table(["layer", *layer_records], rows)]))
    status = (
        f"The last tenth of the inputs still added items for {', '.join(growing)}."
        if growing
        else "The last tenth of the inputs added no item."
    )
    return Page(
        "coverage",
        "still growing" if growing else "saturated",
        "neutral",
        f"The coverage of {result.coverage.inputs:,} inputs is {shares}. {status}",
        "Coverage shows what the data exercises, not whether the model is right. To choose inputs "
        "to label, run `dnnfl prioritize`.",
        sections,
        _list_facts(result),
        {name: f"{record['coverage']:.1%}" for name, record in criteria.items()},
    )
