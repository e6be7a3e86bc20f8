"""Scoring the answers of a head for several labels."""

import logging
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import BaseModel

from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.data.thumbnails import thumbnail
from tutee.data.words import folded
from tutee.evaluation.intervals import Scorer
from tutee.evaluation.orders import Order, mean_of_known
from tutee.evaluation.scores import HeldOut, Metric
from tutee.system.errors import some
from tutee.tasks.panels import Card, Cards, Grid, ReportPanel, percent
from tutee.tasks.tags.names import names_in, tag_table
from tutee.tasks.tally import Answer, Scores, Tally

logger = logging.getLogger(__name__)

_MISTAKES_SHOWN = 24
_NAMES_IN_TERMINAL = 12


def _orders(statistics: np.ndarray) -> list[Order]:
    """Each image's statistics are the probabilities, and under them the truth."""
    return [Order(probabilities, truth) for probabilities, truth in statistics.transpose(2, 1, 0)]


def _mean_ap(statistics: np.ndarray) -> Scorer:
    orders = _orders(statistics)
    return lambda times: mean_of_known([order.average_precision(times) for order in orders])


MEAN_AP = Metric("Mean AP", _mean_ap, ranks=True)


class NameScore(BaseModel):
    """How well one name is given. What has no value on these images is None."""

    count: int
    ap: float | None
    f1: float | None
    precision: float | None
    recall: float | None
    threshold: float


class TagScores(Scores):
    """Its score is the mean AP over the names that some scored image has."""

    constant_answer: ClassVar[str] = "Giving every image the same probabilities"

    per_class: dict[str, NameScore]

    def remark(self) -> str:
        return f", and the mean F1 is {np.mean([own.f1 for own in self.per_class.values() if own.count]):.1%}"

    def summary_rows(self) -> list[list[str]]:
        return self._rows()[: 1 + _NAMES_IN_TERMINAL]

    def panels(self, classes: list[str]) -> list[ReportPanel]:
        explanation = "Weakest first. AP judges the order of the probabilities, and F1 the answers at the threshold."
        return [ReportPanel("classes", "By name", explanation, [Grid(self._rows())])]

    def _rows(self) -> list[list[str]]:
        rows = [["By name", "images", "AP", "F1", "precision", "recall", "threshold"]]
        for name, own in sorted(self.per_class.items(), key=lambda item: (item[1].f1 is None, item[1].f1)):
            shares = map(percent, (own.ap, own.f1, own.precision, own.recall))
            rows.append([name, f"{own.count:,}", *shares, f"{own.threshold:.2f}"])
        return rows


class TagTally(Tally):
    """Keeps each image's probabilities."""

    def __init__(
        self,
        images: Source,
        held_out: HeldOut,
        names: list[str],
        thresholds: Sequence[float],
        pixel_format: PixelFormat,
    ) -> None:
        super().__init__(MEAN_AP, images, held_out)
        self._names = np.array(names, object)
        self._thresholds = np.array(thresholds)
        self._pixel_format = pixel_format
        self._truth = tag_table(images, names)
        known = set(map(folded, names))
        if unknown := [name for name in names_in(images) if folded(name) not in known]:
            logger.info(
                f"The score leaves out names that the model does not have, and so cannot give: {some(unknown)}."
            )

    def statistics(self, answer: Answer) -> np.ndarray:
        return np.stack([answer.output.numpy(), self._truth[answer.number]])

    def constant_score(self, numbers: np.ndarray) -> float:
        shares = self._truth[numbers].mean(0)
        return float(shares[shares > 0].mean())

    def detailed(self, scores: Scores, numbers: np.ndarray) -> TagScores:
        statistics = self.counted().of_images(numbers).values
        truth = self._truth[numbers]
        said = statistics[:, 0] >= self._thresholds
        per_class = {}
        for place, order in enumerate(_orders(statistics)):
            count = int(truth[:, place].sum())
            answers = int(said[:, place].sum())
            right = int((truth & said)[:, place].sum())
            ap = order.average_precision(np.ones(len(numbers)))
            per_class[self._names[place]] = NameScore(
                count=count,
                ap=None if math.isnan(ap) else ap,
                f1=_share(2 * right, count + answers),
                precision=_share(right, answers),
                recall=_share(right, count),
                threshold=self._thresholds[place],
            )
        return TagScores(**dict(scores), per_class=per_class)

    def examples(self, held_out: bool) -> list[ReportPanel]:
        if not (held_out and self._numbers):
            return []
        numbers, statistics = self.counted()
        truth = self._truth[numbers]
        said = statistics[:, 0] >= self._thresholds
        gaps = (np.abs(statistics[:, 0] - truth) * (said != truth)).sum(1)
        cards = []
        for row in np.argsort(-gaps, kind="stable")[: min(_MISTAKES_SHOWN, np.count_nonzero(gaps))]:
            faults = {"misses": truth[row] & ~said[row], "adds": said[row] & ~truth[row]}
            caption = "; ".join(f"{verb} {some(self._names[which])}" for verb, which in faults.items() if which.any())
            picture = thumbnail(self.images, numbers[row], self._pixel_format)
            cards.append(Card([picture], self.images.path(numbers[row]), caption))
        explanation = "Wrong answers, the most confident first. Some may be wrong labels."
        return [ReportPanel("mistakes", "The worst mistakes", explanation, [Cards(cards)])] if cards else []


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
