"""A decoded image, with what its file says of its samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[Any]
Reduction = Callable[[int, int], float]
"""Given an image's height and width, the factor by which it may be shrunk without loss to its user."""

SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations in which height and width are exchanged."""
_FEW_BANDS = 16


@dataclass(frozen=True)
class Picture:
    """An upright height x width x channels array."""

    pixels: Pixels
    """The samples as a viewer shows them, with transparency laid on white."""
    size: tuple[int, int]
    """The height and the width at full scale, of which `pixels` may be a reduction."""
    with_alpha: Pixels | None = None
    """The stored samples of a file that has alpha. Writers mark any fourth band as that."""
    white: float | None = None
    """The largest value of a file with fewer bits than its type, such as 4095."""
    nodata: float | None = None
    """The value that the file declares to mark missing data."""
    orientation: int = 1
    """The EXIF orientation by which the stored samples were turned."""

    @classmethod
    def of(cls, pixels: Pixels, white: float | None = None, nodata: float | None = None) -> "Picture":
        """Make a picture of an (H, W) or (H, W, C) array, which is copied only if its layout needs that."""
        pixels = np.require(np.atleast_3d(pixels), pixels.dtype.newbyteorder("="), ["C", "W"])
        return cls(pixels, (pixels.shape[0], pixels.shape[1]), white=white, nodata=nodata)

    @classmethod
    def shown(cls, pixels: Pixels, white: float | None = None) -> "Picture":
        """Make a picture of grey or RGB samples, of which a second or a fourth channel is alpha."""
        picture = cls.of(pixels, white)
        if picture.pixels.shape[2] not in (2, 4):
            return picture
        return replace(picture, pixels=on_white(picture.pixels, white), with_alpha=picture.pixels)

    def upright(self, orientation: int) -> "Picture":
        """Return the picture turned and mirrored as an EXIF orientation says."""
        if orientation == 1:
            return self
        height, width = self.size
        return replace(
            self,
            orientation=orientation,
            pixels=_oriented(self.pixels, orientation),
            size=(width, height) if orientation in SIDEWAYS else (height, width),
            with_alpha=None if self.with_alpha is None else _oriented(self.with_alpha, orientation),
        )

    def samples(self, channels: int | None, bands: Sequence[int] | None, eight_bit: bool = False) -> Pixels:
        """Return the stored samples if `bands` or `channels` asks for the alpha band, and otherwise the shown ones.

        `eight_bit` scales a file that has its own `white` to uint8.
        """
        if self.with_alpha is not None and (bands or channels == self.with_alpha.shape[2]):
            return self.with_alpha
        if eight_bit and self.white:
            return np.rint(self.pixels * np.float32(255 / self.white)).clip(0, 255).astype(np.uint8)
        return self.pixels


def _oriented(pixels: Pixels, orientation: int) -> Pixels:
    if orientation in SIDEWAYS:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def full_scale(dtype: Any) -> float:
    """Return the value that stands for white in this type."""
    return float(np.iinfo(dtype).max) if np.issubdtype(dtype, np.integer) else 1.0


def on_white(pixels: Pixels, white: float | None = None) -> Pixels:
    """Lay an image whose last channel is alpha on white, as a viewer shows it."""
    white = white or full_scale(pixels.dtype)
    colour = pixels[..., :-1]
    alpha = pixels[..., -1:]
    if alpha.min() == white:
        return np.ascontiguousarray(colour)
    blended = white + (colour.astype(np.float32) - white) * (alpha / np.float32(white))
    if pixels.dtype.kind != "f":
        blended = np.rint(blended)
    return blended.astype(pixels.dtype)


def bands_last(array: Pixels) -> Pixels:
    """Return a bare array as (H, W, C). It is taken to be that already, unless only (C, H, W) is plausible."""
    if array.ndim != 3 or array.shape[2] <= _FEW_BANDS:
        return array
    first, middle, last = array.shape
    only_first_is_small = first <= _FEW_BANDS < middle
    rest_is_square = first != middle == last
    if only_first_is_small or rest_is_square:
        return array.transpose(1, 2, 0)
    return array
