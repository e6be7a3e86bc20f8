"""Sources made of other sources: several as one, some of one, and large images as tiles."""

import functools
import itertools
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tutee.config.limits import USUAL, Limits
from tutee.data.images.decode import decode
from tutee.data.images.formats import HEAD, sniff
from tutee.data.images.picture import Picture, Reduction
from tutee.data.images.tiff import declared_nodata
from tutee.data.sources.index import Chain, Listed, Numbers, Part
from tutee.data.sources.memory import as_tiff
from tutee.data.sources.source import MaskSource, Source
from tutee.system.errors import InputError, UnreadableImage
from tutee.system.files import cache_file, is_sealed, store_sealed

_MOST_TILES = 50_000_000


class _View(Source):
    """A source whose images are those of others."""

    def origin(self, number: int) -> tuple[Source, int]:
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
    """Several sources, one after another. Their names begin with `prefixes`, or with the sources' own."""

    index: Chain

    def __init__(self, parts: Sequence[Source], prefixes: Sequence[str] = (), location: str | None = None) -> None:
        prefixes = prefixes or [os.path.basename(os.path.abspath(part.location)) + "/" for part in parts]
        location = location or parts[0].location + (f" and {len(parts) - 1} more" if parts[1:] else "")
        super().__init__(location, Chain([part.index for part in parts], prefixes))
        self.parts = parts
        self.is_remote = any(part.is_remote for part in parts)
        self.reads_blocks = any(part.reads_blocks for part in parts)
        self.notices = [notice for part in parts for notice in part.notices]
        self.passed_over = sum((part.passed_over for part in parts), Counter())
        self.documents = [document for part in parts for document in part.documents]
        self.own_outputs = [folder for part in parts for folder in part.own_outputs]

    def origin(self, number: int) -> tuple[Source, int]:
        part, number = self.index.find(number)
        return self.parts[part], number

    def has_mask(self) -> np.ndarray:
        return np.concatenate([part.has_mask() for part in self.parts])

    def shard_starts(self) -> np.ndarray:
        return np.concatenate(
            [start + part.shard_starts() for start, part in zip(self.index.starts, self.parts, strict=False)]
        )


class Subset(_View):
    """Some of another source's images, less the first `skip` characters of their names."""

    def __init__(self, whole: Source, numbers: Sequence[int] | Numbers, skip: int = 0) -> None:
        self.whole, self.numbers = whole, np.asarray(numbers, np.int32)
        super().__init__(whole.location, Part(whole.index, self.numbers, skip))
        self.is_remote, self.reads_blocks = whole.is_remote, whole.reads_blocks

    def origin(self, number: int) -> tuple[Source, int]:
        return self.whole, int(self.numbers[number])

    def has_mask(self) -> np.ndarray:
        return self.whole.has_mask()[self.numbers]

    def shard_starts(self) -> np.ndarray:
        shards = np.searchsorted(self.whole.shard_starts(), self.numbers, "right")
        return np.flatnonzero(np.diff(shards, prepend=-1))


def _corners(side: int, tile: int) -> list[int]:
    """The last tile overlaps its neighbour rather than leave a strip out."""
    return sorted({min(start, max(side - tile, 0)) for start in range(0, side, tile)})


class Tiled(Source):
    """Each image is decoded once into the cache, from where a tile is read without the rest of it."""

    def __init__(
        self, whole: Source, tile: tuple[int, int], limits: Limits, channels: int | None, bands: Sequence[int] | None
    ) -> None:
        self.whole, self.tile = whole, tile
        self._decoded: list[str | UnreadableImage] = []
        self._nodata: dict[int, float | None] = {}
        self._places = array("q")  # Image, top and left of each tile.
        entries: list[tuple[str, int]] = []
        for image in range(len(whole)):
            height, width, pixel_bytes = self._decode(image, limits, channels if channels in (2, 4) else None, bands)
            tops, lefts = _corners(height, tile[0]), _corners(width, tile[1])
            if len(entries) + len(tops) * len(lefts) > _MOST_TILES:
                raise InputError(f"data.tile cuts these images into over {_MOST_TILES:,} tiles; give a larger size")
            for top, left in itertools.product(tops, lefts):
                self._places.extend((image, top, left))
                entries.append((f"{whole.index.name(image)}#{top},{left}", tile[0] * tile[1] * pixel_bytes))
        super().__init__(whole.location, Listed(entries))
        self.index.columns = {name: column.take(self.images) for name, column in whole.index.columns.items()}
        self.notices = whole.notices

    def _decode(self, image: int, limits: Limits, channels: int | None, bands: Sequence[int] | None) -> tuple[int, ...]:
        try:
            content = self.whole.read_content(image, limits)
            file = cache_file(f"tiles-3/{'bands' if bands else channels or 'shown'}", content, ".npy")
            if not is_sealed(file):
                store_sealed(file, functools.partial(np.save, arr=decode(content, limits).samples(channels, bands)))
            if sniff(content[:HEAD]) == "TIFF":
                self._nodata[image] = declared_nodata(content)
        except UnreadableImage as error:
            self._decoded.append(error)
            return 1, 1, 0
        except OSError as error:
            raise InputError(
                f"cannot write tiles to the cache ({error}); set TUTEE_CACHE to a folder with room"
            ) from None
        self._decoded.append(str(file))
        pixels = np.load(file, mmap_mode="r")
        return pixels.shape[0], pixels.shape[1], pixels[0, 0].nbytes

    @property
    def images(self) -> Numbers:
        """The number of each tile's image."""
        return np.frombuffer(self._places, np.int64)[::3]

    def groups(self) -> np.ndarray:
        return self.whole.groups()[self.images]

    def twinned(self) -> np.ndarray:
        return self.whole.twinned()[self.images]

    def mask(self, number: int) -> MaskSource | None:
        return self.whole.mask(self._places[3 * number])

    def region(self, number: int) -> tuple[slice, slice]:
        top, left = self._places[3 * number + 1 : 3 * number + 3]
        return slice(top, top + self.tile[0]), slice(left, left + self.tile[1])

    def path(self, number: int) -> str:
        image, top, left = self._places[3 * number : 3 * number + 3]
        return self.whole.path(image) + (f"#{top},{left}" if isinstance(self._decoded[image], str) else "")

    def read(self, number: int, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
        image, top, left = self._places[3 * number : 3 * number + 3]
        if isinstance(file := self._decoded[image], UnreadableImage):
            raise UnreadableImage(str(file))
        pixels = np.array(np.load(file, mmap_mode="r")[top : top + self.tile[0], left : left + self.tile[1]])
        return Picture.of(pixels, nodata=self._nodata.get(image))

    def content(self, number: int, limits: Limits) -> bytes:
        return as_tiff(self.read(number).pixels)
