"""A text or CSV list of image paths with optional labels, as people and spreadsheets save it."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tutee.data.sources.folder import IMAGE_SUFFIXES, file_size
from tutee.data.sources.source import Index, Source, file_stamp
from tutee.errors import InputError, some
from tutee.text import read_text

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst")
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "classname", "category", "target", "fine_label")
_PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path")
# None is one path on each line, and a space is ImageNet's "path label".
_DELIMITERS = (",", ";", "\t", "|", None, " ")
_AFTER_PATH = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))}) +", re.IGNORECASE)
_LOOK_AT = 60


def _rows(text: str, delimiter: str | None) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline=None)
    if delimiter in (None, " "):
        rows = (
            _AFTER_PATH.sub("\\1\0", line.strip(), count=1).split("\0") if delimiter else [line.strip().strip('"')]
            for line in lines
        )
    else:
        rows = (row for row in csv.reader(lines, delimiter=delimiter or ",", skipinitialspace=delimiter != "\t"))
    stripped = ([cell.strip() for cell in row] for row in rows)
    return (row for row in stripped if any(row))


def _heading(cell: str) -> str:
    return "_".join(cell.lower().replace("-", " ").split())


class Listing(Source):
    """The images that a list names. Relative paths start from the list's own folder."""

    def __init__(self, file: str) -> None:
        super().__init__(os.path.dirname(file) or ".", Index())
        text, guessed = read_text(file)
        if guessed:
            self.notices.append(
                f"{file} is not UTF-8, and was read as {guessed}; if names look wrong, save it as UTF-8."
            )
        try:
            delimiter, start, column, label_column = self._layout(file, text)
            passed_over = []
            for row in itertools.islice(_rows(text, delimiter), start, None):
                name, label = (row[c] if c is not None and c < len(row) else "" for c in (column, label_column))
                if "\n" in name + label:
                    raise csv.Error(f"a quote is not closed in the row of '{name.splitlines()[0]}'")
                if name.lower().endswith(IMAGE_SUFFIXES) or self._exists(name):
                    self.index.add(
                        self._spelt(name), file_size(os.path.join(self.location, self._spelt(name))), label or None
                    )
                else:
                    passed_over.append(repr(" ".join(row).strip()))
        except InputError as error:
            raise InputError("; ".join([str(error), *(notice.rstrip(".") for notice in self.notices)])) from None
        except csv.Error as error:
            raise InputError(f"cannot read {file} as a list: {error}") from None
        if passed_over:
            self.notices.append(f"{file}: rows that name no image are left out: {some(passed_over, 2)}.")

    def _spelt(self, name: str) -> str:
        return os.path.expanduser(name.replace("\\", "/"))

    def _exists(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.location, self._spelt(name)))

    def _layout(self, file: str, text: str) -> tuple[str | None, int, int, int | None]:
        """The delimiter, first row and columns under which most of the first rows name a file that exists."""
        heads = {delimiter: list(itertools.islice(_rows(text, delimiter), _LOOK_AT)) for delimiter in _DELIMITERS}

        def merit(delimiter: str | None, column: int) -> tuple[int, bool]:
            cells = [row[column] for row in heads[delimiter] if column < len(row)]
            return sum(map(self._exists, cells)), any(_heading(cell) in _PATH_COLUMNS for cell in cells)

        choices = [(d, column) for d, rows in heads.items() for column in range(max(map(len, rows), default=0))]
        if not choices:
            raise InputError(f"{file} is empty")
        delimiter, column = max(choices, key=lambda choice: merit(*choice))
        rows = heads[delimiter]
        if not merit(delimiter, column)[0]:
            shown = delimiter.join(rows[-1]) if delimiter else rows[-1][0]
            raise InputError(
                f"{file} names no file that exists (such as in '{shown}'); relative paths start from its own folder"
            )
        cells = [row[column] if column < len(row) else "" for row in rows]
        start = next(n for n, cell in enumerate(cells) if cell.lower().endswith(IMAGE_SUFFIXES) or self._exists(cell))
        others = sorted({c for row in rows[start:] for c, cell in enumerate(row) if cell and c != column})
        # Titles and notes have one cell; a header has one for each column.
        headers = [[_heading(cell) for cell in row] for row in rows[:start] if sum(map(bool, row)) > 1]
        for header, wanted in itertools.product(headers, LABEL_COLUMNS):
            if wanted in header:
                if "split" in header:
                    self.notices.append(f"{file}: the split column is not read, so every row is used.")
                return delimiter, start, column, header.index(wanted)
        # Without a header, the only other column is the label. Under one it is something else, such as a row number.
        headed = start > 0 and any(rows[start - 1][1:])
        if len(others) == 1 and not headed:
            return delimiter, start, column, others[0]
        if others:
            self.notices.append(f"{file} has no column headed 'label' or 'class', so its images have no labels.")
        return delimiter, start, column, None

    def content(self, number: int) -> bytes:
        return Path(self.path(number)).read_bytes()

    def stamp(self, number: int) -> str | None:
        return file_stamp(self.path(number))
