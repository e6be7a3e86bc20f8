"""Good images with made-up defects (Li et al. 2021), by which weights can be chosen without any real one."""

import numpy as np

from tutee.config.limits import USUAL, Limits
from tutee.data.images.picture import Picture, Reduction
from tutee.data.sources.derived import Subset
from tutee.data.sources.index import Column
from tutee.data.sources.source import MaskSource, Source

_SIDES = (0.02, 0.1)  # Of the pasted part, as shares of the image's.


class Planted(Subset):
    """Each image twice: as it is, and with a small part of it pasted over another place."""

    def __init__(self, good: Source, label: str) -> None:
        super().__init__(good, np.repeat(np.arange(len(good)), 2))
        self.index.columns = {"label": Column(np.arange(len(self)) % 2, [label, f"not {label}"])}

    def mask(self, number: int) -> MaskSource | None:
        return None

    def has_mask(self) -> np.ndarray:
        return np.zeros(len(self), bool)

    def read(self, number: int, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
        picture = super().read(number, limits)
        if number % 2 == 0:
            return picture
        random = np.random.default_rng(number)
        size = np.array(picture.size)
        sides = np.ceil(size * random.uniform(*_SIDES, 2)).astype(int)
        source, target = (
            tuple(map(slice, start, start + sides)) for start in random.integers(0, size - sides + 1, (2, 2))
        )
        pixels = picture.pixels.copy()
        pixels[target] = picture.pixels[source]
        return Picture.of(pixels, picture.white, picture.nodata)
