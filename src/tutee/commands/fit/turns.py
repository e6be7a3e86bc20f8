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

_LOOK_AT = 1000
_LOSS, _CERTAIN = 0.15, 3.0  # In accuracy, and in standard errors.
_TURNS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "flip": lambda x: x.flip(2),
    "vertical_flip": lambda x: x.flip(1),
    "quarter_turns": lambda x: x.rot90(1, (1, 2)),
}


def harmful_turns(images: Source, numbers: np.ndarray, limits: Limits) -> Table:
    """The `views` settings that switch off each turn after which an image's nearest is far more often another class."""
    numbers = np.sort(numbers[keyed.permutation(len(numbers), "turns")[:_LOOK_AT]])
    coarse = F.avg_pool2d(torch.from_numpy(read_sketches(images, numbers, limits, 0).pixels).float(), 4)
    labels, groups = (torch.from_numpy(x[numbers]) for x in (images.labels(images.classes), images.groups()))

    def right(queries: torch.Tensor) -> torch.Tensor:
        similarity = queries.flatten(1) @ F.normalize(coarse.flatten(1)).T
        return (labels[similarity.masked_fill(groups[:, None] == groups, -torch.inf).argmax(1)] == labels).float()

    losses = {name: right(coarse) - right(turn(coarse)) for name, turn in _TURNS.items()}
    return {
        name: False if name == "quarter_turns" else 0.0
        for name, loss in losses.items()
        if loss.mean() > max(_LOSS, _CERTAIN * float(loss.std()) / math.sqrt(len(loss)))
    }
