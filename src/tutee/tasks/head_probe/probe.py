"""Fitting a task's head on one backbone after another, and scoring each on the same images."""

from dataclasses import dataclass, replace

import numpy as np

from tutee.data.sources.source import Source
from tutee.evaluation.knn import TrainingScore
from tutee.evaluation.scores import HeldOut, Statistics
from tutee.features.extractor import Extractor
from tutee.system import messages, terminal
from tutee.system.errors import InputError
from tutee.tasks.base import Fitted, HeadJob
from tutee.tasks.head_probe.table import HeadMeasurement
from tutee.tasks.head_probe.task import ProbedTask
from tutee.tasks.probe_table import Contender, Role


@dataclass(frozen=True)
class HeadProbe:
    """The images that are the same for every backbone."""

    task: type[ProbedTask]
    aside: Source | None
    """Training images that no head learns from, whose score may choose between weights."""
    val: Source | None
    queries: np.ndarray
    """The held-out images that are scored."""

    def measure(self, role: Role, name: str, job: HeadJob, held_out: bool = True) -> HeadMeasurement:
        with messages.held_back():  # They are about a head that nobody keeps.
            fitted = self.task.fit_head(replace(job, quick=True))
        found = HeadMeasurement(**Contender.of(role, name, fitted.backbone).identity())
        if self.aside:
            statistics = _statistics(fitted, self.aside, np.arange(len(self.aside)), job)
            found.training = TrainingScore(float(np.nan_to_num(self.task.probe_metric.of(statistics.values))))
        if self.val and held_out:
            statistics = _statistics(fitted, self.val, self.queries, job)
            found.images = statistics.images.tolist()
            found.rows = [row.tolist() for row in statistics.values]
        return found

    def held_out(self) -> HeldOut:
        assert self.val
        return HeldOut(self.val.groups(), self.val.twinned())


def _statistics(fitted: Fitted, images: Source, numbers: np.ndarray, job: HeadJob) -> Statistics:
    task = fitted.task
    tally = task.tally(images, HeldOut(images.groups(), images.twinned()), job.data, fitted.backbone.preprocessing)
    extractor = Extractor(fitted.backbone, job.placement, task.features)
    counted = False
    with terminal.counting("Scoring", len(numbers)) as advance:
        for answer in task.answers(extractor, images, numbers, job.unreadable):
            counted |= tally.add(answer)
            advance(1)
    if tally.failure or not counted:
        raise InputError(tally.failure or f"no image of {images.location} can be scored")
    return tally.counted()
