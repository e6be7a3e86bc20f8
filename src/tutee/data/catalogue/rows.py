"""Some rows of a catalogue, as a source of images."""

from collections.abc import Callable, Sequence

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import common_folders, compact_numbers_of
from tutee.data.groups.finding import Groups
from tutee.data.sources.derived import Subset
from tutee.data.sources.index import Listed
from tutee.data.sources.source import MaskSource, Source
from tutee.system.errors import some


class Rows(Subset):
    """The `chosen` images of a catalogue.

    They are named from the deepest folder that holds them all, so their names stay the same if the data is moved.
    """

    def __init__(self, catalogue: Catalogue, chosen: np.ndarray, grouping: Callable[[], Groups] | None = None) -> None:
        file_sets = catalogue.file_sets_of(chosen)
        roots = list(dict.fromkeys(files.root for files in file_sets))
        folders: list[str] = []
        prefix = ""
        if len(roots) == 1:
            if not catalogue.roots[roots[0]].listed:
                folders = common_folders(files.folder for files in file_sets)
            prefix = catalogue.source.index.prefixes[roots[0]] + "".join(f"{name}/" for name in folders)

        super().__init__(catalogue.source, compact_numbers_of(chosen), len(prefix))
        self.location = some((catalogue.folder_path(root, folders) for root in roots), 1)
        self._masks = catalogue.masks
        self._grouping = grouping
        self._twinned = super().twinned()

    def rename(self, numbers: np.ndarray, names: Sequence[str]) -> None:
        """Put the same rows in the order of their catalogue `numbers`, and give them these names."""
        whole = self.whole.index
        self.numbers = numbers
        self.index = Listed(zip(names, whole.sizes[numbers].tolist(), strict=True))
        self.index.columns = {name: column.take(numbers) for name, column in whole.columns.items()}

    def mask(self, number: int) -> MaskSource | None:
        return self._masks.get(int(self.numbers[number])) or super().mask(number)

    def has_mask(self) -> np.ndarray:
        return super().has_mask() | np.isin(self.numbers, list(self._masks))

    def groups(self) -> np.ndarray:
        """Return each image's group. They are found at the first call, which a run without scores never makes."""
        if self._grouping is None:
            return Source.groups(self)
        return self._grouping().first[self.numbers]

    def twinned(self) -> np.ndarray:
        return self._twinned

    def mark_twinned(self, twinned: np.ndarray) -> None:
        """Record for each of these held-out images whether its group is trained on."""
        self._twinned = twinned
