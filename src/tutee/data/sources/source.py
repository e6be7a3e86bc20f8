"""A numbered collection of images, wherever they are kept."""

import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tutee.data.images.decode import MAX_PIXELS, Picture, Reduction, decode
from tutee.errors import UnreadableImage


class Index:
    """Names, sizes and labels in a few flat buffers.

    A list of a million strings would be copied page by page into every worker, as reading touches reference counts.
    """

    def __init__(self) -> None:
        self.text = bytearray()
        self.ends = array("q")
        self.sizes = array("q")
        self.labels = array("i")
        self.classes: dict[str, int] = {}
        self._names: list[str] = []

    def add(self, name: str, size: int, label: str | None) -> None:
        self.text += os.fsencode(name)
        self.ends.append(len(self.text))
        self.sizes.append(size)
        self.labels.append(-1 if label is None else self.classes.setdefault(label, len(self.classes)))

    def __len__(self) -> int:
        return len(self.ends)

    def label(self, number: int) -> str | None:
        if len(self._names) != len(self.classes):
            self._names = list(self.classes)
        return None if self.labels[number] < 0 else self._names[self.labels[number]]

    def name(self, number: int) -> str:
        return os.fsdecode(bytes(self.text[self.ends[number - 1] if number else 0 : self.ends[number]]))


class Source(ABC):
    """Images in a fixed order, with optional labels."""

    def __init__(self, location: str, index: Index) -> None:
        self.location = location
        self.index = index
        self.notices: list[str] = []
        """What the user should know about how the data was read."""

    def __len__(self) -> int:
        return len(self.index)

    @abstractmethod
    def content(self, number: int) -> bytes:
        """The encoded image."""

    def path(self, number: int) -> str:
        """The name that a user finds the image by."""
        return os.path.join(self.location, self.index.name(number))

    def stamp(self, number: int) -> str | None:
        """Text that changes when the image does, found without reading it. None where there is no such thing."""
        return None

    def read_content(self, number: int) -> bytes:
        try:
            return self.content(number)
        except OSError as error:
            raise UnreadableImage(error.strerror or str(error)) from None

    def read(self, number: int, limit: int = MAX_PIXELS, reduction: Reduction | None = None) -> Picture:
        return decode(self.read_content(number), limit, reduction)

    @property
    def classes(self) -> list[str]:
        return sorted(self.index.classes)

    def labels(self, classes: Sequence[str]) -> NDArray[np.int64]:
        """Each image's place in `classes`, matched by name; -1 without a label or with another one."""
        place = {name: number for number, name in enumerate(classes)}
        lookup = np.array([*(place.get(name, -1) for name in self.index.classes), -1], np.int64)
        return lookup[np.frombuffer(self.index.labels, np.int32)]

    def groups(self) -> NDArray[np.int64]:
        """For each image, a number that it shares with those that are not independent of it, as tiles of one are."""
        return np.arange(len(self))

    def spread(self, most: int) -> Iterator[int]:
        """Up to `most` image numbers, evenly spaced."""
        count = min(most, len(self))
        return (step * len(self) // count for step in range(count))


def file_stamp(file: str) -> str | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return f"{os.path.abspath(file)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_dataset(data: Any) -> bool:
    """Whether `data` holds images itself, rather than naming where they are."""
    return not isinstance(data, str | os.PathLike | list | tuple) and data is not None
