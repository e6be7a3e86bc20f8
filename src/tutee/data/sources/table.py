"""A table with a row for each image, as people and spreadsheets save it: which column is what."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.words import says_mask, split_of, words
from tutee.errors import InputError, some
from tutee.text import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".jsonl")
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_LABELS = ("label", "labels", "class", "class_name", "classname", "category", "target", "fine_label")
_LABEL_WORDS = ("label", "labels", "class", "category", "diagnosis", "dx", "species", "breed", "target")
_PATHS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path")
_KEY_WORDS = {"path", "file", "filename", "filepath", "fname", "name", "image", "img", "id", "imageid"}
_SPLITS = ("split", "set", "subset", "partition", "phase", "usage", "dataset", "data_set", "fold")
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL"}
# None is one path on each line, and a space is ImageNet's "path label".
_DELIMITERS = (",", ";", "\t", "|", None, " ")
_AFTER_PATH = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))}) +", re.IGNORECASE)


class Wanted(NamedTuple):
    """What the user said of a table's columns."""

    label: str | None = None
    group: str | None = None
    masks: bool = True
    """Whether a column may hold masks."""
    strict: bool = True
    """Whether a stray quote is refused in a column that is not used, too."""


class Row(NamedTuple):
    """The cells that tutee uses; None where one is empty."""

    image: str
    label: str | None
    split: str | None
    group: str | None
    mask: str | None


class NamesNothing(InputError):
    """No column of a table names an image."""


def heading(cell: str) -> str:
    return "_".join(cell.lower().replace("-", " ").split())


def label_column(headings: Sequence[str], wanted: str | None, file: str) -> int | None:
    """By the user's word, by a usual heading, or by a heading that contains one, as "class label" does."""
    spelt = [heading(cell) for cell in headings]
    if wanted:
        if heading(wanted) not in spelt:
            raise InputError(f"{file} has no column '{wanted}'; its columns are {some(filter(None, headings), 12)}")
        return spelt.index(heading(wanted))
    exact = (spelt.index(name) for name in _LABELS if name in spelt)
    within = (n for word in _LABEL_WORDS for n, cell in enumerate(headings) if word in words(cell))
    return next(itertools.chain(exact, within), None)


