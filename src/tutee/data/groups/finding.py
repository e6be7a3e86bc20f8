"""Each image's group: the user's own, or else the one that its twins form."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tutee.config.limits import Limits
from tutee.data.groups import parents
from tutee.data.groups.sketches import Sketches, read_sketches
from tutee.data.groups.twins import Twins, connected, find_twins
from tutee.data.sources.source import Source
from tutee.system.allocator import keeping_freed_memory
from tutee.system.cache import Entry

_DIGITS = re.compile(r"\d+")


class Groups(NamedTuple):
    """The groups of all the images of a source."""

    first: np.ndarray
    """For each image, the number of the first image of its group."""
    digests: np.ndarray
    """A digest of each image's pixels, or 0 if it was not read."""
    twins: Twins


class _Comparison(NamedTuple):
    """What comparing some images found."""

    digests: np.ndarray
    twins: Twins


def find_groups(source: Source, compared: np.ndarray, limits: Limits, workers: int | None) -> Groups:
    """Group all images of a source, by what it states and by their twins. Only the `compared` images are read."""
    digests = np.zeros(len(source), np.uint64)
    twins = Twins.none()
    if len(compared):
        found = _cached_comparison(source, compared, limits, workers)
        digests[compared] = found.digests
        twins = Twins(compared[found.twins.pairs], found.twins.similarity)
    stated = source.index.column("group").codes
    return Groups(joined(twins, stated, digests, source.index.column("video").codes), digests, twins)


def joined(twins: Twins, stated: np.ndarray, digests: np.ndarray, videos: np.ndarray) -> np.ndarray:
    """Return the first image of each image's group.

    `stated` has the user's own group of each image, or -1. Two images that both have one are joined as twins only if
    they are exact copies. `videos` has the video of each frame, or -1; a video is never parted.
    """
    first, second = twins.pairs.T
    overruled = (stated[first] >= 0) & (stated[second] >= 0) & (digests[first] != digests[second])
    named = np.flatnonzero(stated >= 0)
    frames = np.flatnonzero(videos >= 0)
    pairs = np.concatenate([same_key(stated[named], named), same_key(videos[frames], frames), twins.pairs[~overruled]])
    return connected(pairs, len(stated))


def twins_of(sketches: Sketches, names: Sequence[str]) -> Twins:
    """Find the exact copies, the twins by their pixels, and the images whose names give them one parent.

    Copies have a similarity of 1, and a pair with one parent has 0.
    """
    read = np.flatnonzero(sketches.digests)
    copies = same_key(sketches.digests[read], read)

    not_blank = np.flatnonzero(sketches.pixels.any((1, 2)))
    compared = np.setdiff1d(not_blank, copies[:, 1])  # Of identical images, the first stands for all.
    steps = steps_within_folders([names[number] for number in compared.tolist()])
    by_pixels = find_twins(sketches.pixels[compared], steps)

    by_names = _as_pairs(parents.derived(names) + parents.tiles(names, sketches.pixels))

    pairs = np.concatenate([copies, compared[by_pixels.pairs], by_names])
    similarity = np.concatenate([np.ones(len(copies)), by_pixels.similarity, np.zeros(len(by_names))])
    return Twins(pairs, similarity.astype(np.float32))


def same_key(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Pair each of the images `numbers` with the first one that has the same key. The result is (pairs, 2)."""
    _, first, place = np.unique(keys, return_index=True, return_inverse=True)
    pairs = np.stack([numbers[first[place]], numbers], 1)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def steps_within_folders(names: Sequence[str]) -> np.ndarray:
    """Pair each file with the next in its folder. Numbers in the names count in their order, as a video's frames do."""
    padded = (_DIGITS.sub(lambda digits: digits[0].zfill(20), name) for name in names)
    keys = [name.rpartition("/") for name in padded]
    folders = [folder for folder, _, _ in keys]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return _as_pairs([(one, after) for one, after in itertools.pairwise(order) if folders[one] == folders[after]])


def _as_pairs(pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs, np.int64).reshape(-1, 2)


def _cached_comparison(source: Source, numbers: np.ndarray, limits: Limits, workers: int | None) -> _Comparison:
    key = _cache_key(source, numbers.tolist(), limits)
    if key is None:
        return _compare(source, numbers, limits, workers)
    entry = Entry("twins-2", key)
    with entry.lock():
        cached = entry.get_arrays()
        if cached is not None:
            digests, pairs, similarity = cached
            return _Comparison(digests, Twins(pairs, similarity))
        found = _compare(source, numbers, limits, workers)
        entry.put_arrays(found.digests, found.twins.pairs, found.twins.similarity)
        return found


def _cache_key(source: Source, numbers: Iterable[int], limits: Limits) -> bytes | None:
    """Return a digest that changes when one of the files does, or None if the source cannot tell."""
    digest = hashlib.sha256(ascii(limits).encode())
    for number in numbers:
        stamp = source.stamp(number)
        if stamp is None:
            return None
        digest.update(os.fsencode(f"{stamp}\0"))
    return digest.digest()


def _compare(source: Source, numbers: np.ndarray, limits: Limits, workers: int | None) -> _Comparison:
    names = [source.index.name(number) for number in numbers.tolist()]
    with keeping_freed_memory(torch.device("cpu")):
        sketches = read_sketches(source, numbers, limits, workers)
        return _Comparison(sketches.digests, twins_of(sketches, names))
