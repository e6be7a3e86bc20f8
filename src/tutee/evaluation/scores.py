"""A fitted model's scores on labelled images. `fit`, `eval` and `predict` all count them here."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from tutee.data.groups.held_out import independent
from tutee.evaluation.accuracy import wilson
from tutee.evaluation.calibration import Calibration, Reliability
from tutee.evaluation.iou import MaskPredictions, compare_masks, confusion, mean_iou, overlaps

MOST_CONFUSED = 100


class ClassScore(BaseModel):
    """Of one class on the held-out images."""

    count: int
    """Its images, or its pixels."""
    recall: float | None
    precision: float | None
    iou: float


class Scores(BaseModel):
    """On held-out images that have no twin in training, and that chose nothing."""

    images: int
    groups: int | None = None
    accuracy: float
    """Of images, or of labelled pixels."""
    balanced_accuracy: float
    miou: float | None = None
    interval: tuple[float, float]
    """At 95%, of a segmenter's mIoU or a classifier's accuracy."""
    commonest: float
    """That same score for always answering the commonest training class."""
    per_class: dict[str, ClassScore]
    confusion: list[list[int]] | None
    """By true and then by predicted class; None for very many classes."""
    calibration: Calibration

    @property
    def headline(self) -> float:
        return self.accuracy if self.miou is None else self.miou


class WithTwins(BaseModel):
    """The figure that counts the twins of training images too."""

    twinned: int
    images: int
    score: float


class Scored(NamedTuple):
    """`scores` is None where every image has a twin in training, and `with_twins` where none has."""

    scores: Scores | None
    with_twins: WithTwins | None

    def sentence(self, images: str = "held-out images") -> str:
        scores, other = self
        if scores is None:
            assert other
            return (
                f"The score is unknown: all {other.images:,} {images} have a twin in training. On them it is "
                f"{other.score:.1%}, which says nothing of new images."
            )
        low, high = scores.interval
        name = "Accuracy" if scores.miou is None else "mIoU"
        said = f"{name} is {scores.headline:.1%} (95% interval {low:.1%} to {high:.1%}) on {scores.images:,} {images}"
        if other:
            said += " that have no twin in training"
        if scores.groups not in (None, scores.images):
            said += f", in {scores.groups:,} group{'s' if scores.groups != 1 else ''}"
        if scores.miou is None:
            said += f", and {scores.balanced_accuracy:.1%} with every class counted alike"
        if other:
            said += f". With the {other.twinned:,} that have one, it would seem to be {other.score:.1%}"
        return f"{said}. Always answering the commonest class gives {scores.commonest:.1%}."


def _by_class(classes: Sequence[str], right: np.ndarray, true: np.ndarray, said: np.ndarray) -> dict[str, ClassScore]:
    """From each class's right answers, true members and answers."""
    return {
        name: ClassScore(
            count=members,
            recall=hits / members if members else None,
            precision=hits / answers if answers else None,
            iou=hits / (members + answers - hits),
        )
        for name, hits, members, answers in zip(classes, right.tolist(), true.tolist(), said.tolist(), strict=True)
        if members or answers
    }


class Answers(NamedTuple):
    """A classifier's, for some labelled images."""

    truth: np.ndarray
    said: np.ndarray
    confidence: np.ndarray


def score_classes(
    answers: Answers, groups: np.ndarray, twinned: np.ndarray, classes: Sequence[str], commonest: int | None
) -> Scored:
    """`commonest` is the commonest training class. Where that is unknown, these images' own stands in."""
    with_twins = None
    if twinned.any():
        score = float((answers.said == answers.truth).mean())
        with_twins = WithTwins(twinned=int(twinned.sum()), images=len(twinned), score=score)
    if twinned.all():
        return Scored(None, with_twins)
    truth, said, confidence, groups = (values[~twinned] for values in (*answers, groups))
    right, reliability = said == truth, Reliability()
    reliability.add(confidence, right)
    hits, members, given = (np.bincount(x, minlength=len(classes)) for x in (truth[right], truth, said))
    low, high = wilson(float(right.mean()), independent(groups))
    scores = Scores(
        images=len(truth),
        groups=len(np.unique(groups)),
        accuracy=right.mean(),
        balanced_accuracy=(hits[members > 0] / members[members > 0]).mean(),
        interval=(low, high),
        commonest=(truth == (members.argmax() if commonest is None else commonest)).mean(),
        per_class=_by_class(classes, hits, members, given),
        confusion=confusion(truth, said, len(classes)).tolist() if len(classes) <= MOST_CONFUSED else None,
        calibration=reliability.result(),
    )
    return Scored(scores, with_twins)


class MaskTally:
    """Adds up a segmenter's masks. `groups` and `twinned` cover every image of their source."""

    def __init__(self, classes: Sequence[str], groups: np.ndarray, twinned: np.ndarray) -> None:
        self.classes, self.groups, self.twinned = classes, groups, twinned
        self._counts = np.zeros((len(classes),) * 2, np.int64)
        self._found = MaskPredictions(role="model", name="", size=(0, 0), gflop=0, parameters=0)
        self._reliability = Reliability()

    def add(self, number: int, truth: np.ndarray, said: np.ndarray, confidence: np.ndarray) -> float:
        """Returns the share of the image's labelled pixels that is wrong."""
        own = confusion(truth, said, len(self.classes))
        self._found.images.append(number)
        self._found.overlaps.append(overlaps(own).tolist())
        if not self.twinned[number]:
            self._counts += own
            self._reliability.add(confidence[truth >= 0], (said == truth)[truth >= 0])
        return float((own.sum() - own.trace()) / max(own.sum(), 1))

    def result(self, commonest: int | None) -> Scored:
        images, counts, with_twins = np.array(self._found.images), self._counts, None
        if (twinned := self.twinned[images]).any():
            score = float(mean_iou(np.sum(self._found.overlaps, 0)))
            with_twins = WithTwins(twinned=int(twinned.sum()), images=len(images), score=score)
        if twinned.all():
            return Scored(None, with_twins)
        (entry,) = compare_masks([self._found], self.groups, self.classes, 0, self.twinned).entries
        members, constant = counts.sum(1), np.zeros_like(counts)
        constant[:, members.argmax() if commonest is None else commonest] = members
        scores = Scores(
            images=int((~twinned).sum()),
            groups=len(np.unique(self.groups[images[~twinned]])),
            accuracy=counts.trace() / max(counts.sum(), 1),
            balanced_accuracy=(counts.diagonal() / np.maximum(members, 1)).sum() / max((members > 0).sum(), 1),
            miou=entry.miou,
            interval=entry.interval,
            commonest=float(mean_iou(overlaps(constant))),
            per_class=_by_class(self.classes, counts.diagonal(), members, counts.sum(0)),
            confusion=counts.tolist() if len(self.classes) <= MOST_CONFUSED else None,
            calibration=self._reliability.result(),
        )
        return Scored(scores, with_twins)
