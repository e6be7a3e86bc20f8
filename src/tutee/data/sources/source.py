"""A numbered collection of images, wherever they are kept."""

import logging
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
        """As the catalogue's table writes it."""

    def content(self) -> bytes:
        """Bytes that change when the mask does."""

    def read(self, limits: Limits) -> Mask: ...


class Source(ABC):
    """Images in a fixed order, with optional labels."""

    is_remote = False
    reads_blocks = False
    """Whether an image is had by way of a larger block in the cache."""

    def __init__(self, location: str, index: Index) -> None:
        self.location = location
        self.index = index
        self.notices: list[str] = []  # BRIDGE
        self.passed_over: Counter[str] = Counter()
        """The files that are not images, by extension."""
        self.documents: list[str] = []
        """The paths of those that may say something of the images: tables, annotations and descriptions."""
        self.own_outputs: list[str] = []
        """The folders within it that tutee wrote, which are not data."""

    def notify(self, text: str) -> None:  # BRIDGE: becomes logger.info.
        logging.getLogger(__name__).info(text)
        self.notices.append(text)

    def __len__(self) -> int:
        return len(self.index)

    @abstractmethod
    def content(self, number: int, limits: Limits) -> bytes:
        """The encoded image."""

    def path(self, number: int) -> str:
        """The name that a user finds the image by."""
        return os.path.join(self.location, self.index.name(number))

    def stamp(self, number: int) -> str | None:
        """Text that changes when the image does, found without reading it. None where there is no such thing."""
        return None

    def prefetch(self, numbers: Iterable[int]) -> None:  # noqa: B027
        """Start to fetch the blocks that hold these images, if they are remote."""

    def shard_starts(self) -> NDArray[np.int64]:
        """The first image of each stretch that is stored in sequence."""
        return np.zeros(1, np.int64)

    def read_content(self, number: int, limits: Limits = USUAL) -> bytes:
        try:
            return self.content(number, limits)
        except OSError as error:
            raise UnreadableImage(error.strerror or str(error)) from None

    def read(self, number: int, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
        return decode(self.read_content(number, limits), limits, reduction)

    @property
    def classes(self) -> list[str]:
        return sorted(self.index.column("label").names)

    def labels(self, classes: Sequence[str]) -> NDArray[np.int64]:
        """Each image's place in `classes`, matched by name; -1 without a label or with another one."""
        return self.index.column("label").places(classes).astype(np.int64, copy=False)

    def mask(self, number: int) -> MaskSource | None:
        return None

    def region(self, number: int) -> tuple[slice, slice]:
        """The part of that mask which belongs to the image."""
        return slice(None), slice(None)

    def has_mask(self) -> NDArray[np.bool_]:
        if type(self).mask is Source.mask:
            return np.zeros(len(self), bool)
        return np.array([self.mask(number) is not None for number in range(len(self))], bool)

    def masked(self) -> NDArray[np.intp]:
        """The images that have a mask."""
        return np.flatnonzero(self.has_mask())

    def read_mask(self, number: int, limits: Limits = USUAL) -> Mask:
        if (found := self.mask(number)) is None:
            raise UnreadableImage("it has no mask")
        try:
            mask = found.read(limits)
        except UnreadableImage as error:
            raise UnreadableImage(f"its mask {found.cell}: {error}") from None
        return mask._replace(values=mask.values[self.region(number)])

    def groups(self) -> NDArray[np.int64]:
        """For each image, a number that it shares with those that are not independent of it, as tiles of one are."""
        groups = self.index.column("group")
        return np.where(groups.codes >= 0, groups.codes, len(groups.names) + np.arange(len(self)))

    def twinned(self) -> NDArray[np.bool_]:
        """For each held-out image, whether its group has a training image. Those are left out of every headline."""
        return np.zeros(len(self), bool)

    def images_within(self, size: int) -> int:
        """Return how many images of the average size make up `size` bytes."""
        return len(self) * size // max(int(self.index.sizes.sum()), 1)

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
    return not isinstance(data, str | os.PathLike | list | tuple | int | float) and data is not None
