"""A frozen backbone's features of the training windows, which wait in a scratch file while a head is fitted."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.augment.render_mask import pick
from tutee.features.extractor import Extractor
from tutee.nets.segmentation_head import loss_size
from tutee.system import keyed
from tutee.system.errors import InputError
from tutee.system.terminal import Advance
from tutee.tasks.masks.images import WindowedImages
from tutee.tasks.masks.segmenting import WINDOWS_AT_ONCE

SCRATCH_BYTES = 4 * 2**30
_MIN_WINDOWS = 8


class _Crops(NamedTuple):
    pixels: Tensor


@dataclass
class _Chooser:
    """Picks the labelled windows. Where there is no room for all, each image gives a random part of its own."""

    images: WindowedImages
    room: int
    advance: Advance
    masks: list[np.ndarray] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    took_all: bool = True

    def __iter__(self) -> Iterator[_Crops]:
        windows = self.images.windows
        for place, image in enumerate(self.images):
            masks = [pick(image.classes[box.seen], loss_size(windows.size)) for box in windows.boxes(image.shape)]
            shuffled = keyed.permutation(len(masks), "windows", image.number)
            labelled = [window for window in shuffled if masks[window].max() >= 0]
            fair_share = math.ceil((self.room - len(self.masks)) / (len(self.images.numbers) - place))
            taken = labelled[:fair_share]

            self.took_all = self.took_all and len(taken) == len(labelled)
            self.masks.extend(masks[window] for window in taken)
            self.numbers.extend([image.number] * len(taken))
            if taken:
                yield from map(_Crops, image.crops[taken].split(WINDOWS_AT_ONCE))
            self.advance(1)


@dataclass
class WindowFeatures:
    """The features and the masks of the training windows."""

    rows: np.ndarray
    """(windows, values) in fp16, with each window's grids one after another."""
    shapes: list[tuple[int, ...]]
    """Of those grids."""
    masks: Tensor
    images: np.ndarray
    """The number of each window's image."""
    groups: np.ndarray
    complete: bool
    """Whether every window fitted into the scratch file."""

    @classmethod
    def of(cls, extractor: Extractor, images: WindowedImages, advance: Advance) -> "WindowFeatures":
        shapes = extractor.grid_shapes()
        room = max(_MIN_WINDOWS, SCRATCH_BYTES // (2 * sum(map(math.prod, shapes))))
        chooser = _Chooser(images, room, advance)
        with tempfile.TemporaryFile() as file:
            for _, grids in extractor.stream(chooser):
                file.write(torch.cat([grid.flatten(1) for grid in grids], dim=1).half().cpu().numpy().data)
            if not chooser.masks:
                raise InputError("the training masks have no labelled pixel")
            file.flush()
            rows = np.memmap(file, np.float16, "r").reshape(len(chooser.masks), -1)
        numbers = np.array(chooser.numbers)
        masks = torch.from_numpy(np.stack(chooser.masks))
        return cls(rows, shapes, masks, numbers, images.source.groups()[numbers], chooser.took_all)

    def batch(self, rows: np.ndarray, device: torch.device) -> tuple[list[Tensor], Tensor]:
        """Return the grids and the masks of these windows."""
        flat = torch.from_numpy(self.rows[rows]).to(device).split([math.prod(shape) for shape in self.shapes], dim=1)
        grids = [grid.float().unflatten(1, shape) for grid, shape in zip(flat, self.shapes, strict=True)]
        return grids, self.masks[rows].to(device).long()

    def set_aside(self, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the windows to fit on, and those of a share of the groups to judge on. One group is never divided."""
        distinct = np.unique(self.groups)
        count = min(math.ceil(share * len(distinct)), len(distinct) - 1)
        aside = np.isin(self.groups, distinct[keyed.permutation(len(distinct), seed, "aside")[:count]])
        return np.flatnonzero(~aside), np.flatnonzero(aside)
