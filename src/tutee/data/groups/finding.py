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

from tutee.allocator import keeping_freed_memory
from tutee.config.limits import Limits
from tutee.data.groups.sketches import Sketches, read_sketches
from tutee.data.groups.twins import Twins, connected, find_twins
from tutee.data.sources.blocks import one_at_a_time
from tutee.data.sources.source import Source
from tutee.files import cache_file, store

_DIGITS = re.compile(r"\d+")
_AUGMENTED = re.compile(r"([^/]+)\.rf\.[0-9a-zA-Z]{16,}\.\w+$")  # Roboflow names each variant after its parent.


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
    """Identical images are compared with the others only once."""
    read = np.flatnonzero(sketches.digests)
    copies = same_key(sketches.digests[read], read)
    compared = np.setdiff1d(np.flatnonzero(sketches.pixels.any((1, 2))), copies[:, 1])
    found = find_twins(sketches.pixels[compared], steps_within_folders([names[n] for n in compared.tolist()]))
    similarity = np.concatenate([np.ones(len(copies), np.float32), found.similarity])
    return Twins(np.concatenate([copies, compared[found.pairs]]), similarity)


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


def _by_parents(source: Source, numbers: np.ndarray) -> np.ndarray:
    found = ((number, _AUGMENTED.search(source.index.name(number))) for number in numbers.tolist())
    parents = {number: match[1] for number, match in found if match}
    return same_key(np.array(list(parents.values()), str), np.array(list(parents), np.int64))


def find_groups(source: Source, compared: np.ndarray, limits: Limits, workers: int | None) -> Groups:
    """Only the `compared` images are read. Of two that the user has put in different groups, only copies are joined."""
    digests, twins = np.zeros(len(source), np.uint64), Twins(np.empty((0, 2), np.int64), np.empty(0, np.float32))
    if len(compared):
        digests[compared], twins = _compare(source, compared, limits, workers)
        twins = twins._replace(pairs=compared[twins.pairs])
    codes = source.index.column("group").codes
    stated = np.flatnonzero(codes >= 0)
    found = np.concatenate([twins.pairs, _by_parents(source, compared)])
    decided = (codes[found] >= 0).all(1) & (digests[found[:, 0]] != digests[found[:, 1]])
    pairs = np.concatenate([same_key(codes[stated], stated), found[~decided]])
    return Groups(connected(pairs, len(source)), digests, twins)
