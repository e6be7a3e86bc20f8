"""The stream of batches. Each is a function of its step, so a resume needs nothing but the step."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from tutee.data.augment.views import Batch, ViewMaker
from tutee.data.order import GlobalOrder
from tutee.data.sources.blocks import fits_in_cache
from tutee.data.workers import PREFETCH, in_workers
from tutee.system.devices import sent

# Workers hand over pieces of a batch, so that the memory in flight does not grow with the batch.
PIECE_BYTES = 16 * 2**20
_FETCH_STEPS_AHEAD = 16


class Loader(Dataset[Batch]):
    """The images at `positions` of every step's batch."""

    def __init__(self, maker: ViewMaker, order: GlobalOrder, positions: np.ndarray) -> None:
        self.maker, self.order = maker, order
        # In a global shuffle, a block that the cache cannot keep would be fetched again for each of its images.
        self._prefetches = maker.source.is_remote and (order.sequential or fits_in_cache(maker.source))
        self.image_bytes = sum(map(math.prod, maker.shapes(1).values())) * np.dtype(maker.dtype).itemsize
        pieces = min(len(positions), math.ceil(len(positions) * self.image_bytes / PIECE_BYTES))
        self.pieces = np.array_split(positions, pieces)

    def __getitem__(self, item: tuple[int, int]) -> Batch:
        step, positions = item[0], self.pieces[item[1]]
        numbers = self.order.numbers(step, positions)
        if self._prefetches:
            self.maker.source.prefetch([*numbers, *self.order.numbers(step + _FETCH_STEPS_AHEAD, positions)])
        return self.maker.make(numbers, step // self.order.steps_per_epoch)

    def _ahead(self, workers: int) -> int:
        """Pieces that each worker makes in advance: enough for a whole batch to be ready in time."""
        return max(PREFETCH, math.ceil(len(self.pieces) / max(workers, 1)))

    def shared_bytes(self, workers: int) -> int:
        """The most that is in flight between the workers and this process."""
        pieces = workers * self._ahead(workers) + 2 * len(self.pieces) if workers else 0
        return pieces * len(self.pieces[0]) * self.image_bytes

    def batches(
        self, steps: range, workers: int, device: torch.device, span: Callable[[str], Any] = contextlib.nullcontext
    ) -> Iterator[Batch]:
        order = ((step, piece) for step in steps for piece in range(len(self.pieces)))
        pieces = in_workers(self, order, workers, pin=device.type == "cuda", ahead=self._ahead(workers))

        def copied() -> Iterator[Batch]:
            for _ in steps:
                made = [next(pieces) for _ in self.pieces]
                with span("copy"):
                    batch = _join(made, device)
                yield batch

        yield from one_ahead(copied(), device) if device.type == "cuda" else copied()


def one_ahead(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Each batch is copied on a stream of its own while the one before it trains."""
    runtime = torch.get_device_module(device)
    copying = runtime.Stream()

    def fetch() -> Batch | None:
        with runtime.stream(copying):
            return next(batches, None)

    upcoming = fetch()
    while (batch := upcoming) is not None:
        (training := runtime.current_stream()).wait_stream(copying)
        for pixels in (*batch.pixels.values(), *batch.carried.values()):
            if pixels.is_cuda:  # Otherwise a later copy could reuse its memory while the step still reads it.
                pixels.record_stream(training)
        upcoming = fetch()
        yield batch


def _join(made: list[Batch], device: torch.device) -> Batch:
    for piece in made:
        piece.pixels = {name: sent(pixels, device) for name, pixels in piece.pixels.items()}
        piece.carried = {name: values.to(device) for name, values in piece.carried.items()}
    if len(made) == 1:
        return made[0]
    return Batch(
        {name: torch.cat([piece.pixels[name] for piece in made]) for name in made[0].pixels},
        {name: np.concatenate([piece.colour[name] for piece in made]) for name in made[0].colour},
        made[0].largest_sigma,
        {path: reason for piece in made for path, reason in piece.unreadable.items()},
        {name: torch.cat([piece.carried[name] for piece in made]) for name in made[0].carried},
    )
