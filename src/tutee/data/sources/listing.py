"""A list of image paths, with whatever it states of them."""

import os
from collections.abc import Iterator

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.sources.folder import Files, file_size
from tutee.data.sources.index import Column, Listed
from tutee.data.sources.table import Row, Table, Wanted
from tutee.errors import some

_LOOK_AT = 60


def spelt(name: str) -> str:
    return os.path.expanduser(name.replace("\\", "/"))


class Listing(Files):
    """The images that a list names. Relative paths start from the list's own folder."""

    def __init__(self, file: str, wanted: Wanted) -> None:
        super().__init__(os.path.dirname(file) or ".", Listed())
        table = Table(file, self._exists, wanted, _LOOK_AT, labels=False)
        stated: dict[str, list[str | None]] = {name: [] for name in Row._fields[1:]}
        texts: dict[str | None, str | None] = {}
        strays = []

        def entries() -> Iterator[tuple[str, int]]:
            for row in table.rows():
                if not (row.image.lower().endswith(IMAGE_SUFFIXES) or self._exists(row.image)):
                    strays.append(repr(" ".join(filter(None, row))))
                    continue
                for cells, cell in zip(stated.values(), row[1:], strict=True):
                    cells.append(texts.setdefault(cell, cell))
                yield spelt(row.image), file_size(os.path.join(self.location, spelt(row.image)))

        self.index = Listed(entries())
        self.index.columns = {name: Column.of(cells) for name, cells in stated.items() if any(cells)}
        self.notices += table.notices
        if table.unused:
            self.notices.append(
                f"{file} has no column headed 'label' or 'class', so its images have no labels; "
                f"--set data.label_column=NAME takes one of {some(table.unused)}."
            )
        if strays:
            self.notices.append(f"{file}: rows that name no image are left out: {some(strays, 2)}.")

    def _exists(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.location, spelt(name)))

    def mask(self, number: int) -> tuple[Files, int] | None:
        if (name := self.index.column("mask")[number]) is None:
            return None
        return Files(self.location, Listed([(spelt(name), 0)])), 0
