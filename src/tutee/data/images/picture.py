"""A decoded image, with what its file says of its samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[Any]
Reduction = Callable[[int, int], float]
"""Given an image's height and width, the factor by which it may be shrunk without loss to its user."""

_FEW_BANDS = 16


@dataclass(frozen=True)
class Picture:
    """An upright height x width x channels array."""

    pixels: Pixels
    """As a viewer shows them, with transparency laid on white."""
    size: tuple[int, int]
    """Height and width at full scale, of which `pixels` may be a reduction."""
    with_alpha: Pixels | None = None
    """The stored samples of a file that has alpha. Writers mark any fourth band as that."""
    white: float | None = None
    """Of a file with fewer bits than its type, such as 4095."""
    nodata: float | None = None
    """The value that the file declares to mark missing data."""

    @classmethod
    def of(cls, pixels: Pixels, white: float | None = None, nodata: float | None = None) -> "Picture":
        pixels = np.require(
            pixels if pixels.ndim == 3 else pixels[..., None], pixels.dtype.newbyteorder("="), ["C", "W"]
        )
        return cls(pixels, (pixels.shape[0], pixels.shape[1]), None, white, nodata)

    def samples(self, channels: int | None, bands: Sequence[int] | None, eight_bit: bool = False) -> Pixels:
        """The stored samples for those who ask for bands, and otherwise the shown ones."""
        if self.with_alpha is not None and (bands or channels == self.with_alpha.shape[2]):
            return self.with_alpha
        if eight_bit and self.white:
            return np.rint(self.pixels * np.float32(255 / self.white)).clip(0, 255).astype(np.uint8)
        return self.pixels


def full_scale(dtype: Any) -> float:
    """The value that stands for white in this type."""
    return float(np.iinfo(dtype).max) if np.issubdtype(dtype, np.integer) else 1.0


def on_white(pixels: Pixels, white: float | None = None) -> Pixels:
    """Lay an image whose last channel is alpha on white, as a viewer shows it."""
    white = white or full_scale(pixels.dtype)
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == white:
        return np.ascontiguousarray(colour)
    laid = white + (colour.astype(np.float32) - white) * (alpha / np.float32(white))
    return (laid if pixels.dtype.kind == "f" else np.rint(laid)).astype(pixels.dtype)


def bands_last(array: Pixels) -> Pixels:
    """A bare array does not say which axis holds its bands. They are last, unless only (C, H, W) is plausible."""
    if array.ndim == 3 and array.shape[2] > _FEW_BANDS:
        first, middle, last = array.shape
        if first <= _FEW_BANDS < middle or first != middle == last:
            return array.transpose(1, 2, 0)
    return array
