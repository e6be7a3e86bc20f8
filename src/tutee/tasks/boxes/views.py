"""The windows of the training images whose frozen features a head learns from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.windows import PaddedWindows
from tutee.system import keyed
from tutee.system.terminal import Advance
from tutee.tasks.boxes.truth import Annotated, window_targets
from tutee.tasks.stored_grids import SomeCrops
from tutee.tasks.windowed import WINDOWS_AT_ONCE

_SCALES = (0.7, 1.2)  # Of a further view's span. Nothing is flipped, since a mirror image may have another class.
_SHIFT = 0.1
_ON_AN_OBJECT = 0.75  # The share of the random windows of a large image that are placed over an object.

Seen = tuple[slice, slice]


@dataclass
class Views:
    """Yields `count` windows in all, spread evenly over the images, and notes the targets of each."""

    source: Source
    annotated: Sequence[Annotated]
    classes: Sequence[str]
    windows: PaddedWindows
    preprocessing: Preprocessing
    count: int
    seed: int
    advance: Advance
    targets: list[np.ndarray] = field(default_factory=list)

    def __iter__(self) -> Iterator[SomeCrops]:
        pixel_format = self.preprocessing.pixel_format
        for place, chosen in enumerate(keyed.permutation(len(self.annotated), self.seed, "views")):
            image = self.annotated[chosen]
            own_share = math.ceil((self.count - len(self.targets)) / (len(self.annotated) - place))
            if not own_share:
                return
            samples = pixel_format.samples(self.source.read(image.number, pixel_format))
            parts = self._parts(image, own_share)
            self.targets += [window_targets(image.boxes, self.classes, seen) for seen in parts]
            crops = np.stack([self.windows.cut(samples, seen, self.preprocessing) for seen in parts])
            for some in torch.from_numpy(crops).split(WINDOWS_AT_ONCE):
                yield SomeCrops(some)
                self.advance(len(some))

    def _parts(self, image: Annotated, count: int) -> list[Seen]:
        """Return the windows that `predict` would use if there is room for them, and then random ones."""
        parts = [box.seen for box in self.windows.boxes(image.size)]
        if len(parts) > count:
            parts = []
        random = np.random.default_rng([self.seed, image.number])
        return parts + [self._random_part(image, random) for _ in range(count - len(parts))]

    def _random_part(self, image: Annotated, random: np.random.Generator) -> Seen:
        size = np.array(image.size)
        span = np.array(self.windows.span_for(image.size)) * math.exp(random.uniform(*np.log(_SCALES)))
        lowest = np.minimum(0, size - span) - _SHIFT * span
        highest = np.maximum(0, size - span) + _SHIFT * span
        start = random.uniform(lowest, highest)
        if self.windows.span and len(image.boxes.corners) and random.random() < _ON_AN_OBJECT:
            left, top, right, bottom = random.choice(image.boxes.corners)
            centre = np.array([top + bottom, left + right]) / 2
            start = (centre - random.uniform(0.1, 0.9, 2) * span).clip(lowest, highest)
        start = start.clip(1 - span, size - 1)  # It shows some of the image.
        rows, columns = (
            slice(math.floor(first), math.ceil(first + side)) for first, side in zip(start, span, strict=True)
        )
        return rows, columns
