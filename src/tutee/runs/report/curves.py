"""The report's curves, each beside what it should be compared with."""

import base64
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from tutee.methods.assessment import Panel
from tutee.runs.summary import Summary

_MOST_POINTS = 400
_COLOURS = ("#0b6bcb", "#d9730d", "#2e9e6b")
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tutee",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab2bd",
    "xtick.color": "#5b6470",
    "ytick.color": "#5b6470",
}


class Curve(NamedTuple):
    """A panel, drawn."""

    title: str
    meaning: str
    picture: str


def _panels(summary: Summary, own: Sequence[Panel]) -> list[Panel]:
    """The panels that every run has, around the method's own."""
    start, baselines = summary.health_at_start, summary.baselines
    before = "starting weights" if summary.init else "untrained"
    return [
        Panel(
            "kNN accuracy",
            "Held-out images, classified by their 20 nearest training images.",
            {"knn": "backbone"},
            {before: summary.start_knn, "raw pixels": baselines.get("pixels")},
            percent=True,
        ),
        *own,
        Panel("Loss", "What is minimised. Alone, it says little about the features.", {"loss": "loss"}),
        Panel(
            "Effective rank",
            "How many directions the features use. Collapse takes it towards 1.",
            {"effective_rank": "backbone"},
            {before: start.get("effective_rank")},
        ),
        Panel(
            "Feature spread",
            "How far images lie from each other, from 0 to 1. Collapse takes it to 0.",
            {"feature_spread": "backbone"},
            {before: start.get("feature_spread")},
        ),
        Panel("Learning rate", "After scaling to the batch.", {"lr": "rate"}),
        Panel("Speed", "Images a second, without evaluations and saves.", {"images_per_s": "speed"}),
    ]


def _points(rows: Sequence[Mapping[str, Any]], name: str) -> np.ndarray:
    """(step, value) pairs, averaged in runs where there are too many to see."""
    points = np.array([(row["step"], row[name]) for row in rows if row.get(name) is not None])
    if len(points) <= _MOST_POINTS:
        return points
    return np.stack([run.mean(0) for run in np.array_split(points, _MOST_POINTS)])


def _draw(panel: Panel, series: Mapping[str, np.ndarray], steps: int) -> str:
    figure = Figure(figsize=(3.7, 2.3))
    axes = figure.add_axes((0.17, 0.11, 0.79, 0.76))
    for (label, points), colour in zip(series.items(), itertools.cycle(_COLOURS)):
        axes.plot(
            *points.T, color=colour, label=label, lw=1.4, marker="o" if len(points) < 16 else "", ms=4, clip_on=False
        )
    for (label, value), dashes in zip(panel.baselines.items(), itertools.cycle(("--", ":", "-."))):
        if value is not None:
            axes.axhline(value, color="#5b6470", ls=dashes, lw=1, label=label)
    axes.set_xlim(0, max(steps, 1))
    axes.margins(y=0.1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:g}")
    if panel.percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(max(0, axes.get_ylim()[0]), min(1, axes.get_ylim()[1]))
    if len(axes.lines) > 1:
        figure.legend(loc="upper center", ncols=3, frameon=False, columnspacing=1, handlelength=1.5, handletextpad=0.4)
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def curves(rows: Sequence[Mapping[str, Any]], summary: Summary, own: Sequence[Panel]) -> Iterator[Curve]:
    start = {"step": 0, "knn": summary.start_knn, **summary.health_at_start}
    rows = [start, *rows]
    for panel in _panels(summary, own):
        if series := {label: points for name, label in panel.series.items() if len(points := _points(rows, name))}:
            with matplotlib.rc_context(_STYLE):
                picture = _draw(panel, series, max(summary.steps, rows[-1]["step"]))
            yield Curve(panel.title, panel.meaning, picture)
