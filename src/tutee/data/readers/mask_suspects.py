"""The images that may be masks. Names raise the suspicion, and a look at a few files and their pairing settle it."""

import contextlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tutee.data.catalogue.inventory import Batch, Inventory
from tutee.data.images.masks import looks_like_mask
from tutee.data.sources.source import Source
from tutee.data.words import (
    FILLERS,
    IMAGES,
    MASKS,
    PERHAPS_CLASSES,
    SPLITS,
    says_images,
    says_mask,
    says_overlay,
    stem,
    words,
)
from tutee.system.errors import UnreadableImage

_LOOK_AT = 7
_NAMES_LOOKED_AT = 4096
_PARTNERS_LOOKED_AT = 50_000


class Suspects(NamedTuple):
    """Files of one kind, such as those in one folder."""

    kind: str
    files: np.ndarray
    sure: bool = False
    """Whether they are masks even where they belong to no picture."""
    each_counts: bool = False
    """Whether one that belongs to a picture is a mask, whatever the others are."""


def _spread(numbers: np.ndarray, most: int) -> list[int]:
    """Drawn at random, as even steps through pairs of files would find only one of each pair."""
    return np.random.default_rng(0).choice(numbers, min(most, len(numbers)), replace=False).tolist()


def look_like_masks(source: Source, numbers: np.ndarray) -> bool:
    looks = []
    for number in _spread(numbers, _LOOK_AT):
        with contextlib.suppress(UnreadableImage):
            looks.append(looks_like_mask(source.read(number, reduction=lambda h, w: min(h, w) / 256).pixels))
    return 2 * sum(looks) > len(looks)


def _in_folders(inventory: Inventory, free: np.ndarray) -> Iterator[Suspects]:
    """Folders that are named like masks. One that lies beside a folder called "images" needs no closer look."""
    batches = inventory.batches_of(free)
    beside_images = {(b.root, b.folder[:n]) for b in batches for n, name in enumerate(b.folder) if says_images(name)}
    named: defaultdict[tuple[int, str], list[Batch]] = defaultdict(list)
    for batch in batches:
        for depth, name in enumerate(batch.folder):
            if says_mask(name):  # Folders that differ only by a number, as one for each picture does, are one kind.
                named[depth, re.sub(r"\d+", "0", name)].append(batch)
    for (depth, name), inner in sorted(named.items(), key=lambda entry: entry[0]):
        only_that = all(
            w in MASKS or w in SPLITS or w in FILLERS for w in words(name)
        ) and "labeled" not in name.lower().replace("ll", "l")
        sure = only_that and all((batch.root, batch.folder[:depth]) in beside_images for batch in inner)
        chosen = set(map(id, inner))
        yield Suspects(f"{name}/", inventory.within(lambda batch: id(batch) in chosen) & free, sure)  # noqa: B023


def _by_names(inventory: Inventory, free: np.ndarray) -> Iterator[Suspects]:
    """Files that are named like masks."""
    numbers = np.arange(len(free), dtype=np.int32)[free]
    if not any(says_mask(stem(inventory.file(number))) for number in _spread(numbers, _NAMES_LOOKED_AT)):
        return
    kinds: defaultdict[str, list[int]] = defaultdict(list)
    for number in numbers.tolist():
        if said := [word for word in words(stem(inventory.file(number))) if word in MASKS]:
            kinds[f"*{said[0]}*{inventory.batch(number).suffix}"].append(number)
    for kind, members in kinds.items():
        yield Suspects(kind, inventory.marked(members), each_counts=True)


def _by_extension(inventory: Inventory, free: np.ndarray) -> Iterator[Suspects]:
    """Files that share their names with files of another extension, as x.png does with x.jpg."""
    suffixes = sorted({batch.suffix for batch in inventory.batches_of(free)})
    if len(suffixes) < 2:
        return
    keys = np.zeros(len(free), np.int64)
    for number, name in enumerate(inventory.source.index.names()):
        keys[number] = hash(name[name.rfind("/") + 1 :].partition(".")[0])
    for suffix in suffixes:
        own = free & inventory.ending_in(suffix)
        if (twinned := np.isin(keys[own], keys[free & ~own])).mean() >= 0.8:
            yield Suspects(f"*{suffix}", own)
        elif twinned.any():
            own[own] = twinned
            yield Suspects(f"*{suffix} beside a picture of the same name", own)


