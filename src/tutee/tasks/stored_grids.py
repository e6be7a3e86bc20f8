"""A frozen backbone's grids of many windows, which wait in a scratch file while a head is fitted."""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.features.extractor import Extractor

SCRATCH_BYTES = 4 * 2**30
_MIN_WINDOWS = 8


class SomeCrops(NamedTuple):
    """A batch for an extractor."""

    pixels: Tensor


def room_for(extractor: Extractor) -> int:
    """Return how many windows fit into the scratch file."""
    return max(_MIN_WINDOWS, SCRATCH_BYTES // (2 * sum(map(math.prod, extractor.grid_shapes()))))


@dataclass(frozen=True)
class StoredGrids:
    """The windows in the order in which they came."""

    rows: np.ndarray
    """(windows, values) in fp16, with each window's grids one after another."""
    shapes: list[tuple[int, ...]]

    @classmethod
    def of(cls, extractor: Extractor, batches: Iterable[SomeCrops]) -> "StoredGrids":
        shapes = extractor.grid_shapes()
        values = sum(map(math.prod, shapes))
        with tempfile.TemporaryFile() as file:
            for _, grids in extractor.stream(batches):
                file.write(torch.cat([grid.flatten(1) for grid in grids], dim=1).half().cpu().numpy().data)
            file.flush()
            if not file.tell():
                return cls(np.empty((0, values), np.float16), shapes)
            return cls(np.memmap(file, np.float16, "r").reshape(-1, values), shapes)

    def __len__(self) -> int:
        return len(self.rows)

    def grids(self, rows: np.ndarray, device: torch.device) -> list[Tensor]:
        flat = torch.from_numpy(self.rows[rows]).to(device).split([math.prod(shape) for shape in self.shapes], dim=1)
        return [grid.float().unflatten(1, shape) for grid, shape in zip(flat, self.shapes, strict=True)]

    def standardisers(self, rows: np.ndarray, device: torch.device) -> list["Standardiser"]:
        """Measure each grid's channels on these windows."""
        standardisers = []
        for grid in self.grids(rows, device):
            variance, mean = torch.var_mean(grid.flatten(0, 2), 0, correction=0)
            standardisers.append(Standardiser(mean, (variance + 0.01 * variance.mean() + 1e-8).rsqrt()))
        return standardisers


class Standardiser(NamedTuple):
    """Brings the channels of one grid to a mean of 0 and about the same spread."""

    mean: Tensor
    gain: Tensor

    def apply_dropping(self, grid: Tensor, dropout: float, random: np.random.Generator) -> None:
        """Standardise in place, and drop this share of each window's channels."""
        kept = torch.from_numpy(random.random((len(grid), 1, 1, len(self.gain))) >= dropout).to(grid.device)
        grid.sub_(self.mean).mul_(self.gain * kept / (1 - dropout))

    def fold_into(self, projection: torch.nn.Module) -> None:
        """Let a linear layer on standardised features take them as they are."""
        weight, bias = projection.parameters()
        weight.mul_(self.gain)
        bias.sub_(weight @ self.mean)
