"""Which images are good, and where the others have their defects."""

import numpy as np

from tutee.config.limits import Limits
from tutee.data.sources.source import Source
from tutee.data.words import folded, words
from tutee.system.errors import InputError, some

GOOD = 0
DEFECTIVE = 1
UNKNOWN = -1

_GOOD_WORDS = {"good", "ok", "okay", "normal", "free", "pass", "passed", "healthy", "nominal", "flawless"}
_DEFECT_WORDS = {"defect", "defects", "defective", "anomaly", "anomalous", "fault", "faulty", "damage", "damaged"}
_NEGATIONS = {"no", "not", "non", "n", "without"}


def sounds_good(label: str) -> bool:
    """Return whether a label says that there is no defect, as "good", "MT_Free" and "no_defect" do."""
    found = set(words(label))
    if found & _NEGATIONS:
        return bool(found & _DEFECT_WORDS)
    return bool(found & _GOOD_WORDS)


def good_label(train: Source, stated: str | None) -> str | None:
    """Return the label of the good training images, or None if they have no labels."""
    classes = train.classes
    if stated is not None:
        found = [name for name in classes if folded(name) == folded(stated)]
        if not found:
            raise InputError(f"no training image has the label '{stated}'; they have {some(classes) or 'none'}")
        return found[0]
    if not classes:
        return None
    found = list(filter(sounds_good, classes))
    if len(found) != 1:
        raise InputError(
            f"the training images have the labels {some(classes, 8)}; say which marks the good ones with "
            "--set data.good=LABEL, or give --labels none if all are good"
        )
    return found[0]


def good_images(train: Source, stated: str | None, limits: Limits) -> np.ndarray:
    """Return whether each training image is good. Without labels all are, unless a mask marks a defect."""
    label = good_label(train, stated)
    if label is not None:
        return train.labels([label]) == 0
    return states(train, None, limits) != DEFECTIVE


def states(images: Source, good: str | None, limits: Limits) -> np.ndarray:
    """Return `GOOD`, `DEFECTIVE` or `UNKNOWN` for each image, by its label or else by its mask.

    Where no label is `good` or sounds so, the labels may mean something else, and say nothing.
    """
    column = images.index.column("label")
    names = [name for name in column.names if good is not None and folded(name) == folded(good)]
    names = names or list(filter(sounds_good, column.names))
    found = np.full(len(images), UNKNOWN)
    if len(names) == 1:
        found[column.codes >= 0] = DEFECTIVE
        found[column.places(names) == 0] = GOOD
    for number in np.flatnonzero(images.has_mask() & (found == UNKNOWN)).tolist():
        found[number] = DEFECTIVE if defect_pixels(images, number, limits).any() else GOOD
    return found


def defect_pixels(images: Source, number: int, limits: Limits) -> np.ndarray:
    """Return what an image's mask marks. One that goes up to white may have soft edges, and counts from the middle."""
    values = images.read_mask(number, limits).values
    is_grey_scale = 128 <= values.max() <= 255 and len(np.unique(values)) > 8
    return values > (127 if is_grey_scale else 0)
