"""Finding the image that a table's cell means: by its path, by its name, or by an ID, so that 7 finds 007.bmp."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import numbers_of, prefer
from tutee.data.tables.table import Table
from tutee.data.videos.names import file_of, frame_named
from tutee.data.words import SPLIT_WORDS, Role, parse_split, stem, words
from tutee.system.errors import InputError, some

_NUMBER = re.compile(r"0*(\d+)(\.0+)?")
_ENDS_IN_NUMBER = re.compile(r"\D*0*(\d+)")
_LABEL_STUDIO_UPLOAD = re.compile(r"(?:.*/upload/(?:\d+/)?)?(?P<prefix>[0-9a-f]{8}-)(?P<name>[^/]+)")
_MAX_DIGITS = 17

# How a cell's last part agrees with a file's name, from the loosest to the most exact.
_BY_NUMBER = 0
_BY_STEM = 1
_BY_NAME = 2


def _caseless(text: str) -> str:
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", text).casefold()


def _caseless_path(path: str) -> tuple[str, ...]:
    return tuple(_caseless(path).split(os.sep))


def _as_uploaded(name: str) -> str:
    """Return what Label Studio makes of a file's name."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _spellings(cell: str) -> Iterator[str]:
    """Yield the cell as it is, and then without what a web address or an annotation tool adds to a path."""
    yield cell
    # Label Studio gives a local file in the query. Any other query is no part of the path.
    path = unquote(cell.partition("?d=")[2] or cell.partition("?")[0])
    if path != cell:
        yield path
    upload = _LABEL_STUDIO_UPLOAD.fullmatch(path)
    if upload:
        yield upload["prefix"] + upload["name"]
        yield upload["name"]


class _Match(NamedTuple):
    """The images that fit a cell best."""

    numbers: list[int]
    folders: int
    """How many of the cell's innermost folders agree with theirs."""
    exactness: int
    in_other_folder: bool = False
    """Whether the cell has a folder, and it is not theirs."""

    @property
    def quality(self) -> tuple[int, int]:
        return self.folders, self.exactness


class Matches(NamedTuple):
    """Rows of a table, each with an image that it means, or with -1."""

    rows: np.ndarray
    numbers: np.ndarray


