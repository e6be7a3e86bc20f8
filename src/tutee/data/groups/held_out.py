"""The one splitter. It sets images aside in whole groups, for `--val 0.2` and for whatever a task keeps from a fit."""

from typing import NamedTuple

import numpy as np

FREE = 0
"""The side of an image that a draw may put on either side."""
TRAINED = 1
HELD = 2


class GroupSplit(NamedTuple):
    """Two parts of some images that share no group. Each holds positions in the arrays that were split, in order."""

    train: np.ndarray
    held_out: np.ndarray


def split_by_group(
    groups: np.ndarray,
    keys: np.ndarray,
    *,
    share: float,
    labels: np.ndarray | None = None,
    at_most: int | None = None,
    smallest_class: int = 0,
) -> GroupSplit:
    """Hold out about `share` of the images of each class, in whole groups, and never all of a class.

    Args:
        groups: The number of each image's group.
        keys: A random key for each image, such as `keyed.key(seed, "calibration", numbers)`.
        share: The share of the images to hold out.
        labels: The class of each image, counted from 0. Without labels, all images count as one class.
        at_most: Lowers the share so that about this many images are held out, if there would be more.
        smallest_class: A class with fewer images is not drawn from, and neither is any group that has one of them.
    """
    if labels is None:
        labels = np.zeros(len(groups), np.int64)
    if at_most is not None:
        share = min(share, at_most / len(groups))
    in_small_class = np.bincount(labels)[labels] < smallest_class
    sides = np.where(in_small_class, TRAINED, FREE)
    held = draw_groups(groups, np.where(in_small_class, -1, labels), keys, share, sides)
    return GroupSplit(train=np.flatnonzero(~held), held_out=np.flatnonzero(held))


def draw_groups(
    groups: np.ndarray, labels: np.ndarray, keys: np.ndarray, share: float, sides: np.ndarray | None = None
) -> np.ndarray:
    """Return whether each image is held out. This is the draw behind `split_by_group`, and it can extend a split.

    Args:
        groups: The number of each image's group.
        labels: The class of each image. An image with -1 counts for no class, and only follows its group.
        keys: A random key for each image. The groups take their turns in the order of their smallest keys.
        share: The share of each class to hold out.
        sides: Images that are `TRAINED` or `HELD` stay so, and the `FREE` images of their groups follow them.
    """
    if sides is None:
        sides = np.full(len(groups), FREE, np.int8)
    distinct, group_of = np.unique(groups, return_inverse=True)

    group_sides = np.full(len(distinct), FREE, np.int8)
    np.maximum.at(group_sides, group_of, sides)
    group_keys = np.full(len(distinct), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(group_keys, group_of, keys)
    turns = np.argsort(group_keys, kind="stable")

    quotas = _Quotas(group_of, labels, share, is_held=group_sides[group_of] == HELD)
    # The second round is for the classes whose groups are all larger than their share.
    for fill_empty_classes in (False, True):
        for group in turns[group_sides[turns] == FREE].tolist():
            if quotas.take(group, fill_empty_classes):
                group_sides[group] = HELD
        if quotas.has_every_class():
            break
    return np.where(sides == FREE, group_sides[group_of], sides) == HELD


class _Quotas:
    """Counts how many images of each class are held out, against how many should be.

    The arrays have a place for each class, after a first place for the images that have none.
    """

    def __init__(self, group_of: np.ndarray, labels: np.ndarray, share: float, is_held: np.ndarray) -> None:
        from scipy.sparse import coo_array  # Slow to import.

        places = labels + 1
        self._by_group = coo_array((np.ones(len(places), np.int64), (group_of, places))).tocsr()
        self._total = np.bincount(places)
        self._wanted = np.clip(np.round(share * self._total), self._total > 1, self._total - 1)
        self._held = np.bincount(places[is_held], minlength=len(self._total))

    def take(self, group: int, fill_empty_classes: bool) -> bool:
        """Count the group as held out if that brings the classes nearer to their quotas. Return whether it did."""
        row = slice(*self._by_group.indptr[group : group + 2])
        has_class = self._by_group.indices[row] > 0
        places = self._by_group.indices[row][has_class]
        added = self._by_group.data[row][has_class]

        held = self._held[places]
        if (held + added >= self._total[places]).any():
            return False
        lacking = self._wanted[places] - held
        comes_nearer = np.square(lacking - added).sum() < np.square(lacking).sum()
        if not (comes_nearer or (fill_empty_classes and (held == 0).any())):
            return False
        self._held[places] += added
        return True

    def has_every_class(self) -> bool:
        return bool(self._held[1:].all())


def independent(groups: np.ndarray) -> float:
    """Return how many independent images these are worth if those of a group are all alike (Kish 1965).

    Confidence intervals count this many images.
    """
    _, sizes = np.unique(groups, return_counts=True)
    sizes = sizes.astype(float)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())
