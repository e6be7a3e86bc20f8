"""Telling masks that number their objects from masks that number their classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from tutee.data.images.picture import Pixels
from tutee.data.masks.runs import value_counts

# Finding connected regions is slow, so it is done only for the first values of the first masks.
_MASKS_EXAMINED = 32
_VALUES_EXAMINED = 32


class InstanceGuess(NamedTuple):
    """How much a set of masks looks like instance masks."""

    max_objects: int = 0
    """The most objects in one mask, if each value may be an object; otherwise 0."""
    is_certain: bool = False
    """Whether the values cannot reasonably be classes."""


@dataclass
class InstanceEvidence:
    """Collects the signs that each value of a mask is one object."""

    values_by_mask: list[frozenset[int]] = field(default_factory=list)
    """The values of each mask, without the background's 0."""
    examined: int = 0
    connected: int = 0
    """How many of the examined values cover a single connected region."""

    def add(self, mask: Pixels) -> None:
        """Take the evidence of one (H, W) mask."""
        values = frozenset(value_counts(mask)) - {0}
        self.values_by_mask.append(values)
        if len(self.values_by_mask) > _MASKS_EXAMINED:
            return
        for value in sorted(values)[:_VALUES_EXAMINED]:
            regions_with_background, _ = cv2.connectedComponents((mask == value).astype(np.uint8))
            self.examined += 1
            self.connected += regions_with_background == 2

    def guess(self, ignored: Sequence[int]) -> InstanceGuess:
        """Judge the masks that were added, leaving out the `ignored` values."""
        masks = [values.difference(ignored) for values in self.values_by_mask]
        masks = [values for values in masks if values]
        if len(masks) < 2 or self.connected < 0.9 * self.examined:
            return InstanceGuess()
        object_counts = set(map(len, masks))
        max_objects = max(object_counts)

        uses = Counter(value for values in masks for value in values)
        hardly_any_recurs = len(uses) > 8 and len(uses) >= 0.9 * uses.total()
        if hardly_any_recurs:
            return InstanceGuess(max_objects, is_certain=True)

        counting_from_one = sum(max(values) == len(values) for values in masks)
        if counting_from_one >= 0.9 * len(masks):
            return InstanceGuess(max_objects, is_certain=max_objects >= 8 and len(object_counts) >= 4)
        return InstanceGuess()