class Matcher:
    """Looks up the chosen `images` of a catalogue, each cell in constant time."""

    def __init__(self, catalogue: Catalogue, images: np.ndarray) -> None:
        self.catalogue = catalogue
        self._folders = list(map(_caseless_path, catalogue.absolute_folders()))
        self._folder_names = {_caseless(name) for files in catalogue.file_sets for name in files.folder}
        self._folder_names |= {_caseless(os.path.basename(root.source.location)) for root in catalogue.roots}
        self._by_folder: dict[tuple[object, ...], dict[str, list[int]]] = {}

        self._videos = catalogue.column("video").codes
        self._frames: defaultdict[int, list[int]] = defaultdict(list)

        by_name: defaultdict[str, list[int]] = defaultdict(list)
        by_stem: defaultdict[str, list[int]] = defaultdict(list)
        for number in numbers_of(images):
            file = _caseless(catalogue.file_name(number))
            by_name[file].append(number)
            by_stem[stem(file)].append(number)
            if frame := frame_named(file):
                frames = self._frames[int(self._videos[number])]
                frames.append(number)
                if len(frames) == 1:  # The first frame stands for its video.
                    by_name[frame.video].append(number)
                    by_stem[stem(frame.video)].append(number)
        self._index = {
            _BY_NAME: by_name,
            _BY_STEM: by_stem | _by_uploaded_stem(by_stem),
            _BY_NUMBER: _by_number(by_stem),
        }

    def names_image(self, cell: str) -> bool:
        """Return whether a cell fits any image."""
        return self._find(cell) is not None

    def match_rows(self, cells: Sequence[str], table: str, splits: Sequence[str | None] | None = None) -> np.ndarray:
        """Return the image that each cell of a table means, or -1. A cell that fits several images is refused.

        `splits` gives the part of each row, if the table states it. An image goes only to the rows that fit it best.
        """
        self._refuse_off_by_one(cells, table)
        matches = {row: match for row, match in enumerate(map(self._find, cells)) if match}
        parts_share_names = any(map(self._spans_parts, matches.values()))
        # If the table's folders are the data's, a row of another folder means an image that is missing.
        if any(match.folders for match in matches.values()):
            matches = {row: match for row, match in matches.items() if not match.in_other_folder}

        found = [-1] * len(cells)
        best: dict[int, tuple[int, int]] = {}
        for row, match in matches.items():
            number = match.numbers[0]
            # Where the parts have the same names, even a single fit may be the namesake in another part.
            if len(match.numbers) > 1 or parts_share_names:
                number = self._choose(match.numbers, cells[row], table, splits[row] if splits else None)
            found[row] = number
            best[number] = max(match.quality, best.get(number, match.quality))

        for row, match in matches.items():
            if match.quality < best[found[row]]:
                found[row] = -1
        return np.array(found, np.int64)

    def with_all_frames(self, table: Table, numbers: np.ndarray) -> Matches:
        """Repeat each row that names a whole video for all of its frames. `numbers` comes from `match_rows`."""
        if not self._frames:
            return Matches(np.arange(len(numbers)), numbers)
        images = []
        for cell, number in zip(table.images, numbers.tolist(), strict=True):
            names_video = number >= 0 and not frame_named(cell) and int(self._videos[number]) in self._frames
            if names_video:
                table.check_holds_for_whole_videos()
            images.append(self._frames[int(self._videos[number])] if names_video else [number])
        return Matches(np.repeat(np.arange(len(images)), list(map(len, images))), np.concatenate(images))

    def _find(self, cell: str) -> _Match | None:
        for spelling in _spellings(cell):
            path = [name for name in re.split(r"[/\\]", _caseless(spelling)) if name not in ("", ".", "..")]
            *folders, file = path or [""]
            match = self._find_file(file, folders)
            if match:
                return match
        return None

    def _find_file(self, file: str, folders: Sequence[str]) -> _Match | None:
        match = self._look_up(_BY_NAME, file, folders) or self._look_up(_BY_STEM, stem(file), folders)
        if match:
            return match
        number = _NUMBER.fullmatch(stem(file))
        if number:
            return self._look_up(_BY_NUMBER, number[1], folders)
        return None

    def _look_up(self, exactness: int, name: str, folders: Sequence[str]) -> _Match | None:
        """Find the images of a name, and narrow them down by the cell's folders from the innermost outwards."""
        numbers = self._index[exactness].get(name)
        if not numbers:
            return None
        key: tuple[object, ...] = (exactness, name)
        for depth, folder in enumerate(reversed(folders)):
            inside = self._grouped_by_folder(key, numbers, depth).get(folder)
            if not inside:
                # A folder that the data could have points to another image. Any other is from another machine.
                if folder in self._folder_names or parse_split(folder):
                    return None
                return _Match(numbers, depth, exactness, in_other_folder=depth == 0)
            numbers = inside
            key = (*key, folder)
        return _Match(numbers, len(folders), exactness)

    def _grouped_by_folder(self, key: tuple[object, ...], numbers: Sequence[int], depth: int) -> dict[str, list[int]]:
        """Group images by their folder at a depth from the end. It is cached, since many videos' frames share names."""
        if key in self._by_folder:
            return self._by_folder[key]
        groups: defaultdict[str, list[int]] = defaultdict(list)
        for number in numbers:
            folders = self._folders_of(number)
            if depth < len(folders):
                groups[folders[-1 - depth]].append(number)
        if len(numbers) > 1:
            self._by_folder[key] = groups
        return groups

    def _folders_of(self, number: int) -> tuple[str, ...]:
        return self._folders[self.catalogue.file_set_of[number]]

    def _part_of(self, number: int) -> int:
        """Return an image's part. A reader asks before the parts are settled, and then its folders' names tell."""
        role = int(self.catalogue.roles[number])
        if role != Role.TRAIN:
            return role
        for name in self.catalogue.file_set(number).folder:
            split = parse_split(name)
            if split:
                return split.role
        return role

    def _spans_parts(self, match: _Match) -> bool:
        return len(match.numbers) > 1 and self._part_of(match.numbers[0]) != self._part_of(match.numbers[-1])

    def _in_part(self, numbers: list[int], name: str) -> list[int]:
        """Keep the images of the part that a name mentions, or else those on that part's side of the split."""
        roles = [SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS]
        if not roles:
            return numbers
        is_training = roles[0] <= Role.UNLABELLED
        on_its_side = [number for number in numbers if (self._part_of(number) <= Role.UNLABELLED) == is_training]
        return prefer(on_its_side, lambda number: self._part_of(number) == roles[0])

    def _choose(self, numbers: list[int], cell: str, table: str, split: str | None) -> int:
        """Choose among images by the cell's exact spelling, the table's own folder and the row's part; or return -1."""
        path = self.catalogue.source.path
        ending = "/" + cell.replace("\\", "/")
        table_folder = _caseless_path(os.path.dirname(os.path.abspath(table)))

        numbers = self.catalogue.prefer_included(numbers)
        numbers = prefer(numbers, lambda number: f"/{file_of(path(number))}".endswith(file_of(ending)))
        numbers = prefer(numbers, lambda number: self._folders_of(number)[: len(table_folder)] == table_folder)
        numbers = self._in_part(numbers, split or os.path.basename(table))
        if len(numbers) > 1:
            raise InputError(
                f"'{cell}' in {table} fits several images ({some(map(path, numbers), 2)}); "
                "give paths in that column, or leave the others out with --exclude"
            )
        return numbers[0] if numbers else -1

    def _refuse_off_by_one(self, cells: Sequence[str], table: str) -> None:
        """Refuse rows that count from 0 for files that count from 1, or the reverse. Nearly all would fit, wrongly."""
        if not all(cell.isdecimal() and len(cell) <= _MAX_DIGITS for cell in cells):
            return
        rows = set(map(int, cells))
        if len(rows) <= 2:
            return
        files = {int(name) for name in self._index[_BY_NUMBER] if len(name) <= _MAX_DIGITS}
        if any({number + shift for number in rows} == files for shift in (-1, 1)):
            raise InputError(
                f"{table} numbers its rows from {min(rows)} to {max(rows)}, and the images go from {min(files)} to "
                f"{max(files)}; write the images' own numbers or names in that column"
            )


def _by_uploaded_stem(by_stem: dict[str, list[int]]) -> dict[str, list[int]]:
    """Index the images under the stems that Label Studio would give them, unless another file really has that stem."""
    index: defaultdict[str, list[int]] = defaultdict(list)
    for name, numbers in by_stem.items():
        uploaded = _as_uploaded(name)
        if uploaded not in by_stem:
            index[uploaded] += numbers
    return index


def _by_number(by_stem: dict[str, list[int]]) -> dict[str, list[int]]:
    """Index the images by their numbers. img_7 answers to 7 only if no file is named by a bare number."""
    pattern = _NUMBER if any(map(_NUMBER.fullmatch, by_stem)) else _ENDS_IN_NUMBER
    index: defaultdict[str, list[int]] = defaultdict(list)
    for name, numbers in by_stem.items():
        match = pattern.fullmatch(name)
        if match:
            index[match[1]] += numbers
    return index
