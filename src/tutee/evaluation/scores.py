"""The one way to score a model and to compare models, for `fit`, `eval`, `predict` and a run's verdict.

A task gives statistics for each held-out image, and a `Metric` that turns them into a score. Images
that have a twin in training are left out of every score, and the figure with them stands beside it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from tutee.data.groups.held_out import independent
from tutee.evaluation.intervals import Interval, Scorer, middle, paired_interval, resampled, share_interval, wilson
from tutee.system.errors import InputError


class Metric(NamedTuple):
    """How statistics become one number."""

    title: str
    """As it begins a sentence."""
    scorer: Callable[[np.ndarray], Scorer]
    """Takes some images' statistics, with a row for each."""
    higher_is_better: bool = True
    bounds: Interval = Interval(0.0, 1.0)
    number_format: str = ".1%"
    counts_hits: bool = False
    """Whether the statistics are (images, draws) hits. Resampling would give a model that is right on all of a few
    images an interval of no width, so such a metric has intervals in closed form."""
    ranks: bool = False
    """Whether it judges an order, which a few images may well get perfectly right. Its interval then reaches at least
    as low as that of as many hits."""

    def of(self, statistics: np.ndarray) -> float:
        return self.scorer(statistics)(np.ones(len(statistics)))

    def text(self, value: float) -> str:
        return format(value, self.number_format)

    def is_better(self, value: float, other: float) -> bool:
        return value > other if self.higher_is_better else value < other


def of_mean(reduce: Callable[[np.ndarray], float]) -> Callable[[np.ndarray], Scorer]:
    """Return the `scorer` of a metric that needs only the mean of the images' statistics."""

    def scorer(statistics: np.ndarray) -> Scorer:
        values = statistics.astype(float)
        return lambda times: reduce(np.tensordot(times, values, 1) / times.sum())

    return scorer


UNBOUNDED = Interval(-math.inf, math.inf)
ACCURACY = Metric("Accuracy", of_mean(lambda hits: float(hits.mean())), counts_hits=True)


class Statistics(NamedTuple):
    """What one model did on each held-out image that it could read."""

    images: np.ndarray
    """The images' numbers in their source."""
    values: np.ndarray
    """One row of any shape for each of them."""

    @classmethod
    def of_rows(cls, images: Sequence[int], rows: Sequence[np.ndarray]) -> "Statistics":
        """Rows of different shapes, such as lists of boxes, become an array of objects."""
        if len({row.shape for row in rows}) == 1:
            return cls(np.array(images), np.stack(rows))
        return cls(np.array(images), np.fromiter(rows, object, len(rows)))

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
    return WithTwins(twinned=twinned, images=len(statistics.images), score=metric.of(statistics.values))


def score(statistics: Statistics, metric: Metric, held_out: HeldOut) -> Score:
    """Return one model's score with its interval."""
    counted = ~held_out.twinned[statistics.images]
    if not counted.any():
        raise InputError("every held-out image that can be read has a twin in training, so no score would be true")
    images = statistics.images[counted]
    values = statistics.values[counted]
    groups = held_out.groups[images]
    group_count = len(np.unique(groups))
    value = metric.of(values)
    if math.isnan(value):
        raise InputError(f"{metric.title} has no value on these held-out images, as their targets do not vary")

    if metric.counts_hits:
        interval = share_interval(values, groups)
    elif group_count > 1:
        interval = middle(resampled(metric.scorer(values), groups), value)
    else:
        interval = metric.bounds
    if metric.ranks:
        interval = interval._replace(low=min(interval.low, wilson(1.0, independent(groups)).low))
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

    lead = metric.of(own) - metric.of(other)
    if len(np.unique(groups)) < 2:
        widest = metric.bounds.high - metric.bounds.low
        return Difference(mean=lead, low=-widest, high=widest)
    low, high = middle(resampled(metric.scorer(own), groups) - resampled(metric.scorer(other), groups), lead)
    return Difference(mean=lead, low=low, high=high)
