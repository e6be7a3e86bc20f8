"""Counting which classes were taken for which, for images and for pixels alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from tutee.evaluation.scores import Metric, of_mean

MAX_CONFUSED_CLASSES = 100
"""A confusion matrix is reported for up to this many classes."""


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Return counts by true and then by predicted class, without the entries whose true class is -1."""
    pairs = (truth.astype(np.int32) + 1) * classes + predicted
    counts = np.bincount(pairs.ravel(), minlength=(classes + 1) * classes)
    return counts[classes:].reshape(classes, classes)


def overlaps(counts: np.ndarray) -> np.ndarray:
    """Return each class's intersection and union in a confusion matrix, as (2, classes)."""
    return np.stack([counts.diagonal(), counts.sum(0) + counts.sum(1) - counts.diagonal()])


def mean_iou(intersections_and_unions: np.ndarray) -> float:
    """Return the mean over the classes that are in the truth or in the predictions."""
    intersections, unions = intersections_and_unions
    present = unions > 0
    if not present.any():
        return 0.0
    return float((intersections[present] / unions[present]).mean())


MEAN_IOU = Metric("mIoU", of_mean(mean_iou))


class ClassScore(BaseModel):
    """The result for one class."""

    count: int
    """Its images, or its pixels."""
    recall: float | None
    precision: float | None
    iou: float


class ClassCounts(NamedTuple):
    """Three counts for each class. Unlike a confusion matrix, they stay small for very many classes."""

    hits: np.ndarray
    members: np.ndarray
    answers: np.ndarray

    @classmethod
    def of_answers(cls, truth: np.ndarray, predicted: np.ndarray, classes: int) -> "ClassCounts":
        return cls(
            hits=np.bincount(truth[truth == predicted], minlength=classes),
            members=np.bincount(truth, minlength=classes),
            answers=np.bincount(predicted, minlength=classes),
        )

    @classmethod
    def of_confusion(cls, counts: np.ndarray) -> "ClassCounts":
        return cls(hits=counts.diagonal(), members=counts.sum(1), answers=counts.sum(0))

    @property
    def accuracy(self) -> float:
        return float(self.hits.sum() / max(self.members.sum(), 1))

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that are present."""
        present = self.members > 0
        return float((self.hits[present] / self.members[present]).sum() / max(present.sum(), 1))

    def by_class(self, names: Sequence[str]) -> dict[str, ClassScore]:
        """Return the scores of the classes that are in the truth or in the answers."""
        scores = {}
        for name, hits, members, answers in zip(names, *(counts.tolist() for counts in self), strict=True):
            if members or answers:
                scores[name] = ClassScore(
                    count=members,
                    recall=_ratio(hits, members),
                    precision=_ratio(hits, answers),
                    iou=hits / (members + answers - hits),
                )
        return scores


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
