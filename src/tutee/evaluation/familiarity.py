"""Telling an image that is unlike every training image, by its similarity to the nearest one (Sun et al. 2022)."""

import math
from typing import NamedTuple

from torch import Tensor

from tutee.features.neighbours import nearest

FALSE_ALARMS = 0.04
"""The share of new images of the known classes that is marked all the same."""


class Familiarity(NamedTuple):
    """The training images' pooled features, and the least similarity to them that a familiar image has."""

    bank: Tensor
    threshold: Tensor

    @classmethod
    def from_own_groups(cls, bank: Tensor, groups: Tensor) -> "Familiarity | None":
        """Take the threshold from the training images, each compared with any that lie outside its group."""
        largest_group = int(groups.unique(return_counts=True)[1].max())
        if largest_group == len(bank):
            return None
        similarities, rows = nearest(bank, bank, largest_group + 1)
        outside = similarities.masked_fill(groups[rows] == groups[:, None], -math.inf).amax(1)
        return cls(bank, _threshold(outside))

    @classmethod
    def from_others(cls, bank: Tensor, others: Tensor) -> "Familiarity":
        """Take the threshold from further images of the same classes."""
        return cls(bank, _threshold(_similarity(bank, others)))

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        """The pooled feature is in the last columns of `features`."""
        return _similarity(self.bank, features) < self.threshold


def _similarity(bank: Tensor, features: Tensor) -> Tensor:
    return nearest(bank, features[:, -bank.shape[1] :], 1).similarities[:, 0]


def _threshold(similarities: Tensor) -> Tensor:
    """A new image ranks anywhere among these with equal chance. With fewer than 24 of them, the least is taken."""
    rank = max(1, math.floor((len(similarities) + 1) * FALSE_ALARMS))
    return similarities.kthvalue(rank).values
