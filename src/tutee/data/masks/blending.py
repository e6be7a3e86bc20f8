"""Recovering the values that masks were painted with, after smoothing or compression has blended their edges."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from tutee.data.images.masks import unpacked
from tutee.data.images.picture import Pixels
from tutee.data.masks.runs import value_counts

COMPRESSION_ERROR = 24
"""Lossy compression moves each band of a colour by less than this."""
_MIN_SOLID_SHARE = 0.25  # Of a painted value's pixels, at least this share lies within a region of that value.
_MAX_VALUES_TRIED = 4096


def colour_distances(values: Sequence[int], value: int) -> Pixels:
    """Return how far each of `values` is from `value`, in the band where they differ most."""
    return np.abs(unpacked(np.array(values, np.int64)) - unpacked(np.array(value))).max(1)


@dataclass
class PixelCounts:
    """How many pixels of a set of masks have each value."""

    total: Counter[int] = field(default_factory=Counter)
    interior: Counter[int] = field(default_factory=Counter)
    """Those that equal their neighbours below and to the right."""
    on_ramp: Counter[int] = field(default_factory=Counter)
    """The grey ones that have both a darker and a brighter neighbour, as those of a smoothed edge do."""

    def add(self, values: Pixels) -> None:
        """Count one (H, W) mask."""
        self.total.update(value_counts(values))

        pixels = values[:-1, :-1]
        is_interior = (pixels == values[1:, :-1]) & (pixels == values[:-1, 1:])
        self.interior.update(value_counts(pixels[is_interior]))

        is_grey = values.dtype == np.uint8 or (values.min() >= 0 and values.max() < 256)
        if is_grey:
            grey = values.astype(np.uint8)
            neighbours = np.ones((3, 3), np.uint8)
            is_on_ramp = (cv2.erode(grey, neighbours) < grey) & (grey < cv2.dilate(grey, neighbours))
            self.on_ramp.update(value_counts(grey[is_on_ramp]))


def _is_smoothed_binary(counts: PixelCounts, solid: Sequence[int], thin: Sequence[int]) -> bool:
    """Return whether two distant values are painted, and nearly all other pixels lie on the edges between them."""
    if len(solid) != 2 or len(thin) < 2 or abs(solid[0] - solid[1]) <= 127:
        return False
    return sum(counts.on_ramp[value] for value in thin) >= 0.95 * sum(counts.total[value] for value in thin)


def _may_be_blended(values: Sequence[int], solid: Sequence[int], thin: Sequence[int], lossy: bool) -> bool:
    """Return whether the values that form no regions are too many to be thin classes, such as lines."""
    if len(thin) < max(3, len(solid) / 2):
        return False
    are_class_numbers = all(value < 200 or value == 255 for value in values)
    return lossy or (len(values) > 16 and not are_class_numbers)


def _outside_range(values: Sequence[int], painted: Sequence[int], margin: int) -> list[int]:
    """Return the values that no mixture of the painted colours can come near."""
    mixed = unpacked(np.array(painted))
    colours = unpacked(np.array(values))
    is_outside = (colours < mixed.min(0) - margin) | (colours > mixed.max(0) + margin)
    return np.array(values)[is_outside.any(1)].tolist()


def _distinct_colours(counts: PixelCounts, values: Sequence[int], solid: Sequence[int]) -> list[int]:
    """Return the commonest of each cluster of solid colours, and a thin colour that cannot be a mixture of those."""
    if not solid:
        return []
    tolerance = min(COMPRESSION_ERROR, int(np.ptp(unpacked(np.array(values)))) // 6)
    # The commonest value is the background, so the next one shows how large a class is.
    min_pixels = 1e-3 * counts.total[solid[1]] if len(solid) > 1 else 0
    painted = [solid[0]]

    def add_if_new(value: int) -> None:
        if counts.total[value] > min_pixels and (colour_distances(painted, value) > tolerance).all():
            painted.append(value)

    for value in solid[1:_MAX_VALUES_TRIED]:
        add_if_new(value)
    outside = _outside_range(values, painted, 3 * tolerance)
    if outside:
        add_if_new(outside[0])
    return painted


def painted_values(counts: PixelCounts, lossy: bool) -> list[int] | None:
    """Return the values that were painted if the masks' edges are blended, and None if every value is meant.

    `lossy` says whether any of the masks is a JPEG file.
    """
    values = [value for value, _ in counts.total.most_common()]
    solid = []
    thin = []
    for value in values:
        if counts.interior[value] >= _MIN_SOLID_SHARE * counts.total[value]:
            solid.append(value)
        else:
            thin.append(value)

    if _is_smoothed_binary(counts, solid, thin):
        return solid
    if not _may_be_blended(values, solid, thin, lossy):
        return None
    painted = _distinct_colours(counts, values, solid)
    return painted if len(painted) > 1 else None
