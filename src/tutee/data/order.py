"""Which images a step trains on: a function of the step and of the position in the batch, never of the rank."""

import logging

import numpy as np

from tutee.data.sources.blocks import fits_in_cache
from tutee.data.sources.source import Source
from tutee.system import keyed

logger = logging.getLogger(__name__)


class GlobalOrder:
    """All images, shuffled anew in each epoch. Those that do not fill a last batch are left out."""

    sequential = False

    def __init__(self, source: Source, batch_size: int, seed: int) -> None:
        self.images = len(source)
        self.batch_size = batch_size
        self.seed = seed
        self.steps_per_epoch = len(source) // batch_size
        self._permutations: dict[int, np.ndarray] = {}

    def _permutation(self, epoch: int, count: int, purpose: str) -> np.ndarray:
        if epoch not in self._permutations:
            # The epoch before is still in use while a loader looks ahead.
            self._permutations = {other: kept for other, kept in self._permutations.items() if abs(other - epoch) == 1}
            self._permutations[epoch] = keyed.permutation(count, self.seed, purpose, epoch)
        return self._permutations[epoch]

    def numbers(self, step: int, positions: np.ndarray) -> np.ndarray:
        """Return the numbers of the images at these positions of the step's batch."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        return self._permutation(epoch, self.images, "order")[batch * self.batch_size + positions]


class ShardOrder(GlobalOrder):
    """The shards in a shuffled row, cut into lanes. Each lane is read in sequence, a shuffled window at a time.

    A lane feeds the same positions of every batch. So a batch mixes distant places, and a rank reads only its lanes.
    """

    sequential = True

    def __init__(self, source: Source, batch_size: int, seed: int, lanes: int, window: int) -> None:
        super().__init__(source, batch_size, seed)
        self.window = window
        self.shard_starts = source.shard_starts()
        self.shard_sizes = np.diff(self.shard_starts, append=self.images)
        lanes = min(lanes, batch_size)
        self.lane_borders = np.arange(lanes + 1) * batch_size // lanes
        """The first position in a batch that each lane feeds, and then the batch's size."""

    def numbers(self, step: int, positions: np.ndarray) -> np.ndarray:
        epoch, batch = divmod(step, self.steps_per_epoch)
        lanes = np.searchsorted(self.lane_borders, positions, "right") - 1
        first_positions = self.lane_borders[lanes]
        widths = np.diff(self.lane_borders)[lanes]
        in_lane = batch * widths + positions - first_positions
        in_lane = self._shuffled_within_windows(epoch, lanes, in_lane, lengths=widths * self.steps_per_epoch)
        # The row starts anywhere, so that a single shard's images also meet others in each epoch.
        offset = int(keyed.key(self.seed, "turn", epoch)[0]) % self.images
        in_row = (offset + first_positions * self.steps_per_epoch + in_lane) % self.images
        return self._images_at(epoch, in_row)

    def _shuffled_within_windows(
        self, epoch: int, lanes: np.ndarray, places: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """Return the place to read for each of these places, in lanes of these lengths."""
        windows, in_window = np.divmod(places, self.window)
        window_starts = windows * self.window
        draws = keyed.uniform(keyed.key(self.seed, "window", epoch, lanes, windows), self.window)
        past_the_end = window_starts[:, None] + np.arange(self.window) >= lengths[:, None]
        draws[past_the_end] = 2  # These sort last, where no place reaches them.
        shuffled = np.argsort(draws, axis=1, kind="stable")
        return window_starts + shuffled[np.arange(len(places)), in_window]

    def _images_at(self, epoch: int, places: np.ndarray) -> np.ndarray:
        """Return the numbers of the images at these places of the epoch's row of shards."""
        row = self._permutation(epoch, len(self.shard_starts), "shards")
        sizes = self.shard_sizes[row]
        ends = np.cumsum(sizes)
        found = np.searchsorted(ends, places, "right")
        in_shard = places - (ends - sizes)[found]
        return self.shard_starts[row[found]] + in_shard


def warn_of_slow_shuffle(source: Source, shuffle: str) -> None:
    """Log a warning if this value of `data.shuffle` would fetch the same blocks again and again."""
    if shuffle == "global" and source.reads_blocks and not fits_in_cache(source):
        logger.warning(
            "The shards do not fit in the cache, so a global shuffle is slow; give --set data.shuffle=shards."
        )
