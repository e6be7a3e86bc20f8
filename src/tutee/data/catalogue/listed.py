"""A run of format 1 stored no catalogue. Its list of images says what it trained on, whatever today's readers say."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue


def _endings(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def find_listed(catalogue: Catalogue, names: Sequence[str]) -> np.ndarray | None:
    """The file that each name is the end of, a training image before any other. None if one is not there."""
    by_ending: defaultdict[str, list[int]] = defaultdict(list)
    for number in np.argsort(catalogue.training, kind="stable")[::-1].tolist():
        for ending in _endings(catalogue.source.index.name(number)):
            by_ending[ending].append(number)
    numbers = []
    for name in names:
        # An archive's names may lack the folder that wraps its members, and so agree only after the archive's own.
        endings = _endings(name)[: 2 if name.partition("/")[0].lower().endswith((".tar", ".zip")) else 1]
        if not (found := next(filter(None, map(by_ending.get, endings)), None)):
            return None
        numbers.append(found[0])
    return np.array(numbers) if len(set(numbers)) == len(numbers) else None
