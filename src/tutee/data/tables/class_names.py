"""A table that gives numbered classes their names."""

import contextlib
import csv
import itertools
import os
from collections.abc import Collection
from typing import NamedTuple

from tutee.data.images.formats import IMAGE_SUFFIXES
from tutee.data.tables.cells import TABLE_SUFFIXES, cells_of
from tutee.data.words import words
from tutee.system.errors import InputError

_FILE_WORDS = {"classes", "names", "classnames", "signnames", "map", "mapping", "labelmap", "categories", "legend"}
_KEY_WORDS = {"class", "classid", "label", "category"}
_LOOK_AT = 50


class ClassNames(NamedTuple):
    """The content of one such file."""

    file: str
    names: list[str]
    keys: list[str] | None
    """None where a name's line is its number."""

    def of(self, classes: Collection[str]) -> dict[str, str] | None:
        """The name of each of these classes; None unless the file surely names them all."""
        numbers = {name: str(int(name)) if name.isdecimal() else name for name in classes}
        keys = self.keys
        if keys is None:  # Lines may count from 0 or from 1, and only a class at one end tells which.
            starts = [start for start, end in ((0, 0), (1, len(self.names))) if str(end) in numbers.values()]
            keys = [str(starts[0] + line) for line in range(len(self.names))] if len(starts) == 1 else []
        named = dict(zip(keys, self.names, strict=False))
        if not (classes and named.keys() >= set(numbers.values())):
            return None
        return {name: named[number] for name, number in numbers.items()}


def is_named_like_one(file: str) -> bool:
    stem, suffix = os.path.splitext(os.path.basename(file))
    return suffix.lower() in TABLE_SUFFIXES and not _FILE_WORDS.isdisjoint(words(stem))


def _in_two_columns(file: str, rows: list[list[str]]) -> ClassNames | None:
    if len(rows) < 2 or any(len(row) < 2 for row in rows) or (rows[0][2:] and "name" not in words(rows[0][1])):
        return None
    key = 0 if rows[-1][0].isdecimal() else 1
    headed = not rows[0][key].isdecimal()
    keys, names = ([row[column] for row in rows[headed:]] for column in (key, 1 - key))
    says_so = is_named_like_one(file) or (headed and "name" in words(rows[0][1 - key]) and _says_class(rows[0][key]))
    distinct = len(set(keys)) == len(set(names)) == len(keys)
    are_names = not any(name.isdecimal() or name.lower().endswith(IMAGE_SUFFIXES) for name in names)
    if says_so and distinct and are_names and all(map(str.isdecimal, keys)):
        return ClassNames(file, names, [str(int(number)) for number in keys])
    return None


def _says_class(title: str) -> bool:
    return not _KEY_WORDS.isdisjoint(words(title))


def read_class_names(file: str) -> ClassNames | None:
    """None for any other table. Its file's name or its headings must say what it is, as numbers may be images too."""
    with contextlib.suppress(InputError, csv.Error):
        cells = cells_of(file)
        for delimiter in filter(None, cells.delimiters):
            rows = cells.rows(delimiter)
            head = list(itertools.islice(rows, _LOOK_AT))
            if _in_two_columns(file, head):
                return _in_two_columns(file, [*head, *rows])
        lines = list(cells.rows(None)) if is_named_like_one(file) else []
        names = [line[0] for line in lines if len(line) == 1 and not any(mark in line[0] for mark in ",;\t")]
        plain = not any(name[0].isdecimal() or "." in name for name in names)
        if plain and len(set(names)) == len(lines) > 1:
            return ClassNames(file, names, None)
    return None
