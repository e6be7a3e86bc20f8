"""Reading each image once, into the little that is needed to compare it with the others."""

import hashlib
import multiprocessing
import sys
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from torch.utils.data import Dataset

from tutee.config.limits import Limits
from tutee.data.groups.twins import SIDE
from tutee.data.images.picture import Picture
from tutee.data.sources.source import Source
from tutee.data.workers import in_workers
from tutee.system.devices import cores
from tutee.system.errors import UnreadableImage

_PIECE = 128
_ENDS = SIDE**2 // 100
"""So many pixels at each end of a sketch's range are clipped, or one bright speck would be all that it shows."""


class Sketches(NamedTuple):
    """The sketches of some images."""

    pixels: np.ndarray
    """(images, SIDE, SIDE) int8: grey, squashed, and at one brightness and contrast. Zero for a blank image."""
    digests: np.ndarray
    """Equal for images with the same pixels, and 0 for an unreadable one."""

    @classmethod
    def joined(cls, parts: Sequence["Sketches"]) -> "Sketches":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def read_sketches(source: Source, numbers: np.ndarray, limits: Limits, workers: int | None = None) -> Sketches:
    """Read the images `numbers` in `workers` processes, or by default on all cores where that is safe."""
    if workers is None:
        workers = _default_workers()
    pieces = np.array_split(numbers, 1 + len(numbers) // _PIECE)
    made = in_workers(_Sketcher(source, limits), pieces, min(workers, len(pieces) // 4))
    return Sketches.joined(list(made))


def _default_workers() -> int:
    # Only forked processes need no guard in the user's script, and a daemon may start no processes at all.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    return min(16, cores())


class _Sketcher(Dataset[Sketches]):
    """Sketches some images, in a worker."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self.source = source
        self.limits = limits

    def __getitem__(self, numbers: np.ndarray) -> Sketches:
        if self.source.is_remote:
            self.source.prefetch(numbers.tolist())
        greys = np.zeros((len(numbers), SIDE, SIDE), np.float32)
        digests = np.zeros(len(numbers), np.uint64)
        for place, number in enumerate(numbers.tolist()):
            try:
                picture = self.source.read(number, self.limits, lambda height, width: min(height, width) / (2 * SIDE))
            except UnreadableImage:  # It is reported when it is used.
                continue
            greys[place] = _grey(picture)
            digests[place] = _digest(picture.pixels)
        return Sketches(_standardised(greys), digests)


def _digest(pixels: np.ndarray) -> int:
    """Return 64 bits that are never all zero."""
    digest = hashlib.sha256(ascii(pixels.shape).encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(digest.digest()[:8]) | 1


def _grey(picture: Picture) -> np.ndarray:
    """Return the picture in grey, squashed to a sketch's size."""
    height, width, channels = picture.pixels.shape
    pixels = picture.pixels[:: 1 + height // (16 * SIDE), :: 1 + width // (16 * SIDE)]
    if pixels.dtype == np.uint8 and channels == 3:
        grey = cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2GRAY)
    else:
        grey = _mean_of_bands(pixels, picture.nodata)
    interpolation = cv2.INTER_AREA if min(grey.shape) >= SIDE else cv2.INTER_CUBIC
    return cv2.resize(grey, (SIDE, SIDE), interpolation=interpolation)


def _mean_of_bands(pixels: np.ndarray, nodata: float | None) -> np.ndarray:
    """Average the bands on a scale of up to 255. Missing values count as the median of the others."""
    present = np.isfinite(pixels) & (pixels != nodata)
    filling = np.median(pixels[present]) if present.any() else 0
    values = np.where(present, pixels, filling).astype(np.float64)
    largest = max(np.abs(values).max(), 1e-300)
    return (values.mean(2) / largest * 255).astype(np.float32)


def _standardised(greys: np.ndarray) -> np.ndarray:
    """Give each picture a mean of 0 and a deviation of 25, in int8. A blank one becomes all zero."""
    flat = greys.reshape(len(greys), SIDE**2)
    ordered = np.sort(flat, 1)
    flat = flat.clip(ordered[:, _ENDS, None], ordered[:, -1 - _ENDS, None])
    flat -= flat.mean(1, keepdims=True)
    deviation = flat.std(1, keepdims=True)
    scaled = np.where(deviation > 1e-3, flat * (25 / np.maximum(deviation, 1e-3)), 0)
    return np.rint(scaled).clip(-127, 127).astype(np.int8).reshape(greys.shape)
