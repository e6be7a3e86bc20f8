"""Matching the labels of some images with the classes of a model, or of the training images."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tutee.data.sources.source import Source
from tutee.data.sources.tiles import Tiled
from tutee.data.words import folded
from tutee.system.errors import InputError, some
from tutee.tasks.judge import sampling_order
from tutee.tasks.probe_table import ALL_TWINNED

logger = logging.getLogger(__name__)


def known_labels(images: Source, classes: Sequence[str]) -> np.ndarray:
    """Return each image's place among a model's classes, or -1. A label in another spelling of a class counts."""
    return images.index.column("label").renamed(_class_for(classes)).places(classes)


def unknown_labels(images: Source, chosen: np.ndarray, classes: Sequence[str]) -> list[str]:
    """Return the labels of the chosen images that are none of a model's classes."""
    class_for = _class_for(classes)
    return sorted(label for label in images.index.column("label").without(~chosen).names if class_for(label) is None)


def _class_for(classes: Sequence[str]) -> Callable[[str], str | None]:
    spellings = {folded(name): name for name in classes} | {name: name for name in classes}
    return lambda label: spellings.get(label) or spellings.get(folded(label))


class Labelled(NamedTuple):
    """The labels of both parts, numbered by the training classes. An image without one has -1."""

    classes: list[str]
    train_labels: np.ndarray
    val_labels: np.ndarray
    bank: np.ndarray
    """The labelled training images, shuffled so that any first few of them mix the classes."""
    queries: np.ndarray
    """The labelled held-out images, or none if all of them have a twin in training."""


def match_classes(train: Source, val: Source | None) -> Labelled | None:
    """Return None unless the training images have two classes or more."""
    classes = train.classes
    if len(classes) < 2:
        return None
    train_labels = train.labels(classes)
    order = sampling_order(train)
    bank = order[train_labels[order] >= 0]
    if val is None:
        return Labelled(classes, train_labels, np.empty(0, np.int64), bank, np.empty(0, np.int64))

    _check_held_out_classes(val, classes)
    val_labels = val.labels(classes)
    queries = np.flatnonzero(val_labels >= 0)
    if len(queries) and val.twinned()[queries].all():
        logger.info(f"Nothing is scored: {ALL_TWINNED}.")
        queries = queries[:0]
    return Labelled(classes, train_labels, val_labels, bank, queries)


def _check_held_out_classes(val: Source, classes: list[str]) -> None:
    unknown = sorted(set(val.classes) - set(classes))
    if unknown and len(unknown) == len(val.classes):
        raise InputError(f"no validation class ({some(unknown)}) is among the training classes ({some(classes)})")
    if unknown:
        logger.info(f"Accuracies leave out classes that only the held-out images have: {some(unknown)}.")
    if isinstance(val, Tiled):
        logger.info(
            f"Accuracies count {len(val):,} tiles of {len(val.whole):,} held-out images. Tiles of one image are alike, "
            "so they count as one in every interval."
        )
