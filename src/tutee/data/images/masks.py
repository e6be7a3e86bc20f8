"""Images that hold a class for each pixel, rather than a picture."""

import contextlib
import io
import warnings
from typing import NamedTuple

import numpy as np
from PIL import Image

from tutee.config.limits import Limits
from tutee.data.images.decode import decode
from tutee.data.images.picture import Pixels
from tutee.system.errors import UnreadableImage

COLOUR = 2**32
"""Added to a colour's 0xRRGGBB, so that no index equals it. A grey colour counts as its grey value."""
BACKGROUND, UNLABELLED = "background", "__ignore__"
"""Among a mask's names: what no shape covers, and LabelMe's word for what does not count."""
_FEW_VALUES = 12


class Mask(NamedTuple):
    """A decoded mask."""

    values: Pixels
    """(H, W): an index, a grey value or a colour."""
    palette: Pixels | None = None
    """The colour of each index, if the file has a palette."""
    lossy: bool = False
    names: tuple[str, ...] = ()
    """The class of each index, where the annotation names them. The same index may be another class in the next."""

    def name_of(self, value: int) -> str:
        return self.names[value] if value < len(self.names) else UNLABELLED


def packed(colours: Pixels) -> Pixels:
    """(..., 3) colours as one number each."""
    red, green, blue = (colours[..., band].astype(np.int64) for band in range(3))
    return np.where((red == green) & (red == blue), red, COLOUR + (red << 16) + (green << 8) + blue)


def unpacked(values: Pixels) -> Pixels:
    colours = (values[..., None] >> np.array([16, 8, 0])) & 255
    return np.where(values[..., None] >= COLOUR, colours, values[..., None])


def decode_mask(data: bytes, limits: Limits) -> Mask:
    picture = decode(data, limits)
    with contextlib.suppress(OSError, Image.DecompressionBombError), warnings.catch_warnings(action="ignore"):
        image = Image.open(io.BytesIO(data))
        if image.mode == "P" and image.size[::-1] == picture.size:
            palette = np.resize(np.array(image.getpalette() or [0]), (256, 3))
            return Mask(np.array(image), packed(palette))
    pixels = picture.pixels
    if (stored := picture.with_alpha) is not None:  # Drawing tools leave the background transparent.
        alpha = stored[..., -1:]  # A few levels are translucent paint, and many are smoothed edges.
        painted = alpha > (0 if len(np.unique(alpha)) <= _FEW_VALUES else alpha.max() // 2)
        pixels = stored[..., :-1] * painted if painted.all() or stored[..., :-1].any() else painted * np.uint8(255)
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, nan=-1).clip(-(2**31), 2**30)
        if np.abs(pixels - np.rint(pixels)).max() > 1e-3:
            raise UnreadableImage("a mask holds whole numbers, and this has fractions")
        pixels = np.rint(pixels).astype(np.int32)
    if pixels.shape[2] not in (1, 3):
        raise UnreadableImage(f"a mask has one band or three, and this has {pixels.shape[2]}")
    return Mask(pixels[..., 0] if pixels.shape[2] == 1 else packed(pixels), lossy=data.startswith(b"\xff\xd8"))


def looks_like_mask(pixels: Pixels) -> bool:
    """A few colours, flat regions, or black and white with the noise that JPEG adds."""
    rows = pixels[:: max(1, len(pixels) // 64)]
    if rows.shape[2] > 4:
        return False
    if (
        max(len(np.unique(rows[:, :: max(1, rows.shape[1] // 64), band])) for band in range(rows.shape[2]))
        <= _FEW_VALUES
    ):
        return True
    if np.mean((rows[:, 1:] == rows[:, :-1]).all(2)) > 0.85:
        return True
    return pixels.dtype == np.uint8 and bool(np.mean(((rows < 8) | (rows > 247)).all(2)) > 0.95)
