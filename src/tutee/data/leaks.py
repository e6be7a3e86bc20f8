"""A quick look for held-out files that are also training files."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from tutee.data.sources.derived import Tiled
from tutee.data.sources.source import Source
from tutee.errors import UnreadableImage, some

_SAMPLE = 256
_MOST_FILES, _MOST_IN_BLOCKS, _MOST_BYTES = 50_000, 256, 2**30


def _digests(source: Source, numbers: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    for number in numbers:
        with contextlib.suppress(UnreadableImage):
            yield number, hashlib.sha256(source.read_content(number)).digest()


def leak_notices(train: Source, val: Source | None) -> list[str]:
    """Only files of the same size need comparing. Where those are too many to read, it says so."""
    if not val:
        return []
    train, val = (part.whole if isinstance(part, Tiled) else part for part in (train, val))
    sampled = np.fromiter(val.spread(_SAMPLE), np.intp)
    sampled = sampled[np.isin(val.index.sizes[sampled], train.index.sizes)]
    alike = np.flatnonzero(np.isin(train.index.sizes, val.index.sizes[sampled]))
    read = alike[np.cumsum(train.index.sizes[alike]) <= _MOST_BYTES]
    read = read[: _MOST_IN_BLOCKS if train.is_remote else _MOST_FILES]
    trained = {digest for _, digest in _digests(train, read.tolist())}
    if leaked := [val.path(number) for number, digest in _digests(val, sampled.tolist()) if digest in trained]:
        return [
            f"{len(leaked)} sampled held-out images are also training images ({some(leaked, 1)}), which inflates "
            "every score; `tutee check` lists all."
        ]
    if len(read) < len(alike):
        return [
            f"Only {len(read):,} of {len(alike):,} training images were searched for copies of held-out ones; "
            "`tutee check` searches all."
        ]
    return []
