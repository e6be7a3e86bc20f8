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

_TRIES = 10


@dataclass(frozen=True)
class ViewGroup:
    """Views of one size that go through the network together. A role picks a view's size and chances in `Views`."""

    name: str
    roles: tuple[Role, ...]
    crops_of: str | None = None
    """Show the same crops as the group of this name, without any colour change or blur."""
    zoom: int = 1
    """How many times larger each side is."""

    def size(self, views: Views) -> tuple[int, int]:
        height, width = views.local_size if self.roles[0] == "local" else views.size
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
        numbers = keyed.uniform(view_keys, 2 * _TRIES + 15)
        low, high = views.local_area if group.roles[0] == "local" else views.area
        areas = low + (high - low) * numbers[..., :_TRIES]
        narrow, wide = np.log(views.aspect)
        aspects = np.exp(narrow + (wide - narrow) * numbers[..., _TRIES : 2 * _TRIES])
        self._shapes = np.sqrt(np.stack([areas / aspects, areas * aspects], -1))
        self._placing = numbers[..., 2 * _TRIES : 2 * _TRIES + 5].tolist()
        if group.crops_of:
            views = views.model_copy(update={"jitter": 0, "grey": 0, "blur": (0, 0, 0), "solarise": (0, 0, 0)})
        self.colour = _colour(group, views, numbers[..., 2 * _TRIES + 5 :])
        """(images, views, 8)"""

    def geometry(self, image: int, height: int, width: int) -> list[Geometry]:
        """Each view's crop of an image of this size, distributed as torchvision's RandomResizedCrop."""
        views, found = self.views, []
        side = math.sqrt(height * width)
        for view, (down, across, turn, flip, vertical_flip) in enumerate(self._placing[image]):
            turns = int(turn * 4) if views.quarter_turns else 0
            size = (self.size[1], self.size[0]) if turns % 2 else self.size
            # Aspect is relative to the view's own shape, or to the image's where the whole of that is squashed to fit.
            stretch = math.sqrt(width / height if views.fit == "squash" else size[1] / size[0])
            for tall, wide in self._shapes[image, view].tolist():
                h, w = round(side * tall / stretch), round(side * wide * stretch)
                if 0 < h <= height and 0 < w <= width:
                    top, left = int(down * (height - h + 1)), int(across * (width - w + 1))
                    break
            else:
                h = max(1, min(height, round(width / (views.aspect[0] * stretch**2))))
                w = max(1, min(width, round(height * views.aspect[1] * stretch**2)))
                top, left = (height - h) // 2, (width - w) // 2
            found.append(Geometry(top, left, h, w, size, turns, flip < views.flip, vertical_flip < views.vertical_flip))
        return found


def _colour(group: ViewGroup, views: Views, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    roles = [_ROLES.index(role) for role in group.roles]
    colour = np.empty((*numbers.shape[:2], 8))
    strength = np.array([views.brightness, views.contrast, views.saturation, views.hue])
    colour[..., :4] = (1, 1, 1, 0) + (2 * numbers[..., :4] - 1) * strength * (numbers[..., 4:5] < views.jitter)
    colour[..., ORDER] = np.floor(numbers[..., 5] * len(ORDERS))
    colour[..., GREY] = numbers[..., 6] < views.grey
    low, high = views.blur_sigma
    colour[..., SIGMA] = (low + (high - low) * numbers[..., 7]) * (numbers[..., 8] < np.array(views.blur)[roles])
    colour[..., SOLARISE] = numbers[..., 9] < np.array(views.solarise)[roles]
    return colour
