"""The catalogue: what each image file is used for, and what is known about each picture."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tutee.data.catalogue.inventory import Inventory, Root
from tutee.data.sources.folder import extension
from tutee.data.sources.index import Column
from tutee.data.sources.source import MaskSource
from tutee.data.words import Role

TARGETS = ("label", "tags", "number", "boxes")
"""The columns that a table's labels may fill."""


class LeftOut(NamedTuple):
    """Some files or rows that are not used."""

    reason: str
    """It completes "Left out, ..."."""
    number: int
    example: str

    @property
    def sentence(self) -> str:
        more = ", ..." if self.number > 1 else ""
        return f"Left out, {self.reason}: {self.number:,} ({self.example}{more})."


class Catalogue(Inventory):
    """A table with a row for each image file. The files whose role is a part of the split are the pictures."""

    def __init__(self, roots: Sequence[Root], known_classes: Collection[str] = ()) -> None:
        super().__init__(roots)
        self.known_classes = known_classes
        """The classes of the fitted model that these images are meant for, if there is one."""
        self.reader = ""
        """The name of the layout."""
        self.roles = np.array([roots[files.root].role for files in self.file_sets], np.int8)[self.file_set_of]
        """The `Role` of each file."""
        self.columns = self.source.index.columns
        self.masks: dict[int, MaskSource] = {}
        """The masks that a reader has found. A source may have masks of its own."""
        self.excluded = np.zeros(len(self), bool)
        """The files that `--exclude` names. They keep their roles, so that leaving them out moves no other image."""
        self.unscored = np.broadcast_to(False, len(self))
        """The pictures in a held-out part other than the one that is scored."""
        self.lone_masks = np.broadcast_to(False, len(self))
        """The files that were taken for masks, and belong to no picture."""
        self.no_classes: str | None = None
        """Why the pictures have no classes, though the data seems to have labels."""
        self.left_out: list[LeftOut] = []
        self.passed_over: Counter[str] = Counter(self.source.passed_over)
        """How many files of each extension are neither images nor documents that were read."""
        self.unread = dict.fromkeys(self.source.documents)
        """The documents that nothing has read, as an ordered set."""

    @property
    def pictures(self) -> np.ndarray:
        """For each file, whether it is in any part of the split."""
        return self.roles < np.int8(Role.MASK)

    @property
    def training(self) -> np.ndarray:
        """For each file, whether it is trained on, with a label or without."""
        return self.roles <= np.int8(Role.UNLABELLED)

    def column(self, name: str) -> Column:
        """Return a column, which is empty if nothing has filled it."""
        return self.source.index.column(name)

    def has_mask(self) -> np.ndarray:
        """Return for each file whether it has a mask."""
        return self.source.has_mask() | self.among(self.masks)

    def has_target(self) -> np.ndarray:
        """Return for each file whether it has a mask, a label, tags, a number or boxes."""
        found = self.has_mask()
        for name in TARGETS:
            found |= self.column(name).codes >= 0
        return found

    def prefer_included(self, numbers: list[int]) -> list[int]:
        """Return the images that are not excluded. If all are, the choice does not matter, so return the first."""
        return [number for number in numbers if not self.excluded[number]] or numbers[:1]

    def record_left_out(self, files: np.ndarray, reason: str) -> None:
        """Record why these files are not used, if there are any. Their roles stay as they are."""
        if files.any():
            example = self.source.path(int(files.argmax()))
            self.left_out.append(LeftOut(reason, int(files.sum()), example))

    def record_unmatched_rows(self, table: str, cells: Sequence[str]) -> None:
        """Record the cells of a table that name no image, if there are any."""
        if cells:
            self.left_out.append(LeftOut(f"as rows of {table} that name no image", len(cells), cells[0]))

    def leave_out(self, files: np.ndarray, reason: str) -> None:
        """Take these files out of the data, and record why."""
        self.record_left_out(files & ~self.excluded, reason)
        self.roles[files] = Role.LEFT_OUT

    def mark_read(self, documents: Iterable[str]) -> None:
        """Stop counting these documents, as the source spells their paths, among the files that are passed over."""
        for document in documents:
            if document in self.unread:
                del self.unread[document]
                self.passed_over[extension(document)] -= 1

    def mark_read_by_any_path(self, files: Iterable[str]) -> None:
        """Do as `mark_read` does for files that the user may have spelt otherwise, or that lie outside the data."""
        read = set(map(os.path.abspath, files))
        self.mark_read([document for document in self.unread if os.path.abspath(document) in read])
