"""Drawing whole groups: for `--val 0.2`, and for whatever else is kept aside from a fit."""

import numpy as np

FREE, TRAINED, HELD = 0, 1, 2
"""Where an image stands before a draw."""


def draw_groups(
    groups: np.ndarray, labels: np.ndarray, keys: np.ndarray, share: float, sides: np.ndarray | None = None
) -> np.ndarray:
    """Which images to set aside: about `share` of each class, in whole groups, and never all of a class.

    Args:
        groups: A number for each image.
        labels: Each image's class. One with -1 only follows its group.
        keys: A random number for each image. A group takes its turn by its smallest.
        sides: Images that are `TRAINED` or `HELD` stay so, and the others of their groups follow them.
    """
    from scipy.sparse import coo_array  # Slow to import.

    _, group = np.unique(groups, return_inverse=True)
    strata = labels + 1
    counts = coo_array((np.ones(len(group), np.int64), (group, strata))).tocsr()
    total = np.bincount(strata)
    wanted = np.clip(np.round(share * total), total > 1, total - 1)
    turns = np.full(counts.shape[0], np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(turns, group, keys)
    sides = np.zeros(len(group), np.int8) if sides is None else sides
    side = np.zeros(len(turns), np.int8)
    np.maximum.at(side, group, sides)
    held = np.bincount(strata[side[group] == HELD], minlength=len(total))
    order = np.argsort(turns, kind="stable")
    for needed in (False, True):  # The second round is for classes whose groups are all larger than their share.
        for number in order[side[order] == FREE].tolist():
            span = slice(*counts.indptr[number : number + 2])
            scored = counts.indices[span] > 0
            places, more = counts.indices[span][scored], counts.data[span][scored]
            lack = wanted[places] - held[places]
            nearer = (np.square(lack - more) - np.square(lack)).sum() < 0
            leaves_some = (held[places] + more < total[places]).all()
            if leaves_some and (nearer or (needed and (held[places] == 0).any())):
                held[places] += more
                side[number] = HELD
        if held[1:].all():
            break
    return np.where(sides == FREE, side[group], sides) == HELD


def independent(groups: np.ndarray) -> float:
    """How many independent images these are worth if a group's are all alike (Kish 1965). Intervals count this many."""
    sizes = np.unique(groups, return_counts=True)[1].astype(float)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())
