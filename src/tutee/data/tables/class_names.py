"""Reading a file that gives numbered classes their names, such as classes.txt or label_map.json."""

import csv
import itertools
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.tables.cells import TABLE_SUFFIXES, Cells, Row, read_cells
from tutee.data.words import words
from tutee.system.errors import InputError

_FILE_WORDS = {"classes", "names", "classnames", "signnames", "map", "mapping", "labelmap", "categories", "legend"}
_CLASS_WORDS = {"class", "classid", "label", "category"}
_SAMPLE_ROWS = 50


class ClassNames(NamedTuple):
    """The content of one such file."""

    file: str
    names: list[str]
    numbers: list[str] | None
    """The number of each name, without leading zeros. It is None if the file only lists names, one on a line."""

    def names_for(self, classes: Collection[str]) -> dict[str, str] | None:
        """Return the name of each of these numbered classes, or None unless the file surely names them all."""
        number_of = {label: _without_leading_zeros(label) for label in classes}
        needed = set(number_of.values())
        numbers = self.numbers
        if numbers is None:
            numbers = self._line_numbers(needed)

        name_of = dict(zip(numbers, self.names, strict=False))
        if not needed or not needed <= name_of.keys():
            return None
        return {label: name_of[number] for label, number in number_of.items()}

    def _line_numbers(self, classes: Collection[str]) -> list[str]:
        """Number the lines from 0 or from 1. Only a class at one end tells which, so without one there are none."""
        counts_from_zero = "0" in classes
        counts_from_one = str(len(self.names)) in classes
        if counts_from_zero == counts_from_one:
            return []
        first = 0 if counts_from_zero else 1
        return [str(first + line) for line in range(len(self.names))]


def _without_leading_zeros(label: str) -> str:
    return str(int(label)) if label.isdecimal() else label


def is_named_like_class_names(file: str) -> bool:
    """Return whether a file's own name suggests that it holds the names of classes."""
    stem, suffix = os.path.splitext(os.path.basename(file))
    return suffix.lower() in TABLE_SUFFIXES and not _FILE_WORDS.isdisjoint(words(stem))


def _has_two_columns(rows: Sequence[Row]) -> bool:
    """Return whether the rows have two columns. Further ones are allowed if the second is headed as names."""
    if len(rows) < 2 or any(len(row) < 2 for row in rows):
        return False
    return len(rows[0]) == 2 or "name" in words(rows[0][1])


def _pair_one_to_one(numbers: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether these are distinct numbers and distinct names, none of which is a number or an image."""
    if not all(map(str.isdecimal, numbers)):
        return False
    if any(name.isdecimal() or name.lower().endswith(IMAGE_SUFFIXES) for name in names):
        return False
    return len(set(numbers)) == len(set(names)) == len(numbers)


def _from_two_columns(file: str, rows: Sequence[Row]) -> ClassNames | None:
    if not _has_two_columns(rows):
        return None
    number_column = 0 if rows[-1][0].isdecimal() else 1
    name_column = 1 - number_column

    is_declared = is_named_like_class_names(file)
    first = rows[0]
    if not first[number_column].isdecimal():
        rows = rows[1:]
        headed_as_classes = not _CLASS_WORDS.isdisjoint(words(first[number_column]))
        is_declared |= headed_as_classes and "name" in words(first[name_column])

    numbers = [row[number_column] for row in rows]
    names = [row[name_column] for row in rows]
    if not (is_declared and _pair_one_to_one(numbers, names)):
        return None
    return ClassNames(file, names, list(map(_without_leading_zeros, numbers)))


def _is_plain_name(line: Row) -> bool:
    return len(line) == 1 and not line[0][0].isdecimal() and not any(mark in line[0] for mark in ",;\t.")


def _from_lines(file: str, cells: Cells) -> ClassNames | None:
    if not is_named_like_class_names(file):
        return None
    lines = list(cells.rows(None))
    if len(lines) < 2 or not all(map(_is_plain_name, lines)):
        return None
    names = [line[0] for line in lines]
    if len(set(names)) < len(names):
        return None
    return ClassNames(file, names, None)


def read_class_names(file: str) -> ClassNames | None:
    """Return the class names in a file, or None if it is any other table.

    The file's name or its headings must say what it is, because a column of numbers may as well mean images.
    """
    try:
        cells = read_cells(file)
        for delimiter in filter(None, cells.delimiters):
            rows = cells.rows(delimiter)
            sample = list(itertools.islice(rows, _SAMPLE_ROWS))
            if _from_two_columns(file, sample):
                return _from_two_columns(file, [*sample, *rows])
        return _from_lines(file, cells)
    except (InputError, csv.Error):
        return None
