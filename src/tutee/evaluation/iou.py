"""Scoring predicted masks: intersection over union, its interval, and models side by side."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from tutee.evaluation.comparison import Contender, Difference, without_twins

_DRAWS = 1000


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Pixels by true and then by predicted class, without those whose true class is -1."""
    pairs = (truth.astype(np.int32) + 1) * classes + predicted
    return np.bincount(pairs.ravel(), minlength=(classes + 1) * classes)[classes:].reshape(classes, classes)


def overlaps(counts: np.ndarray) -> np.ndarray:
    """(2, classes): each one's intersection and union."""
    return np.stack([counts.diagonal(), counts.sum(0) + counts.sum(1) - counts.diagonal()])


def mean_iou(sums: np.ndarray) -> np.ndarray:
    """Of (..., 2, classes) overlaps, over the classes that are in the masks or in the predictions."""
    shared, united = sums[..., 0, :], sums[..., 1, :]
    return (shared / np.maximum(united, 1)).sum(-1) / np.maximum((united > 0).sum(-1), 1)


class MaskPredictions(Contender):
    """How a model's masks overlap those of each held-out image."""

    images: list[int] = Field(default_factory=list)
    overlaps: list[list[list[int]]] = Field(default_factory=list)
    training: float = 0.0
    """The mIoU on training images that the head did not see, where that was measured."""


class MaskEntry(Contender):
    """One row of a comparison."""

    miou: float
    interval: tuple[float, float]
    lead: Difference | None
    """The first row's lead over this one."""
    per_class: dict[str, float]
    with_twins: float | None = None
    """With the twins of training images counted too, if there are any."""


class MaskComparison(BaseModel):
    """The table. Its first entry is the model that the others are compared with."""

    train_images: int
    val_images: int
    entries: list[MaskEntry]
    twinned: int = 0
    """Held-out images that have a twin in training, and are not among `val_images`."""


def _resampled(each: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The mIoU of bootstrap samples of the groups, which are the same samples for every model."""
    distinct, member = np.unique(groups, return_inverse=True)
    random, count = np.random.default_rng(0), len(distinct)
    times = (np.bincount(random.integers(count, size=count), minlength=count)[member] for _ in range(_DRAWS))
    return np.array([mean_iou(np.tensordot(drawn.astype(float), each, 1)) for drawn in times])


def compare_masks(
    models: Sequence[MaskPredictions],
    groups: np.ndarray,
    classes: Sequence[str],
    train_images: int,
    twinned: np.ndarray | None = None,
) -> MaskComparison:
    """On the images that all models could read. `groups` and `twinned` cover every held-out image."""
    read = np.array(sorted(set.intersection(*(set(model.images) for model in models))), np.int64)
    shared, entries = without_twins(read, twinned).tolist(), list[MaskEntry]()
    several, first = len(set(groups[shared].tolist())) > 1, np.zeros(_DRAWS)
    for model in models:
        by_image = dict(zip(model.images, model.overlaps, strict=True))
        each = np.array([by_image[number] for number in shared], float)
        total, draws = each.sum(0), _resampled(each, groups[shared])
        score, lead = float(mean_iou(total)), None
        low, high = np.quantile(draws, [0.025, 0.975]) if several else (0, 1)
        if entries:
            least, most = np.quantile(first - draws, [0.025, 0.975]) if several else (-1, 1)
            lead = Difference(mean=entries[0].miou - score, low=least, high=most)
        else:
            first = draws
        entries.append(
            MaskEntry(
                **model.model_dump(include=set(Contender.model_fields)),
                miou=score,
                interval=(min(low, score), max(high, score)),
                lead=lead,
                with_twins=float(mean_iou(np.sum(model.overlaps, 0))) if len(read) > len(shared) else None,
                per_class={
                    name: both / either for name, (both, either) in zip(classes, total.T, strict=True) if either
                },
            )
        )
    return MaskComparison(
        train_images=train_images, val_images=len(shared), entries=entries, twinned=len(read) - len(shared)
    )
