"""Charts as inline SVG. Positions are percentages, so that text keeps its size at any width."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from dnnfl_fast.report import cells
from dnnfl_fast.report.html.axes import Axis, Values, is_drawable
from dnnfl_fast.report.html.markup import load_macros
from dnnfl_fast.report.page import Bars, Lines

_MAX_ROWS, _MAX_COLUMNS = 16, 250
_MAX_CURVES, _MAX_POINTS = 16, 600
_MAX_DOTS = 30
_MAX_LABEL_LENGTH = 120


class _Bar(NamedTuple):
    label: str
    value: str
    start: float
    length: float
    marked: bool


class _Curve(NamedTuple):
    name: str
    path: Markup
    dots: Markup


def render_bars(chart: Bars) -> Markup:
    values = _convert_to_array(chart.values)
    axis, marked = Axis.from_values(values, from_zero=True), set(chart.marked)
    # Each group of adjacent bars is represented by a marked bar, or else by its longest.
    weights = np.nan_to_num(np.abs(values), nan=-1).tolist()
    indices = [
        max(run.tolist(), key=lambda index: (index in marked, weights[index]))
        for run in np.array_split(np.arange(len(values)), min(_MAX_COLUMNS, len(values)) or 1)
        if len(run)
    ]
    zero = float(axis.to_percent(np.zeros(1))[0])
    ends = np.nan_to_num(axis.to_percent(values[indices]), nan=zero).tolist()
    drawn = [
        _Bar(
            str(chart.labels[index])[:_MAX_LABEL_LENGTH],
            cells.format_number(values[index]),
            round(min(zero, end), 2),
            round(abs(end - zero), 2),
            index in marked,
        )
        for index, end in zip(indices, ends, strict=True)
    ]
    markup: Markup = (
        load_macros().rows(chart.y_label, drawn)
        if len(drawn) <= _MAX_ROWS
        else load_macros().columns(chart.y_label, drawn, axis.list_ticks(), chart.labels)
    )
    return markup


def render_lines(chart: Lines) -> Markup:
    series = {
        name: _downsample_curve(_convert_to_array(xs), _convert_to_array(ys))
        for name, (xs, ys) in itertools.islice(chart.series.items(), _MAX_CURVES)
    }
    xs, ys = np.concatenate([np.empty((2, 0)), *series.values()], 1)
    x_axis, y_axis = Axis.from_values(xs[is_drawable(xs)]), Axis.from_values(ys[is_drawable(ys)])
    curves = [_build_curve(name, points, x_axis, y_axis) for name, points in series.items()]
    drawn = any(curve.path for curve in curves)
    markup: Markup = load_macros().lines(
        chart, curves if drawn else [], x_axis.list_ticks(), y_axis.list_ticks()
    )
    return markup


def _convert_to_array(values: Sequence[float]) -> Values:
    return np.asarray(values, dtype=np.float64)


def _downsample_curve(xs: Values, ys: Values) -> Values:
    """Return (2, points): a long curve's endpoints, and the extrema of each interval."""
    points = np.stack([xs, ys])
    if len(xs) <= _MAX_POINTS:
        return points
    indices = {0, len(xs) - 1}
    for segment in np.array_split(np.arange(len(xs)), _MAX_POINTS // 2):
        finite = segment[is_drawable(ys[segment])]
        extremes = finite[[ys[finite].argmin(), ys[finite].argmax()]] if len(finite) else segment
        indices.update(extremes[:2].tolist())
    return points[:, sorted(indices)]


def _build_curve(name: str, points: Values, x_axis: Axis, y_axis: Axis) -> _Curve:
    """A point that is not finite leaves a gap."""
    coordinates = zip(x_axis.to_percent(points[0]), 100 - y_axis.to_percent(points[1]), strict=True)
    segments = [
        [f"{x:.2f} {y:.2f}" for (x, y), _ in run]
        for finite, run in itertools.groupby(
            zip(coordinates, is_drawable(points[0]) & is_drawable(points[1]), strict=True),
            lambda point: point[1],
        )
        if finite
    ]
    has_dots = points.shape[1] <= _MAX_DOTS
    path = "".join(f"M{'L'.join(segment)}" for segment in segments)
    dots = "".join(f"M{xy}h0" for part in segments if has_dots or len(part) == 1 for xy in part)
    return _Curve(name, Markup(path), Markup(dots))
