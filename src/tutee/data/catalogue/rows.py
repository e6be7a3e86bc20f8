"""Some rows of a catalogue, as a source of images."""

from collections.abc import Callable, Sequence

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import shared_start
from tutee.data.groups.finding import Groups
from tutee.data.sources.derived import Subset
from tutee.data.sources.index import Listed
from tutee.data.sources.source import MaskSource
from tutee.system.errors import some


class Rows(Subset):
    """They are named from the deepest folder that holds them all, so that the data may be moved."""

    def __init__(self, catalogue: Catalogue, chosen: np.ndarray, grouping: Callable[[], Groups] | None = None) -> None:
        batches = catalogue.batches_of(chosen)
        roots = list(dict.fromkeys(batch.root for batch in batches))
        shared, skip = list[str](), 0
        if len(roots) == 1:
            shared = [] if catalogue.roots[roots[0]].listed else shared_start(batch.folder for batch in batches)
            skip = len(catalogue.source.index.prefixes[roots[0]]) + sum(len(name) + 1 for name in shared)
        super().__init__(catalogue.source, np.arange(len(chosen), dtype=np.int32)[chosen], skip)
        self.location = some((catalogue.place(root, shared) for root in roots), 1)
        self._masks, self._grouping = catalogue.masks, grouping
        self._twinned = super().twinned()

    def named(self, numbers: np.ndarray, names: Sequence[str]) -> "Rows":
        """The same rows in this order and under these names."""
        whole, self.numbers = self.whole.index, numbers
        self.index = Listed(zip(names, whole.sizes[numbers].tolist(), strict=True))
        self.index.columns = {name: column.take(numbers) for name, column in whole.columns.items()}
        return self

    def mask(self, number: int) -> MaskSource | None:
        return self._masks.get(int(self.numbers[number])) or super().mask(number)

    def has_mask(self) -> np.ndarray:
        return super().has_mask() | np.isin(self.numbers, list(self._masks))

    def groups(self) -> np.ndarray:
        """Found when they are first asked for, as a run without scores never reads its images for them."""
        return self._grouping().first[self.numbers] if self._grouping else super().groups()

    def twinned(self) -> np.ndarray:
        return self._twinned

    def mark_twinned(self, twinned: np.ndarray) -> None:
        self._twinned = twinned
