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
    """Of some images."""

    pixels: np.ndarray
    """(images, SIDE, SIDE) int8: grey, squashed, and at one brightness and contrast. Zero for a blank image."""
    digests: np.ndarray
    """Equal for images with the same pixels, and 0 for an unreadable one."""

    @classmethod
    def joined(cls, parts: Sequence["Sketches"]) -> "Sketches":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def _grey(picture: Picture) -> np.ndarray:
    pixels = picture.pixels
    pixels = pixels[:: 1 + len(pixels) // (16 * SIDE), :: 1 + pixels.shape[1] // (16 * SIDE)]
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        grey = cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2GRAY)
    else:
        present = np.isfinite(pixels) & (pixels != picture.nodata)
        values = np.where(present, pixels, np.median(pixels[present]) if present.any() else 0).astype(np.float64)
        grey = (values.mean(2) / max(np.abs(values).max(), 1e-300) * 255).astype(np.float32)
    return cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA if min(grey.shape) >= SIDE else cv2.INTER_CUBIC)


def _standardised(greys: np.ndarray) -> np.ndarray:
    flat = greys.reshape(len(greys), SIDE**2)
    ordered = np.sort(flat, 1)
    flat = flat.clip(ordered[:, _ENDS, None], ordered[:, -1 - _ENDS, None])
    flat -= flat.mean(1, keepdims=True)
    spread = flat.std(1, keepdims=True)
    scaled = np.where(spread > 1e-3, flat * (25 / np.maximum(spread, 1e-3)), 0)
    return np.rint(scaled).clip(-127, 127).astype(np.int8).reshape(greys.shape)


class _Sketcher(Dataset[Sketches]):
    """Sketches some images, in a worker."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self.source, self.limits = source, limits

    def __getitem__(self, numbers: np.ndarray) -> Sketches:
        greys, digests = np.zeros((len(numbers), SIDE, SIDE), np.float32), np.zeros(len(numbers), np.uint64)
        self.source.prefetch(numbers.tolist() if self.source.is_remote else ())
        for place, number in enumerate(numbers.tolist()):
            try:
                picture = self.source.read(number, self.limits, lambda height, width: min(height, width) / (2 * SIDE))
            except UnreadableImage:  # It is reported when it is used.
                continue
            greys[place] = _grey(picture)
            digest = hashlib.sha256(ascii(picture.pixels.shape).encode())
            digest.update(np.ascontiguousarray(picture.pixels).data)
            digests[place] = int.from_bytes(digest.digest()[:8]) | 1
        return Sketches(_standardised(greys), digests)


def read_sketches(source: Source, numbers: np.ndarray, limits: Limits, workers: int | None = None) -> Sketches:
    """By default on all cores, where new processes are forked and so need no guard in the user's script."""
    if workers is None:
        workers = min(16, cores()) if sys.platform == "linux" and not multiprocessing.current_process().daemon else 0
    pieces = np.array_split(numbers, 1 + len(numbers) // _PIECE)
    made = in_workers(_Sketcher(source, limits), pieces, min(workers, len(pieces) // 4))
    return Sketches.joined(list(made))
