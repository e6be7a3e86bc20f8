"""JPEG: through OpenCV where that is safe, and at a reduced size where the caller allows it."""

import cv2
import imagecodecs
import numpy as np
from PIL import JpegImagePlugin

from tutee.config.limits import Limits
from tutee.data.images.picture import SIDEWAYS, Picture, Reduction
from tutee.data.images.pillow import open_header, orientation_of, pillow_picture
from tutee.system.errors import UnreadableImage

_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_REDUCTION_FLAGS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}


def read_jpeg(data: bytes, limits: Limits, reduction: Reduction | None) -> Picture:
    """Decode a JPEG upright, at a half, a quarter or an eighth of its size where `reduction` allows."""
    try:
        image = open_header(JpegImagePlugin.JpegImageFile, data, limits)
    except SyntaxError:
        return _read_deep(data, limits)
    if _is_padded_with_zeros(data):
        raise UnreadableImage("truncated JPEG, padded with zeros")
    orientation = orientation_of(image)
    # OpenCV is quicker, but may fill a truncated file with grey. So it only gets files that end properly.
    if image.mode in ("RGB", "L") and data.endswith(_END_OF_IMAGE):
        size = (image.height, image.width)
        upright_size = size[::-1] if orientation in SIDEWAYS else size
        factor = reduction(*upright_size) if reduction else 1
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), _opencv_flags(image.mode, factor))
        if pixels is not None:
            return Picture(np.atleast_3d(pixels), size).upright(orientation)
    return pillow_picture(image).upright(orientation)


def _opencv_flags(mode: str, most_reduction: float) -> int:
    flags = cv2.IMREAD_IGNORE_ORIENTATION
    if mode == "RGB":
        flags |= cv2.IMREAD_COLOR_RGB
    for factor, flag in _REDUCTION_FLAGS.items():
        if factor <= most_reduction:
            return flags | flag
    return flags


def _is_padded_with_zeros(data: bytes) -> bool:
    """An interrupted download leaves a file of the full size, with zeros where its last scan should end."""
    return data.endswith(bytes(16)) and data.rfind(_END_OF_IMAGE) < data.rstrip(b"\0").rfind(_START_OF_SCAN)


def _read_deep(data: bytes, limits: Limits) -> Picture:
    """Pillow does not even open a JPEG of more than eight bits, so its frame header is looked for here."""
    at = 2
    while data[at + 1] not in _FRAME_MARKERS:
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    bits = data[at + 4]
    if bits <= 8 or not data.rstrip(b"\0").endswith(_END_OF_IMAGE):
        raise UnreadableImage("damaged JPEG: its header cannot be read, or it is cut short")
    height = int.from_bytes(data[at + 5 : at + 7])
    width = int.from_bytes(data[at + 7 : at + 9])
    limits.check_shape(height, width)
    return Picture.of(imagecodecs.jpeg8_decode(data), white=2**bits - 1)
