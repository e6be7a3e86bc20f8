"""A view's geometry for a mask, whose values are classes and so are picked and never mixed."""

import numpy as np

from tutee.data.augment.draws import Geometry
from tutee.data.images.picture import Pixels


def pick(classes: Pixels, size: tuple[int, int]) -> Pixels:
    """Resize a mask. Each new pixel takes the class that lies under its centre."""
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(classes.shape, size, strict=True))
    return classes[rows[:, None], columns]


def render(classes: Pixels, geometry: Geometry) -> Pixels:
    """Apply one view's geometry to an (H, W) mask."""
    top, left, height, width = geometry[:4]
    view = pick(classes[top : top + height, left : left + width], geometry.size)
    view = np.rot90(view, geometry.turns)
    if geometry.flip:
        view = view[:, ::-1]
    if geometry.vertical_flip:
        view = view[::-1]
    return view
