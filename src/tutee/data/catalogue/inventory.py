"""Every image file that a command names, in one numbering."""

import itertools
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tutee.data.sources.derived import Joined
from tutee.data.sources.source import Source
from tutee.data.words import Role


class Root(NamedTuple):
    """One path or Dataset that the user named, as training images, held-out images or masks."""

    source: Source
    role: Role
    listed: bool
    """Whether the user chose its images one by one, so that the names of their folders say nothing."""


@dataclass
class Batch:
    """The files of one folder that have one extension. Most readers look at these, as there are few of them."""

    root: int
    folder: tuple[str, ...]
    suffix: str
    count: int
    classes: list[str | None]
    """`folder`, with None for each name that is known not to be a class."""


class Inventory:
    """The files as they lie, before any is taken for anything."""

    def __init__(self, roots: Sequence[Root]) -> None:
        self.roots, self.source = roots, Joined([root.source for root in roots])
        self.batches: list[Batch] = []
        of_image = array("i")
        for place, root in enumerate(roots):
            known: dict[tuple[str, str], int] = {}
            for name in root.source.index.names():
                cut = name.rfind("/") + 1
                key = name[:cut], name[dot:] if (dot := name.rfind(".")) > cut and name[dot + 1 : dot + 2] > "9" else ""
                if key not in known:
                    known[key], folder = len(self.batches), tuple(filter(None, key[0].split("/")))
                    self.batches.append(Batch(place, folder, key[1].lower(), 0, list(folder)))
                of_image.append(number := known[key])
                self.batches[number].count += 1
        self.batch_of = np.frombuffer(of_image, np.int32)

    def __len__(self) -> int:
        return len(self.batch_of)

    def within(self, chosen: Callable[[Batch], object]) -> np.ndarray:
        """For each image, whether its batch is one of those chosen."""
        return np.array([bool(chosen(batch)) for batch in self.batches], bool)[self.batch_of]

    def batches_of(self, images: np.ndarray) -> list[Batch]:
        """Those that have one of these images."""
        present = np.zeros(len(self.batches), bool)
        present[self.batch_of[images]] = True
        return [self.batches[number] for number in np.flatnonzero(present)]

    def ending_in(self, suffix: str) -> np.ndarray:
        return self.within(lambda batch: batch.suffix == suffix)

    def named_as(self, role: Role) -> np.ndarray:
        return self.within(lambda batch: self.roots[batch.root].role == role)

    def batch(self, number: int) -> Batch:
        return self.batches[self.batch_of[number]]

    def name(self, number: int) -> str:
        """From the image's root."""
        source, number = self.source.origin(number)
        return source.index.name(number)

    def file(self, number: int) -> str:
        return self.name(number).rpartition("/")[2]

    def place(self, root: int, folder: Iterable[str]) -> str:
        """A folder as the user would type it."""
        return os.path.join(self.roots[root].source.location, *folder)

    def unlisted(self) -> np.ndarray:
        return self.within(lambda batch: not self.roots[batch.root].listed)

    def marked(self, numbers: Iterable[int]) -> np.ndarray:
        """For each file, whether it is one of these."""
        found = np.zeros(len(self), bool)
        found[np.fromiter(numbers, np.intp)] = True
        return found


def shared_start(folders: Iterable[Sequence[str]]) -> list[str]:
    """The outer folders that all of these lie in."""
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
    return [names[0] for names in levels]
