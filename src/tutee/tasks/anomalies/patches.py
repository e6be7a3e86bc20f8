"""The good images' patch features, which wait in a scratch file while the bank is chosen."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tutee.features.extractor import Extractor
from tutee.system.terminal import Advance
from tutee.tasks.anomalies.bank import on_one_grid
from tutee.tasks.stored_grids import SCRATCH_BYTES
from tutee.tasks.windowed import WindowedImages, by_image

_LEAST_IMAGES = 20  # However large they are, since the usual promise takes 19.


@dataclass(frozen=True)
class Patches:
    """The images are in the order in which they were read."""

    values: np.ndarray
    """(patches, all depths' channels) in fp16."""
    widths: list[int]
    numbers: np.ndarray
    """The images' numbers in their source."""
    starts: np.ndarray
    """Each image's first patch, and then the number of all."""
    window_sizes: list[int]
    """How many patches each of an image's windows has."""

    @classmethod
    def of(cls, extractor: Extractor, images: WindowedImages, advance: Advance) -> "Patches":
        """Read images until the scratch file is full."""
        widths = [shape[-1] for shape in extractor.grid_shapes()]
        numbers: list[int] = []
        starts = [0]
        window_sizes = []
        with tempfile.TemporaryFile() as file:
            for image, batches in by_image(extractor, images, lambda *levels: torch.cat(on_one_grid(levels), -1)):
                for grids in batches:
                    file.write(grids.half().contiguous().cpu().numpy().data)
                numbers.append(image.number)
                starts.append(file.tell() // (2 * sum(widths)))
                window_sizes.append((starts[-1] - starts[-2]) // len(image.crops))
                advance(1)
                if file.tell() > SCRATCH_BYTES and len(numbers) >= _LEAST_IMAGES:
                    break
            file.flush()
            values = np.memmap(file, np.float16, "r").reshape(-1, sum(widths))
        return cls(values, widths, np.array(numbers), np.array(starts), window_sizes)

    def owners(self, rows: np.ndarray) -> np.ndarray:
        """Return the place of the image that each of these patches is from."""
        return np.searchsorted(self.starts, rows, "right") - 1

    def take(self, rows: np.ndarray | slice, device: torch.device) -> list[Tensor]:
        """Return these patches at each depth."""
        return list(torch.from_numpy(np.array(self.values[rows])).to(device).float().split(self.widths, 1))

    def windows(self, place: int) -> Iterator[slice]:
        borders = range(self.starts[place], self.starts[place + 1] + 1, self.window_sizes[place])
        return itertools.starmap(slice, itertools.pairwise(borders))
