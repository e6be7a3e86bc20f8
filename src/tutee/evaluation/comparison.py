"""Models side by side on the same held-out images: their scores, their costs, and the paired differences."""

import math
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from tutee.data.groups.held_out import independent
from tutee.evaluation import probes
from tutee.evaluation.accuracy import Ranking
from tutee.evaluation.knn import knn_rankings
from tutee.system.errors import InputError

Role = Literal["model", "trained", "start", "teacher", "baseline", "untrained", "pixels"]
"""`trained` is a run's last weights, where others were kept in their place."""
Probe = Literal["knn", "linear", "five_labels"]
PROBES: tuple[Probe, ...] = ("knn", "linear", "five_labels")
_MOST_CONFUSED_CLASSES = 100


class Contender(BaseModel):
    """A model at one input size."""

    role: Role
    name: str
    size: tuple[int, int]
    gflop: float
    """For one image."""
    parameters: int


class Predictions(Contender):
    """What a model's probes said of each held-out image."""

    images: list[int]
    classes: dict[Probe, list[list[int]]]
    """For each draw of labels, the class given to each image."""


class Difference(BaseModel):
    """The first model's accuracy less another's, with its 95% interval."""

    mean: float
    low: float
    high: float


class Entry(Contender):
    """One row of a comparison."""

    scores: dict[Probe, float]
    lead: dict[Probe, Difference]
    """The first row's lead over this one; empty in the first row."""
    balanced: float
    """The mean of `per_class`."""
    per_class: dict[str, float]
    """kNN accuracy on each class that has held-out images."""
    confusion: list[list[int]] | None
    """kNN's counts, by true and then by predicted class; None for very many classes."""
    with_twins: float | None = None
    """kNN accuracy with the twins of training images counted too, if there are any."""


class Comparison(BaseModel):
    """The table. Its first entry is the model that the others are compared with."""

    train_images: int
    val_images: int
    classes: list[str]
    entries: list[Entry]
    twinned: int = 0
    """Held-out images that have a twin in training, and are not among `val_images`."""
    independent: float | None = None
    """How many independent images the held-out groups are worth."""


class Features(NamedTuple):
    """Some images' numbers in their source, with their features and labels."""

    numbers: np.ndarray
    values: Tensor
    labels: Tensor


def predict(
    train: Features, groups: np.ndarray, val: Features, classes: int, wanted: Collection[Probe], device: torch.device
) -> dict[Probe, list[list[int]]]:
    """No probe sees a held-out label. `groups` are those of the training images."""
    scores: dict[Probe, list[Ranking]] = {
        "knn": [knn_rankings(train.values, train.labels, val.values.to(device), classes, [20])[20]]
    }
    if "linear" in wanted:
        classify, _ = probes.linear_probe(train.values, train.labels, groups, classes, 0, device)
        scores["linear"] = [probes.ranked(classify, val.values, classes)]
    if "five_labels" in wanted:
        scores["five_labels"] = probes.few_label(train.values, train.labels, val.values, classes, 5, 0, device)
    return {probe: [draw.first.tolist() for draw in draws] for probe, draws in scores.items()}


def paired_difference(differences: np.ndarray, groups: np.ndarray) -> Difference:
    """The mean of each image's difference. Images of one group count as one draw, as in a cluster-robust error."""
    from scipy.special import stdtrit  # Slow to import, and a run without labels does not need it.

    mean, (_, members) = float(differences.mean()), np.unique(groups, return_inverse=True)
    residuals = np.bincount(members, differences - mean)
    if (count := len(residuals)) < 2:
        return Difference(mean=mean, low=-1, high=1)
    # Two made-up groups that disagree keep the interval open when the models agree on nearly every image.
    squares = (residuals**2).sum() * count / (count - 1) + 2 * (len(differences) / count) ** 2
    half = float(stdtrit(count - 1, 0.975)) * math.sqrt(squares) / len(differences)
    return Difference(mean=mean, low=max(-1.0, mean - half), high=min(1.0, mean + half))


def without_twins(images: np.ndarray, twinned: np.ndarray | None) -> np.ndarray:
    clean = images if twinned is None else images[~twinned[images]]
    if not len(clean):
        raise InputError("every held-out image that can be read has a twin in training, so no score would be true")
    return clean


def compare(
    models: Sequence[Predictions],
    labels: np.ndarray,
    groups: np.ndarray,
    classes: Sequence[str],
    train_images: int,
    twinned: np.ndarray | None = None,
) -> Comparison:
    """On the images that all models could read. `labels`, `groups` and `twinned` cover every held-out image."""
    read = np.array(sorted(set.intersection(*(set(model.images) for model in models))), np.int64)
    shared = without_twins(read, twinned)
    truth, entries = labels[shared], []
    first: dict[Probe, np.ndarray] = {}
    for model in models:
        order = np.argsort(model.images)
        places = order[np.searchsorted(model.images, shared, sorter=order)]
        said = {probe: np.array(draws)[:, places] for probe, draws in model.classes.items()}
        hits = {probe: (draws == truth).mean(0) for probe, draws in said.items()}
        lead = {
            probe: paired_difference(first[probe] - hits[probe], groups[shared]) for probe in hits if probe in first
        }
        per_class = {classes[number]: float(hits["knn"][truth == number].mean()) for number in np.unique(truth)}
        confusion = None
        if len(classes) <= _MOST_CONFUSED_CLASSES:
            pairs = np.bincount(truth * len(classes) + said["knn"][0], minlength=len(classes) ** 2)
            confusion = pairs.reshape(len(classes), -1).tolist()
        entries.append(
            Entry(
                **model.model_dump(include=set(Contender.model_fields)),
                scores={probe: float(right.mean()) for probe, right in hits.items()},
                lead=lead,
                balanced=float(np.mean(list(per_class.values()))),
                per_class=per_class,
                confusion=confusion,
                with_twins=(labels[model.images] == model.classes["knn"][0]).mean()
                if len(read) > len(shared)
                else None,
            )
        )
        first = first or hits
    return Comparison(
        train_images=train_images,
        val_images=len(shared),
        classes=list(classes),
        entries=entries,
        twinned=len(read) - len(shared),
        independent=independent(groups[shared]),
    )
