"""A table with a row for each image, as people and spreadsheets save it: which column is what."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.words import Role, says_mask, split_of, words
from tutee.errors import InputError, some
from tutee.text import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".jsonl")
SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_LABELS = ("label", "labels", "class", "class_name", "classname", "category", "target", "fine_label")
_LABEL_WORDS = ("label", "labels", "class", "category", "diagnosis", "dx", "species", "breed", "target")
_PATHS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path")
_KEY_WORDS = {"path", "file", "filename", "filepath", "fname", "name", "image", "img", "id", "imageid"}
_SPLITS = ("split", "set", "subset", "partition", "phase", "usage", "dataset", "data_set", "fold")
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?"}
_TRUE, _FALSE = {"1", "true", "yes"}, {"0", "false", "no"}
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


def _label_columns(headings: Sequence[str]) -> list[int]:
    """Those with the most usual heading, or else with a heading that contains one, as "class label" does."""
    spelt = [heading(cell) for cell in headings]
    exact = ([spelt.index(name)] for name in _LABELS if name in spelt)
    within = ([n for n, cell in enumerate(headings) if word in words(cell)] for word in _LABEL_WORDS)
    return next(filter(None, itertools.chain(exact, within)), [])


def label_column(headings: Sequence[str], wanted: str | None, file: str) -> int | None:
    """The one that the user names or numbers, or else the only one that is headed like labels."""
    spelt = [heading(cell) for cell in headings]
    if not wanted:
        return found[0] if len(found := _label_columns(headings)) == 1 else None
    if heading(wanted) in spelt:
        return spelt.index(heading(wanted))
    if number := re.fullmatch(r"(?:column_)?([1-9]\d*)", heading(wanted)):
        return int(number[1]) - 1
    known = f"its columns are {some(filter(None, headings), 12)}" if any(headings) else "give a column's number"
    raise InputError(f"{file} has no column '{wanted}'; {known}")


def _one_spelling(label: str) -> str:
    """A column with gaps is saved as 1.0 and 2.0, pasted text brings other spaces and accents, and '=a is text."""
    label = re.sub(r"^'(?=[-=+@])", "", label)
    return re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", label).replace("\xa0", " "))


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


