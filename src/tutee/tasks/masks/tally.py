"""Scoring a segmenter's answers."""

import heapq
from typing import ClassVar, NamedTuple

import numpy as np

from tutee.data.thumbnails import class_colours, masks_over, viewable
from tutee.evaluation.calibration import Reliability
from tutee.evaluation.confusion import MAX_CONFUSED_CLASSES, MEAN_IOU, ClassCounts, confusion, mean_iou, overlaps
from tutee.evaluation.scores import HeldOut
from tutee.system import keyed
from tutee.tasks.class_scores import ClassScores
from tutee.tasks.masks.images import MaskReader
from tutee.tasks.panels import Card, ReportPanel, Strips
from tutee.tasks.tally import Answer, Scores, Tally

_EXAMPLES = 4
_EXAMPLE_SIDE = 360
_CLASSES_IN_LEGEND = 40


class SegmenterScores(ClassScores):
    """Its score is the mIoU, and its accuracies are those of the labelled pixels."""

    counted: ClassVar[str] = "pixels"

    def summary_rows(self) -> list[list[str]]:
        return self.weakest_rows("IoU", {name: own.iou for name, own in self.per_class.items()})


class _Example(NamedTuple):
    rank: float
    """The examples of highest rank are kept."""
    card: Card


class MaskTally(Tally):
    """Keeps the pixels' confusion matrix and calibration, and a few examples."""

    def __init__(self, masks: MaskReader, held_out: HeldOut, classes: list[str], commonest: int | None) -> None:
        super().__init__(MEAN_IOU, masks.source, held_out)
        self._masks = masks
        self._classes = classes
        self._commonest = commonest
        self._counts = np.zeros((len(classes), len(classes)), np.int64)
        self._reliability = Reliability()
        self._last_truth = np.empty(0)
        self._typical: list[_Example] = []
        self._worst: list[_Example] = []

    def statistics(self, answer: Answer) -> np.ndarray:
        predicted, confidence = answer.output
        truth = self._last_truth = self._masks.read(answer.number, predicted.shape)
        counts = confusion(truth, predicted, len(self._classes))
        if not self.held_out.twinned[answer.number]:
            labelled = truth >= 0
            self._counts += counts
            self._reliability.add(confidence[labelled], (predicted == truth)[labelled])
        return overlaps(counts)

    def constant_score(self, numbers: np.ndarray) -> float:
        members = self._counts.sum(1)
        commonest = self._commonest
        if commonest is None:  # The head did not store it, so these images' own stands in.
            commonest = int(members.argmax())
        constant = np.zeros_like(self._counts)
        constant[:, commonest] = members
        return mean_iou(overlaps(constant))

    def detailed(self, scores: Scores, numbers: np.ndarray) -> SegmenterScores:
        counts = ClassCounts.of_confusion(self._counts)
        return SegmenterScores(
            **dict(scores),
            accuracy=counts.accuracy,
            balanced_accuracy=counts.balanced_accuracy,
            miou=scores.score,
            per_class=counts.by_class(self._classes),
            confusion=self._counts.tolist() if len(self._classes) <= MAX_CONFUSED_CLASSES else None,
            calibration=self._reliability.result(),
        )

    def keep_example(self, answer: Answer) -> None:
        truth = self._last_truth
        labelled = truth >= 0
        wrong = float((answer.output.classes != truth)[labelled].sum() / max(labelled.sum(), 1))
        random = float(keyed.key("shown", np.array([answer.number]))[0])
        for examples, rank in ((self._typical, random), (self._worst, wrong)):
            lowest = examples[-1].rank if len(examples) == _EXAMPLES else 0
            if rank > lowest:
                example = _Example(rank, self._card(answer, truth, wrong))
                examples[:] = heapq.nlargest(_EXAMPLES, [*examples, example], key=lambda kept: kept.rank)

    def examples(self, held_out: bool) -> list[ReportPanel]:
        part = "held-out" if held_out else "training"
        explanation = f"Each {part} image, its own mask, and the predicted one."
        panels = []
        if self._typical:
            panels.append(ReportPanel("masks", "Masks", explanation, [self._strips(self._typical)]))
        if self._worst and held_out:
            panels.append(ReportPanel("mistakes", "The worst mistakes", explanation, [self._strips(self._worst)]))
        return panels

    def _card(self, answer: Answer, truth: np.ndarray, wrong: float) -> Card:
        path = self.images.path(answer.number)
        image = viewable(self.images, answer.number, self._masks.pixel_format, _EXAMPLE_SIDE)
        pictures = masks_over(image, (truth, answer.output.classes), len(self._classes))
        return Card(pictures, path, f"{path}: {wrong:.1%} of the pixels are wrong")

    def _strips(self, examples: list[_Example]) -> Strips:
        legend = dict(zip(self._classes, class_colours(_CLASSES_IN_LEGEND), strict=False))
        return Strips([example.card for example in examples], legend)