def _by_partners(inventory: Inventory, free: np.ndarray) -> Iterator[Suspects]:
    """Files that are named after others: as x_L.png is after x.png, or as target/x.png is after input/x.png."""
    if free.sum() > _PARTNERS_LOOKED_AT:
        return
    stems = {number: stem(inventory.file(number)) for number in np.flatnonzero(free).tolist()}
    uses, kinds, sizes = Counter(stems.values()), defaultdict[str, list[int]](list), Counter[str]()
    for number, name in stems.items():
        batch, tailed = inventory.batch(number), re.fullmatch(r"(.+)([-_.]\d*[^\W\d_][^-_.]*)", name)
        folder = next((f"{part}/" for part in reversed(batch.folder) if part.lower() not in SPLITS), "")
        sizes[folder] += 1
        if tailed and tailed[1] in uses:
            kinds[f"*{tailed[2]}{batch.suffix}"].append(number)
        elif uses[name] > 1 and folder and not folder[0].isdigit():
            kinds[folder].append(number)
    kinds_of_many = {kind: members for kind, members in kinds.items() if len(members) >= max(3, 0.8 * sizes[kind])}
    for kind, members in kinds_of_many.items() if len(kinds_of_many) <= 4 else ():  # More are classes.
        yield Suspects(kind, inventory.marked(members))


def find_suspects(inventory: Inventory, free: np.ndarray) -> list[Suspects]:
    """Among the `free` images. A class may well be called "mask", so a name alone is not enough."""
    found: list[Suspects] = []
    for search in (_in_folders, _by_names, _by_extension, _by_partners):
        like = [
            suspects
            for suspects in search(inventory, free)
            if suspects.sure or look_like_masks(inventory.source, np.flatnonzero(suspects.files))
        ]
        if not like:
            continue
        others = np.flatnonzero(free & ~np.any([suspects.files for suspects in like], axis=0))
        drawings = not len(others) or look_like_masks(inventory.source, others)
        for suspects in like:
            said = set(words(suspects.kind)) & MASKS
            if not suspects.sure and drawings and not (said and len(others)):
                continue  # The pictures look like masks too, so only the names could tell.
            may_be_a_class = said <= PERHAPS_CLASSES or (drawings and words(suspects.kind) == ["mask"])
            sure = suspects.sure or (search is _in_folders and not may_be_a_class)
            found.append(suspects._replace(sure=sure))
            free = free & ~suspects.files
    return found


def find_overlays(inventory: Inventory) -> np.ndarray:
    """Pictures that a tool has drawn the masks over, as LabelMe's label_viz.png."""
    files = inventory.within(lambda batch: any(map(says_overlay, batch.folder[-1:])))
    sampled = _spread(np.arange(len(inventory), dtype=np.int32), _NAMES_LOOKED_AT)
    if any(says_overlay(stem(inventory.file(number))) for number in sampled):
        files |= np.fromiter((says_overlay(stem(inventory.file(n))) for n in range(len(inventory))), bool)
    return files & inventory.unlisted() if 2 * files.sum() < len(inventory) else np.zeros_like(files)


def _folder_words(path: str) -> frozenset[str]:
    return frozenset(w for w in words(path) if w not in MASKS and w not in IMAGES and w not in FILLERS)


def folders_beside(path: str) -> list[str]:
    """Where the masks of a folder of images may be: trainannot beside train, or masks/train beside images/train."""
    found = []
    parent, name = os.path.split(os.path.abspath(path))
    for above, own, below in ((parent, name, ""), (*os.path.split(parent), name)):
        with contextlib.suppress(OSError):
            siblings = [
                n
                for n in sorted(os.listdir(above))
                if n != own and says_mask(n) and _folder_words(n) == _folder_words(own)
            ]
            found += [folder for n in siblings if os.path.isdir(folder := os.path.join(above, n, below))]
    return found
