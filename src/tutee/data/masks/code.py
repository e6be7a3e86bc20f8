"""Which values of a data set's masks are its classes, for reading masks and for writing them."""

import numpy as np
from PIL import Image

from tutee.config.settings import Section
from tutee.data.images.masks import COLOUR, UNLABELLED, Mask, unpacked
from tutee.data.images.picture import Pixels
from tutee.data.words import folded

IGNORED = -1


def value_name(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def runs(values: Pixels) -> tuple[Pixels, Pixels, Pixels]:
    """The distinct values, and each run of equal pixels as a place among those and a length. Masks have few runs."""
    flat = values.ravel()
    starts = np.flatnonzero(np.concatenate([[len(flat) > 0], flat[1:] != flat[:-1]]))
    distinct, places = np.unique(flat[starts], return_inverse=True)
    return distinct.astype(np.int64), places, np.diff(starts, append=len(flat))


class MaskCode(Section):
    """The value of each class."""

    values: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    by_colour: bool = False
    """Whether files with a palette count by their colours, as their indices do not agree."""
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
        return list(self.labels or map(value_name, self.values))

    @property
    def ignored_names(self) -> list[str]:
        return list(self.ignored_labels or map(value_name, self.ignored))

    def classes_of(self, mask: Mask) -> tuple[Pixels, list[str]]:
        """(H, W) class numbers, and the values that are neither a class nor ignored. Those become IGNORED too."""
        if mask.names:
            return self._by_names(mask)
        distinct, places, lengths = runs(mask.values)
        colours = distinct if mask.palette is None else mask.palette[distinct]
        if self.by_colour:
            distinct = colours
        elif self.palette and (mask.palette is not None or colours.max() >= COLOUR):  # It may number them otherwise.
            index_of = {self.palette[value]: value for value in self.values + self.ignored if 0 <= value < 256}
            pairs = zip(distinct.tolist(), colours.tolist(), strict=True)
            distinct = np.array([n if self.palette[n : n + 1] == (c,) else index_of.get(c, c) for n, c in pairs])
        if len(self.labels) > 2:  # Bare numbers do not say which of the named classes they are.
            return np.full(mask.values.shape, IGNORED, np.int16), list(map(value_name, distinct.tolist()))
        if self.values == (0, 255) and not self.blended and distinct.max() == 1:
            distinct = distinct * 255
        if self.instances or self.labels:
            distinct = np.where(np.isin(distinct, (0, *self.ignored)), distinct, 1)
        if self.white_is_one:
            distinct = np.where(distinct == 255, 1, distinct)
        if self.blended:
            known = np.array(self.values + self.ignored)
            distinct = known[np.square(unpacked(distinct)[:, None] - unpacked(known)).sum(2).argmin(1)]
        number = {value: place for place, value in enumerate(self.values)}
        classes = np.array([number.get(value, IGNORED) for value in distinct.tolist()], np.int16)
        strangers = sorted(set(distinct.tolist()) - {*self.values, *self.ignored})
        return np.repeat(classes[places], lengths).reshape(mask.values.shape), list(map(value_name, strangers))

    def _by_names(self, mask: Mask) -> tuple[Pixels, list[str]]:
        distinct, places, lengths = runs(mask.values)
        said = [mask.name_of(value) for value in distinct.tolist()]
        number = {folded(name): place for place, name in enumerate(self.names)}
        classes = np.array([number.get(folded(name), IGNORED) for name in said], np.int16)
        known = {*number, *map(folded, self.ignored_labels), UNLABELLED}
        strangers = sorted({name for name in said if folded(name) not in known})
        return np.repeat(classes[places], lengths).reshape(mask.values.shape), strangers

    def values_of(self, classes: Pixels) -> Pixels:
        """Class numbers as the training masks had them: (H, W) values, or (H, W, 3) colours."""
        values = np.array(self.values)
        if values.max() >= COLOUR:
            return unpacked(values).astype(np.uint8)[classes]
        return values.astype(np.uint8 if 0 <= values.min() <= values.max() < 256 else np.int32)[classes]

    def image_of(self, classes: Pixels) -> Image.Image:
        values = self.values_of(classes)
        image = Image.fromarray(values if values.dtype == np.uint8 else values.astype(np.uint16))
        if self.palette:
            image.putpalette(unpacked(np.array(self.palette)).astype(np.uint8).tobytes())
        return image
