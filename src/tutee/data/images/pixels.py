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
from tutee.data.images.decode import pillow_picture, read_picture
from tutee.data.images.picture import Picture, Pixels, bands_last, full_scale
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
        return self.dtype == "uint8" and self.channels in (1, 3) and not self.bands

    def samples(self, picture: Picture) -> Pixels:
        """What `conform` takes of a decoded file."""
        return picture.samples(self.channels, self.bands, eight_bit=self.dtype == "uint8" and not self.range)

    def conform(self, pixels: Pixels) -> Pixels:
        """(H, W, channels): uint8 in an 8-bit run, otherwise float32 with black at 0 and white at 1."""
        pixels = select_bands(pixels, self.bands)
        if pixels.dtype != np.uint8:
            pixels = self._unit(pixels)
            if self.dtype == "uint8":
                pixels = np.rint(pixels * 255).astype(np.uint8)
        elif self.dtype != "uint8":
            pixels = pixels.astype(np.float32) / 255
        match pixels.shape[2], self.channels:
            case found, wanted if found == wanted:
                return pixels
            case 1, 3:
                return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
            case 3, 1:
                return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        remedy = "; choose some with data.bands" if pixels.shape[2] > self.channels else ""
        raise UnreadableImage(f"has {pixels.shape[2]} channels, where {self.channels} are needed{remedy}")

    def _unit(self, pixels: Pixels) -> Pixels:
        black, white = self.range or (0.0, full_scale(pixels.dtype))
        with np.errstate(over="ignore"):  # No-data markers are as large as their type allows.
            unit = (pixels.astype(np.float32) - np.float32(black)) / np.float32(white - black)
        if pixels.dtype.kind == "f":
            unit = np.nan_to_num(unit, copy=False, nan=0.0, posinf=1.0, neginf=0.0)  # NaN marks missing data.
        if self.range is None and (unit.min() < -0.5 or unit.max() > 1.5):
            raise UnreadableImage(f"has values from {pixels.min():g} to {pixels.max():g}; set data.range")
        if self.range is None and self.dtype == "uint8" and pixels.dtype.kind != "f" and 0 < unit.max() < 1 / 16:
            raise UnreadableImage(
                f"is {pixels.dtype} up to {pixels.max()}, which is nearly black beside 8-bit images; set data.range"
            )
        return unit.clip(0, 1, out=unit)


def select_bands(pixels: Pixels, bands: tuple[int, ...] | None) -> Pixels:
    if bands is None:
        return pixels
    if max(bands) >= pixels.shape[2]:
        raise UnreadableImage(f"has {pixels.shape[2]} channels, so no band {max(bands)} (data.bands)")
    return np.ascontiguousarray(pixels[..., list(bands)])


def as_picture(image: Any, limits: Limits = USUAL) -> Picture:
    """A path, a Pillow image, an (H, W[, C]) array or a ([C, ]H, W) tensor."""
    if isinstance(image, str | os.PathLike):
        return read_picture(image, limits)
    if isinstance(image, Image.Image):
        return pillow_picture(ImageOps.exif_transpose(image))
    if isinstance(image, np.ndarray):
        image = bands_last(image)
    elif isinstance(image, torch.Tensor):
        image = image.float() if image.dtype == torch.bfloat16 else image
        image = (image.permute(1, 2, 0) if image.ndim == 3 else image).numpy(force=True)
    if not isinstance(image, np.ndarray) or image.ndim not in (2, 3) or not image.size:
        found = f"an array of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise UnreadableImage(f"expected a Pillow image, an (H, W, C) array or a (C, H, W) tensor, not {found}")
    if image.dtype.kind not in "buif":
        raise UnreadableImage(f"expected an image of real numbers, not of {image.dtype}")
    if image.dtype == bool:
        image = image.astype(np.uint8) * 255
    return Picture.of(image)


def to_unit(images: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Conformed (N, H, W, C) images as (N, C, H, W) floats, still channels-last in memory."""
    floats = images.permute(0, 3, 1, 2).to(dtype)
    return floats.div_(255) if images.dtype == torch.uint8 else floats
