"""Random numbers as a pure function of a key, so that there is no generator state to save or to split.

A key is folded together from the seed, the step or epoch, the sample and a purpose. The hash is SplitMix64's.
Stored runs resume only while these functions return the same bits.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]

GOLDEN = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def _scramble(x: Keys) -> Keys:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MULTIPLIERS[0])
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MULTIPLIERS[1])
    return x ^ (x >> np.uint64(31))


def key(*parts: int | str | NDArray[np.integer]) -> Keys:
    """Fold numbers, names and arrays (which broadcast) into keys of at least one dimension."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        value = zlib.crc32(part.encode()) if isinstance(part, str) else part
        state = _scramble(state + np.uint64(GOLDEN) + np.asarray(value).astype(np.uint64))
    return state


def uniform(keys: Keys, count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1) for each key: shape (*keys.shape, count)."""
    counters = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(GOLDEN)
    return (_scramble(keys[..., None] + counters) >> np.uint64(11)) * 2.0**-53


def permutation(size: int, *parts: int | str) -> NDArray[np.intp]:
    """The numbers below `size`, shuffled."""
    return np.argsort(key(*parts, np.arange(size)), kind="stable")
