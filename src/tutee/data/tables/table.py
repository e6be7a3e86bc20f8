"""Reading what a table states about each image that it names."""

import csv
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tutee.data.sources.index import Column
from tutee.data.tables.box_columns import BoxColumns, boxes_by_image, lasting_boxes
from tutee.data.tables.cells import DelimitedCells, Row, cell_of, read_cells
from tutee.data.tables.columns import NO, YES, NamesImage, find_columns, is_file_name
from tutee.data.tables.headings import PREDICTION, Wanted
from tutee.data.tables.image_column import NamesNoImage, find_image_column
from tutee.data.tables.label_cells import (
    COLUMN_OF,
    MISSING_VALUES,
    NO_TAGS,
    SPREADSHEET_ERRORS,
    TAG_SEPARATOR,
    missing_labels,
    normalise_label,
    parse_labels,
    tags_cell,
)
from tutee.data.words import words
from tutee.system.errors import InputError, some

logger = logging.getLogger(__name__)

_MOMENT_WORDS = {"frame", "time", "timestamp", "start", "begin", "end", "stop", "second", "ms"}


@dataclass
class Table:
    """A table's rows. Each should name an image, though that image may not exist."""

    file: str
    images: list[str]
    """The cell that names each row's image."""
    columns: dict[str, Column]
    """The other cells, under the catalogue's names for its columns."""
    label_choices: list[str] = field(default_factory=list)
    """The headings of the columns that might hold labels, if none was recognised."""
    repeats_images: bool = False
    """Whether it has a row for each box. All rows of an image then state all of its boxes."""
    moment_heading: str | None = None
    """The heading of a column that may place a row within a video, such as "frame"."""

    def check_holds_for_whole_videos(self) -> None:
        """Call this if a row names a whole video. It refuses a table whose rows seem to mean only a part of one."""
        advice = "name each frame as `tutee check --table` does, such as clip.mp4#1500ms"
        if self.repeats_images:
            raise InputError(f"{self.file} gives boxes to whole videos; {advice}")
        if self.moment_heading:
            raise InputError(
                f"{self.file} names whole videos, and has the column '{self.moment_heading}'; if its rows hold for "
                f"whole videos, remove that column, and otherwise {advice}"
            )


def _counts(column: Column) -> dict[str, int]:
    return dict(zip(column.names, column.counts().tolist(), strict=True))


def _are_folder_names(labels: Column, images: Sequence[str]) -> bool:
    """Return whether every label is also a folder in the path of its image."""
    return all(label is None or f"/{label}/" in f"/{image}" for image, label in zip(images, labels, strict=True))


