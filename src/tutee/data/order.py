"""Which images a step trains on: a function of the step and of the position in the batch, never of the rank."""

import numpy as np

from tutee.data.sources.blocks import fits_in_cache
from tutee.data.sources.source import Source
from tutee.system import keyed


class GlobalOrder:
    """All images, shuffled anew in each epoch. Those that do not fill a last batch are left out."""

    sequential = False

    def __init__(self, source: Source, batch_size: int, seed: int) -> None:
        self.images, self.batch_size, self.seed = len(source), batch_size, seed
        self.steps_per_epoch = len(source) // batch_size
        self._shuffled: dict[int, np.ndarray] = {}

    def _of_epoch(self, epoch: int, count: int, purpose: str) -> np.ndarray:
        if epoch not in self._shuffled:  # The one before is still in use while a loader looks ahead.
            self._shuffled = {n: order for n, order in self._shuffled.items() if abs(n - epoch) == 1}
            self._shuffled[epoch] = keyed.permutation(count, self.seed, purpose, epoch)
        return self._shuffled[epoch]

    def numbers(self, step: int, positions: np.ndarray) -> np.ndarray:
        epoch, batch = divmod(step, self.steps_per_epoch)
        return self._of_epoch(epoch, self.images, "order")[batch * self.batch_size + positions]


class ShardOrder(GlobalOrder):
    """The shards in a shuffled row, cut into lanes. Each lane is read in sequence, a shuffled window at a time.

    A lane feeds the same positions of every batch. So a batch mixes distant places, and a rank reads only its lanes.
    """

    sequential = True

    def __init__(self, source: Source, batch_size: int, seed: int, lanes: int, window: int) -> None:
        super().__init__(source, batch_size, seed)
        self.starts, self.window = source.shard_starts(), window
        self.sizes = np.diff(self.starts, append=self.images)
        lanes = min(lanes, batch_size)
        self.borders = np.arange(lanes + 1) * batch_size // lanes

    def numbers(self, step: int, positions: np.ndarray) -> np.ndarray:
        epoch, batch = divmod(step, self.steps_per_epoch)
        lane = np.searchsorted(self.borders, positions, "right") - 1
        first, width = self.borders[lane], np.diff(self.borders)[lane]
        window, place = np.divmod(batch * width + positions - first, self.window)
        slots = np.arange(self.window)
        draws = keyed.uniform(keyed.key(self.seed, "window", epoch, lane, window), self.window)
        draws[window[:, None] * self.window + slots >= (width * self.steps_per_epoch)[:, None]] = 2  # Past its end.
        chosen = np.argsort(draws, axis=1, kind="stable")[np.arange(len(positions)), place]
        # The row starts anywhere, so that a single shard's images also meet others in each epoch.
        turn = int(keyed.key(self.seed, "turn", epoch)[0]) % self.images
        in_row = (turn + first * self.steps_per_epoch + window * self.window + chosen) % self.images
        shards = self._of_epoch(epoch, len(self.starts), "shards")
        ends = np.cumsum(self.sizes[shards])
        found = np.searchsorted(ends, in_row, "right")
        return self.starts[shards[found]] + in_row - (ends - self.sizes[shards])[found]


def order_concerns(source: Source, shuffle: str) -> list[str]:
    if shuffle == "global" and source.reads_blocks and not fits_in_cache(source):
        return ["The shards do not fit in the cache, so a global shuffle is slow; give --set data.shuffle=shards."]
    return []
