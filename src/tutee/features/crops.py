"""The images that an extractor reads, and the table of features that it makes of them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.preprocess import Crops, Preprocessing, read_crops
from tutee.data.sources.source import Source
from tutee.system.errors import InputError
from tutee.system.terminal import Advance

_KEPT_BYTES = 256 * 2**20


class CropSet:
    """Some images of a source, as batches of preprocessed crops. With `keep`, a small set is decoded only once."""

    def __init__(
        self, source: Source, numbers: np.ndarray, preprocessing: Preprocessing, workers: int = 0, keep: bool = False
    ) -> None:
        self.source = source
        self.numbers = numbers
        self.preprocessing = preprocessing
        self.workers = workers
        self.keep = keep
        self.unreadable: dict[str, str] = {}
        """Why each image that has been skipped so far could not be read, by its path."""
        self._kept: list[Crops] | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Crops]:
        if self._kept is not None:
            yield from self._kept
            return
        kept = []
        for crops in read_crops(self.source, self.numbers, self.preprocessing, self.workers):
            self.unreadable.update(crops.unreadable)
            if not len(crops.numbers):
                continue
            if self.keep and crops.pixels[0].nbytes * len(self) <= _KEPT_BYTES:
                # The copy is outside the workers' shared memory, which is scarce.
                kept.append(crops._replace(pixels=crops.pixels.clone()))
            yield crops
        if kept:
            self._kept = kept

    def share(self, part: int, parts: int) -> "CropSet":
        """Return every `parts`-th image, starting with number `part`."""
        if parts == 1:
            return self
        return CropSet(self.source, self.numbers[part::parts], self.preprocessing, self.workers, self.keep)

    def seen_as(self, preprocessing: Preprocessing) -> "CropSet":
        """Return the same images under this preprocessing. Unreadable ones are still listed here."""
        if preprocessing == self.preprocessing:
            return self
        other = CropSet(self.source, self.numbers, preprocessing, self.workers)
        other.unreadable = self.unreadable
        return other


def none_readable(source: Source, unreadable: dict[str, str]) -> InputError:
    """Return the error for images of which not one could be read."""
    path, reason = next(iter(unreadable.items()))
    return InputError(f"no image of {source.location} can be used; {path}: {reason}")


class FeatureTable(NamedTuple):
    """One feature vector for each readable image."""

    numbers: np.ndarray
    """The images' numbers in their source."""
    values: Tensor
    """(images, width), on the CPU."""

    @classmethod
    def gather(cls, batches: Iterable["FeatureTable"], at_most: int, advance: Advance | None = None) -> "FeatureTable":
        """Join batches in place, since concatenating them would need the memory twice."""
        numbers = np.empty(at_most, np.int64)
        values = torch.empty(0)
        done = 0
        for batch in batches:
            if not done:
                values = batch.values.new_empty(at_most, batch.values.shape[1])
            rows = slice(done, done + len(batch.numbers))
            numbers[rows] = batch.numbers
            values[rows] = batch.values
            done = rows.stop
            if advance:
                advance(len(batch.numbers))
        return cls(numbers[:done], values[:done])
