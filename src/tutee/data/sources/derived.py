"""Sources made of other sources: several as one, and some of one."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tutee.config.limits import USUAL, Limits
from tutee.data.images.picture import Picture, Reduction
from tutee.data.sources.index import Chain, Numbers, Part
from tutee.data.sources.source import MaskSource, Source
from tutee.system.errors import some


class _View(Source):
    """A source whose images are those of others."""

    def origin(self, number: int) -> tuple[Source, int]:
        """Return the source that holds an image, and the image's number there."""
        raise NotImplementedError

    def path(self, number: int) -> str:
        source, number = self.origin(number)
        return source.path(number)

    def stamp(self, number: int) -> str | None:
        source, number = self.origin(number)
        return source.stamp(number)

    def content(self, number: int, limits: Limits) -> bytes:
        source, number = self.origin(number)
        return source.content(number, limits)

    def read(self, number: int, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
        source, number = self.origin(number)
        return source.read(number, limits, reduction)

    def mask(self, number: int) -> MaskSource | None:
        source, number = self.origin(number)
        return source.mask(number)

    def region(self, number: int) -> tuple[slice, slice]:
        source, number = self.origin(number)
        return source.region(number)

    def prefetch(self, numbers: Iterable[int]) -> None:
        for source, number in map(self.origin, numbers):
            source.prefetch([number])


class Joined(_View):
    """Several sources, one after another. Their names begin with `prefixes`, or with the sources' own names."""

    index: Chain

    def __init__(self, parts: Sequence[Source], prefixes: Sequence[str] = (), location: str | None = None) -> None:
        if not prefixes:
            prefixes = [os.path.basename(os.path.abspath(part.location)) + "/" for part in parts]
        if not location:
            location = some((part.location for part in parts), 1)
        super().__init__(location, Chain([part.index for part in parts], prefixes))
        self.parts = parts
        self.is_remote = any(part.is_remote for part in parts)
        self.reads_blocks = any(part.reads_blocks for part in parts)
        self.passed_over = sum((part.passed_over for part in parts), Counter())
        self.documents = [document for part in parts for document in part.documents]
        self.own_outputs = [folder for part in parts for folder in part.own_outputs]

    def origin(self, number: int) -> tuple[Source, int]:
        part, number = self.index.find(number)
        return self.parts[part], number

    def has_mask(self) -> np.ndarray:
        return np.concatenate([part.has_mask() for part in self.parts])

    def shard_starts(self) -> np.ndarray:
        offsets = self.index.starts[:-1]
        return np.concatenate([offset + part.shard_starts() for offset, part in zip(offsets, self.parts, strict=True)])


class Subset(_View):
    """Some of another source's images, without the first `skip` characters of their names."""

    def __init__(self, whole: Source, numbers: Sequence[int] | Numbers, skip: int = 0) -> None:
        self.whole = whole
        self.numbers = np.asarray(numbers, np.int32)
        super().__init__(whole.location, Part(whole.index, self.numbers, skip))
        self.is_remote = whole.is_remote
        self.reads_blocks = whole.reads_blocks

    def origin(self, number: int) -> tuple[Source, int]:
        return self.whole, int(self.numbers[number])

    def has_mask(self) -> np.ndarray:
        return self.whole.has_mask()[self.numbers]

    def groups(self) -> np.ndarray:
        return self.whole.groups()[self.numbers]

    def shard_starts(self) -> np.ndarray:
        shards = np.searchsorted(self.whole.shard_starts(), self.numbers, "right")
        return np.flatnonzero(np.diff(shards, prepend=-1))
