"""The one decoder: bytes to an upright height x width x channels array, chosen by content and never by name."""

import io
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cv2
import imagecodecs
import numpy as np
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    Jpeg2KImagePlugin,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    WebPImagePlugin,
)

from tutee.arguments import checking_arguments
from tutee.config.limits import USUAL, Limits
from tutee.data.images.dicom import read_dicom
from tutee.data.images.formats import FORMATS, HEAD, format_of
from tutee.data.images.image_file import read_image_file
from tutee.data.images.picture import Picture, Pixels, Reduction, bands_last, on_white
from tutee.data.images.tiff import ORIENTATION, read_tiff
from tutee.system.errors import UnreadableImage, first_line

_REDUCED = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def _turned(pixels: Pixels, orientation: int) -> Pixels:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _upright(picture: Picture, orientation: int) -> Picture:
    if orientation == 1:
        return picture
    height, width = picture.size
    return replace(
        picture,
        pixels=_turned(picture.pixels, orientation),
        size=(width, height) if orientation in (5, 6, 7, 8) else (height, width),
        with_alpha=None if picture.with_alpha is None else _turned(picture.with_alpha, orientation),
    )


def _shown(pixels: Pixels, white: float | None = None) -> Picture:
    """Grey or RGB samples, of which a second or fourth is alpha."""
    picture = Picture.of(pixels, white)
    if picture.pixels.shape[2] not in (2, 4):
        return picture
    return replace(picture, pixels=on_white(picture.pixels, white), with_alpha=picture.pixels)


