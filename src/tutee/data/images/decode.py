"""The one decoder: bytes to an upright height x width x channels array, chosen by content and never by name."""

import io
import math
import os
from collections.abc import Callable
from typing import Any

import cv2
import imagecodecs
import numpy as np
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Jpeg2KImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    WebPImagePlugin,
)

from tutee.config.limits import USUAL, Limits
from tutee.data.images.dicom import read_dicom
from tutee.data.images.formats import FORMATS, HEAD, format_of
from tutee.data.images.image_file import read_image_file
from tutee.data.images.jpeg import read_jpeg
from tutee.data.images.picture import Picture, Pixels, Reduction, bands_last
from tutee.data.images.pillow import open_header, orientation_of, pillow_picture
from tutee.data.images.tiff import read_tiff
from tutee.system.arguments import PathLike, checking_arguments
from tutee.system.errors import UnreadableImage, first_line

_Reader = Callable[[bytes, Limits], Picture]


def _by_pillow(image_class: Any, read_deep: Callable[[bytes], Picture | None] = lambda _: None) -> _Reader:
    """Return the reader of one of Pillow's formats.

    Pillow drops all but eight bits of colour. `read_deep` reads a file that has more, and returns None for any other.
    """

    def read(data: bytes, limits: Limits) -> Picture:
        image = open_header(image_class, data, limits)
        orientation = orientation_of(image)
        picture = read_deep(data) or pillow_picture(image)
        return picture.upright(orientation)

    return read


def _deep_png(data: bytes) -> Picture | None:
    bits = data[24]
    if bits != 16:
        return None
    return Picture.shown(imagecodecs.png_decode(data))


def _deep_avif(data: bytes) -> Picture | None:
    flags = data[data.find(b"av1C") + 6]
    is_deep = flags & 0x40
    if not is_deep:
        return None
    bits = 12 if flags & 0x20 else 10
    return Picture.shown(imagecodecs.avif_decode(data, index=0), white=2**bits - 1)


def _deep_pnm(data: bytes) -> Picture | None:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.dtype == np.uint8:
        return None
    if pixels.ndim == 3:
        pixels = pixels[..., ::-1]  # OpenCV gives BGR.
    return Picture.of(pixels)


def _read_jpeg_2000(data: bytes, limits: Limits) -> Picture:
    # Pillow reads no more than four bands, so the size comes from the code stream's own header.
    header = data.index(b"\xff\x4f\xff\x51")
    width = int.from_bytes(data[header + 8 : header + 12])
    height = int.from_bytes(data[header + 12 : header + 16])
    bands = int.from_bytes(data[header + 40 : header + 42])
    limits.check_shape(height, width, bands)
    pixels = imagecodecs.jpeg2k_decode(data, planar=False)
    names_its_channels = b"cdef" in data[:header]
    if bands in (2, 4) and names_its_channels:
        has_alpha = "A" in Jpeg2KImagePlugin.Jpeg2KImageFile(io.BytesIO(data)).mode
        if has_alpha and pixels.dtype == np.uint8:
            return Picture.shown(pixels)
    return Picture.of(pixels)


def _read_heic(data: bytes, limits: Limits) -> Picture:
    import pillow_heif

    file = pillow_heif.open_heif(io.BytesIO(data))  # It turns the image upright, and gives photographs in eight bits.
    width, height = file.size
    limits.check_shape(height, width)
    return Picture.shown(np.array(file))


def _read_npy(data: bytes, limits: Limits) -> Picture:
    file = io.BytesIO(data)
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if len(shape) not in (2, 3) or dtype.kind not in "buif" or not math.prod(shape):
        raise UnreadableImage(f"a NumPy array of {dtype} with shape {shape}, not one image; save each image apart")
    stand_in = np.broadcast_to(0, shape)  # It has the array's shape, and takes no memory.
    height, width, *bands = bands_last(stand_in).shape
    limits.check_shape(height, width, math.prod(bands))
    array = bands_last(np.load(io.BytesIO(data), allow_pickle=False))
    if array.dtype == bool:
        array = array.astype(np.uint8) * 255
    return Picture.of(array)


_READERS: dict[str, _Reader] = {
    "PNG": _by_pillow(PngImagePlugin.PngImageFile, _deep_png),
    "GIF": _by_pillow(GifImagePlugin.GifImageFile),
    "BMP": _by_pillow(BmpImagePlugin.BmpImageFile),
    "WebP": _by_pillow(WebPImagePlugin.WebPImageFile),
    "AVIF": _by_pillow(AvifImagePlugin.AvifImageFile, _deep_avif),
    "PNM": _by_pillow(PpmImagePlugin.PpmImageFile, _deep_pnm),
    "TIFF": read_tiff,
    "JPEG 2000": _read_jpeg_2000,
    "HEIC": _read_heic,
    "DICOM": read_dicom,
    "NumPy": _read_npy,
}


def decode(data: bytes, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
    """Decode a file's bytes. A JPEG is decoded at a half, quarter or eighth of its size where `reduction` allows."""
    kind = format_of(data[:HEAD])
    command = FORMATS[kind].missing
    if command:
        raise UnreadableImage(f"reading {kind} needs more packages: {command}")
    try:
        if kind == "JPEG":
            return read_jpeg(data, limits, reduction)
        return _READERS[kind](data, limits)
    except UnreadableImage:
        raise
    except Exception as error:  # Each codec has its own ways to reject a damaged file.
        raise UnreadableImage(f"damaged {kind}: {first_line(error)}") from None


def read_picture(path: str | os.PathLike[str], limits: Limits = USUAL) -> Picture:
    """Read and decode a file. Raise UnreadableImage, which names the file, if that fails."""
    try:
        return decode(read_image_file(path, limits), limits)
    except OSError as error:
        raise UnreadableImage(f"{path}: {error.strerror}") from None
    except UnreadableImage as error:
        raise UnreadableImage(f"{path}: {error}") from None


@checking_arguments
def read_image(path: PathLike, *, max_pixels: int = USUAL.max_pixels) -> Pixels:
    """Read an image file as an upright height x width x channels array, in the file's own sample type.

    Raises:
        InputError: The file is missing, damaged, not an image, or larger than `max_pixels`.
    """
    return read_picture(path, Limits(max_pixels=max_pixels)).pixels
