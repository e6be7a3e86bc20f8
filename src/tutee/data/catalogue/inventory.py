"""Every image file that a command names, in one numbering.

A choice of images is a boolean array with an entry for each file.
"""

import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tutee.data.sources.derived import Joined
from tutee.data.sources.source import Source
from tutee.data.videos.names import file_of
from tutee.data.words import Role


class Root(NamedTuple):
    """One path or Dataset that the user has named, as training images, held-out images or masks."""

    source: Source
    role: Role
    listed: bool
    """Whether the user chose its images one by one, so that the names of their folders say nothing."""


@dataclass(eq=False)
class FileSet:
    """The files of one folder that have one extension. Most rules look at these, as they are far fewer than files."""

    root: int
    """The place of their root among the inventory's."""
    folder: tuple[str, ...]
    """The folders from that root down to the files."""
    extension: str
    """In lower case, with its dot."""
    possible_classes: list[str | None]
    """`folder`, with None for each name that is known not to be a class."""

    @property
    def folder_name(self) -> str:
        """The innermost folder. It is empty for the files that lie in the root itself."""
        return self.folder[-1] if self.folder else ""


class Inventory:
    """The image files as they lie, before any of them is given a role."""

    def __init__(self, roots: Sequence[Root]) -> None:
        self.roots = roots
        self.source = Joined([root.source for root in roots])
        self.file_sets: list[FileSet] = []
        places = array("i")
        for root in range(len(roots)):
            places += self._add_file_sets(root)
        self.file_set_of = np.frombuffer(places, np.int32)
        """For each file, the place of its set in `file_sets`."""

    def _add_file_sets(self, root: int) -> "array[int]":
        """Add the file sets of one root, and return the place of each file's set."""
        places = array("i")
        place_of: dict[tuple[str, str], int] = {}
        for name in map(file_of, self.roots[root].source.index.names()):
            start = name.rfind("/") + 1
            dot = name.rfind(".")
            # A dot before a digit is part of the name, as in a DICOM identifier.
            has_extension = dot > start and name[dot + 1 : dot + 2] > "9"
            key = (name[:start], name[dot:] if has_extension else "")
            if key not in place_of:
                place_of[key] = len(self.file_sets)
                path, extension = key
                folder = tuple(filter(None, path.split("/")))
                self.file_sets.append(FileSet(root, folder, extension.lower(), list(folder)))
            places.append(place_of[key])
        return places

    def __len__(self) -> int:
        return len(self.file_set_of)

    def name(self, number: int) -> str:
        """Return a file's path from its root."""
        source, number = self.source.origin(number)
        return source.index.name(number)

    def file_name(self, number: int) -> str:
        """Return a file's name without its folders."""
        return self.name(number).rpartition("/")[2]

    def file_set(self, number: int) -> FileSet:
        """Return the set that a file belongs to."""
        return self.file_sets[self.file_set_of[number]]

    def file_sets_of(self, images: np.ndarray) -> list[FileSet]:
        """Return the sets that have at least one of these images."""
        is_present = np.zeros(len(self.file_sets), bool)
        is_present[self.file_set_of[images]] = True
        return [self.file_sets[place] for place in np.flatnonzero(is_present)]

    def is_listed(self, files: FileSet) -> bool:
        """Return whether the user chose these files one by one."""
        return self.roots[files.root].listed

    def unlisted_by_root(self, images: np.ndarray) -> dict[int, list[FileSet]]:
        """Return the sets of these images for each root whose folders mean something."""
        by_root: dict[int, list[FileSet]] = {}
        for files in self.file_sets_of(images):
            if not self.is_listed(files):
                by_root.setdefault(files.root, []).append(files)
        return by_root

    def folder_path(self, root: int, folder: Iterable[str]) -> str:
        """Return a folder within a root as the user would type it."""
        return os.path.join(self.roots[root].source.location, *folder)

    def absolute_folders(self) -> list[str]:
        """Return the absolute path of each file set's folder."""
        return [os.path.abspath(self.folder_path(files.root, files.folder)) for files in self.file_sets]

    def among(self, numbers: Iterable[int]) -> np.ndarray:
        """Choose the files with these numbers."""
        chosen = np.zeros(len(self), bool)
        chosen[np.fromiter(numbers, np.intp)] = True
        return chosen

    def where(self, condition: Callable[[FileSet], bool]) -> np.ndarray:
        """Choose the files whose set meets a condition."""
        return np.array([condition(files) for files in self.file_sets], bool)[self.file_set_of]

    def with_extension(self, extension: str) -> np.ndarray:
        """Choose the files that have this extension."""
        return self.where(lambda files: files.extension == extension)

    def named_as(self, role: Role) -> np.ndarray:
        """Choose the files of the roots that the user has named for this role."""
        return self.where(lambda files: self.roots[files.root].role == role)

    def unlisted(self) -> np.ndarray:
        """Choose the files that were found in folders or archives, and not chosen one by one."""
        return self.where(lambda files: not self.is_listed(files))


def numbers_of(images: np.ndarray) -> list[int]:
    """Return the numbers of the chosen images."""
    return np.flatnonzero(images).tolist()


def compact_numbers_of(images: np.ndarray) -> np.ndarray:
    """Return the numbers of the chosen images in four bytes each, for a choice that may have millions."""
    return np.arange(len(images), dtype=np.int32)[images]


def prefer(numbers: list[int], condition: Callable[[int], bool]) -> list[int]:
    """Return the images that meet a condition, or all of them if none does."""
    return list(filter(condition, numbers)) or numbers


def common_folders(paths: Iterable[Sequence[str]]) -> list[str]:
    """Return the outer folders that all of these paths lie in."""
    common = []
    for names in zip(*paths, strict=False):
        if len(set(names)) > 1:
            break
        common.append(names[0])
    return common
