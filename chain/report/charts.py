"""Charts over epochs, as inline SVG with no script.

Axes are placed in percent and only the data is stretched, so text keeps its size in a window of any width.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element

import numpy as np

from chain.report.axes import Axis, linear_axis, log_axis
from chain.report.markup import Content, note, number, tag

Points = Sequence[tuple[float, float | None]]
Scale = Literal["linear", "log", "from zero", "after the start"]

_MAX_POINTS, _MAX_COLUMNS = 300, 60
_START = 0.1  # the share of a curve that "after the start" leaves out of the range
_HEAT = np.array([(255, 247, 205), (161, 218, 180), (65, 182, 196), (44, 110, 178), (24, 33, 96)])


@dataclass(frozen=True)
class Curve:
    """`points` are epochs and values, None where there is none. `style` is its CSS classes."""

    name: str
    style: str
    points: Points


def line_chart(
    title: str,
    unit: str,
    curves: Sequence[Curve],
    epochs: float,
    scale: Scale,
    form: str,
    key: Content = None,
) -> Element | None:
    """None if no curve has a value. `form` formats the values that show under the pointer."""
    drawn = [(curve, _thinned(curve.points, _MAX_POINTS)) for curve in curves]
    if not (drawn := [(curve, points) for curve, points in drawn if np.isfinite(points[:, 1]).any()]):
        return None
    x_axis, y_axis = linear_axis([0, epochs], exact=True), _y_axis([points for _, points in drawn], scale)
    marks = []
    for value, label in y_axis.ticks.items():
        y = _percent(1 - y_axis.share(value))
        marks += [tag("line", x2="100%", y1=y, y2=y), tag("text", label, x=-8, y=y, cls="y")]
    paths = (tag("path", d=_path(points, x_axis, y_axis), cls=curve.style) for curve, points in drawn)
    data = tag("svg", *paths, viewBox="0 0 1000 1000", preserveAspectRatio="none")
    readings = _readings(drawn, x_axis, form)
    plot = tag("svg", *marks, *_x_marks(x_axis), data, *readings, cls="plot", role="img", aria_label=title)
    return tag("figure", tag("figcaption", tag("h3", title), key, note(unit)), tag("div", plot, cls="frame"))


def heat_map(title: Content, unit: str, rows: Mapping[str, Points], epochs: float) -> Element | None:
    """A strip of colours for each row, and its median. A value stands for the time since the one before."""
    strips = {name: _thinned(points, _MAX_COLUMNS, ends=True) for name, points in rows.items()}
    values = np.concatenate([[], *(points[:, 1] for points in strips.values())])
    if not (values := values[values > 0]).size:
        return None
    x_axis, colours = linear_axis([0, epochs], exact=True), log_axis(np.percentile(values, [2, 98]).tolist())
    cells: list[Element] = [tag("span"), tag("span"), tag("span", "median", cls="number")]
    for name, points in strips.items():
        edges = [0, *(round(1000 * x_axis.share(x)) for x in points[:, 0])]
        boxes = (
            tag("rect", x=left, width=max(right - left, 0), height=1, fill=_colour(colours.share(value)))
            for left, right, value in zip(edges, edges[1:], points[:, 1], strict=False)
            if value > 0
        )
        known = points[np.isfinite(points[:, 1]), 1]
        cells += [
            tag("span", name, title=name),
            tag("svg", *boxes, viewBox="0 0 1000 1", preserveAspectRatio="none", cls="strip"),
            tag("span", number(np.median(known) if known.size else None, "#.2g"), cls="number"),
        ]
    cells += [tag("span"), tag("svg", *_x_marks(x_axis), cls="plot")]
    caption = tag("figcaption", tag("h3", title), _colour_key(colours), note(unit))
    return tag("figure", caption, tag("div", *cells, cls="heat"))


def _thinned(points: Points, most: int, *, ends: bool = False) -> np.ndarray:
    """(at most `most`, 2): the means of runs of points, at their middles or `ends`. NaN is no value."""
    array = np.array(points, float).reshape(-1, 2)
    if len(array) <= most:
        return array
    edges = np.arange(most + 1) * len(array) // most
    counts = np.add.reduceat(np.isfinite(array), edges[:-1], dtype=float)
    means = np.add.reduceat(np.nan_to_num(array), edges[:-1]) / np.where(counts, counts, np.nan)
    if ends:
        means[:, 0] = array[edges[1:] - 1, 0]
    return means


def _y_axis(curves: list[np.ndarray], scale: Scale) -> Axis:
    values = [0.0] * (scale == "from zero")
    for points in curves:
        known = points[np.isfinite(points[:, 1]), 1].tolist()
        values += [max(known), *known[int(_START * len(known)) * (scale == "after the start") :]]
    return log_axis(values) if scale == "log" else linear_axis(values)


def _x_marks(axis: Axis) -> list[Element]:
    marks = [tag("line", x2="100%", y1="100%", y2="100%", cls="axis")]
    for value, label in axis.ticks.items():
        x = _percent(axis.share(value))
        marks += [tag("line", x1=x, x2=x, y2="100%"), tag("text", label, x=x, y="100%", dy=17)]
    return [*marks, tag("text", "epoch", x="50%", y="100%", dy=33)]


def _path(points: np.ndarray, x_axis: Axis, y_axis: Axis) -> str:
    """A missing value leaves a gap. `h0` makes a point with no neighbour show as a dot."""
    steps, is_drawing = [], False
    for x, y in points.tolist():
        if is_known := not np.isnan(y):
            height = min(max(1 - y_axis.share(y), -100), 100)
            place = f"{1000 * x_axis.share(x):.1f} {1000 * height:.1f}"
            steps.append(f"L{place}" if is_drawing else f"M{place}h0")
        is_drawing = is_known
    return "".join(steps)


def _readings(drawn: list[tuple[Curve, np.ndarray]], axis: Axis, form: str) -> list[Element]:
    """Columns whose tooltips give each curve's nearest value."""
    count = min(_MAX_COLUMNS, max(len(points) for _, points in drawn))
    columns = []
    for column in range(count):
        epoch, lines = axis.high * (column + 0.5) / count, []
        for curve, points in drawn:
            x, y = points[np.abs(points[:, 0] - epoch).argmin()].tolist()
            if abs(x - epoch) <= axis.high / count and not np.isnan(y):
                lines.append(f"{curve.name}: {number(y, form)} at epoch {x:.3g}")
        if lines:
            place = {"x": _percent(column / count), "width": _percent(1 / count), "height": "100%"}
            columns.append(tag("rect", tag("title", "\n".join(lines)), cls="reading", **place))
    return columns


def _colour(share: float) -> str:
    stops = np.linspace(0, 1, len(_HEAT))
    return "#" + "".join(f"{round(np.interp(share, stops, channel)):02x}" for channel in _HEAT.T)


def _colour_key(axis: Axis) -> Element:
    colours = ",".join(map(_colour, np.linspace(0, 1, len(_HEAT))))
    labels = (tag("text", text, x=_percent(axis.share(value)), y=23) for value, text in axis.ticks.items())
    return tag("svg", *labels, cls="ramp", style=f"background-image:linear-gradient(90deg,{colours})")


def _percent(share: float) -> str:
    return f"{100 * share:.2f}%"
