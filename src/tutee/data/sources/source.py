"""A numbered collection of images, wherever they are kept."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tutee.config.limits import USUAL, Limits
from tutee.data.images.decode import decode
from tutee.data.images.masks import Mask
from tutee.data.images.picture import Picture, Reduction
from tutee.data.sources.index import Index
from tutee.system.errors import UnreadableImage


class MaskSource(Protocol):
    """Where one image's mask comes from."""

    @property
    def cell(self) -> str:
        """The text that stands for this mask in the catalogue's table."""

    def content(self) -> bytes:
        """Return bytes that change when the mask does."""

    def read(self, limits: Limits) -> Mask: ...


class Source(ABC):
    """Images in a fixed order, with optional labels."""

    is_remote = False
    reads_blocks = False
    """Whether reading one image brings a larger block of them into the cache."""

    def __init__(self, location: str, index: Index) -> None:
        self.location = location
        self.index = index
        self.passed_over: Counter[str] = Counter()
        """The number of files that are not images, by extension."""
        self.documents: list[str] = []
        """The paths of those that may say something of the images: tables, annotations and descriptions."""
        self.own_outputs: list[str] = []
        """The folders within it that tutee wrote, which are not data."""

    def __len__(self) -> int:
        return len(self.index)

    @abstractmethod
    def content(self, number: int, limits: Limits) -> bytes:
        """Return the bytes of an image's file. This may raise OSError, so callers use `read_content`."""

    def path(self, number: int) -> str:
        """Return the name that a user finds the image by."""
        return os.path.join(self.location, self.index.name(number))

    def stamp(self, number: int) -> str | None:
        """Return text that changes when the image does, without reading it. Return None if there is no such text."""
        return None

    def log_what_is_unread(self) -> None:  # noqa: B027
        """Say what a source that was handed over holds beside its images and labels. It was made before any command."""

    def prefetch(self, numbers: Iterable[int]) -> None:  # noqa: B027
        """Start to fetch the blocks that hold these images, if they are remote."""

    def shard_starts(self) -> NDArray[np.int64]:
        """Return the number of the first image of each shard. A source without shards counts as one."""
        return np.zeros(1, np.int64)

    def read_content(self, number: int, limits: Limits = USUAL) -> bytes:
        """Return the bytes of an image's file, or raise UnreadableImage."""
        try:
            return self.content(number, limits)
        except OSError as error:
            raise UnreadableImage(error.strerror or str(error)) from None

    def read(self, number: int, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
        """Decode an image, or raise UnreadableImage. `reduction` allows a JPEG to be decoded at a smaller size."""
        return decode(self.read_content(number, limits), limits, reduction)

    @property
    def classes(self) -> list[str]:
        """The distinct labels, sorted."""
        return sorted(self.index.column("label").names)

    def labels(self, classes: Sequence[str]) -> NDArray[np.int64]:
        """Return the place of each image's label in `classes`, or -1 if it has no label or another one."""
        return self.index.column("label").places(classes).astype(np.int64, copy=False)

    def mask(self, number: int) -> MaskSource | None:
        """Return where an image's mask comes from, or None if it has none."""
        return None

    def region(self, number: int) -> tuple[slice, slice]:
        """Return the rows and columns of that mask which belong to the image. Only a tile has less than all."""
        return slice(None), slice(None)

    def has_mask(self) -> NDArray[np.bool_]:
        """Return whether each image has a mask."""
        if type(self).mask is Source.mask:  # This kind of source never has one.
            return np.zeros(len(self), bool)
        return np.array([self.mask(number) is not None for number in range(len(self))], bool)

    def masked(self) -> NDArray[np.intp]:
        """Return the numbers of the images that have a mask."""
        return np.flatnonzero(self.has_mask())

    def read_mask(self, number: int, limits: Limits = USUAL) -> Mask:
        """Decode an image's mask, or raise UnreadableImage."""
        found = self.mask(number)
        if found is None:
            raise UnreadableImage("it has no mask")
        try:
            mask = found.read(limits)
        except UnreadableImage as error:
            raise UnreadableImage(f"its mask {found.cell}: {error}") from None
        return mask._replace(values=mask.values[self.region(number)])

    def groups(self) -> NDArray[np.int64]:
        """Return each image's group. Images that are not independent, such as the tiles of one, share a number."""
        groups = self.index.column("group").over(self.index.column("video"))
        return np.where(groups.codes >= 0, groups.codes, len(groups.names) + np.arange(len(self)))

    def twinned(self) -> NDArray[np.bool_]:
        """Return whether each held-out image's group has a training image. Headline scores leave those out."""
        return np.zeros(len(self), bool)

    def images_within(self, size: int) -> int:
        """Return how many images of the average size make up `size` bytes."""
        return len(self) * size // max(int(self.index.sizes.sum()), 1)

    def spread(self, most: int) -> Iterator[int]:
        """Return up to `most` image numbers, evenly spaced."""
        count = min(most, len(self))
        return (step * len(self) // count for step in range(count))


def file_stamp(file: str) -> str | None:
    """Return text that changes when the file does, or None if it cannot be found."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return f"{os.path.abspath(file)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_dataset(data: Any) -> bool:
    """Return whether `data` holds images itself, rather than naming where they are."""
    return not isinstance(data, str | os.PathLike | list | tuple | int | float) and data is not None
