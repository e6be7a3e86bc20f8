"""Images shrunk once and kept decoded in the cache, which `data.shrink` asks for."""

from dataclasses import dataclass

import cv2
import numpy as np
import PIL
import torch

from tutee.data.augment.render_host import resize_antialiased
from tutee.data.images.picture import Picture, Pixels
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.system import cache

_VERSIONS = (cv2.__version__, PIL.__version__, torch.__version__)  # Another release may round differently.


@dataclass(frozen=True)
class Shrunk:
    """Reads a source's images with a shorter side of at most `side`, conformed to `pixel_format`.

    The pixels are the same whether or not the cache holds them, so it may be missing, full or deleted.
    """

    source: Source
    pixel_format: PixelFormat
    side: int

    def read(self, number: int) -> Picture:
        pixels = self._pixels(number)
        return Picture(pixels, (pixels.shape[0], pixels.shape[1]))

    def _pixels(self, number: int) -> Pixels:
        stamp = self.source.stamp(number)
        if stamp is None:
            return self._shrink(number)
        entry = cache.Entry("shrunk-4", ascii((stamp, self.pixel_format, self.side, _VERSIONS)), ".npy")
        cached = entry.get_arrays()
        if cached:
            return cached[0]
        pixels = self._shrink(number)
        # The file may have changed while it was being read.
        if self.source.stamp(number) == stamp and cache.has_room():
            entry.put_arrays(pixels)
        return pixels

    def _shrink(self, number: int) -> Pixels:
        picture = self.source.read(number, self.pixel_format, lambda height, width: min(height, width) / self.side)
        pixels = self.pixel_format.conform(self.pixel_format.samples(picture))
        height, width = picture.size
        factor = self.side / min(height, width)
        if factor >= 1:
            return pixels
        small = resize_antialiased(pixels, (round(height * factor), round(width * factor)))
        if small.dtype == np.uint8:
            return small
        return small.clip(0, 1)  # The bicubic filter overshoots.
