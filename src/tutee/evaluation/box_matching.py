"""Average precision of boxes, as COCO defines it."""

import math
from typing import NamedTuple

import numpy as np

from tutee.data.boxes.boxes import areas, intersections, overlaps
from tutee.evaluation.intervals import Scorer
from tutee.evaluation.orders import mean_of_known
from tutee.evaluation.scores import Metric

OVERLAPS = np.linspace(0.5, 0.95, 10)
"""The IoUs from which an answer counts as right. AP is the mean over them, and AP50 takes the first alone."""
_RECALLS = np.linspace(0, 1, 101)
_MOST_ANSWERS = 100  # For one class in one image, unless it has more objects than that.

# An image's statistics have a row for each answer and each object: its class, its confidence, and its outcomes.
CLASS = 0
CONFIDENCE = 1
OUTCOMES = slice(2, None)
OBJECT = -1.0
"""The confidence in an object's row."""
RIGHT = 1.0
WRONG = 0.0
_NOT_JUDGED = -1.0


class Found(NamedTuple):
    """The boxes of one image, whether answers or objects. Answers come with the most confident first."""

    classes: np.ndarray
    corners: np.ndarray
    confidences: np.ndarray

    def take(self, chosen: np.ndarray) -> "Found":
        return Found(*(field[chosen] for field in self))


def matched(answers: Found, classes: np.ndarray, corners: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """Return one image's statistics, given its true boxes. The last row is padding, so that there always is one."""
    rows = []
    for own in np.unique(np.concatenate([answers.classes, classes])):
        objects = corners[(classes == own) & ~crowds]
        found = answers.take(answers.classes == own)
        if len(objects) <= _MOST_ANSWERS:
            found = found.take(np.arange(len(found.classes)) < _MOST_ANSWERS)
        outcomes = _outcomes(found.corners, objects, corners[(classes == own) & crowds])
        rows.append(np.column_stack([found.classes, found.confidences, outcomes]))
        rows.append(np.tile([own, OBJECT, *np.zeros_like(OVERLAPS)], (len(objects), 1)))
    return np.concatenate([*rows, np.full((1, 2 + len(OVERLAPS)), _NOT_JUDGED)])


def _outcomes(answers: np.ndarray, objects: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """Each answer in turn takes the free object that it overlaps most."""
    in_crowd = (intersections(answers, crowds) / areas(answers).clip(min=1e-12)[:, None]).max(1, initial=0)
    outcomes = np.where(in_crowd[:, None] >= OVERLAPS, _NOT_JUDGED, WRONG)
    ious = overlaps(answers, objects)
    free = np.ones((len(OVERLAPS), len(objects)), bool)
    for row in np.flatnonzero(ious.max(1, initial=0) >= OVERLAPS[0]):
        offered = ious[row] * free
        hits = offered.max(1) >= OVERLAPS
        free[hits, offered.argmax(1)[hits]] = False
        outcomes[row, hits] = RIGHT
    return outcomes


class ClassCurve:
    """The answers of one class in all images, from the most confident down, and its objects."""

    def __init__(self, rows: np.ndarray, images: np.ndarray) -> None:
        is_object = rows[:, CONFIDENCE] == OBJECT
        self.object_images = images[is_object]
        order = np.argsort(-rows[~is_object, CONFIDENCE], kind="stable")
        answers = rows[~is_object][order]
        self.confidences = answers[:, CONFIDENCE]
        self.right = (answers[:, OUTCOMES] == RIGHT).T
        self.judged = (answers[:, OUTCOMES] != _NOT_JUDGED).T
        self._images = images[~is_object][order]

    def average_precision(self, times: np.ndarray, overlaps: int = len(OVERLAPS)) -> float:
        """Return the mean over the first so many `OVERLAPS`, or NaN if no object counts."""
        objects = times[self.object_images].sum()
        if not objects:
            return math.nan
        weights = times[self._images]
        total = 0.0
        for right, judged in zip(self.right[:overlaps], self.judged, strict=False):
            found = weights[right].cumsum()
            precision = found / (weights * judged).cumsum()[right].clip(min=1e-12)
            best_from_here = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
            total += best_from_here[np.searchsorted(found / objects, _RECALLS)].mean()
        return total / overlaps


def class_curves(statistics: np.ndarray) -> dict[int, ClassCurve]:
    rows = np.concatenate(list(statistics))
    images = np.repeat(np.arange(len(statistics)), list(map(len, statistics)))
    classes = rows[:, CLASS].astype(int)
    present = np.unique(classes[classes >= 0]).tolist()
    return {own: ClassCurve(rows[classes == own], images[classes == own]) for own in present}


def _ap50(statistics: np.ndarray) -> Scorer:
    curves = class_curves(statistics).values()
    return lambda times: mean_of_known([curve.average_precision(times, overlaps=1) for curve in curves])


AP50 = Metric("AP50", _ap50, ranks=True)
