"""Plots, as SVG. They have no background, and their colours suit both a light page and a dark one."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from vltk.reports.page import COLOURS, Plot, shortened

GREY = "#79818c"
INCHES = (4.2, 2.5)  # narrow, so that the text can be read on a phone
STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "vltk",  # the same plot gives the same bytes
    "text.parse_math": False,  # a name may have dollar signs
    "font.size": 9.5,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "axes.facecolor": "none",
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
    **dict.fromkeys(
        ["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"], GREY
    ),
}
SPIKE = 50  # times the median of a curve, past which its axis is logarithmic
NUMBERS = "{x:,.10g}"


@dataclass(frozen=True)
class Line:
    name: str
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    has_marks: bool = False
    colour: int | None = None  # among COLOURS. Default: the next


@dataclass(frozen=True)
class Point:
    """A score, what it cost, and its interval if it has one."""

    name: str
    cost: float
    score: float
    interval: tuple[float, float] | None = None


def curves(title: str, lines: Sequence[Line], x_label: str) -> Plot:
    with _axes(x_label) as axes:
        drawn = []
        for number, line in enumerate(lines):
            colour = COLOURS[(number if line.colour is None else line.colour) % len(COLOURS)]
            marks = "o" if line.has_marks or len(line.x) == 1 else ""
            drawn += axes.plot(line.x, line.y, f"{marks}-", color=colour, markersize=4)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        values = np.concatenate([line.y for line in lines])
        if len(values) and values.min() > 0 and values.max() > SPIKE * np.median(values):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(NUMBERS)
        if lines[1:]:
            axes.legend(drawn, [shortened(line.name, 30) for line in lines])
        return _plot(title, axes)


def histogram(title: str, counts: np.ndarray, edges: np.ndarray, x_label: str) -> Plot:
    """`edges` is one longer than `counts`."""
    with _axes(x_label) as axes:
        axes.stairs(counts, edges, fill=True)
        axes.grid(False, axis="x")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=edges[1] - edges[0] >= 1, min_n_ticks=1))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(4, integer=True))
        return _plot(title, axes)


def score_against_cost(title: str, points: Sequence[Point], cost_label: str, score_label: str) -> Plot:
    """Points of one name share a colour and a mark. Costs far apart go on a logarithmic axis."""
    names = list(dict.fromkeys(point.name for point in points))
    with _axes(cost_label, extra_height=0.6 + 0.2 * len(names)) as axes:
        drawn = {}
        for point in points:
            number = names.index(point.name)
            colour, mark = COLOURS[number % len(COLOURS)], "osD^vPX"[number % 7]
            (drawn[point.name],) = axes.plot(point.cost, point.score, mark, color=colour, markersize=7)
            if point.interval:
                axes.vlines(point.cost, *point.interval, color=colour)
        costs = [point.cost for point in points]
        if 0 < 20 * min(costs) < max(costs):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(NUMBERS)
        axes.margins(0.1)
        axes.set_ylabel(score_label)
        labels = [shortened(name, 60) for name in drawn]
        axes.figure.legend(list(drawn.values()), labels, loc="outside lower left")
        return _plot(title, axes)


@contextmanager
def _axes(x_label: str, extra_height: float = 0) -> Iterator[Axes]:
    """The user's own matplotlib settings neither apply nor change."""
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is the browser that draws the text
        axes = Figure((INCHES[0], INCHES[1] + extra_height), layout="constrained").subplots()
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_formatter(NUMBERS)
        axes.yaxis.set_major_formatter(NUMBERS)
        yield axes


def _plot(title: str, axes: Axes) -> Plot:
    text = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure
    unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    FigureCanvasSVG(figure).print_figure(text, format="svg", metadata=unsigned, facecolor="none")
    svg = text.getvalue()
    return Plot(title, svg[svg.index("<svg") :])