def pillow_picture(image: Image.Image) -> Picture:
    """A Pillow image as grey or RGB samples at their own depth, not yet upright."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        return Picture.of(np.array(image))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return _shown(np.array(image.convert(mode + "A" if image.has_transparency_data else mode)))


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info:
        return 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Damaged camera metadata is common, and the pixels are still good.
        try:
            return int(image.getexif().get(ORIENTATION, 1))
        except (ValueError, TypeError, SyntaxError, OSError):
            return 1


def _opened(kind: Any, data: bytes, limits: Limits) -> Any:
    """By the format's own class rather than Image.open, whose pixel limit belongs to the user's program."""
    image = kind(io.BytesIO(data))
    limits.check_shape(image.height, image.width)
    return image


def _by_pillow(kind: Any, deep: Callable[[bytes], Picture | None] | None = None) -> Callable[[bytes, Limits], Picture]:
    """Pillow drops all but eight bits of colour, so `deep` reads the files that have more."""

    def read(data: bytes, limits: Limits) -> Picture:
        image = _opened(kind, data, limits)
        orientation = _orientation(image)
        return _upright((deep and deep(data)) or pillow_picture(image), orientation)

    return read


def _deep_png(data: bytes) -> Picture | None:
    return _shown(imagecodecs.png_decode(data)) if data[24] == 16 else None


def _deep_avif(data: bytes) -> Picture | None:
    flags = data[data.find(b"av1C") + 6]
    if not flags & 0x40:
        return None
    return _shown(imagecodecs.avif_decode(data, index=0), 4095 if flags & 0x20 else 1023)


def _deep_pnm(data: bytes) -> Picture | None:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.dtype == np.uint8:
        return None
    return Picture.of(pixels[..., ::-1] if pixels.ndim == 3 else pixels)


def _deep_jpeg(data: bytes, limits: Limits) -> Picture:
    """Pillow does not even open a JPEG of more than eight bits, so its frame header is looked for here."""
    at = 2
    while data[at + 1] not in _JPEG_FRAMES:
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    bits = data[at + 4]
    if bits <= 8 or not data.rstrip(b"\0").endswith(b"\xff\xd9"):
        raise UnreadableImage("damaged JPEG: its header cannot be read, or it is cut short")
    limits.check_shape(int.from_bytes(data[at + 5 : at + 7]), int.from_bytes(data[at + 7 : at + 9]))
    return Picture.of(imagecodecs.jpeg8_decode(data), 2**bits - 1)


def _read_jpeg(data: bytes, limits: Limits, reduction: Reduction | None) -> Picture:
    try:
        image = _opened(JpegImagePlugin.JpegImageFile, data, limits)
    except SyntaxError:
        return _deep_jpeg(data, limits)
    if data.endswith(bytes(16)) and data.rfind(b"\xff\xd9") < data.rstrip(b"\0").rfind(b"\xff\xda"):
        raise UnreadableImage("truncated JPEG, padded with zeros")  # As an interrupted download leaves it.
    orientation, size = _orientation(image), (image.height, image.width)
    # OpenCV is quicker, but may fill a truncated file with grey: it only gets files that end properly.
    if image.mode in ("RGB", "L") and data.endswith(b"\xff\xd9"):
        allowed = reduction(*(size[::-1] if orientation in (5, 6, 7, 8) else size)) if reduction else 1
        flags = next((flag for factor, flag in _REDUCED.items() if factor <= allowed), 0)
        flags |= cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR_RGB if image.mode == "RGB" else 0)
        if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is not None:
            return _upright(Picture(pixels if pixels.ndim == 3 else pixels[..., None], size), orientation)
    return _upright(pillow_picture(image), orientation)


def _read_jpeg_2000(data: bytes, limits: Limits) -> Picture:
    at = data.index(b"\xff\x4f\xff\x51")  # The code stream's header. Pillow reads no more than four bands.
    width, height = (int.from_bytes(data[at + start : at + start + 4]) for start in (8, 12))
    bands = int.from_bytes(data[at + 40 : at + 42])
    limits.check_shape(height, width, bands)
    pixels = imagecodecs.jpeg2k_decode(data, planar=False)
    transparent = (
        bands in (2, 4) and b"cdef" in data[:at] and "A" in Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(data)).mode
    )
    return _shown(pixels) if transparent and pixels.dtype == np.uint8 else Picture.of(pixels)


def _read_heic(data: bytes, limits: Limits) -> Picture:
    import pillow_heif

    file = pillow_heif.open_heif(io.BytesIO(data))  # It turns the image upright, and gives photographs in eight bits.
    limits.check_shape(file.size[1], file.size[0])
    return _shown(np.array(file))


def _read_npy(data: bytes, limits: Limits) -> Picture:
    file, header = io.BytesIO(data), np.lib.format
    read = header.read_array_header_1_0 if header.read_magic(file) == (1, 0) else header.read_array_header_2_0
    shape, _, dtype = read(file)
    if len(shape) not in (2, 3) or dtype.kind not in "buif" or not math.prod(shape):
        raise UnreadableImage(f"a NumPy array of {dtype} with shape {shape}, not one image; save each image apart")
    height, width, *bands = bands_last(np.broadcast_to(0, shape)).shape
    limits.check_shape(height, width, math.prod(bands))
    array = bands_last(np.load(io.BytesIO(data), allow_pickle=False))
    return Picture.of(array.astype(np.uint8) * 255 if array.dtype == bool else array)


_READERS: dict[str, Callable[[bytes, Limits], Picture]] = {
    "PNG": _by_pillow(PngImagePlugin.PngImageFile, _deep_png),
    "GIF": _by_pillow(GifImagePlugin.GifImageFile),
    "BMP": _by_pillow(BmpImagePlugin.BmpImageFile),
    "WebP": _by_pillow(WebPImagePlugin.WebPImageFile),
    "AVIF": _by_pillow(AvifImagePlugin.AvifImageFile, _deep_avif),
    "PNM": _by_pillow(PpmImagePlugin.PpmImageFile, _deep_pnm),
    "TIFF": lambda data, limits: _upright(*read_tiff(data, limits)),
    "JPEG 2000": _read_jpeg_2000,
    "HEIC": _read_heic,
    "DICOM": read_dicom,
    "NumPy": _read_npy,
}


def decode(data: bytes, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
    """Decode a file's bytes. A JPEG is decoded at a half, quarter or eighth of its size where `reduction` allows."""
    kind = format_of(data[:HEAD])
    if command := FORMATS[kind].missing:
        raise UnreadableImage(f"reading {kind} needs more packages: {command}")
    try:
        return _read_jpeg(data, limits, reduction) if kind == "JPEG" else _READERS[kind](data, limits)
    except UnreadableImage:
        raise
    except Exception as error:  # Each codec has its own ways to reject a damaged file.
        raise UnreadableImage(f"damaged {kind}: {first_line(error)}") from None


def read_picture(path: str | os.PathLike[str], limits: Limits = USUAL) -> Picture:
    try:
        return decode(read_image_file(path, limits), limits)
    except OSError as error:
        raise UnreadableImage(f"{path}: {error.strerror}") from None
    except UnreadableImage as error:
        raise UnreadableImage(f"{path}: {error}") from None


@checking_arguments
def read_image(path: str | os.PathLike[str], *, max_pixels: int = USUAL.max_pixels) -> Pixels:
    """Read an image file as an upright height x width x channels array, in the file's own sample type.

    Raises:
        InputError: The file is missing, damaged, not an image, or larger than `max_pixels`.
    """
    return read_picture(path, Limits(max_pixels=max_pixels)).pixels
