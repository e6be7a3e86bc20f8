"""The one way to score a model and to compare models, for `fit`, `eval`, `predict` and a run's verdict.

A task gives additive statistics for each held-out image, and a `Metric` that reduces their mean to a score. Images
that have a twin in training are left out of every score, and the figure with them stands beside it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from tutee.data.groups.held_out import independent
from tutee.evaluation.intervals import Interval, middle, paired_interval, resampled, share_interval
from tutee.system.errors import InputError


class Metric(NamedTuple):
    """How statistics become one number."""

    title: str
    """As it begins a sentence."""
    reduce: Callable[[np.ndarray], float]
    """Takes the mean of some images' statistics."""
    higher_is_better: bool = True
    bounds: Interval = Interval(0.0, 1.0)
    number_format: str = ".1%"
    counts_hits: bool = False
    """Whether the statistics are (images, draws) hits. Resampling would give a model that is right on all of a few
    images an interval of no width, so such a metric has intervals in closed form."""

    def text(self, value: float) -> str:
        return format(value, self.number_format)

    def is_better(self, value: float, other: float) -> bool:
        return value > other if self.higher_is_better else value < other


UNBOUNDED = Interval(-math.inf, math.inf)
ACCURACY = Metric("Accuracy", lambda hits: float(hits.mean()), counts_hits=True)


class Statistics(NamedTuple):
    """What one model did on each held-out image that it could read."""

    images: np.ndarray
    """The images' numbers in their source."""
    values: np.ndarray
    """One row of any shape for each of them."""

    def of_images(self, images: np.ndarray) -> "Statistics":
        """Return the rows of these images, which must all be present."""
        order = np.argsort(self.images)
        rows = order[np.searchsorted(self.images, images, sorter=order)]
        return Statistics(images, self.values[rows])


class HeldOut(NamedTuple):
    """What is known of every image of a held-out source."""

    groups: np.ndarray
    twinned: np.ndarray
    """Whether it has a twin in training."""


class WithTwins(BaseModel):
    """The figure that counts the twins of training images too."""

    twinned: int
    images: int
    score: float


class Score(NamedTuple):
    """One model's result on the held-out images that have no twin in training."""

    value: float
    interval: Interval
    images: np.ndarray
    groups: int
    independent: float
    """How many independent images the groups are worth."""
    with_twins: WithTwins | None


class Difference(BaseModel):
    """The first model's score less another's, with its 95% interval."""

    mean: float
    low: float
    high: float


class Compared(NamedTuple):
    """One row of a comparison."""

    score: Score
    lead: Difference | None
    """The first row's lead over this one, or None in the first row."""


def with_twins(statistics: Statistics, metric: Metric, held_out: HeldOut) -> WithTwins | None:
    """Return the score on all the images, or None if none of them has a twin in training."""
    twinned = int(held_out.twinned[statistics.images].sum())
    if not twinned:
        return None
    return WithTwins(twinned=twinned, images=len(statistics.images), score=metric.reduce(statistics.values.mean(0)))


def score(statistics: Statistics, metric: Metric, held_out: HeldOut) -> Score:
    """Return one model's score with its interval."""
    counted = ~held_out.twinned[statistics.images]
    if not counted.any():
        raise InputError("every held-out image that can be read has a twin in training, so no score would be true")
    images = statistics.images[counted]
    values = statistics.values[counted]
    groups = held_out.groups[images]
    group_count = len(np.unique(groups))
    value = metric.reduce(values.mean(0))

    if metric.counts_hits:
        interval = share_interval(values, groups)
    elif group_count > 1:
        interval = middle(resampled(values, groups, metric.reduce), value)
    else:
        interval = metric.bounds
    return Score(value, interval, images, group_count, independent(groups), with_twins(statistics, metric, held_out))


def compare(models: Sequence[Statistics], metric: Metric, held_out: HeldOut) -> list[Compared]:
    """Score each model on the images that all of them could read, and give the first one's lead over the others."""
    shared = functools.reduce(np.intersect1d, (model.images for model in models), np.sort(models[0].images))
    paired = [model.of_images(shared) for model in models]
    first = score(paired[0], metric, held_out)
    own = paired[0].of_images(first.images).values
    groups = held_out.groups[first.images]

    rows = [Compared(first, None)]
    for model in paired[1:]:
        lead = _lead(own, model.of_images(first.images).values, groups, metric)
        rows.append(Compared(score(model, metric, held_out), lead))
    return rows


def _lead(own: np.ndarray, other: np.ndarray, groups: np.ndarray, metric: Metric) -> Difference:
    if metric.counts_hits:
        differences = own.mean(1) - other.mean(1)
        low, high = paired_interval(differences, groups)
        return Difference(mean=float(differences.mean()), low=low, high=high)

    lead = metric.reduce(own.mean(0)) - metric.reduce(other.mean(0))
    if len(np.unique(groups)) < 2:
        widest = metric.bounds.high - metric.bounds.low
        return Difference(mean=lead, low=-widest, high=widest)
    low, high = middle(resampled(own, groups, metric.reduce) - resampled(other, groups, metric.reduce), lead)
    return Difference(mean=lead, low=low, high=high)
