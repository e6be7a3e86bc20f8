"""Finding the image that a table's cell means: by path, by name, or by an ID, so that 7 finds 007.bmp."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.words import SPLITS, Role, split_of, stem, words
from tutee.system.errors import InputError, some

_NUMBER = re.compile(r"0*(\d+)(\.0+)?")
_LAST_NUMBER = re.compile(r"\D*0*(\d+)")
_UPLOADED = re.compile(r"(?:.*/upload/(?:\d+/)?)?([0-9a-f]{8}-)([^/]+)")
_BY_NAME, _BY_STEM, _BY_NUMBER = 2, 1, 0


def _plain(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def _as_uploaded(name: str) -> str:
    """Label Studio keeps only these characters of a file's name."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _spellings(cell: str) -> Iterator[str]:
    """The cell as it is, and then without what an annotation tool or a web address adds."""
    yield cell
    path = unquote(cell.partition("?d=")[2] or cell.partition("?")[0])
    if path != cell:
        yield path
    if uploaded := _UPLOADED.fullmatch(path):
        yield uploaded[1] + uploaded[2]
        yield uploaded[2]


class Match(NamedTuple):
    """The images that fit a cell best."""

    numbers: Sequence[int]
    folders: int = 0
    """How many of the cell's last folders agree."""
    by: int = _BY_NUMBER
    strange: bool = False
    """Whether the cell's own folder is not the image's."""

    @property
    def fit(self) -> tuple[int, int]:
        return self.folders, self.by


