"""Scoring a classifier's answers."""

import numpy as np

from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.data.thumbnails import thumbnail
from tutee.evaluation.calibration import Reliability
from tutee.evaluation.confusion import MAX_CONFUSED_CLASSES, ClassCounts, confusion
from tutee.evaluation.scores import ACCURACY, HeldOut
from tutee.tasks.class_scores import ClassScores
from tutee.tasks.classes.labels import known_labels
from tutee.tasks.panels import Card, Cards, ReportPanel
from tutee.tasks.tally import Answer, Scores, Tally

_MISTAKES_SHOWN = 24


class ClassifierScores(ClassScores):
    """Its score is the accuracy."""

    def remark(self) -> str:
        return f", and {self.balanced_accuracy:.1%} with every class counted alike"

    def summary_rows(self) -> list[list[str]]:
        recalls = {name: own.recall for name, own in self.per_class.items() if own.recall is not None}
        return self.weakest_rows("recall", recalls)


class LabelTally(Tally):
    """Keeps each image's class and confidence."""

    def __init__(
        self, images: Source, held_out: HeldOut, classes: list[str], commonest: int | None, pixel_format: PixelFormat
    ) -> None:
        super().__init__(ACCURACY, images, held_out)
        self._classes = classes
        self._commonest = commonest
        self._pixel_format = pixel_format
        self._truth = known_labels(images, classes)
        self._predicted = np.full(len(images), -1)
        self._confidence = np.zeros(len(images), np.float32)

    def statistics(self, answer: Answer) -> np.ndarray:
        confidence, predicted = answer.output.logits.softmax(0).max(0)
        self._predicted[answer.number] = int(predicted)
        self._confidence[answer.number] = float(confidence)
        return np.array([self._predicted[answer.number] == self._truth[answer.number]], float)

    def constant_score(self, numbers: np.ndarray) -> float:
        truth = self._truth[numbers]
        commonest = self._commonest
        if commonest is None:  # The head did not store it, so these images' own stands in.
            commonest = int(np.bincount(truth).argmax())
        return float((truth == commonest).mean())

    def detailed(self, scores: Scores, numbers: np.ndarray) -> ClassifierScores:
        truth = self._truth[numbers]
        predicted = self._predicted[numbers]
        counts = ClassCounts.of_answers(truth, predicted, len(self._classes))
        reliability = Reliability()
        reliability.add(self._confidence[numbers], predicted == truth)
        matrix = None
        if len(self._classes) <= MAX_CONFUSED_CLASSES:
            matrix = confusion(truth, predicted, len(self._classes)).tolist()
        return ClassifierScores(
            **dict(scores),
            accuracy=counts.accuracy,
            balanced_accuracy=counts.balanced_accuracy,
            per_class=counts.by_class(self._classes),
            confusion=matrix,
            calibration=reliability.result(),
        )

    def examples(self, held_out: bool) -> list[ReportPanel]:
        wrong = np.flatnonzero((self._predicted >= 0) & (self._predicted != self._truth))
        if not (held_out and len(wrong)):
            return []
        worst = wrong[np.argsort(-self._confidence[wrong], kind="stable")][:_MISTAKES_SHOWN]
        explanation = "Wrong answers, the most confident first. Some may be wrong labels."
        cards = Cards([self._mistake(number) for number in worst.tolist()])
        return [ReportPanel("mistakes", "The worst mistakes", explanation, [cards])]

    def _mistake(self, number: int) -> Card:
        truth = self._classes[self._truth[number]]
        predicted = self._classes[self._predicted[number]]
        caption = f"{truth}, taken for {predicted} at {self._confidence[number]:.0%}"
        return Card([thumbnail(self.images, number, self._pixel_format)], self.images.path(number), caption)
