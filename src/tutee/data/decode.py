"""The one decoder: bytes to an upright height x width x channels array, chosen by content and never by name."""

import io
import logging
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import AvifImagePlugin, BmpImagePlugin, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from tutee.errors import UnreadableImage, first_line

Pixels = NDArray[Any]
Reduction = Callable[[int, int], float]
"""Given an image's height and width, the factor by which it may be shrunk without loss to its user."""

MAX_PIXELS = 200_000_000
_ORIENTATION = 274

# The caller reports a broken file once, by name.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)
# Images are decoded side by side in processes, where OpenCV's own threads only compete.
cv2.setNumThreads(0)


class Picture(NamedTuple):
    pixels: Pixels
    size: tuple[int, int]
    """Height and width at full scale, of which `pixels` may be a reduction."""


# Each format's own class rather than Image.open, whose pixel limit is a global that belongs to the user's program.
_PILLOW: dict[str, Any] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "AVIF": AvifImagePlugin.AvifImageFile,
}
_REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}


def sniff(head: bytes) -> str | None:
    """The format that a file's first 32 bytes announce."""
    if head.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if head.startswith(b"\x89PNG\r\n\x1a\n"):
        return "PNG"
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "TIFF"
    if head.startswith((b"GIF87a", b"GIF89a")):
        return "GIF"
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return "WebP"
    if head.startswith(b"BM") and head[15:18] == b"\0\0\0":
        return "BMP"
    return "AVIF" if head[4:8] == b"ftyp" and b"avi" in head[8:32] else None


def full_scale(dtype: Any) -> float:
    """The value that stands for white in this type."""
    return float(np.iinfo(dtype).max) if np.issubdtype(dtype, np.integer) else 1.0


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels if pixels.ndim == 3 else pixels[..., None])


def _on_white(pixels: Pixels) -> Pixels:
    """Lay an image whose last channel is alpha on white, as a viewer shows it."""
    white = full_scale(pixels.dtype)
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == white:
        return colour
    return np.rint(white + (colour.astype(np.float32) - white) * (alpha / np.float32(white))).astype(pixels.dtype)


def _check_size(height: int, width: int, limit: int) -> None:
    if height * width > limit:
        raise UnreadableImage(f"{height} x {width} pixels is over the limit of {limit:,} (data.max_pixels)")


def pillow_pixels(image: Image.Image) -> Pixels:
    """A Pillow image as grey or RGB samples at their own depth, not yet upright."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        pixels = np.array(image)
        return pixels.astype(pixels.dtype.newbyteorder("="))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        return _on_white(np.array(image.convert(mode + "A")))
    return np.array(image.convert(mode))


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:
        return 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Damaged camera metadata is common, and the pixels are still good.
        try:
            return int(image.getexif().get(_ORIENTATION, 1))
        except (ValueError, TypeError, SyntaxError, OSError):
            return 1


def _decode_common(data: bytes, kind: str, limit: int, reduction: Reduction | None) -> Picture:
    image = _PILLOW[kind](io.BytesIO(data))
    _check_size(image.height, image.width, limit)
    orientation = _orientation(image)
    size = (image.width, image.height) if orientation in (5, 6, 7, 8) else (image.height, image.width)
    pixels = None
    # OpenCV is quicker, but may fill a truncated file with grey: it only gets files that end properly.
    if kind == "JPEG" and image.mode in ("RGB", "L") and data.endswith(b"\xff\xd9"):
        allowed = reduction(*size) if reduction else 1
        flags = next((flag for factor, flag in _REDUCED.items() if factor <= allowed), 0)
        flags |= cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR_RGB if image.mode == "RGB" else 0)
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    elif kind == "PNG" and data[24] == 16:  # Pillow drops the low byte of 16-bit colour.
        pixels = imagecodecs.png_decode(data)
        if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
            pixels = _on_white(pixels)
    if pixels is None:
        pixels = pillow_pixels(image)
    return Picture(_upright(pixels, orientation), size)


def _decode_tiff(data: bytes, limit: int) -> Picture:
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        page = series.keyframe
        _check_size(page.imagelength, page.imagewidth, limit)
        sizes = dict(zip(series.axes, series.shape, strict=True))
        others = {axis: size for axis, size in sizes.items() if axis not in "YX" and size > 1}
        if len(others) > 1 or others.keys() & set("ZT"):
            raise UnreadableImage(
                f"a stack with axes {series.axes} {series.shape}, not one image; save its planes apart"
            )
        if math.prod(series.shape) > 16 * limit:
            raise UnreadableImage(f"{series.shape} is over 16 bands' worth of the limit of {limit:,} (data.max_pixels)")
        if any(at + size > len(data) for at, size in zip(page.dataoffsets, page.databytecounts, strict=False)):
            raise UnreadableImage("truncated TIFF")
        pixels = np.moveaxis(series.asarray(), (series.axes.index("Y"), series.axes.index("X")), (0, 1))
        pixels = pixels.reshape(*pixels.shape[:2], -1)
        if pixels.dtype == bool:
            pixels = pixels.astype(np.uint8) * 255
        elif page.bitspersample < 8 and page.photometric != tifffile.PHOTOMETRIC.PALETTE:
            pixels = pixels * np.uint8(255 // (2**page.bitspersample - 1))
        white = full_scale(pixels.dtype)
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            palette = page.colormap.T
            pixels = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)[pixels[..., 0]]
        elif page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            pixels = (white - pixels).astype(pixels.dtype)
        elif page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
            pixels = ((white - pixels[..., :3]) * (1 - pixels[..., 3:4] / white)).astype(pixels.dtype)
        elif tuple(page.extrasamples) in ((1,), (2,)) and pixels[..., -1].min() == white:
            # Writers mark any fourth band as alpha, so it goes only when it holds nothing.
            pixels = pixels[..., :-1]
        if np.issubdtype(pixels.dtype, np.complexfloating):
            raise UnreadableImage("complex samples; save the magnitude, or the two parts as bands")
        pixels = _upright(pixels, int(page.tags.valueof(_ORIENTATION, 1)))
    return Picture(pixels, (pixels.shape[0], pixels.shape[1]))


def decode(data: bytes, limit: int = MAX_PIXELS, reduction: Reduction | None = None) -> Picture:
    """Decode a file's bytes. A JPEG is decoded at a half, quarter or eighth of its size where `reduction` allows."""
    kind = sniff(data[:32])
    if kind is None:
        if data.startswith(b"version https://git-lfs"):
            raise UnreadableImage("a Git LFS pointer, not the image; run `git lfs pull`")
        raise UnreadableImage("not a JPEG, PNG, TIFF, WebP, BMP, GIF or AVIF image" if data else "empty file")
    try:
        return _decode_tiff(data, limit) if kind == "TIFF" else _decode_common(data, kind, limit, reduction)
    except UnreadableImage:
        raise
    except Exception as error:  # Each codec has its own ways to reject a damaged file.
        raise UnreadableImage(f"damaged {kind}: {first_line(error)}") from None


def read_image(path: str | os.PathLike[str], *, max_pixels: int = MAX_PIXELS) -> Pixels:
    """Read an image file as an upright height x width x channels array, in the file's own sample type.

    Raises:
        InputError: The file is missing, damaged, not an image, or larger than `max_pixels`.
    """
    try:
        return decode(Path(path).read_bytes(), max_pixels).pixels
    except OSError as error:
        raise UnreadableImage(f"{path}: {error.strerror}") from None
    except UnreadableImage as error:
        raise UnreadableImage(f"{path}: {error}") from None
