"""The boxes of one image, and what turning or cropping the image does to them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tutee.data.images.picture import SIDEWAYS

NO_BOXES = "[]"
"""The catalogue's cell for an image that shows no object."""


class Boxes(NamedTuple):
    """Each field has one entry for each box."""

    names: np.ndarray
    corners: np.ndarray
    """(boxes, 4): left, top, right and bottom."""
    crowds: np.ndarray
    """Whether it marks many objects at once, as COCO's `iscrowd` does. Answers within it are not judged."""

    @classmethod
    def of(cls, names: Sequence[str], corners: Sequence[Sequence[float]], crowds: Sequence[bool] = ()) -> "Boxes":
        array = np.array(corners, float).reshape(len(names), 4)
        return cls(np.array(names, object), array, np.array(crowds or [False] * len(names), bool))

    def take(self, chosen: np.ndarray) -> "Boxes":
        return Boxes(self.names[chosen], self.corners[chosen], self.crowds[chosen])


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:] - corners[..., :2]).clip(min=0).prod(-1)


def intersections(corners: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the (boxes, others) areas that two lists of boxes share."""
    starts = np.maximum(corners[:, None, :2], others[None, :, :2])
    ends = np.minimum(corners[:, None, 2:], others[None, :, 2:])
    return (ends - starts).clip(min=0).prod(-1)


def overlaps(corners: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the (boxes, others) intersections over unions."""
    shared = intersections(corners, others)
    return shared / (areas(corners)[:, None] + areas(others) - shared).clip(min=1e-12)


def clipped(corners: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    height, width = size
    return corners.clip(0, [width, height, width, height])


def transposed(corners: np.ndarray) -> np.ndarray:
    return corners[:, [1, 0, 3, 2]]


def mirrored(corners: np.ndarray, size: tuple[int, int], across: bool, down: bool) -> np.ndarray:
    """Return the boxes of an image of this size once it is flipped from left to right, or from top to bottom."""
    height, width = size
    left, top, right, bottom = corners.T
    if across:
        left, right = width - right, width - left
    if down:
        top, bottom = height - bottom, height - top
    return np.stack([left, top, right, bottom], 1)


def upright(corners: np.ndarray, size: tuple[int, int], orientation: int) -> np.ndarray:
    """Turn boxes on a file's stored pixels as its EXIF orientation turns those. `size` is the upright one."""
    if orientation in SIDEWAYS:
        corners = transposed(corners)
    return mirrored(corners, size, across=orientation in (2, 3, 6, 7), down=orientation in (3, 4, 7, 8))


def as_stored(corners: np.ndarray, size: tuple[int, int], orientation: int) -> np.ndarray:
    """Invert `upright`."""
    corners = mirrored(corners, size, across=orientation in (2, 3, 6, 7), down=orientation in (3, 4, 7, 8))
    return transposed(corners) if orientation in SIDEWAYS else corners
