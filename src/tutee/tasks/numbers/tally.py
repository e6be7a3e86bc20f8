"""Scoring predicted numbers."""

import math
from typing import ClassVar

import numpy as np

from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.data.thumbnails import thumbnail
from tutee.evaluation.intervals import Interval, Scorer
from tutee.evaluation.scores import HeldOut, Metric
from tutee.system.errors import InputError
from tutee.tasks.charts import scatter_chart
from tutee.tasks.numbers.values import Values, values_of
from tutee.tasks.panels import Card, Cards, Grid, ReportPanel, Strips
from tutee.tasks.tally import Answer, Scores, Tally

_MISTAKES_SHOWN = 24


def _mean_error(statistics: np.ndarray) -> Scorer:
    """Each image's statistics are its true number, the predicted one, and the ends of the interval."""
    errors = np.abs(statistics[:, 1] - statistics[:, 0])
    return lambda times: float(np.average(errors, weights=times))


def _explained(statistics: np.ndarray) -> Scorer:
    truth, predicted = statistics[:, :2].T

    def scorer(times: np.ndarray) -> float:
        if np.ptp(truth[times > 0]) == 0:
            return math.nan
        spread = times @ np.square(truth - np.average(truth, weights=times))
        return float(1 - times @ np.square(predicted - truth) / spread)

    return scorer


MEAN_ERROR = Metric("The mean absolute error", _mean_error, False, Interval(0.0, 1e30), ".4g")
R_SQUARED = Metric("R²", _explained, bounds=Interval(-1.0, 1.0))


class NumberScores(Scores):
    """Its score is the mean absolute error."""

    constant_answer: ClassVar[str] = "Always predicting the training mean"

    r2: float | None
    """None if all the scored images have one number."""
    coverage: float
    """The share of the true numbers that lie within their 90% intervals."""
    unit: str

    def remark(self) -> str:
        explained = "" if self.r2 is None else f"R² is {self.r2:.3f}, and "
        return f"; {explained}{self.coverage:.1%} of the true numbers lie within their 90% intervals"

    def panels(self, classes: list[str]) -> list[ReportPanel]:
        rows = [
            ["", f"mean absolute error {self.unit}".strip(), "R²"],
            ["this model", MEAN_ERROR.text(self.score), "" if self.r2 is None else f"{self.r2:.3f}"],
            ["predicting the mean", MEAN_ERROR.text(self.commonest), "0 at best"],
        ]
        explanation = "R² is the share of the numbers' variance that the predictions explain."
        return [ReportPanel("errors", "Errors", explanation, [Grid(rows)])]


class NumberTally(Tally):
    """Keeps each image's prediction and interval."""

    def __init__(self, images: Source, held_out: HeldOut, mean: float, unit: str, pixel_format: PixelFormat) -> None:
        super().__init__(MEAN_ERROR, images, held_out)
        self._mean = mean
        self._unit = unit
        self._pixel_format = pixel_format
        self._truth = Values(np.empty(0), unit)
        try:
            self._truth = values_of(images)
        except InputError as error:
            self.failure = str(error)
        if unit and self._truth.unit not in ("", unit):
            self.failure = f"the model has learnt numbers in {unit}, and these are in {self._truth.unit}"

    def statistics(self, answer: Answer) -> np.ndarray:
        return np.array([self._truth.numbers[answer.number], *answer.output.tolist()])

    def constant_score(self, numbers: np.ndarray) -> float:
        return float(np.abs(self._truth.numbers[numbers] - self._mean).mean())

    def detailed(self, scores: Scores, numbers: np.ndarray) -> NumberScores:
        statistics = self.counted().of_images(numbers).values
        truth, _, low, high = statistics.T
        explained = R_SQUARED.of(statistics)
        coverage = float(((low <= truth) & (truth <= high)).mean())
        r2 = None if math.isnan(explained) else explained
        return NumberScores(**dict(scores), r2=r2, coverage=coverage, unit=self._unit)

    def examples(self, held_out: bool) -> list[ReportPanel]:
        if not (held_out and self._numbers):
            return []
        numbers, statistics = self.counted()
        truth, predicted, _, high = statistics.T
        chart = Card([scatter_chart(truth, predicted, float(high[0] - predicted[0]))], "chart", "")
        cards = []
        for row in np.argsort(-np.abs(predicted - truth), kind="stable")[:_MISTAKES_SHOWN]:
            picture = thumbnail(self.images, numbers[row], self._pixel_format)
            caption = f"{truth[row]:g}, taken for {predicted[row]:.4g}"
            cards.append(Card([picture], self.images.path(numbers[row]), caption))
        explanation = "Each dot is a held-out image. The band is the 90% interval."
        return [
            ReportPanel("numbers", "Predicted against true", explanation, [Strips([chart], {})]),
            ReportPanel(
                "mistakes", "The worst mistakes", "The largest errors. Some may be typing slips.", [Cards(cards)]
            ),
        ]
