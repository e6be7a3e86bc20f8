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
"""Beside masks, it names the class of each index, one on a line."""


def read_names(file: str) -> tuple[str, ...]:
    names = [line.strip() for line in read_text(file).content.strip().splitlines()]
    return tuple(BACKGROUND if name == "_background_" else name for name in names)


class MaskFile(NamedTuple):
    """One image of a source."""

    source: Source
    number: int
    names: tuple[str, ...] = ()

    @property
    def cell(self) -> str:
        return lasting_path(self.source.path(self.number))

    def content(self) -> bytes:
        return self.source.read_content(self.number) + os.fsencode("\n".join(self.names))

    def read(self, limits: Limits) -> Mask:
        mask = decode_mask(self.source.read_content(self.number, limits), limits)
        if not self.names:
            return mask
        if mask.values.min() < 0 or np.setdiff1d(mask.values[mask.values >= len(self.names)], [255]).size:
            raise UnreadableImage(f"it has values that the {len(self.names)} lines of {NAMES_FILE} do not name")
        return Mask(mask.values, names=self.names)


def marked(mask: Mask) -> Pixels | None:
    """The one value that a mask marks with, and 0 elsewhere. None for a mask of several values."""
    distinct = np.unique(mask.values)
    if np.count_nonzero(distinct) <= 1:
        return mask.values
    shades = unpacked(mask.values).max(2)
    between = (shades > 32) & (shades < 223)
    # Compression and smoothing leave other values along the edges only.
    solid = between[1:, 1:] & (shades[1:, 1:] == shades[:-1, 1:]) & (shades[1:, 1:] == shades[1:, :-1])
    if (mask.lossy or shades.max() > 222) and solid.sum() <= 0.25 * between.sum():
        return (shades > 127) * np.uint8(255)
    return None


def painted(regions: Iterable[tuple[str, Pixels]], shape: tuple[int, ...]) -> Mask:
    """Each region with its class. A later one covers an earlier one."""
    values, numbers = np.zeros(shape, np.uint16), {BACKGROUND: 0}
    for name, region in regions:
        values[region] = numbers.setdefault(name, len(numbers))
    return Mask(values, names=tuple(numbers))


class Layer(NamedTuple):
    """A binary mask. It has the name of its class, or none if it is one object."""

    name: str
    file: MaskFile


class LayeredMask(NamedTuple):
    """Several binary masks of one picture. The smaller lies on top, as a nucleus does on its cell."""

    layers: Sequence[Layer]

    @property
    def cell(self) -> str:
        by_class: dict[str, list[str]] = {}
        for name, file in self.layers:
            by_class.setdefault(name, []).append(file.cell)
        return json.dumps(by_class.get("") or by_class, ensure_ascii=False)

    def content(self) -> bytes:
        return b"".join(os.fsencode(name) + file.content() for name, file in self.layers)

    def regions(self, limits: Limits) -> list[tuple[str, Pixels]]:
        found: list[tuple[str, Pixels]] = []
        for name, file in self.layers:
            if (values := marked(file.read(limits))) is None:
                raise UnreadableImage(f"{file.cell} is one of several masks of a picture, and is not binary")
            if found and values.shape != found[0][1].shape:
                raise UnreadableImage(f"{file.cell} has another size than {self.layers[0].file.cell}")
            found.append((name, values))
        return sorted(found, key=lambda region: -np.count_nonzero(region[1]))

    def read(self, limits: Limits) -> Mask:
        regions = self.regions(limits)
        if self.layers[0].name:
            return painted(((name, values != 0) for name, values in regions), regions[0][1].shape)
        united = np.zeros(regions[0][1].shape, np.result_type(*(values for _, values in regions)))
        for _, values in regions:
            np.copyto(united, values, where=values != 0)
        return Mask(united)
