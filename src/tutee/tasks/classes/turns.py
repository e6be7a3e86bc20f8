"""Whether mirroring or turning an image changes its class, as it does for arrows and for left and right hands."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional as F

from tutee.config.limits import Limits
from tutee.config.tables import Table
from tutee.data.groups.sketches import read_sketches
from tutee.data.sources.source import Source
from tutee.system import keyed

_MAX_IMAGES = 1000
# A turn is harmful if it costs this much accuracy, and this many standard errors.
_MIN_LOSS = 0.15
_MIN_ERRORS = 3.0
_SWITCHED_OFF = {"flip": 0.0, "vertical_flip": 0.0, "quarter_turns": False}
_TURNS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "flip": lambda x: x.flip(2),
    "vertical_flip": lambda x: x.flip(1),
    "quarter_turns": lambda x: x.rot90(1, (1, 2)),
}


def harmful_turns(images: Source, numbers: np.ndarray, limits: Limits) -> Table:
    """Return `views` settings that switch off each turn after which an image's nearest is often of another class."""
    numbers = np.sort(numbers[keyed.permutation(len(numbers), "turns")[:_MAX_IMAGES]])
    sketches = torch.from_numpy(read_sketches(images, numbers, limits, 0).pixels)
    coarse = F.avg_pool2d(sketches.float(), 4)
    labels = torch.from_numpy(images.labels(images.classes)[numbers])
    groups = torch.from_numpy(images.groups()[numbers])

    def hits(queries: torch.Tensor) -> torch.Tensor:
        similarities = queries.flatten(1) @ F.normalize(coarse.flatten(1)).T
        nearest = similarities.masked_fill(groups[:, None] == groups, -torch.inf).argmax(1)
        return (labels[nearest] == labels).float()

    settings = {}
    for name, turn in _TURNS.items():
        lost = hits(coarse) - hits(turn(coarse))
        standard_error = float(lost.std()) / math.sqrt(len(lost))
        if lost.mean() > max(_MIN_LOSS, _MIN_ERRORS * standard_error):
            settings[name] = _SWITCHED_OFF[name]
    return settings
