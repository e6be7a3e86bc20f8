"""Each image's group: the user's own, or else the one that its twins form."""

import contextlib
import hashlib
import os
import re
import zipfile
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tutee.config.limits import Limits
from tutee.data.groups import parents
from tutee.data.groups.sketches import Sketches, read_sketches
from tutee.data.groups.twins import Twins, connected, find_twins
from tutee.data.sources.blocks import one_at_a_time
from tutee.data.sources.source import Source
from tutee.system.allocator import keeping_freed_memory
from tutee.system.files import cache_file, store

_DIGITS = re.compile(r"\d+")


class Groups(NamedTuple):
    """Of all the images of a source."""

    first: np.ndarray
    """For each, the first image of its group."""
    digests: np.ndarray
    """0 for one that was not read."""
    twins: Twins


def same_key(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """(pairs, 2): each of these images with the first one that has its key."""
    _, first, place = np.unique(keys, return_index=True, return_inverse=True)
    pairs = np.stack([numbers[first[place]], numbers], 1)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def steps_within_folders(names: Sequence[str]) -> np.ndarray:
    """(pairs, 2): each file and the next in its folder, with numbers in their order, as a video's frames are."""
    keys = [_DIGITS.sub(lambda digits: digits[0].zfill(20), name).rpartition("/") for name in names]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    pairs = [(a, b) for a, b in zip(order, order[1:], strict=False) if keys[a][0] == keys[b][0]]  # noqa: RUF007
    return np.array(pairs, np.int64).reshape(-1, 2)


def twins_of(sketches: Sketches, names: Sequence[str]) -> Twins:
    """Identical images are compared with the others only once. A pair with one parent has a similarity of 0."""
    read = np.flatnonzero(sketches.digests)
    copies = same_key(sketches.digests[read], read)
    compared = np.setdiff1d(np.flatnonzero(sketches.pixels.any((1, 2))), copies[:, 1])
    found = find_twins(sketches.pixels[compared], steps_within_folders([names[n] for n in compared.tolist()]))
    by_names = np.array(parents.derived(names) + parents.tiles(names, sketches.pixels), np.int64).reshape(-1, 2)
    similarity = np.concatenate([np.ones(len(copies)), found.similarity, np.zeros(len(by_names))])
    return Twins(np.concatenate([copies, compared[found.pairs], by_names]), similarity.astype(np.float32))


def _identity(source: Source, numbers: Iterable[int], limits: Limits) -> bytes | None:
    """Changes when one of the files does. None where that cannot be told."""
    digest = hashlib.sha256(ascii(limits).encode())
    for number in numbers:
        if (stamp := source.stamp(number)) is None:
            return None
        digest.update(os.fsencode(f"{stamp}\0"))
    return digest.digest()


def _compare(source: Source, numbers: np.ndarray, limits: Limits, workers: int | None) -> tuple[np.ndarray, Twins]:
    """The digests and the twins of these images, from the cache if it has them."""

    def compared() -> tuple[np.ndarray, Twins]:
        names = [source.index.name(number) for number in numbers.tolist()]
        with keeping_freed_memory(torch.device("cpu")):
            sketches = read_sketches(source, numbers, limits, workers)
            return sketches.digests, twins_of(sketches, names)

    if (identity := _identity(source, numbers.tolist(), limits)) is None:
        return compared()
    file = cache_file("twins-1", identity, ".npz")
    with one_at_a_time(file.parent / "locks" / file.name[:3]):
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(file) as kept:
            return kept["digests"], Twins(kept["pairs"], kept["similarity"])
        digests, twins = compared()
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            store(file, lambda draft: np.savez(draft, digests=digests, pairs=twins.pairs, similarity=twins.similarity))
        return digests, twins


def joined(twins: Twins, stated: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """The first image of each one's group. Of two that the user has `stated` groups for, only copies are joined."""
    first, second = twins.pairs.T
    decided = (stated[first] >= 0) & (stated[second] >= 0) & (digests[first] != digests[second])
    named = np.flatnonzero(stated >= 0)
    return connected(np.concatenate([same_key(stated[named], named), twins.pairs[~decided]]), len(stated))


def find_groups(source: Source, compared: np.ndarray, limits: Limits, workers: int | None) -> Groups:
    """Only the `compared` images are read."""
    digests, twins = np.zeros(len(source), np.uint64), Twins(np.empty((0, 2), np.int64), np.empty(0, np.float32))
    if len(compared):
        digests[compared], twins = _compare(source, compared, limits, workers)
        twins = twins._replace(pairs=compared[twins.pairs])
    codes = source.index.column("group").codes
    return Groups(joined(twins, codes, digests), digests, twins)
