"""Finding the images in a run's own list again.

A run of format 1 stored no catalogue. Its list of images says what it trained on, whatever today's readers would say.
"""

from collections.abc import Sequence

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue


def _endings(name: str) -> list[str]:
    """Return a path, and then that path without more and more of its outer folders."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _find(name: str, by_ending: dict[str, int]) -> int | None:
    if name in by_ending:
        return by_ending[name]
    # The list may lack the folder that wraps an archive's members, and then agrees only after the archive's name.
    archive, _, member = name.partition("/")
    if archive.lower().endswith((".tar", ".zip")):
        return by_ending.get(member)
    return None


def find_listed(catalogue: Catalogue, names: Sequence[str]) -> np.ndarray | None:
    """Return the file whose path ends in each of these names, or None unless each has a file of its own."""
    by_ending: dict[str, int] = {}
    # The training images come last, and so replace any other file with the same ending.
    for number in np.argsort(catalogue.training, kind="stable").tolist():
        for ending in _endings(catalogue.source.index.name(number)):
            by_ending[ending] = number

    numbers = [_find(name, by_ending) for name in names]
    if None in numbers or len(set(numbers)) < len(numbers):
        return None
    return np.array(numbers)
