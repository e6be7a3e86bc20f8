"""The tags of some images, as a table of yes and no."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tutee.data.sources.source import Source
from tutee.data.tables.label_cells import normalise_label, tags_in
from tutee.data.words import folded


def _tags(cell: str) -> list[str]:
    return list(map(normalise_label, tags_in(cell)))


def names_in(images: Source) -> list[str]:
    """Return the sorted names. Those that differ only in case are one, in its commonest spelling."""
    column = images.index.column("tags")
    uses: Counter[str] = Counter()
    for cell, count in zip(column.names, column.counts().tolist(), strict=True):
        uses.update(dict.fromkeys(_tags(cell), count))
    return sorted({folded(name): name for name, _ in reversed(uses.most_common())}.values())


def tag_table(images: Source, names: Sequence[str]) -> np.ndarray:
    """Return (images, names): whether each image has each. Other tags are passed over."""
    column = images.index.column("tags")
    places = {folded(name): place for place, name in enumerate(names)}
    by_cell = np.zeros((len(column.names) + 1, len(names)), bool)
    for row, cell in enumerate(column.names):
        by_cell[row, [places[key] for key in map(folded, _tags(cell)) if key in places]] = True
    return by_cell[column.codes]
