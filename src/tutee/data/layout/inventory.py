"""Every image that a command names, in one numbering, with what each has been taken for so far."""

import itertools
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tutee.data.sources.derived import Joined, Subset
from tutee.data.sources.index import Column, Numbers
from tutee.data.sources.source import Source
from tutee.data.words import Role
from tutee.errors import some


class Root(NamedTuple):
    """One path or Dataset that the user named, as training images, held-out images or masks."""

    source: Source
    role: Role
    listed: bool
    """Whether the user chose its images one by one, so that the names of their folders say nothing."""


@dataclass
class Batch:
    """The files of one folder that have one extension. Most rules look at these, as there are few of them."""

    root: int
    folder: tuple[str, ...]
    suffix: str
    count: int
    classes: list[str | None]
    """`folder`, with None for each name that is known not to be a class."""


class Finding(NamedTuple):
    """What a rule found, for the user."""

    rule: str
    sentence: str


class Inventory:
    """The rules change `roles`, `columns` and `masks`, and say why in `findings`."""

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
        self.roles = np.array([roots[batch.root].role for batch in self.batches], np.int8)[self.batch_of]
        self.columns = self.source.index.columns
        self.masks: Numbers | None = None
        """The number of each image's mask, or -1."""
        self.labelled_by_table = np.broadcast_to(False, len(self.roles))
        """Whether a table has given the labels of each image's part."""
        self.unscored = np.broadcast_to(False, len(self.roles))
        """Whether each image is in a held-out part other than the one that is scored."""
        self.findings: list[Finding] = []
        self.passed_over: Counter[str] = Counter(self.source.passed_over)

    def say(self, rule: str, sentence: str) -> None:
        self.findings.append(Finding(rule, sentence))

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

    @property
    def pictures(self) -> np.ndarray:
        return self.roles < np.int8(Role.MASK)

    @property
    def training(self) -> np.ndarray:
        return self.roles <= np.int8(Role.UNLABELLED)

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

    def column(self, name: str) -> Column:
        return self.source.index.column(name)

    def take(self, images: np.ndarray) -> Subset:
        """These images, named from the deepest folder that holds them all, so that the data may be moved."""
        batches = self.batches_of(images)
        roots = list(dict.fromkeys(batch.root for batch in batches))
        several = len(roots) > 1
        shared = [] if several or self.roots[roots[0]].listed else shared_start(batch.folder for batch in batches)
        skip = 0 if several else len(self.source.index.prefixes[roots[0]]) + sum(len(name) + 1 for name in shared)
        part = Subset(self.source, np.arange(len(images), dtype=np.int32)[images], skip)
        part.location = some((self.place(root, shared) for root in roots), 1)
        part.masks = None if self.masks is None else self.masks[images]
        return part


def shared_start(folders: Iterable[Sequence[str]]) -> list[str]:
    """The outer folders that all of these lie in."""
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
    return [names[0] for names in levels]
