"""The mapping between the values in a data set's masks and its class numbers, for reading masks and writing them."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from tutee.config.settings import Section
from tutee.data.images.masks import COLOUR, UNLABELLED, Mask, unpacked
from tutee.data.images.picture import Pixels
from tutee.data.masks.runs import Runs
from tutee.data.words import folded

IGNORED = -1
"""The class number of a pixel that does not count."""


def value_name(value: int) -> str:
    """Return a mask's value as the user writes it: a number, or a colour such as #800000."""
    if value >= COLOUR:
        return f"#{value - COLOUR:06x}"
    return str(value)


class ClassMap(NamedTuple):
    """A mask as class numbers."""

    classes: Pixels
    """(H, W): the class of each pixel, or `IGNORED`."""
    unknown: list[str]
    """The mask's values that are neither a class nor meant to be ignored. Their pixels are `IGNORED` too."""


class MaskCode(Section):
    """The value of each class, and how a mask's values are to be understood. It is stored with a fitted model."""

    values: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    by_colour: bool = False
    """Whether files with a palette count by their colours, because their indices do not agree."""
    blended: bool = False
    """Whether edges were smoothed or compressed, so that a pixel belongs to the nearest value."""
    palette: tuple[int, ...] = ()
    white_is_one: bool = False
    """Whether some masks mark with 255 what others mark with 1."""
    labels: tuple[str, ...] = ()
    """The name of each class, where the annotations name them. Masks then count by those names."""
    ignored_labels: tuple[str, ...] = ()
    instances: bool = False
    """Whether each object has a value of its own, so that all but the background are one class."""

    @property
    def names(self) -> list[str]:
        """What each class is called."""
        return list(self.labels or map(value_name, self.values))

    @property
    def ignored_names(self) -> list[str]:
        return list(self.ignored_labels or map(value_name, self.ignored))

    def classes_of(self, mask: Mask) -> ClassMap:
        """Return the class of each pixel of a mask."""
        runs = Runs.of(mask.values)
        if mask.names:
            return self._classes_by_name(mask, runs)

        values = self._in_own_palette(runs.distinct, mask.palette)
        if len(self.labels) > 2:  # Bare numbers do not say which of the named classes they are.
            return ClassMap(np.full(runs.shape, IGNORED, np.int16), list(map(value_name, values.tolist())))

        found = self._standardised(values).tolist()
        class_of = {value: number for number, value in enumerate(self.values)}
        classes = np.array([class_of.get(value, IGNORED) for value in found], np.int16)
        unknown = sorted(set(found) - {*self.values, *self.ignored})
        return ClassMap(runs.decoded_as(classes), list(map(value_name, unknown)))

    def _classes_by_name(self, mask: Mask, runs: Runs) -> ClassMap:
        found = [mask.name_of(value) for value in runs.distinct.tolist()]
        class_of = {folded(name): number for number, name in enumerate(self.names)}
        classes = np.array([class_of.get(folded(name), IGNORED) for name in found], np.int16)
        known = {*class_of, *map(folded, self.ignored_labels), UNLABELLED}
        unknown = sorted({name for name in found if folded(name) not in known})
        return ClassMap(runs.decoded_as(classes), unknown)

    def _in_own_palette(self, values: Pixels, palette: Pixels | None) -> Pixels:
        """Translate a mask's values by their colours, since its palette may number them otherwise than ours."""
        colours = values if palette is None else palette[values]
        if self.by_colour:
            return colours
        if not self.palette:
            return values
        if palette is None and colours.max() < COLOUR:
            return values

        index_of = {self.palette[index]: index for index in self.values + self.ignored if 0 <= index < 256}
        indices = []
        for value, colour in zip(values.tolist(), colours.tolist(), strict=True):
            palettes_agree = self.palette[value : value + 1] == (colour,)
            indices.append(value if palettes_agree else index_of.get(colour, colour))
        return np.array(indices)

    def _standardised(self, values: Pixels) -> Pixels:
        """Replace each value by the one that stands for its class."""
        if self.values == (0, 255) and not self.blended and values.max() == 1:
            values = values * 255
        if self.instances or self.labels:
            values = np.where(np.isin(values, (0, *self.ignored)), values, 1)
        if self.white_is_one:
            values = np.where(values == 255, 1, values)
        if self.blended:
            known = np.array(self.values + self.ignored)
            distances = np.square(unpacked(values)[:, None] - unpacked(known)).sum(2)
            values = known[distances.argmin(1)]
        return values

    def values_of(self, classes: Pixels) -> Pixels:
        """Turn class numbers into what the training masks had: (H, W) values, or (H, W, 3) colours."""
        values = np.array(self.values)
        if values.max() >= COLOUR:
            return unpacked(values).astype(np.uint8)[classes]
        fits_a_byte = values.min() >= 0 and values.max() < 256
        return values.astype(np.uint8 if fits_a_byte else np.int32)[classes]

    def image_of(self, classes: Pixels) -> Image.Image:
        """Turn class numbers into an image like the training masks, with their palette if they had one."""
        values = self.values_of(classes)
        if values.dtype != np.uint8:
            values = values.astype(np.uint16)
        image = Image.fromarray(values)
        if self.palette:
            image.putpalette(unpacked(np.array(self.palette)).astype(np.uint8).tobytes())
        return image
