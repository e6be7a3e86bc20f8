"""The one decoder: bytes to an upright height x width x channels array, chosen by content and never by name."""

import io
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import AvifImagePlugin, BmpImagePlugin, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from tutee.data.images.tiff import ORIENTATION, read_tiff
from tutee.errors import UnreadableImage, first_line

Pixels = NDArray[Any]
Reduction = Callable[[int, int], float]
"""Given an image's height and width, the factor by which it may be shrunk without loss to its user."""

MAX_PIXELS = 200_000_000


class Picture(NamedTuple):
    """A decoded image."""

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
            return int(image.getexif().get(ORIENTATION, 1))
        except (ValueError, TypeError, SyntaxError, OSError):
            return 1


def _decode_common(data: bytes, kind: str, limit: int, reduction: Reduction | None) -> Picture:
    image = _PILLOW[kind](io.BytesIO(data))
    _check_size(image.height, image.width, limit)
    orientation = _orientation(image)
    size = (image.width, image.height) if orientation in (5, 6, 7, 8) else (image.height, image.width)
    if kind == "JPEG" and data.endswith(bytes(16)) and data.rfind(b"\xff\xd9") < data.rstrip(b"\0").rfind(b"\xff\xda"):
        raise UnreadableImage("truncated JPEG, padded with zeros")  # As an interrupted download leaves it.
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
    pixels = _upright(*read_tiff(data, lambda height, width: _check_size(height, width, limit)))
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
