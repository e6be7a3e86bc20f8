"""Matching the classes of held-out images with those of the training images."""

from typing import NamedTuple

import numpy as np

from tutee.data.sources.derived import Tiled
from tutee.data.sources.source import Source
from tutee.system import keyed
from tutee.system.errors import InputError, some

ALL_TWINNED = (
    "every held-out image has a twin in training, so no score would be true. Hold out other images, or give all of "
    "them as DATA with --val 0.2 and --set data.splits=false"
)


class Labelled(NamedTuple):
    """The labels of both parts, in one numbering."""

    classes: list[str]
    labels: tuple[np.ndarray, np.ndarray]
    """Of every training and every held-out image; -1 for none."""
    bank: np.ndarray
    """The labelled training images. Shuffled, so that any first few of them mix the classes."""
    queries: np.ndarray
    notices: list[str]


def shuffled(source: Source) -> np.ndarray:
    """The images in one fixed random order. Whatever takes only some of them takes the first of these."""
    return keyed.permutation(len(source), "bank")


def match_classes(train: Source, val: Source | None) -> Labelled | None:
    """None unless the training images have class labels. Held-out images without any give no queries."""
    classes, notices = train.classes, []
    if len(classes) < 2:
        return None
    if val and (strangers := sorted(set(val.classes) - set(classes))):
        if len(strangers) == len(val.classes):
            raise InputError(f"no validation class ({some(strangers)}) is among the training classes ({some(classes)})")
        notices.append(f"Accuracies leave out classes that only the held-out images have: {some(strangers)}.")
    if isinstance(val, Tiled):
        notices.append(
            f"Accuracies count {len(val):,} tiles of {len(val.whole):,} held-out images. Tiles of one image are alike, "
            "so they count as one in every interval."
        )
    labels, order = (train.labels(classes), val.labels(classes) if val else np.empty(0, np.int64)), shuffled(train)
    queries = np.flatnonzero(labels[1] >= 0)
    if val and len(queries) and val.twinned()[queries].all():
        queries = queries[:0]
        notices.append(f"Nothing is scored: {ALL_TWINNED}.")
    return Labelled(classes, labels, order[labels[0][order] >= 0], queries, notices)
