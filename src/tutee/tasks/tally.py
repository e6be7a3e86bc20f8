"""Scoring a fitted head's answers. `fit`, `eval` and `predict` all count them here."""

import logging
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel

from tutee.data.sources.source import Source
from tutee.evaluation.scores import HeldOut, Metric, Statistics, WithTwins, score, with_twins
from tutee.system.errors import InputError, UnreadableImage
from tutee.tasks.panels import ReportPanel

logger = logging.getLogger(__name__)


class Answer(NamedTuple):
    """What a head made of one image."""

    number: int
    output: Any
    """The head's row for it, unless the task gives its answers another form."""


class Scores(BaseModel):
    """The result on held-out images that have no twin in training, and that chose nothing. A task may add to it."""

    constant_answer: ClassVar[str] = "Always giving the same answer"

    images: int
    groups: int | None = None
    score: float
    """By the task's metric."""
    interval: tuple[float, float]
    commonest: float
    """The score for giving every image the answer that suits the training images best."""

    def remark(self) -> str:
        """Return a clause to follow the score in the verdict."""
        return ""

    def summary_rows(self) -> list[list[str]]:
        """Return a short table for the terminal, with its headings first."""
        return []

    def panels(self, classes: list[str]) -> list[ReportPanel]:
        return []


class Scored(NamedTuple):
    """`scores` is None where every image has a twin in training, and `with_twins` where none has."""

    metric: Metric
    scores: Scores | None
    with_twins: WithTwins | None

    def sentence(self, images: str = "held-out images") -> str:
        text = self.metric.text
        if self.scores is None:
            assert self.with_twins
            return (
                f"The score is unknown: all {self.with_twins.images:,} {images} have a twin in training. On them it "
                f"is {text(self.with_twins.score)}, which says nothing of new images."
            )

        scores = self.scores
        low, high = scores.interval
        sentence = f"{self.metric.title} is {text(scores.score)} (95% interval {text(low)} to {text(high)})"
        sentence += f" on {scores.images:,} {images}"
        if self.with_twins:
            sentence += " that have no twin in training"
        if scores.groups == 1 != scores.images:
            sentence += ", in 1 group"
        elif scores.groups not in (None, scores.images):
            sentence += f", in {scores.groups:,} groups"
        sentence += scores.remark()
        if self.with_twins:
            twins = self.with_twins
            sentence += f". With the {twins.twinned:,} that have one, it would seem to be {text(twins.score)}"
        return f"{sentence}. {scores.constant_answer} gives {text(scores.commonest)}."


class Tally(ABC):
    """Adds up the answers of one pass over some images."""

    def __init__(self, metric: Metric, images: Source, held_out: HeldOut) -> None:
        self.metric = metric
        self.images = images
        self.held_out = held_out
        self.failure: str | None = None
        """Why the targets do not fit the head, once one has been found not to."""
        self.why_no_score: str | None = None
        """Why sound targets gave no score, as when all are the same."""
        self._numbers: list[int] = []
        self._rows: list[np.ndarray] = []

    @abstractmethod
    def statistics(self, answer: Answer) -> np.ndarray:
        """Return this image's share of the score, in the form that the metric reduces."""

    @abstractmethod
    def constant_score(self, numbers: np.ndarray) -> float:
        """Return the score on these images for giving all of them the answer that suits the training images best."""

    def detailed(self, scores: Scores, numbers: np.ndarray) -> Scores:
        """Return the task's own kind of scores. `numbers` are the images that were counted."""
        return scores

    def remark_without_score(self, reason: str) -> str:
        """Return the reason why the metric has no value, with anything that can be said nevertheless."""
        return reason

    def keep_example(self, answer: Answer) -> None:  # noqa: B027
        """Remember an answer that has just been added, if `examples` might show it."""

    def examples(self, held_out: bool) -> list[ReportPanel]:
        """Return pictures for the report. Unless `held_out`, the answers were those for a few training images."""
        return []

    def add(self, answer: Answer) -> bool:
        """Count an answer, and return whether that was possible. A bad target stops the score, but not the answers."""
        if self.failure:
            return False
        try:
            self._rows.append(self.statistics(answer))
        except UnreadableImage as error:
            logger.info(f"The score leaves out {self.images.path(answer.number)}: {error}.")
            return False
        except InputError as error:
            self.failure = str(error)
            return False
        self._numbers.append(answer.number)
        return True

    def counted(self) -> Statistics:
        """Return the statistics of all the answers so far."""
        return Statistics.of_rows(self._numbers, self._rows)

    def result(self) -> Scored | None:
        """Return None if no answer could be counted."""
        if self.failure or not self._numbers:
            return None
        statistics = self.counted()
        if self.held_out.twinned[statistics.images].all() and not math.isnan(self.metric.of(statistics.values)):
            return Scored(self.metric, None, with_twins(statistics, self.metric, self.held_out))

        try:
            found = score(statistics, self.metric, self.held_out)
        except InputError as error:
            self.why_no_score = self.remark_without_score(str(error))
            return None
        scores = Scores(
            images=len(found.images),
            groups=found.groups,
            score=found.value,
            interval=found.interval,
            commonest=self.constant_score(found.images),
        )
        return Scored(self.metric, self.detailed(scores, found.images), found.with_twins)
