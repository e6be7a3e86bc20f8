"""The random choices behind each view. Every input path renders these same draws."""

import itertools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tutee.config.settings import Views
from tutee.system import keyed

Role = Literal["first", "second", "local"]
_ROLES: tuple[Role, ...] = ("first", "second", "local")

# Columns of a colour draw. Factors of 1, a hue of 0 and a sigma of 0 change nothing.
BRIGHTNESS, CONTRAST, SATURATION, HUE, ORDER, GREY, SIGMA, SOLARISE = range(8)
ORDERS = list(itertools.permutations((BRIGHTNESS, CONTRAST, SATURATION, HUE)))
LUMA = (0.299, 0.587, 0.114)

_TRIES = 10  # A crop gets this many shapes to try, before it falls back on the centre.
_PLACING_DRAWS = 5
_COLOUR_DRAWS = 10


@dataclass(frozen=True)
class ViewGroup:
    """Views of one size that go through the network together. A role picks a view's size and chances in `Views`."""

    name: str
    roles: tuple[Role, ...]
    crops_of: str | None = None
    """Show the same crops as the group of this name, without any colour change or blur."""
    zoom: int = 1
    """How many times larger each side is."""
    partner: int | None = None
    """The place of a view that shows the image's partner, and not the image itself."""

    @property
    def is_local(self) -> bool:
        return self.roles[0] == "local"

    def size(self, views: Views) -> tuple[int, int]:
        height, width = views.local_size if self.is_local else views.size
        return self.zoom * height, self.zoom * width


class Geometry(NamedTuple):
    """Cut out a box, resize it to `size`, then turn and flip it."""

    top: int
    left: int
    height: int
    width: int
    size: tuple[int, int]
    turns: int
    flip: bool
    vertical_flip: bool


def blur_radius(sigma: float) -> int:
    return math.ceil(3 * sigma)


class Draws:
    """The draws of one group of views for several images."""

    def __init__(self, group: ViewGroup, views: Views, keys: keyed.Keys) -> None:
        self.views = views
        self.size = group.size(views)
        view_keys = keyed.key(keys[:, None], group.crops_of or group.name, np.arange(len(group.roles)))
        numbers = keyed.uniform(view_keys, 2 * _TRIES + _PLACING_DRAWS + _COLOUR_DRAWS)
        colour_start = 2 * _TRIES + _PLACING_DRAWS

        smallest, largest = views.local_area if group.is_local else views.area
        areas = smallest + (largest - smallest) * numbers[..., :_TRIES]
        narrow, wide = np.log(views.aspect)
        aspects = np.exp(narrow + (wide - narrow) * numbers[..., _TRIES : 2 * _TRIES])
        self._shapes = np.sqrt(np.stack([areas / aspects, areas * aspects], -1))
        """(images, views, tries, 2): heights and widths, in units of the side of a square of the image's area."""
        self._placing = numbers[..., 2 * _TRIES : colour_start].tolist()

        if group.crops_of:
            views = views.model_copy(update={"jitter": 0, "grey": 0, "blur": (0, 0, 0), "solarise": (0, 0, 0)})
        self.colour = _colour(group, views, numbers[..., colour_start:])
        """(images, views, 8), with the columns that are named at the top of this file."""

    def geometry(self, image: int, height: int, width: int) -> list[Geometry]:
        """Return each view's crop of an image of this size, distributed as torchvision's RandomResizedCrop."""
        return [self.crop(image, view, height, width) for view in range(len(self._placing[image]))]

    def crop(self, image: int, view: int, height: int, width: int) -> Geometry:
        """Return one of them."""
        views = self.views
        down, across, turn, flip, vertical_flip = self._placing[image][view]
        turns = int(turn * 4) if views.quarter_turns else 0
        size = self.size[::-1] if turns % 2 else self.size
        # Aspect is relative to the view's own shape, or to the image's where the whole of that is squashed to fit.
        stretch = math.sqrt(width / height if views.fit == "squash" else size[1] / size[0])
        side = math.sqrt(height * width)
        for tall, wide in self._shapes[image, view].tolist():
            rows = round(side * tall / stretch)
            columns = round(side * wide * stretch)
            if 0 < rows <= height and 0 < columns <= width:
                top = int(down * (height - rows + 1))
                left = int(across * (width - columns + 1))
                break
        else:  # No shape fits, so take the centre at the nearest aspect that is allowed.
            rows = max(1, min(height, round(width / (views.aspect[0] * stretch**2))))
            columns = max(1, min(width, round(height * views.aspect[1] * stretch**2)))
            top = (height - rows) // 2
            left = (width - columns) // 2
        return Geometry(top, left, rows, columns, size, turns, flip < views.flip, vertical_flip < views.vertical_flip)


def _colour(group: ViewGroup, views: Views, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Turn (images, views, 10) uniform numbers into (images, views, 8) colour draws."""
    roles = [_ROLES.index(role) for role in group.roles]
    colour = np.empty((*numbers.shape[:2], 8))

    unchanged = (1, 1, 1, 0)
    strength = np.array([views.brightness, views.contrast, views.saturation, views.hue])
    is_jittered = numbers[..., 4:5] < views.jitter
    colour[..., :4] = unchanged + (2 * numbers[..., :4] - 1) * strength * is_jittered
    colour[..., ORDER] = np.floor(numbers[..., 5] * len(ORDERS))
    colour[..., GREY] = numbers[..., 6] < views.grey

    low, high = views.blur_sigma
    is_blurred = numbers[..., 8] < np.array(views.blur)[roles]
    colour[..., SIGMA] = (low + (high - low) * numbers[..., 7]) * is_blurred
    colour[..., SOLARISE] = numbers[..., 9] < np.array(views.solarise)[roles]
    return colour
