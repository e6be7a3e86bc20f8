"""Finding the image that a table's cell means: by path, by name, or by an ID, so that 7 finds 007.bmp."""

import functools
import os
import re
import unicodedata
from collections import defaultdict

import numpy as np

from tutee.data.layout.inventory import Inventory
from tutee.data.words import SPLITS, Role, split_of, stem, words
from tutee.errors import InputError, some

_NUMBER = re.compile(r"0*(\d+)(\.0+)?")
_LAST_NUMBER = re.compile(r"\D*0*(\d+)")


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


class Matcher:
    """Looks up the `images` of an inventory."""

    def __init__(self, inventory: Inventory, images: np.ndarray) -> None:
        self.inventory = inventory
        self._folders = [
            tuple(_plain(os.path.abspath(inventory.place(batch.root, batch.folder))).split(os.sep))
            for batch in inventory.batches
        ]
        self._known = {
            _plain(name)
            for batch in inventory.batches
            for name in (os.path.basename(inventory.place(batch.root, ())), *batch.folder)
        }
        self._by_stem: defaultdict[str, list[int]] = defaultdict(list)
        self._by_number: defaultdict[str, list[int]] = defaultdict(list)
        self._by_folder: dict[str, dict[str, list[int]]] = {}
        for number in np.flatnonzero(images).tolist():
            self._by_stem[_plain(stem(inventory.file(number)))].append(number)
        for pattern in (_NUMBER, _LAST_NUMBER):  # "img_7" answers to 7 only if no file is named by a bare number.
            for name, numbers in self._by_stem.items():
                if match := pattern.fullmatch(name):
                    self._by_number[match[1]] += numbers
            if self._by_number:
                break

    def _named(self, file: str, folder: str | None) -> list[int]:
        name = stem(file)
        if not (numbers := self._by_stem.get(name)):
            return self._by_number.get(match[1], []) if (match := _NUMBER.fullmatch(name)) else []
        if folder and len(numbers) > 8:  # Frames of many videos share their names.
            if name not in self._by_folder:
                self._by_folder[name] = defaultdict(list)
                for number in numbers:
                    self._by_folder[name][self._folders[self.inventory.batch_of[number]][-1]].append(number)
            return self._by_folder[name].get(folder, numbers)
        return numbers

    def _agreement(self, folders: tuple[str, ...], batch: int) -> int:
        """How many of the last folders agree; -1 if the cell names another folder of the data."""
        for count, (ours, theirs) in enumerate(zip(reversed(folders), reversed(self._folders[batch]), strict=False)):
            if ours != theirs:
                return -1 if ours in self._known or split_of(ours) else count
        return len(folders)

    def find(self, cell: str) -> tuple[list[int], int]:
        """The images that fit a cell best, and how well."""
        *folders, file = [part for part in re.split(r"[/\\]", _plain(cell)) if part not in ("", ".", "..")] or [""]
        agreement = functools.cache(functools.partial(self._agreement, tuple(folders)))
        fits = {
            number: 2 * agreement(int(self.inventory.batch_of[number])) + (_plain(self.inventory.file(number)) == file)
            for number in self._named(file, folders[-1] if folders else None)
        }
        best = max(fits.values(), default=-1)
        return [number for number, fit in fits.items() if fit == best >= 0], best

    def settle(self, numbers: list[int], cell: str, table: str, split: str | None) -> list[int]:
        """Among files of one name in several folders, by the part that the row or the table speaks of."""
        inventory = self.inventory

        def folders(numbers: list[int]) -> set[tuple[str, ...]]:
            return {self._folders[inventory.batch_of[number]] for number in numbers}

        if len(folders(numbers)) == 1:
            return numbers
        own = tuple(_plain(os.path.dirname(os.path.abspath(table))).split(os.sep))
        numbers = [n for n in numbers if self._folders[inventory.batch_of[n]][: len(own)] == own] or numbers
        if said := [SPLITS[word] for word in words(split or os.path.basename(table)) if word in SPLITS]:
            trains = said[0] <= Role.UNLABELLED
            numbers = [n for n in numbers if inventory.roles[n] == said[0]] or [
                n for n in numbers if (inventory.roles[n] <= Role.UNLABELLED) == trains
            ]
        if len(folders(numbers)) > 1:
            raise InputError(
                f"'{cell}' in {table} fits several images ({some(map(inventory.source.path, numbers), 2)}); "
                "give paths in that column, or leave the others out with --exclude"
            )
        return numbers
