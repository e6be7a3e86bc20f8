"""Images shrunk once and kept decoded in the cache, which `data.shrink` asks for."""

import contextlib
import functools
import shutil
from dataclasses import dataclass

import cv2
import numpy as np
import PIL
import torch

from tutee.data.augment.render_host import resize_antialiased
from tutee.data.images.picture import Picture, Pixels
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.system.files import cache_file, is_sealed, store_sealed

_VERSIONS = cv2.__version__, PIL.__version__, torch.__version__  # Another release may round differently.
_LEFT_FREE = 5 * 2**30  # Checkpoints may share the disk.


@dataclass(frozen=True)
class Shrunk:
    """The pixels are the same whether or not the cache holds them, so it may be missing, full or deleted."""

    source: Source
    pixel_format: PixelFormat
    side: int

    def read(self, number: int) -> Picture:
        pixels = self._shrink(number) if (stamp := self.source.stamp(number)) is None else self._cached(number, stamp)
        return Picture(pixels, (pixels.shape[0], pixels.shape[1]))

    def _cached(self, number: int, stamp: str) -> Pixels:
        file = cache_file("shrunk-3", ascii((stamp, self.pixel_format, self.side, _VERSIONS)).encode(), ".npy")
        file = file.parent / file.name[:2] / file.name
        with contextlib.suppress(OSError):
            if is_sealed(file):
                return np.load(file, allow_pickle=False)
        pixels = self._shrink(number)
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            if self.source.stamp(number) == stamp and shutil.disk_usage(file.parent).free > _LEFT_FREE:
                store_sealed(file, functools.partial(np.save, arr=pixels))
        return pixels

    def _shrink(self, number: int) -> Pixels:
        picture = self.source.read(number, self.pixel_format, lambda h, w: min(h, w) / self.side)
        pixels, (height, width) = self.pixel_format.conform(self.pixel_format.samples(picture)), picture.size
        if (factor := self.side / min(height, width)) >= 1:
            return pixels
        small = resize_antialiased(pixels, (round(height * factor), round(width * factor)))
        return small if small.dtype == np.uint8 else small.clip(0, 1)
