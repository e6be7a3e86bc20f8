"""Sources made of other sources: several as one, and large images as tiles."""

import bisect
import functools
import itertools
import os
from array import array
from collections.abc import Sequence

import numpy as np

from tutee.data.images.decode import MAX_PIXELS, Picture, Reduction, decode
from tutee.data.sources.memory import as_tiff
from tutee.data.sources.source import Index, Source
from tutee.errors import InputError, UnreadableImage
from tutee.files import cache_file, store


class Joined(Source):
    """Several sources, one after another."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        index = Index()
        for part in parts:
            prefix = os.path.basename(os.path.abspath(part.location))
            for number in range(len(part)):
                index.add(f"{prefix}/{part.index.name(number)}", part.index.sizes[number], part.index.label(number))
        super().__init__(parts[0].location + (f" and {len(parts) - 1} more"), index)
        self.notices = [notice for part in parts for notice in part.notices]

    def _find(self, number: int) -> tuple[Source, int]:
        part = bisect.bisect_right(self._starts, number) - 1
        return self.parts[part], number - self._starts[part]

    def path(self, number: int) -> str:
        part, number = self._find(number)
        return part.path(number)

    def stamp(self, number: int) -> str | None:
        part, number = self._find(number)
        return part.stamp(number)

    def content(self, number: int) -> bytes:
        part, number = self._find(number)
        return part.content(number)


class Subset(Source):
    """Some of another source's images."""

    def __init__(self, whole: Source, numbers: Sequence[int]) -> None:
        self.whole, self.numbers, index = whole, array("q", numbers), Index()
        for number in self.numbers:
            index.add(whole.index.name(number), whole.index.sizes[number], whole.index.label(number))
        super().__init__(whole.location, index)

    def path(self, number: int) -> str:
        return self.whole.path(self.numbers[number])

    def stamp(self, number: int) -> str | None:
        return self.whole.stamp(self.numbers[number])

    def content(self, number: int) -> bytes:
        return self.whole.content(self.numbers[number])

    def read(self, number: int, limit: int = MAX_PIXELS, reduction: Reduction | None = None) -> Picture:
        return self.whole.read(self.numbers[number], limit, reduction)


def _corners(side: int, tile: int) -> list[int]:
    """The last tile overlaps its neighbour rather than leave a strip out."""
    return sorted({min(start, max(side - tile, 0)) for start in range(0, side, tile)})


class Tiled(Source):
    """Each image is decoded once into the cache, from where a tile is read without the rest of it."""

    def __init__(self, whole: Source, tile: tuple[int, int], limit: int) -> None:
        self.whole, self.tile = whole, tile
        self._decoded: list[str | UnreadableImage] = []
        self._places = array("q")  # Image, top and left of each tile.
        index = Index()
        for image in range(len(whole)):
            height, width, pixel_bytes = self._decode(image, limit)
            for top, left in itertools.product(_corners(height, tile[0]), _corners(width, tile[1])):
                self._places.extend((image, top, left))
                index.add(
                    f"{whole.index.name(image)}#{top},{left}", tile[0] * tile[1] * pixel_bytes, whole.index.label(image)
                )
        super().__init__(whole.location, index)
        self.notices = whole.notices

    def _decode(self, image: int, limit: int) -> tuple[int, int, int]:
        try:
            content = self.whole.read_content(image)
            file = cache_file("tiles", content, ".npy")
            if not file.is_file():
                store(file, functools.partial(np.save, arr=decode(content, limit).pixels))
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

    def groups(self) -> np.ndarray:
        return np.frombuffer(self._places, np.int64)[::3].copy()

    def path(self, number: int) -> str:
        image, top, left = self._places[3 * number : 3 * number + 3]
        return self.whole.path(image) + (f"#{top},{left}" if isinstance(self._decoded[image], str) else "")

    def read(self, number: int, limit: int = MAX_PIXELS, reduction: Reduction | None = None) -> Picture:
        image, top, left = self._places[3 * number : 3 * number + 3]
        if isinstance(file := self._decoded[image], UnreadableImage):
            raise UnreadableImage(str(file))
        pixels = np.array(np.load(file, mmap_mode="r")[top : top + self.tile[0], left : left + self.tile[1]])
        return Picture(pixels, (pixels.shape[0], pixels.shape[1]))

    def content(self, number: int) -> bytes:
        return as_tiff(self.read(number).pixels)