def _says_key(cell: str, group: str | None) -> int:
    """How surely a heading means the images: "image_id" more than "id", and that more than "patient_id"."""
    said = set(words(cell))
    if group and heading(cell) == heading(group):
        return -1
    return (
        3 if said & _KEY_WORDS - {"id", "name"} else 2 if said and said <= _KEY_WORDS else int(bool(said & _KEY_WORDS))
    )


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
            rows = self._quoted_rows(lines, delimiter)
        stripped = ([cell.strip() for cell in row] for row in rows)
        return (row for row in stripped if any(row))

    def _quoted_rows(self, lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
        reader, self._line = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t"), 1
        try:
            for row in reader:
                yield row
                self._line = reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(f"a quote is not closed, or a cell is too long, in line {self._line} ({error})") from None

    def _image_column(self, heads: dict[str | None, list[list[str]]]) -> tuple[str | None, int] | None:
        """The one that names the most images. Row numbers and classes may pass for IDs, so a heading counts too."""
        cells = {
            (delimiter, column): [_cell(row, column) for row in rows]
            for delimiter, rows in heads.items()
            for column in range(max(map(len, rows), default=0))
        }
        hits = {choice: [cell for cell in column if cell and self._finds(cell)] for choice, column in cells.items()}
        if any(found and d not in (None, " ") and len(heads[d][-1]) > 1 for (d, _), found in hits.items()):
            hits = {choice: found for choice, found in hits.items() if choice[0] not in (None, " ")}
        if not (most := max(len(set(found)) for found in hits.values())):
            return None

        def merit(choice: tuple[str | None, int]) -> tuple[int, ...]:
            found = hits[choice]
            above = cells[choice][: cells[choice].index(found[0])]
            usual = any(heading(cell) in _PATHS for cell in above)
            if not self._wanted.masks:
                return len(found), usual
            masks = any(map(says_mask, above[-1:])), sum(map(says_mask, found))
            keyed = max((_says_key(cell, self._wanted.group) for cell in above), default=0)
            return not masks[0], keyed, not found[0].isdigit(), masks[1] < len(found), len(set(found)), usual

        best, *others = sorted((c for c, found in hits.items() if 2 * len(set(found)) >= most), key=merit, reverse=True)
        for other in others:
            if (
                other[0] == best[0]
                and merit(other) == merit(best)
                and hits[best][0].isdigit()
                and cells[best][0] != hits[best][0]
                and hits[other] != hits[best]
            ):
                raise InputError(
                    f"columns {best[1] + 1} and {other[1] + 1} of {self.file} could both be the images' numbers; head "
                    "the right one 'image'"
                )
        return best

    def _other_columns(self, rows: list[list[str]], labels: bool) -> None:
        names = [_cell(row, self._image) for row in rows]
        first = next(n for n, cell in enumerate(names) if self._is_image(cell))
        # Titles and notes have one cell. A header has one for each column, and rows below it may name no image.
        wide = [n for n in range(first) if sum(map(bool, rows[n])) > 1 or any(rows[n][1:])]
        known = [n for n in wide if _label_columns(rows[n]) or _KEY_WORDS & set(words(names[n]))]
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
        self._split, self._parts = self._split_column(header, {column: set(values(column)) for column in others})
        spelt = [heading(cell) for cell in header]
        self._group = spelt.index(name) if (name := heading(self._wanted.group or "")) and name in spelt else None
        free = [c for c in others if c not in (*files, self._split, self._group)]
        offered = ["" if c in (self._image, *files) else cell for c, cell in enumerate(header)]
        self._label = label_column(offered, self._wanted.label, self.file)
        if self._label is None and len(free) == 1 and (labels or not header):
            self._label = free[0]
        self.unused = [_cell(header, c) or f"column {c + 1}" for c in free] if self._label is None else []
        """The columns that might hold labels, if none was recognised."""
        used = {"images": self._image, "labels": self._label, "parts": self._split}
        chosen = [f"'{_cell(header, c) or c + 1}' for the {use}" for use, c in used.items() if c is not None]
        self.columns = f"Its columns are taken as: {', '.join(chosen)}." if others[1:] else None
        """Where there was a choice."""

    def _split_column(self, header: list[str], values: dict[int, set[str]]) -> tuple[int | None, dict[str, str]]:
        """By its heading or by its values, with the parts that those stand for where they only say yes or no."""
        for column, cells in values.items():
            title, said = heading(_cell(header, column)), [split_of(cell) for cell in cells]
            by_values = all(found and not found[1] for found in said) and len(set(said)) > 1
            if (title in _SPLITS and any(said)) or (by_values and title != heading(self._wanted.label or "label")):
                return column, {}
            if (flag := title.startswith("is_") and split_of(title)) and set(map(str.lower, cells)) <= _TRUE | _FALSE:
                other = "test" if flag[0] == Role.TRAIN else "train"
                return column, dict.fromkeys(_TRUE, flag[0].name) | dict.fromkeys(_FALSE, other)
            if title in ("split", "partition") and len(cells) > 1:
                self.notices.append(
                    f"The column '{header[column]}' of {self.file} is not used: write train, val or test in it."
                )
        return None, {}

    def _is_image(self, cell: str) -> bool:
        return cell.lower().endswith(IMAGE_SUFFIXES) or bool(cell and self._finds(cell))

    def _check_quotes(self, row: list[str], is_entry: bool) -> None:
        """A cell may have several lines, but not one that is another image's row."""
        for column, cell in enumerate(row):
            if "\n" not in cell or self._json or (column == self._image and self._finds(cell)):
                continue
            first, *later = (line.split(self._delimiter) for line in cell.split("\n"))
            lines = [[""] * column + first, *(line for line in later if line[1:])]
            swallows = any(self._is_image(_cell(line, self._image).strip(' "')) for line in lines)
            if (is_entry and column in (self._image, self._label)) or (swallows and self._wanted.strict):
                named = _cell(row, self._image).partition("\n")[0] or first[0]
                raise csv.Error(f"a quote is not closed in the row of '{named}' (line {self._line})")

    def rows(self) -> Iterator[Row]:
        try:
            for number, row in enumerate(self._cells(self._delimiter)):
                self._check_quotes(row, number >= self._start)
                if number < self._start:
                    continue
                cells = (_cell(row, column) for column in (self._label, self._split, self._group, self._mask))
                label, split, group, mask = (None if cell in _MISSING else cell for cell in cells)
                split = split and self._parts.get(split.lower(), split)
                yield Row(_cell(row, self._image), label and _one_spelling(label), split, group, mask)
        except csv.Error as error:
            raise InputError(f"cannot read {self.file} as a table: {error}") from None
