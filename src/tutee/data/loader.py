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
    """Makes the views of the images at `positions` of every step's batch."""

    def __init__(self, maker: ViewMaker, order: GlobalOrder, positions: np.ndarray) -> None:
        self.maker = maker
        self.order = order
        # In a global shuffle, a block that the cache cannot keep would be fetched again for each of its images.
        self._prefetches = maker.source.is_remote and (order.sequential or fits_in_cache(maker.source))
        self.image_bytes = sum(map(math.prod, maker.shapes(1).values())) * np.dtype(maker.dtype).itemsize
        pieces = min(len(positions), math.ceil(len(positions) * self.image_bytes / PIECE_BYTES))
        self.pieces = np.array_split(positions, pieces)

    def __getitem__(self, item: tuple[int, int]) -> Batch:
        """Make one piece of a batch. `item` has the step and the number of the piece."""
        step, piece = item
        positions = self.pieces[piece]
        numbers = self.order.numbers(step, positions)
        if self._prefetches:
            self.maker.source.prefetch([*numbers, *self.order.numbers(step + _FETCH_STEPS_AHEAD, positions)])
        return self.maker.make(numbers, step // self.order.steps_per_epoch)

    def _ahead(self, workers: int) -> int:
        """Return how many pieces each worker makes in advance, so that a whole batch is ready in time."""
        return max(PREFETCH, math.ceil(len(self.pieces) / max(workers, 1)))

    def shared_bytes(self, workers: int) -> int:
        """Return the most bytes that are in flight between the workers and this process."""
        if not workers:
            return 0
        pieces = workers * self._ahead(workers) + 2 * len(self.pieces)
        return pieces * len(self.pieces[0]) * self.image_bytes

    def batches(
        self, steps: range, workers: int, device: torch.device, span: Callable[[str], Any] = contextlib.nullcontext
    ) -> Iterator[Batch]:
        """Yield the batch of each step on the device. `span` is opened around each copy, for a profile."""
        order = ((step, piece) for step in steps for piece in range(len(self.pieces)))
        pieces = in_workers(self, order, workers, pin=device.type == "cuda", ahead=self._ahead(workers))

        def copied() -> Iterator[Batch]:
            for _ in steps:
                made = [next(pieces) for _ in self.pieces]
                with span("copy"):
                    batch = _join(made, device)
                yield batch

        if device.type == "cuda":
            yield from one_ahead(copied(), device)
        else:
            yield from copied()


def one_ahead(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Yield the batches, and copy each on a stream of its own while the one before it trains."""
    runtime = torch.get_device_module(device)
    copying = runtime.Stream()

    def fetch() -> Batch | None:
        with runtime.stream(copying):
            return next(batches, None)

    upcoming = fetch()
    while upcoming is not None:
        batch = upcoming
        training = runtime.current_stream()
        training.wait_stream(copying)
        for pixels in (*batch.pixels.values(), *batch.carried.values()):
            if pixels.is_cuda:  # Otherwise a later copy could reuse its memory while the step still reads it.
                pixels.record_stream(training)
        upcoming = fetch()
        yield batch


def _join(pieces: list[Batch], device: torch.device) -> Batch:
    """Copy the pieces to the device, and join them there into one batch."""
    for piece in pieces:
        piece.pixels = {name: sent(pixels, device) for name, pixels in piece.pixels.items()}
        piece.carried = {name: sent(values, device) for name, values in piece.carried.items()}
    first = pieces[0]
    if len(pieces) == 1:
        return first
    batch = Batch(largest_sigma=first.largest_sigma)
    for name in first.pixels:
        batch.pixels[name] = torch.cat([piece.pixels[name] for piece in pieces])
    for name in first.colour:
        batch.colour[name] = np.concatenate([piece.colour[name] for piece in pieces])
    for name in first.carried:
        batch.carried[name] = torch.cat([piece.carried[name] for piece in pieces])
    for piece in pieces:
        batch.unreadable |= piece.unreadable
    return batch
