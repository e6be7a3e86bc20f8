"""A mask as runs of equal pixels. Masks have few runs, so counting and renumbering those is much faster."""

from typing import NamedTuple

import numpy as np

from tutee.data.images.picture import Pixels


class Runs(NamedTuple):
    """The run-length encoding of an array, row after row."""

    distinct: Pixels
    """The values that occur, in rising order."""
    places: Pixels
    """The value of each run, as a place in `distinct`."""
    lengths: Pixels
    shape: tuple[int, ...]

    @classmethod
    def of(cls, values: Pixels) -> "Runs":
        flat = values.ravel()
        is_start = np.concatenate([[len(flat) > 0], flat[1:] != flat[:-1]])
        starts = np.flatnonzero(is_start)
        distinct, places = np.unique(flat[starts], return_inverse=True)
        return cls(distinct.astype(np.int64), places, np.diff(starts, append=len(flat)), values.shape)

    def decoded_as(self, replacements: Pixels) -> Pixels:
        """Return the array with each of its distinct values replaced."""
        return np.repeat(replacements[self.places], self.lengths).reshape(self.shape)


def value_counts(values: Pixels) -> dict[int, int]:
    """Return how often each value occurs in an array."""
    runs = Runs.of(values)
    counts = np.bincount(runs.places, runs.lengths).astype(int)
    return dict(zip(runs.distinct.tolist(), counts.tolist(), strict=True))
