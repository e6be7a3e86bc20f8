"""Images that hold a class for each pixel, rather than a picture."""

import numpy as np

from tutee.data.images.picture import Pixels

_FEW_VALUES = 12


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
