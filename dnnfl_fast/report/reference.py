"""The part of a localization's report that comes from a comparison with a reference."""

import math
from collections.abc import Sequence
from typing import Any

from dnnfl_fast.diagnosis.differences import Difference, ReferenceComparison, format_names
from dnnfl_fast.report.page import Lines, Section, Table

# The plot is logarithmic, so an exact or an infinite error is drawn at these bounds.
_MIN_ERROR, _MAX_ERROR = 1e-8, 1e2
_MAX_ADVISED_CAUSES = 3
_STEPS = {
    "code": "Change the code of {names}: {description}.",
    "overflow": "Compute {names} in float32, and cast only the result back: {description}.",
    "rounding": "Compute {names} in float32: {description}.",
    "quantization": "Keep {names} in float, or calibrate its range again.",
    "pruning": "Keep more of the channels of {names}.",
}


def create_comparison_sections(comparison: ReferenceComparison | None) -> list[Section]:
    """Create the table of confirmed causes, and the plot of the errors along the network."""
    if comparison is None:
        return []
    sections = []
    if comparison.causes:
        rows = [
            (cause[0].description, len(cause), ", ".join(each.name for each in cause))
            for cause in comparison.causes
        ]
        lead = "Each row is one fault, with every layer or operation that has it."
        sections.append(Section("What differs", lead, [Table(["fault", "count", "in"], rows)]))
    if points := comparison.points:
        indices = range(1, len(points) + 1)
        series = {
            "own": (indices, [_compute_log_error(point.own) for point in points]),
            "accumulated": (indices, [_compute_log_error(point.accumulated) for point in points]),
        }
        worst = sorted(zip(indices, points, strict=True), key=lambda item: -item[1].own)[:10]
        table = Table(
            ["position", "operation", "own error", "accumulated error"],
            [(index, point.name, point.own, point.accumulated) for index, point in worst],
            [row for row, (_, point) in enumerate(worst) if point.is_confirmed],
        )
        lead = (
            "At each value that both models compute. The own error is that of one operation on the "
            "reference's activations, so it peaks only at a fault. The accumulated error is that "
            "of the whole model up to there. The table has the largest own errors."
        )
        chart = Lines(series, "position in execution order", "log10 of the relative error")
        sections.append(Section("Error along the network", lead, [chart, table]))
    return sections


def format_comparison_advice(comparison: ReferenceComparison | None) -> str:
    """Return the step that removes each confirmed cause; empty if there is none."""
    causes = comparison.causes if comparison else []
    steps = [_format_step(cause) for cause in causes if cause[0].kind != "weights"]
    steps = steps[:_MAX_ADVISED_CAUSES]
    if edited := [each for cause in causes for each in cause if each.expected_state]:
        steps.append(
            "Run `dnnfl repair` on the same model, data and reference: it writes a checkpoint with "
            f"the reference's values in {format_names(edited)}."
        )
    return " ".join([*steps, "Then run this comparison again."]) if steps else ""


def serialize_comparison(comparison: ReferenceComparison | None) -> dict[str, Any]:
    """Return the keys that a comparison adds to the JSON record."""
    if comparison is None:
        return {}
    causes = [
        {"kind": c[0].kind, "description": c[0].description, "layers": [each.name for each in c]}
        for c in comparison.causes
    ]
    return {"causes": causes}


def _format_step(cause: Sequence[Difference]) -> str:
    names, description = format_names(cause), cause[0].description
    return _STEPS[cause[0].kind].format(names=names, description=description)


def _compute_log_error(error: float) -> float:
    return math.log10(min(max(error, _MIN_ERROR), _MAX_ERROR))
