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
BACKGROUND = "background"
"""Among a mask's names, the class of what no shape covers."""
UNLABELLED = "__ignore__"
"""Among a mask's names, LabelMe's word for what does not count."""
_FEW_VALUES = 12


class Mask(NamedTuple):
    """A decoded mask."""

    values: Pixels
    """(H, W): an index, a grey value or a colour."""
    palette: Pixels | None = None
    """The colour of each index, if the file has a palette."""
    lossy: bool = False
    """Whether the file is a JPEG, whose values are only nearly those that were drawn."""
    names: tuple[str, ...] = ()
    """The class of each index, where the annotation names them. The same index may be another class in the next."""

    def name_of(self, value: int) -> str:
        return self.names[value] if value < len(self.names) else UNLABELLED


def packed(colours: Pixels) -> Pixels:
    """Return (..., 3) colours as one number each."""
    red, green, blue = (colours[..., band].astype(np.int64) for band in range(3))
    is_grey = (red == green) & (red == blue)
    return np.where(is_grey, red, COLOUR + (red << 16) + (green << 8) + blue)


def unpacked(values: Pixels) -> Pixels:
    """Return the (..., 3) colours that `packed` made these numbers of."""
    colours = (values[..., None] >> np.array([16, 8, 0])) & 255
    return np.where(values[..., None] >= COLOUR, colours, values[..., None])


def decode_mask(data: bytes, limits: Limits) -> Mask:
    """Decode a file as a mask. Raise UnreadableImage if it is damaged, or if its values cannot be classes."""
    picture = decode(data, limits)
    indexed = _indexed_mask(data, picture.size)
    if indexed is not None:
        return indexed
    pixels = picture.pixels
    if picture.with_alpha is not None:
        pixels = _painted(picture.with_alpha)
    if pixels.dtype.kind == "f":
        pixels = _whole_numbers(pixels)
    bands = pixels.shape[2]
    if bands not in (1, 3):
        raise UnreadableImage(f"a mask has one band or three, and this has {bands}")
    values = pixels[..., 0] if bands == 1 else packed(pixels)
    return Mask(values, lossy=data.startswith(b"\xff\xd8"))


def _indexed_mask(data: bytes, size: tuple[int, int]) -> Mask | None:
    """Return the indices of a file with a palette, or None for any other file."""
    with contextlib.suppress(OSError, Image.DecompressionBombError), warnings.catch_warnings(action="ignore"):
        image = Image.open(io.BytesIO(data))
        if image.mode == "P" and (image.height, image.width) == size:
            palette = np.resize(np.array(image.getpalette() or [0]), (256, 3))
            return Mask(np.array(image), packed(palette))
    return None


def _painted(with_alpha: Pixels) -> Pixels:
    """Drawing tools leave the background transparent. Return the colours of what is painted, and 0 elsewhere."""
    colours = with_alpha[..., :-1]
    alpha = with_alpha[..., -1:]
    # A few levels of alpha are translucent paint, and many are smoothed edges.
    threshold = 0 if len(np.unique(alpha)) <= _FEW_VALUES else alpha.max() // 2
    is_painted = alpha > threshold
    if colours.any() or is_painted.all():
        return colours * is_painted
    return is_painted * np.uint8(255)  # The paint is black, so only alpha tells it from the background.


def _whole_numbers(pixels: Pixels) -> Pixels:
    pixels = np.nan_to_num(pixels, nan=-1).clip(-(2**31), 2**30)
    rounded = np.rint(pixels)
    if np.abs(pixels - rounded).max() > 1e-3:
        raise UnreadableImage("a mask holds whole numbers, and this has fractions")
    return rounded.astype(np.int32)


def looks_like_mask(pixels: Pixels) -> bool:
    """Return whether an image has a few colours, or flat regions, or is black and white with the noise of a JPEG."""
    height, width, bands = pixels.shape
    if bands > 4:
        return False
    rows = pixels[:: max(1, height // 64)]
    grid = rows[:, :: max(1, width // 64)]
    if all(len(np.unique(grid[..., band])) <= _FEW_VALUES for band in range(bands)):
        return True
    like_its_neighbour = (rows[:, 1:] == rows[:, :-1]).all(2)
    if like_its_neighbour.mean() > 0.85:
        return True
    if pixels.dtype != np.uint8:
        return False
    black_or_white = ((rows < 8) | (rows > 247)).all(2)
    return bool(black_or_white.mean() > 0.95)