def _cell(row: Sequence[str], column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


def _json_rows(text: str) -> Iterator[list[str]]:
    try:
        records = [dict(json.loads(line)) for line in io.StringIO(text, newline=None) if line.strip()]
    except (ValueError, TypeError) as error:
        raise csv.Error(f"a line is not one JSON object ({error})") from None
    yield (keys := list(dict.fromkeys(key for record in records for key in record)))
    for record in records:
        yield [str(value) if isinstance(value, str | int | float) else "" for value in map(record.get, keys)]


class Table:
    """`finds` says whether a cell names an image. The first `look` rows decide the delimiter and the columns."""

    def __init__(self, file: str, finds: Callable[[str], bool], wanted: Wanted, look: int, labels: bool) -> None:
        """`labels` says that the file was given for its labels, so that its only other column is surely those."""
        if file.lower().endswith(SPREADSHEETS):
            raise InputError(f"{file} is a spreadsheet; save it as CSV")
        self.file, self._finds, self._wanted, self._json = file, finds, wanted, file.lower().endswith(".jsonl")
        self._text, guessed = read_text(file)
        guess = f"{file} is not UTF-8, and was read as {guessed}; if names look wrong, save it as UTF-8"
        self.notices = [f"{guess}."] if guessed else []
        try:
            heads = {d: list(itertools.islice(self._cells(d), look)) for d in _DELIMITERS[: 1 if self._json else None]}
        except csv.Error as error:
            raise InputError(f"cannot read {file} as a table: {error}") from None
        if not any(map(any, heads[","])):
            raise InputError(f"{file} is empty")
        if not (found := self._image_column(heads)):
            shown = " ".join(heads[","][-1])[:80]
            raise NamesNothing(
                f"{file} names no image that exists (such as in '{shown}')" + (f"; {guess}" if guessed else "")
            )
        self._delimiter, self._image = found
        self._other_columns(heads[self._delimiter], labels)

    def _cells(self, delimiter: str | None) -> Iterator[list[str]]:
        lines = io.StringIO(self._text, newline=None)
        rows: Iterator[list[str]]
        if self._json:
            rows = _json_rows(self._text)
        elif delimiter is None:
            rows = ([line.strip().strip('"')] for line in lines)
        elif delimiter == " ":
            rows = (
                _AFTER_PATH.sub("\\1\0", line.strip(), count=1).split("\0")
                if _AFTER_PATH.search(line)
                else line.split(None, 1)
                for line in lines
            )
        else:
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
        stripped = ([cell.strip() for cell in row] for row in rows)
        return (row for row in stripped if any(row))

    def _image_column(self, heads: dict[str | None, list[list[str]]]) -> tuple[str | None, int] | None:
        """The one that names the most images. Row numbers and classes may pass for IDs, so a heading counts too."""
        cells = {
            (delimiter, column): [_cell(row, column) for row in rows]
            for delimiter, rows in heads.items()
            for column in range(max(map(len, rows), default=0))
        }
        hits = {choice: [cell for cell in column if cell and self._finds(cell)] for choice, column in cells.items()}
        if not (most := max(len(set(found)) for found in hits.values())):
            return None

        def merit(choice: tuple[str | None, int]) -> tuple[int, ...]:
            found = hits[choice]
            above = cells[choice][: cells[choice].index(found[0])]
            usual = any(heading(cell) in _PATHS for cell in above)
            if not self._wanted.masks:
                return len(found), usual
            masks = any(map(says_mask, above[-1:])), sum(map(says_mask, found))
            keyed = any(not _KEY_WORDS.isdisjoint(words(cell)) for cell in above)
            return not masks[0], keyed, not found[0].isdigit(), masks[1] < len(found), len(set(found)), usual

        return max((choice for choice, found in hits.items() if 2 * len(set(found)) >= most), key=merit)

    def _other_columns(self, rows: list[list[str]], labels: bool) -> None:
        names = [_cell(row, self._image) for row in rows]
        first = next(n for n, cell in enumerate(names) if self._is_image(cell))
        # Titles and notes have one cell. A header has one for each column, and rows below it may name no image.
        wide = [n for n in range(first) if sum(map(bool, rows[n])) > 1 or any(rows[n][1:])]
        known = [n for n in wide if label_column(rows[n], None, "") is not None or _KEY_WORDS & set(words(names[n]))]
        known = known or [n for n in wide if not any(map(str.isdigit, names[n]))][-1:]
        place = max(known, key=lambda n: sum(map(bool, rows[n])), default=None)
        self._start = min(wide, default=first) if place is None else place + 1
        header, body = [] if place is None else rows[place], rows[first:]
        others = sorted({c for row in body for c, cell in enumerate(row) if cell and c != self._image})

        def values(column: int) -> list[str]:
            return [cell for row in body if (cell := _cell(row, column))]

        def holds_files(column: int) -> bool:
            return all(cell.lower().endswith(IMAGE_SUFFIXES) for cell in values(column)) and any(
                map(self._finds, values(column))
            )

        files = [column for column in others if holds_files(column)]
        masks = [c for c in files if not header or says_mask(_cell(header, c)) or says_mask(values(c)[0])]
        self._mask = masks[0] if masks and self._wanted.masks else None
        splits = (c for c in others if heading(_cell(header, c)) in _SPLITS and any(map(split_of, values(c))))
        self._split = next(splits, None)
        spelt = [heading(cell) for cell in header]
        self._group = spelt.index(name) if (name := heading(self._wanted.group or "")) and name in spelt else None
        free = [c for c in others if c not in (*files, self._split, self._group)]
        offered = ["" if c in (self._image, *files) else cell for c, cell in enumerate(header)]
        self._label = label_column(offered, self._wanted.label, self.file)
        if self._label is None and len(free) == 1 and (labels or not header):
            self._label = free[0]
        self.unused = [_cell(header, c) or f"column {c + 1}" for c in free] if self._label is None else []
        """The columns that might hold labels, if none was recognised."""

    def _is_image(self, cell: str) -> bool:
        return cell.lower().endswith(IMAGE_SUFFIXES) or bool(cell and self._finds(cell))

    def _check_quotes(self, row: list[str]) -> None:
        """A cell may have several lines, but not one that is another image's row."""
        for column, cell in enumerate(row):
            if "\n" not in cell or self._json:
                continue
            lines = (line.split(self._delimiter) for line in cell.splitlines()[1:])
            swallows = any(self._is_image(_cell(line, self._image).strip(' "')) for line in lines if line[1:])
            if column in (self._image, self._label) or (swallows and self._wanted.strict):
                raise csv.Error(f"a quote is not closed in the row of '{_cell(row, self._image).splitlines()[0]}'")

    def rows(self) -> Iterator[Row]:
        try:
            for row in itertools.islice(self._cells(self._delimiter), self._start, None):
                self._check_quotes(row)
                cells = (_cell(row, column) for column in (self._label, self._split, self._group, self._mask))
                yield Row(_cell(row, self._image), *(None if cell in _MISSING else cell for cell in cells))
        except csv.Error as error:
            raise InputError(f"cannot read {self.file} as a table: {error}") from None
