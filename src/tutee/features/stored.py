"""The pooled features of a whole source, kept in the cache by its files' stamps, so that no image is opened twice.

Images are stored in chunks. A chunk begins wherever a path's hash says so, and so a new file disturbs only its own.
"""

import hashlib
import itertools
import os
from collections.abc import Iterator

import numpy as np
import torch

from tutee.data.sources.source import Source
from tutee.features.cache import identity_of
from tutee.features.crops import CropSet, FeatureTable
from tutee.features.extractor import Extractor
from tutee.system import terminal
from tutee.system.cache import Entry

_USUAL_CHUNK = 512
_LARGEST_CHUNK = 8 * _USUAL_CHUNK
_NO_STAMP = 0


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=8).digest())


class StoredFeatures:
    """Gives the float32 features of every readable image, in batches and in no particular order."""

    def __init__(self, extractor: Extractor, images: Source) -> None:
        self._extractor = extractor
        self._images = images
        self._identity = identity_of(extractor.backbone, extractor.spec, extractor.placement.device)
        stamps = map(images.stamp, range(len(images)))
        self._stamps = np.fromiter((_hash(stamp) if stamp else _NO_STAMP for stamp in stamps), np.uint64, len(images))
        self._starts = np.array(list(self._chunk_starts()))
        self.unreadable: dict[str, str] = {}
        self.computed = 0
        """How many images the cache lacked."""

    def __iter__(self) -> Iterator[FeatureTable]:
        is_missing = np.ones(len(self._images), bool)
        for chunk in range(len(self._starts)):
            if stored := self._stored(chunk):
                is_missing[stored.numbers] = False
                yield stored
        if is_missing.any():
            yield from self._compute(np.flatnonzero(is_missing))

    def _chunk_starts(self) -> Iterator[int]:
        start = 0
        for number, name in enumerate(self._images.index.names()):
            if number == 0 or number - start == _LARGEST_CHUNK or _hash(name) % _USUAL_CHUNK == 0:
                start = number
                yield start

    def _entry(self, chunk: int) -> Entry:
        first = os.path.abspath(self._images.path(int(self._starts[chunk])))
        return Entry("stored-features-1", self._identity + os.fsencode(first))

    def _stored(self, chunk: int) -> FeatureTable | None:
        """Return the rows of a chunk whose files have not changed."""
        arrays = self._entry(chunk).get_arrays()
        if not arrays:
            return None
        stamps, values = arrays
        row_of = dict(zip(stamps.tolist(), itertools.count()))
        end = self._starts[chunk + 1] if chunk + 1 < len(self._starts) else len(self._images)
        numbers = np.arange(self._starts[chunk], end)
        rows = np.array([row_of.get(stamp, -1) for stamp in self._stamps[numbers].tolist()])
        if (rows < 0).all():
            return None
        return FeatureTable(numbers[rows >= 0], torch.from_numpy(values[rows[rows >= 0]]))

    def _compute(self, numbers: np.ndarray) -> Iterator[FeatureTable]:
        for chunk, pieces in itertools.groupby(self._pieces(numbers), key=self._chunk_of):
            new = list(pieces)
            self._store(chunk, [*filter(None, [self._stored(chunk)]), *new])
            yield from new

    def _chunk_of(self, piece: FeatureTable) -> int:
        return int(np.searchsorted(self._starts, piece.numbers[0], "right")) - 1

    def _pieces(self, numbers: np.ndarray) -> Iterator[FeatureTable]:
        """Yield the features of these images, cut where chunks begin."""
        extractor = self._extractor
        crops = CropSet(self._images, numbers, extractor.backbone.preprocessing, extractor.placement.workers)
        crops.unreadable = self.unreadable
        with terminal.counting("Embedding", len(numbers)) as advance:
            for batch, (pooled,) in extractor.stream(crops):
                chunks = np.searchsorted(self._starts, batch.numbers, "right")
                values = pooled.cpu()
                for chunk in np.unique(chunks):
                    yield FeatureTable(batch.numbers[chunks == chunk], values[chunks == chunk])
                self.computed += len(batch.numbers)
                advance(len(batch.numbers))

    def _store(self, chunk: int, pieces: list[FeatureTable]) -> None:
        stamps = self._stamps[np.concatenate([piece.numbers for piece in pieces])]
        values = torch.cat([piece.values for piece in pieces]).numpy()
        has_stamp = stamps != _NO_STAMP
        if has_stamp.any():
            self._entry(chunk).put_arrays(stamps[has_stamp], values[has_stamp])
