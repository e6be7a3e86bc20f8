"""Covering an image of any size with windows of the one size that a dense head takes."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tutee.config.settings import BelowOne, Count, Section, Size
from tutee.data.images.picture import Picture, Pixels
from tutee.data.preprocess import Preprocessing

STRETCH = 1.25
"""A side that is at most this many spans long is squeezed into one window."""
OVERLAP = 0.25
PATCHES = 700
"""The patches in a window. Attention's cost grows with the square of their number."""


class Box(NamedTuple):
    """A window in an image's own pixels."""

    seen: tuple[slice, slice]
    own: tuple[slice, slice]
    """The part that is nearer to this window's centre than to another's."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.seen[0].stop - self.seen[0].start, self.seen[1].stop - self.seen[1].start

    @property
    def inner(self) -> tuple[slice, slice]:
        """`own`, counted from the window's corner."""
        rows, columns = (slice(o.start - s.start, o.stop - s.start) for s, o in zip(self.seen, self.own, strict=True))
        return rows, columns


def _along(side: int, span: int, overlap: float) -> Iterator[tuple[slice, slice]]:
    """Yield, for each window along one side of an image, the pixels that it sees and those that are its own."""
    count = max(0, math.ceil((side - span) / ((1 - overlap) * span))) + 1
    starts = np.linspace(0, max(0, side - span), count).round().astype(int)
    borders = [0, *((starts[:-1] + starts[1:] + span) // 2).tolist(), side]
    for start, own in zip(starts.tolist(), itertools.pairwise(borders), strict=True):
        yield slice(start, start + span), slice(*own)


def _covering(shape: tuple[int, int], span: tuple[int, int], overlap: float) -> list[Box]:
    pairs = itertools.product(_along(shape[0], span[0], overlap), _along(shape[1], span[1], overlap))
    return [Box((rows[0], columns[0]), (rows[1], columns[1])) for rows, columns in pairs]


class Windows(Section):
    """The network's input size, and how much of an image one input shows."""

    size: Size
    span: Size | None = None
    """The height and width that one input shows, in the image's pixels. If absent, it shows the whole image."""

    @classmethod
    def choose(
        cls, typical: tuple[int, int], step: int, size: tuple[int, int] | None = None, shrink: int | None = None
    ) -> "Windows":
        """Return the windows for images of a typical size, and a network whose features lie `step` pixels apart.

        Small images are enlarged, and large ones keep their scale. `size` fixes the network's input size, and
        `shrink` scales a longer short side down to that many pixels.
        """
        patch = min(step, 16)
        if size:
            area = math.prod(size)
            most_zoom = math.inf
        else:
            area = PATCHES * patch**2
            most_zoom = min(2, patch / 7)
        zoom = max(1, min(math.sqrt(area / math.prod(typical)), most_zoom))
        if shrink and shrink < min(typical):
            zoom = min(zoom, shrink / min(typical))
        if size is None:
            fits_one_window = math.prod(typical) * zoom**2 <= STRETCH**2 * area
            longest = math.inf if fits_one_window else math.sqrt(area)
            height, width = (max(2, round(min(side * zoom, longest) / step)) * step for side in typical)
            size = height, width
        return cls(size=size, span=(max(1, round(size[0] / zoom)), max(1, round(size[1] / zoom))))

    def boxes(self, shape: tuple[int, int]) -> list[Box]:
        height, width = (
            side if side <= STRETCH * span else span for side, span in zip(shape, self.span or shape, strict=True)
        )
        return _covering(shape, (height, width), OVERLAP)

    def crops(self, picture: Picture, preprocessing: Preprocessing) -> Pixels:
        """Return the picture's windows as one (windows, *size, C) array, in the order of `boxes`."""
        samples = preprocessing.pixel_format.samples(picture)
        boxes = self.boxes(picture.size)
        whole = preprocessing.showing_all(self.input_size(boxes[0].shape))
        return np.stack([whole.crop(Picture.of(samples[box.seen])) for box in boxes])

    def input_size(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Return the size at which the network sees a window of this shape."""
        return self.size


class ShapedWindows(Windows):
    """Windows that keep their shape and their scale, for a network that takes any size up to `size`."""

    step: Count | None
    """The input's sides are multiples of this. None is for a network that takes only `size`."""

    def input_size(self, shape: tuple[int, int]) -> tuple[int, int]:
        if not (self.step and self.span):
            return self.size
        zoom = min(own / max(side, span) for own, side, span in zip(self.size, shape, self.span, strict=True))
        height, width = (max(2, round(side * zoom / self.step)) * self.step for side in shape)
        return height, width


class PaddedWindows(Windows):
    """Windows of one size that stretch nothing. One that reaches past its image is filled up with black."""

    overlap: BelowOne = 0.0
    """The least share of a window that the next one shows too."""

    def span_for(self, shape: tuple[int, int]) -> tuple[int, int]:
        if self.span:
            return self.span
        scale = max(shape[0] / self.size[0], shape[1] / self.size[1])
        return round(self.size[0] * scale), round(self.size[1] * scale)

    def boxes(self, shape: tuple[int, int]) -> list[Box]:
        return _covering(shape, self.span_for(shape), self.overlap)

    def crops(self, picture: Picture, preprocessing: Preprocessing) -> Pixels:
        samples = preprocessing.pixel_format.samples(picture)
        return np.stack([self.cut(samples, box.seen, preprocessing) for box in self.boxes(picture.size)])

    def cut(self, samples: Pixels, seen: tuple[slice, slice], preprocessing: Preprocessing) -> Pixels:
        """Return one window, which may reach past any side."""
        inside = samples[tuple(slice(max(0, side.start), side.stop) for side in seen)]
        missing = [
            (max(0, -side.start), max(0, side.stop - length)) for side, length in zip(seen, samples.shape, strict=False)
        ]
        filled = np.pad(inside, [*missing, (0, 0)])
        return preprocessing.showing_all(self.size).crop(Picture.of(filled))
