"""A frozen backbone's features of the training windows, with their masks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tutee.data.augment.render_mask import pick
from tutee.features.extractor import Extractor
from tutee.nets.segmentation_head import loss_size
from tutee.system import keyed
from tutee.system.errors import InputError
from tutee.system.terminal import Advance
from tutee.tasks.stored_grids import SomeCrops, StoredGrids, room_for
from tutee.tasks.windowed import WINDOWS_AT_ONCE, WindowedImages


@dataclass
class _Chooser:
    """Picks the labelled windows. Where there is no room for all, each image gives a random part of its own."""

    images: WindowedImages
    room: int
    advance: Advance
    masks: list[np.ndarray] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    took_all: bool = True

    def __iter__(self) -> Iterator[SomeCrops]:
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
                yield from map(SomeCrops, image.crops[taken].split(WINDOWS_AT_ONCE))
            self.advance(1)


@dataclass
class WindowFeatures:
    """The features and the masks of the training windows."""

    stored: StoredGrids
    masks: Tensor
    images: np.ndarray
    """The number of each window's image."""
    groups: np.ndarray
    complete: bool
    """Whether every window fitted into the scratch file."""

    @classmethod
    def of(cls, extractor: Extractor, images: WindowedImages, advance: Advance) -> "WindowFeatures":
        chooser = _Chooser(images, room_for(extractor), advance)
        stored = StoredGrids.of(extractor, chooser)
        if not chooser.masks:
            raise InputError("the training masks have no labelled pixel")
        numbers = np.array(chooser.numbers)
        masks = torch.from_numpy(np.stack(chooser.masks))
        return cls(stored, masks, numbers, images.source.groups()[numbers], chooser.took_all)

    def batch(self, rows: np.ndarray, device: torch.device) -> tuple[list[Tensor], Tensor]:
        """Return the grids and the masks of these windows."""
        return self.stored.grids(rows, device), self.masks[rows].to(device).long()

    def set_aside(self, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the windows to fit on, and those of a share of the groups to judge on. One group is never divided."""
        distinct = np.unique(self.groups)
        count = min(math.ceil(share * len(distinct)), len(distinct) - 1)
        aside = np.isin(self.groups, distinct[keyed.permutation(len(distinct), seed, "aside")[:count]])
        return np.flatnonzero(~aside), np.flatnonzero(aside)
