"""The parts of a report that a task can ask for. They hold plain values, and runs/report turns them into HTML."""

from collections.abc import Sequence
from typing import NamedTuple

from tutee.evaluation.calibration import Bin


class Grid(NamedTuple):
    """A table of text. The first row and the first column are headings."""

    rows: Sequence[Sequence[str]]


class Matrix(NamedTuple):
    """A confusion matrix, by true and then by predicted class."""

    classes: Sequence[str]
    counts: Sequence[Sequence[int]]
    as_shares: bool = False
    title: str | None = None
    """With a title it can be folded away, as one of several."""


class CalibrationBars(NamedTuple):
    """How often the answers of each confidence were right."""

    bins: Sequence[Bin]
    counted: str
    """What the bins count, such as "images"."""


class Card(NamedTuple):
    """One or more pictures of an image, each as a data URI."""

    pictures: Sequence[str]
    path: str
    caption: str


class Cards(NamedTuple):
    """Small pictures side by side, one for each card."""

    cards: Sequence[Card]


class Strips(NamedTuple):
    """One row of large pictures for each card."""

    cards: Sequence[Card]
    legend: dict[str, str]
    """A colour for each name."""


Block = Grid | Matrix | CalibrationBars | Cards | Strips


class ReportPanel(NamedTuple):
    """One section of a report."""

    anchor: str
    title: str
    explanation: str
    blocks: Sequence[Block]


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