class Matcher:
    """Looks up the `images` of a catalogue, each cell in constant time."""

    def __init__(self, catalogue: Catalogue, images: np.ndarray) -> None:
        self.catalogue = catalogue
        places = [os.path.abspath(catalogue.place(batch.root, batch.folder)) for batch in catalogue.batches]
        self._folders = [tuple(_plain(place).split(os.sep)) for place in places]
        self._known = {_plain(name) for batch in catalogue.batches for name in batch.folder}
        self._known |= {_plain(os.path.basename(root.source.location)) for root in catalogue.roots}
        self._index: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        self._parts_share_names = False
        """Then a name that only another part has is no match either."""
        self._by_folder: dict[tuple[object, ...], dict[str, list[int]]] = {}
        stems: defaultdict[str, list[int]] = defaultdict(list)
        for number in np.flatnonzero(images).tolist():
            file = _plain(catalogue.file(number))
            self._index[_BY_NAME, file].append(number)
            stems[stem(file)].append(number)
        self._index |= {(_BY_STEM, name): numbers for name, numbers in stems.items()}
        for name, numbers in stems.items():
            if (uploaded := _as_uploaded(name)) not in stems:
                self._index[_BY_STEM, uploaded] += numbers
        # "img_7" answers to 7 only if no file is named by a bare number.
        pattern = _NUMBER if any(map(_NUMBER.fullmatch, stems)) else _LAST_NUMBER
        for name, numbers in stems.items():
            if match := pattern.fullmatch(name):
                self._index[_BY_NUMBER, match[1]] += numbers

    def _in_folder(self, key: tuple[object, ...], numbers: Sequence[int], depth: int, folder: str) -> Sequence[int]:
        """Those that have this folder at that depth from their end. Frames of many videos share their names."""
        by_folder = self._by_folder.get(key)
        if by_folder is None:
            by_folder = defaultdict(list)
            for number in numbers:
                own = self._folders[self.catalogue.batch_of[number]]
                by_folder[own[-1 - depth] if depth < len(own) else ""].append(number)
            if len(numbers) > 1:
                self._by_folder[key] = by_folder
        return by_folder.get(folder, ())

    def _along(self, by: int, name: str, folders: Sequence[str]) -> Match:
        numbers: Sequence[int] = self._index.get((by, name), ())
        key: tuple[object, ...] = (by, name)
        for depth, folder in enumerate(reversed(folders) if numbers else ()):
            if not (inner := self._in_folder(key, numbers, depth, folder)):
                elsewhere = folder in self._known or split_of(folder)
                return Match(()) if elsewhere else Match(numbers, depth, by, strange=not depth)
            numbers, key = inner, (*key, folder)
        return Match(numbers, len(folders), by)

    def find(self, cell: str) -> Match:
        for spelling in _spellings(cell):
            parts = [part for part in re.split(r"[/\\]", _plain(spelling)) if part not in ("", ".", "..")]
            *folders, file = parts or [""]
            keys = [(_BY_NAME, file), (_BY_STEM, stem(file))]
            if number := _NUMBER.fullmatch(stem(file)):
                keys.append((_BY_NUMBER, number[1]))
            for by, name in keys:
                if (found := self._along(by, name, folders)).numbers:
                    return found
        return Match(())

    def finds(self, cell: str) -> bool:
        return bool(self.find(cell).numbers)

    def _part(self, number: int) -> int:
        """A reader asks before the parts are settled, and then the folders' names tell."""
        role, folders = int(self.catalogue.roles[number]), self.catalogue.batch(number).folder
        return role or next((said[0] for name in folders if (said := split_of(name))), role)

    def _settle(self, numbers: Sequence[int], cell: str, table: str, split: str | None) -> int:
        """Among several files, by the spelling, the table's own folder, and the part that is spoken of."""
        if len(numbers) == 1 and not self._parts_share_names:
            return numbers[0]
        catalogue = self.catalogue
        spelt = cell.replace("\\", "/")
        own = tuple(_plain(os.path.dirname(os.path.abspath(table))).split(os.sep))
        numbers = [n for n in numbers if not catalogue.excluded[n]] or numbers[:1]
        numbers = [n for n in numbers if f"/{catalogue.source.path(n)}".endswith(f"/{spelt}")] or numbers
        numbers = [n for n in numbers if self._folders[catalogue.batch_of[n]][: len(own)] == own] or numbers
        if said := [SPLITS[word] for word in words(split or os.path.basename(table)) if word in SPLITS]:
            trains = said[0] <= Role.UNLABELLED
            on_its_side = [n for n in numbers if (self._part(n) <= Role.UNLABELLED) == trains]
            numbers = [n for n in numbers if self._part(n) == said[0]] or on_its_side
        if len(numbers) > 1:
            raise InputError(
                f"'{cell}' in {table} fits several images ({some(map(catalogue.source.path, numbers), 2)}); "
                "give paths in that column, or leave the others out with --exclude"
            )
        return numbers[0] if numbers else -1

    def _check_counting(self, cells: Sequence[str], table: str) -> None:
        """Rows that count from 0 nearly all fit files that count from 1, each the wrong one."""
        if not all(cell.isdecimal() and len(cell) < 18 for cell in cells):
            return
        rows = set(map(int, cells))
        files = {int(name) for by, name in self._index if by == _BY_NUMBER and len(name) < 18}
        if len(rows) > 2 and any({number + step for number in rows} == files for step in (-1, 1)):
            raise InputError(
                f"{table} numbers its rows from {min(rows)} to {max(rows)}, and the images go from {min(files)} to "
                f"{max(files)}; write the images' own numbers or names in that column"
            )

    def rows(self, cells: Sequence[str], table: str, splits: Sequence[str | None] | None = None) -> np.ndarray:
        """The image of each row, or -1. An image goes to the rows that fit it best."""
        self._check_counting(cells, table)
        matches = list(map(self.find, cells))
        by_folders = any(match.folders for match in matches)
        repeated = (match.numbers for match in matches if len(match.numbers) > 1)
        self._parts_share_names = any(self._part(own[0]) != self._part(own[-1]) for own in repeated)
        found, best = np.full(len(cells), -1), dict[int, tuple[int, int]]()
        for row, (cell, match) in enumerate(zip(cells, matches, strict=True)):
            if match.numbers and not (match.strange and by_folders):
                number = found[row] = self._settle(match.numbers, cell, table, splits[row] if splits else None)
                best[number] = max(match.fit, best.get(number, match.fit))
        outdone = [number >= 0 and match.fit < best[number] for number, match in zip(found, matches, strict=True)]
        found[np.array(outdone, bool)] = -1
        return found
