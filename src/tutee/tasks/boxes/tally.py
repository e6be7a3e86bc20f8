"""Scoring a detector's answers."""

import heapq
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel

from tutee.data.boxes.reading import BoxReader
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.data.thumbnails import viewable
from tutee.evaluation.box_matching import AP50, CONFIDENCE, OBJECT, OUTCOMES, RIGHT, WRONG, Found, class_curves, matched
from tutee.evaluation.scores import HeldOut
from tutee.system import keyed
from tutee.tasks.boxes.pictures import SIDE, boxes_over, legend
from tutee.tasks.boxes.truth import class_places
from tutee.tasks.panels import Card, Grid, ReportPanel, Strips, percent
from tutee.tasks.tally import Answer, Scores, Tally

_EXAMPLES = 4
_CLASSES_IN_TERMINAL = 12


class BoxClassScore(BaseModel):
    """How well one class is found. Recall and precision are at the threshold, and at an IoU of 0.5."""

    count: int
    ap: float
    ap50: float
    recall: float
    precision: float | None


class DetectorScores(Scores):
    """Its score is AP50. Both it and `ap` are means over the classes that have an object in the scored images."""

    constant_answer: ClassVar[str] = "Finding nothing"

    ap: float
    ap50: float
    threshold: float
    per_class: dict[str, BoxClassScore]

    def remark(self) -> str:
        return f", and AP is {self.ap:.1%}"

    def summary_rows(self) -> list[list[str]]:
        return self._rows()[: 1 + _CLASSES_IN_TERMINAL]

    def panels(self, classes: list[str]) -> list[ReportPanel]:
        explanation = (
            "Weakest first. AP50 counts a box as right from an IoU of 0.5, and AP is the mean from there to 0.95. "
            f"Recall and precision are those of the boxes with a confidence of {self.threshold:.2f} or more."
        )
        return [ReportPanel("classes", "By class", explanation, [Grid(self._rows())])]

    def _rows(self) -> list[list[str]]:
        rows = [["By class", "objects", "AP50", "AP", "recall", "precision"]]
        for name, own in sorted(self.per_class.items(), key=lambda item: item[1].ap50):
            rows.append([name, f"{own.count:,}", *map(percent, (own.ap50, own.ap, own.recall, own.precision))])
        return rows


class _Example(NamedTuple):
    rank: float
    """The examples of highest rank are kept."""
    number: int
    size: tuple[int, int]
    truth: Found
    answers: Found
    caption: str


class BoxTally(Tally):
    """A class that the model does not have counts too, as missed."""

    def __init__(
        self, images: Source, held_out: HeldOut, classes: list[str], threshold: float, pixel_format: PixelFormat
    ) -> None:
        super().__init__(AP50, images, held_out)
        self._classes = list(classes)
        self._threshold = threshold
        self._pixel_format = pixel_format
        self._reader = BoxReader(images)
        self._last_truth: Found | None = None
        self._typical: list[_Example] = []
        self._worst: list[_Example] = []

    def statistics(self, answer: Answer) -> np.ndarray:
        found, size, orientation = answer.output
        boxes = self._reader.read(answer.number, size, orientation).boxes
        while ((places := class_places(boxes, self._classes)) < 0).any():
            self._classes.append(boxes.names[places.argmin()])
        self._last_truth = Found(places, boxes.corners, np.ones(len(places)))
        return matched(found, places, boxes.corners, boxes.crowds)

    def constant_score(self, numbers: np.ndarray) -> float:
        return 0.0

    def remark_without_score(self, reason: str) -> str:
        return reason if self.held_out.twinned[self._numbers].all() else "none of the scored images shows an object"

    def detailed(self, scores: Scores, numbers: np.ndarray) -> DetectorScores:
        once = np.ones(len(numbers))
        per_class = {}
        for place, curve in class_curves(self.counted().of_images(numbers).values).items():
            given = curve.confidences >= self._threshold
            right = int(curve.right[0, given].sum())
            answers = int(curve.judged[0, given].sum())
            if count := len(curve.object_images):
                per_class[self._classes[place]] = BoxClassScore(
                    count=count,
                    ap=curve.average_precision(once),
                    ap50=curve.average_precision(once, overlaps=1),
                    recall=right / count,
                    precision=right / answers if answers else None,
                )
        ap = float(np.mean([own.ap for own in per_class.values()]))
        return DetectorScores(**dict(scores), ap=ap, ap50=scores.score, threshold=self._threshold, per_class=per_class)

    def keep_example(self, answer: Answer) -> None:
        assert self._last_truth
        rows = self._rows[-1][:-1]
        outcomes = rows[rows[:, CONFIDENCE] >= self._threshold, OUTCOMES][:, 0]
        missed = int((rows[:, CONFIDENCE] == OBJECT).sum() - (outcomes == RIGHT).sum())
        wrong = int((outcomes == WRONG).sum())
        found = answer.output.found
        given = found.take(found.confidences >= self._threshold)
        caption = f"{missed:,} objects are missed, and {wrong:,} boxes are wrong"
        random = float(keyed.key("shown", np.array([answer.number]))[0])
        for examples, rank in ((self._typical, random), (self._worst, missed + wrong)):
            if rank:
                example = _Example(rank, answer.number, answer.output.size, self._last_truth, given, caption)
                examples[:] = heapq.nlargest(_EXAMPLES, [*examples, example], key=lambda kept: kept.rank)

    def examples(self, held_out: bool) -> list[ReportPanel]:
        explanation = f"Each {'held-out' if held_out else 'training'} image with its own boxes, and with those found."
        panels = []
        if self._typical:
            panels.append(ReportPanel("boxes", "Boxes", explanation, [self._strips(self._typical)]))
        if self._worst and held_out:
            panels.append(ReportPanel("mistakes", "The worst mistakes", explanation, [self._strips(self._worst)]))
        return panels

    def _strips(self, examples: list[_Example]) -> Strips:
        cards = []
        for _, number, size, truth, answers, caption in examples:
            image = viewable(self.images, number, self._pixel_format, SIDE)
            pictures = [boxes_over(image, size, boxes.corners, boxes.classes) for boxes in (truth, answers)]
            cards.append(Card(pictures, self.images.path(number), f"{self.images.path(number)}: {caption}"))
        return Strips(cards, legend(self._classes))
