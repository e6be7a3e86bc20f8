"""Bringing images of any depth and band count to the one form that a run trains on."""

import os
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image, ImageOps

from tutee.config.limits import LIMITS, USUAL, Limits
from tutee.config.settings import Data
from tutee.data.images.decode import read_picture
from tutee.data.images.picture import Picture, Pixels, bands_last, full_scale
from tutee.data.images.pillow import pillow_picture
from tutee.system.errors import UnreadableImage


@dataclass(frozen=True)
class PixelFormat(Limits):
    """The fields of `Data` that say how to read samples."""

    channels: int = 3
    dtype: str = "uint8"
    range: tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None

    @classmethod
    def of(cls, data: Data) -> "PixelFormat":
        return cls(data.channels, data.dtype, data.range, data.bands, **data.model_dump(include=set(LIMITS)))

    @property
    def fits_pillow(self) -> bool:
        """Whether the images are plain 8-bit grey or RGB."""
        return self.dtype == "uint8" and self.channels in (1, 3) and not self.bands

    def samples(self, picture: Picture) -> Pixels:
        """Return the samples of a decoded file that `conform` takes."""
        return picture.samples(self.channels, self.bands, eight_bit=self.dtype == "uint8" and not self.range)

    def conform(self, pixels: Pixels) -> Pixels:
        """Return (H, W, channels): uint8 in an 8-bit run, and otherwise float32 with black at 0 and white at 1."""
        pixels = select_bands(pixels, self.bands)
        return self._with_own_channels(self._at_own_depth(pixels))

    def _at_own_depth(self, pixels: Pixels) -> Pixels:
        if pixels.dtype == np.uint8:
            return pixels if self.dtype == "uint8" else pixels.astype(np.float32) / 255
        unit = self._from_black_to_white(pixels)
        if self.dtype == "uint8":
            return np.rint(unit * 255).astype(np.uint8)
        return unit

    def _with_own_channels(self, pixels: Pixels) -> Pixels:
        found = pixels.shape[2]
        if found == self.channels:
            return pixels
        if found == 1 and self.channels == 3:
            return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        if found == 3 and self.channels == 1:
            return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        remedy = "; choose some with data.bands" if found > self.channels else ""
        raise UnreadableImage(f"has {found} channels, where {self.channels} are needed{remedy}")

    def _from_black_to_white(self, pixels: Pixels) -> Pixels:
        """Scale the samples of a deep file to float32 from 0 to 1."""
        black, white = self.range or (0.0, full_scale(pixels.dtype))
        with np.errstate(over="ignore"):  # No-data markers are as large as their type allows.
            unit = (pixels.astype(np.float32) - np.float32(black)) / np.float32(white - black)
        if pixels.dtype.kind == "f":
            unit = np.nan_to_num(unit, copy=False, nan=0.0, posinf=1.0, neginf=0.0)  # NaN marks missing data.
        if self.range is None:
            self._check_full_range_fits(pixels, unit)
        return unit.clip(0, 1, out=unit)

    def _check_full_range_fits(self, pixels: Pixels, unit: Pixels) -> None:
        """Refuse a file for which its type's full range is plainly not black to white."""
        brightest = unit.max()
        if unit.min() < -0.5 or brightest > 1.5:
            raise UnreadableImage(f"has values from {pixels.min():g} to {pixels.max():g}; set data.range")
        if self.dtype == "uint8" and pixels.dtype.kind != "f" and 0 < brightest < 1 / 16:
            raise UnreadableImage(
                f"is {pixels.dtype} up to {pixels.max()}, which is nearly black beside 8-bit images; set data.range"
            )


def select_bands(pixels: Pixels, bands: tuple[int, ...] | None) -> Pixels:
    """Return these bands of an image in this order, or all of them for None."""
    if bands is None:
        return pixels
    if max(bands) >= pixels.shape[2]:
        raise UnreadableImage(f"has {pixels.shape[2]} channels, so no band {max(bands)} (data.bands)")
    return np.ascontiguousarray(pixels[..., list(bands)])


def as_picture(image: Any, limits: Limits = USUAL) -> Picture:
    """Return the picture of a path, a Pillow image, an (H, W[, C]) array or a ([C, ]H, W) tensor."""
    if isinstance(image, str | os.PathLike):
        return read_picture(image, limits)
    if isinstance(image, Image.Image):
        return pillow_picture(ImageOps.exif_transpose(image))
    if isinstance(image, np.ndarray):
        return _array_picture(bands_last(image))
    if isinstance(image, torch.Tensor):
        return _array_picture(_as_array(image))
    raise _not_an_image(type(image).__name__)


def _as_array(tensor: torch.Tensor) -> Pixels:
    if tensor.dtype == torch.bfloat16:  # NumPy lacks this type.
        tensor = tensor.float()
    if tensor.ndim == 3:
        tensor = tensor.permute(1, 2, 0)
    return tensor.numpy(force=True)


def _array_picture(array: Pixels) -> Picture:
    if array.ndim not in (2, 3) or not array.size:
        raise _not_an_image(f"an array of shape {array.shape}")
    if array.dtype.kind not in "buif":
        raise UnreadableImage(f"expected an image of real numbers, not of {array.dtype}")
    if array.dtype == bool:
        array = array.astype(np.uint8) * 255
    return Picture.of(array)


def _not_an_image(found: str) -> UnreadableImage:
    return UnreadableImage(f"expected a Pillow image, an (H, W, C) array or a (C, H, W) tensor, not {found}")


def to_unit(images: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Return conformed (N, H, W, C) images as (N, C, H, W) floats from 0 to 1, still channels-last in memory."""
    floats = images.permute(0, 3, 1, 2).to(dtype)
    return floats.div_(255) if images.dtype == torch.uint8 else floats
