"""Large images as tiles, which `data.tile` asks for."""

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tutee.config.limits import USUAL, Limits
from tutee.data.images.decode import decode
from tutee.data.images.formats import HEAD, sniff
from tutee.data.images.picture import Picture, Reduction
from tutee.data.images.tiff import declared_nodata
from tutee.data.sources.index import Listed, Numbers
from tutee.data.sources.memory import as_tiff
from tutee.data.sources.source import MaskSource, Source
from tutee.system.cache import Entry
from tutee.system.errors import InputError, UnreadableImage

_MOST_TILES = 50_000_000


class _Decoded(NamedTuple):
    """An image whose pixels are in the cache."""

    entry: Entry
    nodata: float | None


class Tiled(Source):
    """The tiles of another source's images, each of the size `tile`.

    Each image is decoded once into the cache, from where a tile is read without the rest of it. This is the one use
    of the cache that refuses to go on without it, since every tile would then decode its whole image. An unreadable
    image counts as one unreadable tile.
    """

    def __init__(
        self, whole: Source, tile: tuple[int, int], limits: Limits, channels: int | None, bands: Sequence[int] | None
    ) -> None:
        self.whole = whole
        self.tile = tile
        self._decoded: dict[int, _Decoded] = {}
        self._unreadable: dict[int, str] = {}
        self._places = array("q")
        """The image, the top and the left of each tile, one after another."""
        entries: list[tuple[str, int]] = []
        for image in range(len(whole)):
            try:
                self._decoded[image] = _decode_into_cache(whole, image, limits, channels, bands)
            except UnreadableImage as error:
                self._unreadable[image] = str(error)
            entries += self._cut(image)
        super().__init__(whole.location, Listed(entries))
        self.index.columns = {name: column.take(self.images) for name, column in whole.index.columns.items()}

    def _cut(self, image: int) -> list[tuple[str, int]]:
        """Add the places of an image's tiles, and return their names and their sizes in bytes."""
        tops = [0]
        lefts = [0]
        tile_bytes = 0
        if image in self._decoded:
            pixels = self._decoded[image].entry.mapped_array()
            tops = _starts(pixels.shape[0], self.tile[0])
            lefts = _starts(pixels.shape[1], self.tile[1])
            tile_bytes = self.tile[0] * self.tile[1] * pixels[0, 0].nbytes
        if len(self._places) // 3 + len(tops) * len(lefts) > _MOST_TILES:
            raise InputError(f"data.tile cuts these images into over {_MOST_TILES:,} tiles; give a larger size")
        name = self.whole.index.name(image)
        entries = []
        for top, left in itertools.product(tops, lefts):
            self._places.extend((image, top, left))
            entries.append((f"{name}#{top},{left}", tile_bytes))
        return entries

    def _place(self, number: int) -> Sequence[int]:
        return self._places[3 * number : 3 * number + 3]

    @property
    def images(self) -> Numbers:
        """The number of each tile's image."""
        return np.frombuffer(self._places, np.int64)[::3]

    def groups(self) -> np.ndarray:
        return self.whole.groups()[self.images]

    def twinned(self) -> np.ndarray:
        return self.whole.twinned()[self.images]

    def mask(self, number: int) -> MaskSource | None:
        image, _, _ = self._place(number)
        return self.whole.mask(image)

    def region(self, number: int) -> tuple[slice, slice]:
        _, top, left = self._place(number)
        return slice(top, top + self.tile[0]), slice(left, left + self.tile[1])

    def path(self, number: int) -> str:
        image, top, left = self._place(number)
        if image in self._unreadable:
            return self.whole.path(image)
        return f"{self.whole.path(image)}#{top},{left}"

    def read(self, number: int, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
        image, _, _ = self._place(number)
        if image in self._unreadable:
            raise UnreadableImage(self._unreadable[image])
        decoded = self._decoded[image]
        pixels = np.array(decoded.entry.mapped_array()[self.region(number)])
        return Picture.of(pixels, nodata=decoded.nodata)

    def content(self, number: int, limits: Limits) -> bytes:
        return as_tiff(self.read(number).pixels)


def _starts(side: int, tile: int) -> list[int]:
    """Return where the tiles start along a side. The last overlaps its neighbour rather than leave a strip out."""
    last = max(side - tile, 0)
    return sorted({min(start, last) for start in range(0, side, tile)})


def _decode_into_cache(
    source: Source, number: int, limits: Limits, channels: int | None, bands: Sequence[int] | None
) -> _Decoded:
    content = source.read_content(number, limits)
    # A file with alpha gives other samples to those who ask for bands, or for its two or four channels.
    if bands:
        samples = "bands"
    elif channels in (2, 4):
        samples = str(channels)
    else:
        samples = "shown"
    entry = Entry(f"tiles-4/{samples}", content, ".npy")
    if not entry.is_intact():
        pixels = decode(content, limits).samples(channels, bands)
        try:
            entry.write(lambda file: np.save(file, pixels))
        except OSError as error:
            raise InputError(
                f"cannot write tiles to the cache ({error}); set TUTEE_CACHE to a folder with room"
            ) from None
    is_tiff = sniff(content[:HEAD]) == "TIFF"
    return _Decoded(entry, declared_nodata(content) if is_tiff else None)
