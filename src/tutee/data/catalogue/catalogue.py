"""The catalogue: what each file is taken for, and what is stated of each picture."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tutee.data.catalogue.inventory import Inventory, Root
from tutee.data.sources.folder import extension
from tutee.data.sources.index import Column
from tutee.data.sources.source import MaskSource
from tutee.data.words import Role

TARGETS = ("label", "tags", "number")
"""The columns that a table's labels may fill."""


class LeftOut(NamedTuple):
    """Some files or rows that are not used."""

    reason: str
    number: int
    example: str

    @property
    def sentence(self) -> str:
        return f"Left out, {self.reason}: {self.number:,} ({self.example}{', ...' if self.number > 1 else ''})."


class Catalogue(Inventory):
    """A row for each file. Those whose role is a part are the pictures."""

    def __init__(self, roots: Sequence[Root], known: Collection[str] = ()) -> None:
        super().__init__(roots)
        self.known = known
        """The classes of a fitted model that these images are for."""
        self.reader = ""
        self.roles = np.array([roots[batch.root].role for batch in self.batches], np.int8)[self.batch_of]
        self.columns = self.source.index.columns
        self.masks: dict[int, MaskSource] = {}
        self.excluded = np.zeros(len(self), bool)
        """They keep their rows until the split is made, so that leaving them out moves no other image."""
        self.unscored = np.broadcast_to(False, len(self))
        """Whether each picture is in a held-out part other than the one that is scored."""
        self.lone_masks = np.broadcast_to(False, len(self))
        """Files that were taken for masks, and belong to no picture."""
        self.no_classes: str | None = None
        """Why the pictures have no classes, though the data seems to have labels."""
        self.left_out: list[LeftOut] = []
        self.passed_over: Counter[str] = Counter(self.source.passed_over)
        """The other files, by extension, less those that were read."""
        self.unread = dict.fromkeys(self.source.documents)

    @property
    def pictures(self) -> np.ndarray:
        return self.roles < np.int8(Role.MASK)

    @property
    def training(self) -> np.ndarray:
        return self.roles <= np.int8(Role.UNLABELLED)

    def column(self, name: str) -> Column:
        return self.source.index.column(name)

    def has_mask(self) -> np.ndarray:
        return self.source.has_mask() | self.marked(self.masks)

    def has_target(self) -> np.ndarray:
        return np.any([self.has_mask(), *(self.column(name).codes >= 0 for name in TARGETS)], axis=0)

    def count_out(self, files: np.ndarray, reason: str) -> None:
        if files.any():
            self.left_out.append(LeftOut(reason, int(files.sum()), self.source.path(int(files.argmax()))))

    def leave_out(self, files: np.ndarray, reason: str) -> None:
        self.count_out(files & ~self.excluded, reason)
        self.roles[files] = Role.LEFT_OUT

    def have_read(self, documents: Iterable[str]) -> None:
        for document in documents:
            if document in self.unread:
                del self.unread[document]
                self.passed_over[extension(document)] -= 1
