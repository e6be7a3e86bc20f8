"""Masks that are image files: one for a picture, or one for each of its classes or objects."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tutee.config.limits import Limits
from tutee.data.images.masks import BACKGROUND, Mask, decode_mask, unpacked
from tutee.data.images.picture import Pixels
from tutee.data.sources.source import Source
from tutee.system.errors import UnreadableImage
from tutee.system.text import read_text
from tutee.system.urls import lasting_path

NAMES_FILE = "label_names.txt"
"""A file beside masks that names the class of each index, one on a line."""
LABELME_BACKGROUND = "_background_"
_NEARLY_BLACK = 32
_NEARLY_WHITE = 223


def read_names(file: str) -> tuple[str, ...]:
    """Return the class names in a `NAMES_FILE`."""
    names = [line.strip() for line in read_text(file).content.strip().splitlines()]
    return tuple(BACKGROUND if name == LABELME_BACKGROUND else name for name in names)


class MaskFile(NamedTuple):
    """A mask that is one image of a source."""

    source: Source
    number: int
    names: tuple[str, ...] = ()
    """The class of each index, if a `NAMES_FILE` lies beside it."""

    @property
    def cell(self) -> str:
        return lasting_path(self.source.path(self.number))

    def content(self) -> bytes:
        return self.source.read_content(self.number) + os.fsencode("\n".join(self.names))

    def read(self, limits: Limits) -> Mask:
        mask = decode_mask(self.source.read_content(self.number, limits), limits)
        if not self.names:
            return mask
        unnamed = mask.values[mask.values >= len(self.names)]
        if mask.values.min() < 0 or (unnamed != 255).any():  # 255 marks unlabelled pixels.
            raise UnreadableImage(f"it has values that the {len(self.names)} lines of {NAMES_FILE} do not name")
        return Mask(mask.values, names=self.names)


def as_binary(mask: Mask) -> Pixels | None:
    """Return a mask as 0 and the one value that it marks with, or None if it really has several values."""
    if np.count_nonzero(np.unique(mask.values)) <= 1:
        return mask.values

    shades = unpacked(mask.values).max(2)
    if not mask.lossy and shades.max() < _NEARLY_WHITE:
        return None
    # Compression and smoothing leave grey pixels only along the edges, where they differ from their neighbours.
    is_grey = (shades > _NEARLY_BLACK) & (shades < _NEARLY_WHITE)
    inner = shades[1:, 1:]
    is_flat = (inner == shades[:-1, 1:]) & (inner == shades[1:, :-1])
    if (is_grey[1:, 1:] & is_flat).sum() > 0.25 * is_grey.sum():
        return None
    return (shades > 127) * np.uint8(255)


class Region(NamedTuple):
    """The part of a picture that one class or object covers."""

    name: str
    pixels: Pixels
    """(H, W): not zero within the region."""


def largest_first(regions: Iterable[Region]) -> list[Region]:
    """Order regions for painting, so that the smaller lies on top, as a nucleus does on its cell."""
    return sorted(regions, key=lambda region: -np.count_nonzero(region.pixels))


def paint(regions: Iterable[Region], shape: tuple[int, ...]) -> Mask:
    """Return one mask with the class of each region. A later region covers an earlier one."""
    values = np.zeros(shape, np.uint16)
    index_of = {BACKGROUND: 0}
    for region in regions:
        values[region.pixels.astype(bool, copy=False)] = index_of.setdefault(region.name, len(index_of))
    return Mask(values, names=tuple(index_of))


class Layer(NamedTuple):
    """A file with a binary mask."""

    name: str
    """Its class. This is empty if the file holds one object of the only class."""
    file: MaskFile


class LayeredMask(NamedTuple):
    """A mask that is made of several binary masks of one picture."""

    layers: Sequence[Layer]

    @property
    def cell(self) -> str:
        files_of: dict[str, list[str]] = {}
        for layer in self.layers:
            files_of.setdefault(layer.name, []).append(layer.file.cell)
        return json.dumps(files_of.get("") or files_of, ensure_ascii=False)

    def content(self) -> bytes:
        return b"".join(os.fsencode(layer.name) + layer.file.content() for layer in self.layers)

    def read(self, limits: Limits) -> Mask:
        regions = largest_first(self._regions(limits))
        shape = regions[0].pixels.shape
        if self.layers[0].name:
            return paint(regions, shape)

        # Objects without a class keep the values that they are marked with.
        union = np.zeros(shape, np.result_type(*(region.pixels for region in regions)))
        for region in regions:
            np.copyto(union, region.pixels, where=region.pixels != 0)
        return Mask(union)

    def _regions(self, limits: Limits) -> list[Region]:
        regions: list[Region] = []
        for layer in self.layers:
            pixels = as_binary(layer.file.read(limits))
            if pixels is None:
                raise UnreadableImage(f"{layer.file.cell} is one of several masks of a picture, and is not binary")
            if regions and pixels.shape != regions[0].pixels.shape:
                raise UnreadableImage(f"{layer.file.cell} has another size than {self.layers[0].file.cell}")
            regions.append(Region(layer.name, pixels))
        return regions