class _TableReader:
    """Decides on the delimiter and the columns from a table's first rows, and then reads all of them."""

    def __init__(self, file: str, names_image: NamesImage, wanted: Wanted, sample_rows: int, for_labels: bool) -> None:
        self.file = file
        self.names_image = names_image
        self.wanted = wanted
        self.cells = read_cells(file)

        samples = {each: list(itertools.islice(self.cells.rows(each), sample_rows)) for each in self.cells.delimiters}
        if not samples[","]:
            raise InputError(f"{file} is empty")
        try:
            image = find_image_column(samples, names_image, wanted, file)
        except NamesNoImage as error:
            if self.cells.encoding_notice:  # A wrong guess may be why no name fits.
                raise NamesNoImage(f"{error}; {self.cells.encoding_notice}") from None
            raise
        self.delimiter = image.delimiter
        self.columns = find_columns(samples[image.delimiter], image.column, names_image, wanted, file, for_labels)

    def read(self) -> Table:
        columns = self.columns
        if columns.box:
            return self._read_boxes(columns.box)

        images: list[str] = []
        labels: list[str | None] = []
        extras: dict[str, list[str | None]] = {use: [] for use in columns.extras}
        # Equal cells share one string, which saves much memory in a long table. An empty cell becomes None.
        shared: dict[str, str | None] = {"": None}
        for row in self._rows():
            images.append(cell_of(row, columns.image))
            label = self._label_cell(row)
            labels.append(shared.setdefault(label, label))
            for use, column in columns.extras.items():
                cell = cell_of(row, column)
                extras[use].append(shared.setdefault(cell, cell))

        table = Table(self.file, images, {use: self._extra_column(use, cells) for use, cells in extras.items()})
        moments = (column for column in columns.unused if _MOMENT_WORDS.intersection(words(columns.title(column))))
        table.moment_heading = next(map(columns.title, moments), None)
        if "boxes" in table.columns:
            table.columns["boxes"] = table.columns["boxes"].renamed(lambda cell: lasting_boxes(cell, self.file))
        if columns.one_hot:
            self._add_one_hot_labels(table, Column.of(labels))
        elif columns.label is not None:
            self._add_labels(table, Column.of(labels))
        elif "boxes" not in table.columns:
            table.label_choices = [columns.title(column) for column in columns.unused]
        self._log_columns()
        return table

    def _read_boxes(self, box: BoxColumns) -> Table:
        """Read a table that has a row for each box."""
        columns = self.columns
        rows = list(self._rows())
        boxes = boxes_by_image(rows, columns.image, columns.label, box, self.file)
        table = Table(self.file, [cell_of(row, columns.image) for row in rows], {}, repeats_images=True)
        table.columns["boxes"] = Column.of(map(boxes.get, table.images))
        for use, column in columns.extras.items():
            table.columns[use] = self._extra_column(use, (cell_of(row, column) or None for row in rows))
        if len(boxes) == len(rows) and columns.label is not None:  # One box each is also how classifiers' sets come.
            self._add_labels(table, Column.of(cell_of(row, columns.label) or None for row in rows))
        self._log_columns()
        return table

    def _rows(self) -> Iterator[Row]:
        """Yield the rows below the header."""
        text = self.cells if isinstance(self.cells, DelimitedCells) else None
        for number, row in enumerate(self.cells.rows(self.delimiter)):
            is_entry = number >= self.columns.first_row
            if text is not None:
                self._check_quotes(row, is_entry, text.line)
            if is_entry:
                yield row

    def _check_quotes(self, row: Row, is_entry: bool, line: int) -> None:
        """Refuse a row in which an open quote has swallowed later rows. Only a note may really have several lines."""
        image = self.columns.image
        for column, cell in enumerate(row):
            if "\n" not in cell or (column == image and self.names_image(cell)):
                continue
            must_be_one_line = is_entry and column in (image, self.columns.label)
            if must_be_one_line or self._contains_rows(cell, column):
                name = cell_of(row, image).partition("\n")[0]
                if not name:
                    name = cell.partition("\n")[0].split(self.delimiter)[0]
                raise csv.Error(f"a quote is not closed in the row of '{name}' (line {line})")

    def _contains_rows(self, cell: str, column: int) -> bool:
        """Return whether a line of this cell, if it were read as a row, would name an image."""
        first, *later = (line.split(self.delimiter) for line in cell.split("\n"))
        rows = [[""] * column + first]
        rows += [row for row in later if len(row) > 1]
        names = (cell_of(row, self.columns.image).strip(' "') for row in rows)
        return any(is_file_name(name) or self.names_image(name) for name in names if name)

    def _label_cell(self, row: Row) -> str:
        """Return a row's label. With a column for each class, it is the headings of those that say yes."""
        if not self.columns.one_hot:
            return cell_of(row, self.columns.label)

        cells = {self.columns.title(column): cell_of(row, column).lower() for column in self.columns.one_hot}
        for title, cell in cells.items():
            if cell and cell not in YES and cell not in NO:
                raise InputError(
                    f"{self.file} has a column of 0 and 1 for each class, but '{cell}' under '{title}'; "
                    "correct it, or choose one column with --set data.label_column=NAME"
                )
        if not any(cells.values()):
            return ""
        return tags_cell([title for title, cell in cells.items() if cell in YES])

    def _extra_column(self, use: str, cells: Iterable[str | None]) -> Column:
        def cleaned(cell: str) -> str | None:
            if cell in SPREADSHEET_ERRORS:
                return None
            if cell in MISSING_VALUES and not self.cells.is_quoted(cell):
                return None
            if use == "split":
                return self.columns.split_names.get(cell.lower(), cell)
            return cell

        return Column.of(cells).renamed(cleaned)

    def _add_one_hot_labels(self, table: Table, labels: Column) -> None:
        if self.wanted.label_type == "tags" or any(TAG_SEPARATOR in name for name in labels.names):
            has_zeros = NO_TAGS in labels.names
            table.columns["tags"] = labels if has_zeros else self._with_gaps_filled(labels, labels.codes < 0)
            return
        labels = labels.renamed(lambda cell: None if cell == NO_TAGS else cell)
        unlabelled = int((labels.codes < 0).sum())
        if unlabelled:
            logger.info(f"{unlabelled:,} rows of {self.file} have no 1 under any class, and so no label.")
        table.columns["label"] = labels

    def _with_gaps_filled(self, tags: Column, gaps: np.ndarray) -> Column:
        """An empty cell says that an image has no tags, except in tutee's own table, which lists every image."""
        if not gaps.any() or self.columns.is_catalogue:
            return tags
        if 2 * gaps.sum() > len(gaps):
            raise InputError(
                f"{gaps.sum():,} of the {len(gaps):,} rows of {self.file} have no labels. Write {NO_TAGS} where an "
                "image has none, and delete the rows of images that nobody has looked at"
            )
        logger.info(f"{gaps.sum():,} rows of {self.file} are empty, so none of the labels holds for those images.")
        return tags.over(Column(np.where(gaps, 0, -1), [NO_TAGS]))

    def _add_labels(self, table: Table, labels: Column) -> None:
        title = self.columns.heading(self.columns.label)
        stated = self.wanted.label_type
        # Predictions and folder names are known to be classes, however much they look like numbers or tags.
        if stated != "tags" and (title == PREDICTION or _are_folder_names(labels, table.images)):
            table.columns[COLUMN_OF[stated or "class"]] = labels.renamed(normalise_label)
            return

        gaps = labels.codes < 0
        labels = self._without_missing(labels).renamed(normalise_label)
        parsed = parse_labels(_counts(labels), title, stated)
        labels = labels.renamed(lambda cell: parsed.spelling[cell] or None)
        if parsed.type == "tags":
            labels = self._with_gaps_filled(labels, gaps)
        table.columns[COLUMN_OF[parsed.type]] = labels

    def _without_missing(self, labels: Column) -> Column:
        counts = _counts(labels)
        has_gaps = bool((labels.codes < 0).any())
        missing = missing_labels(counts, has_gaps, self.cells.is_quoted)
        if not missing:
            return labels
        logger.info(
            f"{sum(counts[cell] for cell in missing):,} rows of {self.file} say {some(sorted(missing))}, which is "
            "taken for no label. If that is a class, put it in quotes or rename it."
        )
        return labels.renamed(lambda cell: None if cell in missing else cell)

    def _titles(self, columns: Iterable[int | None]) -> list[str]:
        return [f"'{self.columns.title(column)}'" for column in columns if column is not None]

    def _log_columns(self) -> None:
        """Say what each column is taken for, unless there are only images and labels."""
        columns = self.columns
        titles = {
            "images": self._titles([columns.image]),
            "labels": self._titles([columns.label, *columns.one_hot]),
            "boxes": self._titles(columns.box.columns if columns.box else ()),
            "parts": self._titles([columns.extras.get("split")]),
            "groups": self._titles([columns.extras.get("group")]),
        }
        uses = ", ".join(f"{some(found)} for the {use}" for use, found in titles.items() if found)
        sentence = f"The columns of {self.file} are taken as: {uses}."
        if columns.unused:
            logger.info(f"{sentence} Not used: {some(self._titles(columns.unused), 12)}.")
        elif columns.one_hot or columns.extras:
            logger.info(sentence)

        for column in columns.unused:
            if columns.heading(column) in ("split", "partition"):
                title = columns.title(column)
                logger.info(f"The column '{title}' of {self.file} is not used: write train, val or test in it.")


def read_table(file: str, names_image: NamesImage, wanted: Wanted, sample_rows: int, for_labels: bool = False) -> Table:
    """Read a table, and log what its columns are taken for. Raises `NamesNoImage` if no column names an image.

    Args:
        names_image: Says whether a cell names an image that exists.
        wanted: What the user has said about the columns.
        sample_rows: How many rows are examined to choose the delimiter and the columns.
        for_labels: Whether the user gave the file for its labels, so that a single other column surely holds them.
    """
    try:
        return _TableReader(file, names_image, wanted, sample_rows, for_labels).read()
    except csv.Error as error:
        raise InputError(f"cannot read {file} as a table: {error}") from None
