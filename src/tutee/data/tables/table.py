"""What a table states of each image that it names."""

import csv
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tutee.data.sources.index import Column
from tutee.data.tables.cells import Cells, Delimited, cells_of
from tutee.data.tables.columns import (
    FALSE,
    TRUE,
    Columns,
    Finds,
    NamesNothing,
    cell_of,
    find_columns,
    image_column,
    is_file_name,
)
from tutee.data.tables.headings import PREDICTION, Wanted, heading
from tutee.data.tables.label_cells import (
    BETWEEN_TAGS,
    COLUMN_OF,
    ERRORS,
    MISSING,
    absent_words,
    one_spelling,
    read_labels,
)
from tutee.system.errors import InputError, some

logger = logging.getLogger(__name__)


@dataclass
class Table:
    """A row for each cell that should name an image."""

    file: str
    images: list[str]
    columns: dict[str, Column]
    """Under the catalogue's names."""
    label_choices: list[str] = field(default_factory=list)
    """The columns that might hold labels, if none was recognised."""
    notices: list[str] = field(default_factory=list)  # BRIDGE: they are logged.


class _Reader:
    """The first `look` rows decide the delimiter and the columns."""

    def __init__(self, file: str, finds: Finds, wanted: Wanted, look: int, for_labels: bool) -> None:
        self.file, self.finds, self.wanted = file, finds, wanted
        self.cells: Cells = cells_of(file)
        heads = {d: list(itertools.islice(self.cells.rows(d), look)) for d in self.cells.delimiters}
        if not heads[","]:
            raise InputError(f"{file} is empty")
        try:
            self.delimiter, image = image_column(heads, finds, wanted, file)
        except NamesNothing as error:
            raise NamesNothing("; ".join(filter(None, (str(error), self.cells.guess)))) from None
        self.columns: Columns = find_columns(heads[self.delimiter], image, finds, wanted, file, for_labels)
        if self.cells.guess:
            logger.info(f"{self.cells.guess}.")

    def _check_quotes(self, row: list[str], is_entry: bool) -> None:
        """A cell may have several lines, but not one that is another image's row."""
        image = self.columns.image
        for column, cell in enumerate(row):
            if "\n" not in cell or (column == image and self.finds(cell)):
                continue
            first, *later = (line.split(self.delimiter) for line in cell.split("\n"))
            lines = [[""] * column + first, *(line for line in later if line[1:])]
            names = filter(None, (cell_of(line, image).strip(' "') for line in lines))
            swallows = any(is_file_name(name) or self.finds(name) for name in names)
            if swallows or (is_entry and column in (image, self.columns.label)):
                named = cell_of(row, image).partition("\n")[0] or first[0]
                raise csv.Error(f"a quote is not closed in the row of '{named}' (line {self.cells.line})")

    def _rows(self) -> Iterator[list[str]]:
        for number, row in enumerate(self.cells.rows(self.delimiter)):
            if isinstance(self.cells, Delimited):
                self._check_quotes(row, number >= self.columns.start)
            if number >= self.columns.start:
                yield row

    def _flagged(self, row: Sequence[str]) -> str:
        """The headings of the columns that say yes."""
        said = {self.columns.title(column): cell_of(row, column).lower() for column in self.columns.flags}
        if strange := [title for title, cell in said.items() if cell and cell not in TRUE | FALSE]:
            raise InputError(
                f"{self.file} has a column of 0 and 1 for each class, but '{said[strange[0]]}' under '{strange[0]}'; "
                "correct it, or choose one column with --set data.label_column=NAME"
            )
        return BETWEEN_TAGS.join(sorted(title for title, cell in said.items() if cell in TRUE))

    def _labels(self, cells: Column, images: Sequence[str]) -> dict[str, Column]:
        counts = Counter(dict(zip(cells.names, cells.counts().tolist(), strict=True)))
        if self.columns.flags:
            if none := int((cells.codes < 0).sum()):
                logger.info(f"{none:,} rows of {self.file} have no 1 under any class, and so no label.")
            return {"tags" if any(BETWEEN_TAGS in name for name in counts) else "label": cells}
        title = heading(cell_of(self.columns.header, self.columns.label))
        stated = self.wanted.label_type
        in_folders = all(name is None or f"/{name}/" in f"/{image}" for image, name in zip(images, cells, strict=True))
        if title == PREDICTION or in_folders:  # Those were classes before they were cells.
            return {COLUMN_OF[stated or "class"]: cells.renamed(one_spelling)}
        absent = absent_words(counts, bool((cells.codes < 0).any()), self.cells.quotes)
        if absent:
            logger.info(
                f"{sum(counts[word] for word in absent):,} rows of {self.file} say {some(sorted(absent))}, which is "
                "taken for no label. If that is a class, put it in quotes or rename it."
            )
        cells = cells.renamed(lambda name: None if name in absent else one_spelling(name))
        kind, spelt = read_labels(dict(zip(cells.names, cells.counts().tolist(), strict=True)), title, stated)
        return {COLUMN_OF[kind]: cells.renamed(lambda name: spelt[name] or None)}

    def _other(self, use: str, cells: Column) -> Column:
        def spelt(name: str) -> str | None:
            if name in ERRORS or (name in MISSING and not self.cells.quotes(name)):
                return None
            return self.columns.parts.get(name.lower(), name) if use == "split" else name

        return cells.renamed(spelt)

    def _say_columns(self) -> None:
        columns = self.columns
        uses: dict[str, Sequence[int | None]] = {"images": [columns.image], "labels": columns.flags or [columns.label]}
        uses |= {"parts": [columns.others.get("split")], "groups": [columns.others.get("group")]}
        titles = {use: [f"'{columns.title(c)}'" for c in places if c is not None] for use, places in uses.items()}
        taken = ", ".join(f"{some(found)} for the {use}" for use, found in titles.items() if found)
        if columns.unused:
            unused = some((f"'{columns.title(column)}'" for column in columns.unused), 12)
            logger.info(f"The columns of {self.file} are taken as: {taken}. Not used: {unused}.")
        elif columns.flags or columns.others:
            logger.info(f"The columns of {self.file} are taken as: {taken}.")
        for title in map(columns.title, columns.unused):
            if heading(title) in ("split", "partition"):
                logger.info(f"The column '{title}' of {self.file} is not used: write train, val or test in it.")

    def read(self) -> Table:
        columns, images = self.columns, list[str]()
        texts: dict[str, list[str | None]] = {use: [] for use in ("label", *columns.others)}
        once: dict[str, str] = {}
        for row in self._rows():
            images.append(cell_of(row, columns.image))
            for use, cells in texts.items():
                if use == "label" and columns.flags:
                    cell = self._flagged(row)
                else:
                    cell = cell_of(row, columns.others.get(use, columns.label))
                cells.append(once.setdefault(cell, cell) or None)
        stated = {use: self._other(use, Column.of(texts[use])) for use in columns.others}
        labelled = columns.label is not None or bool(columns.flags)
        if labelled:
            stated |= self._labels(Column.of(texts["label"]), images)
        self._say_columns()
        choices = [] if labelled else [columns.title(column) for column in columns.unused]
        return Table(self.file, images, stated, choices)


def read_table(file: str, finds: Finds, wanted: Wanted, look: int, for_labels: bool = False) -> Table:
    """`finds` says whether a cell names an image. It is asked about the first `look` rows."""
    try:
        return _Reader(file, finds, wanted, look, for_labels).read()
    except csv.Error as error:
        raise InputError(f"cannot read {file} as a table: {error}") from None
