"""From Pillow's images to pictures."""

import io
import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from tutee.config.limits import Limits
from tutee.data.images.picture import Picture


def open_header(image_class: Any, data: bytes, limits: Limits) -> Any:
    """Open a file with its format's own class, and check its size before any pixel is decoded.

    `Image.open` would apply Pillow's pixel limit, which belongs to the user's program.
    """
    image = image_class(io.BytesIO(data))
    limits.check_shape(image.height, image.width)
    return image


def orientation_of(image: Image.Image) -> int:
    """Return the image's EXIF orientation, or 1 if it has none."""
    if "exif" not in image.info:
        return 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Damaged camera metadata is common, and the pixels are still good.
        try:
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
        except (ValueError, TypeError, SyntaxError, OSError):
            return 1


def pillow_picture(image: Image.Image) -> Picture:
    """Return a Pillow image as grey or RGB samples at their own depth, not yet upright."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        return Picture.of(np.array(image))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return Picture.shown(np.array(image.convert(mode)))
