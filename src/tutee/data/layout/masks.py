"""Finding the masks among the images, and the picture that each belongs to."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tutee.data.images.masks import looks_like_mask
from tutee.data.layout.inventory import Inventory
from tutee.data.sources.source import Source
from tutee.data.words import FILLERS, IMAGES, MASKS, SPLITS, Role, says_images, says_mask, stem, words
from tutee.errors import UnreadableImage, some

_LOOK_AT = 7
_NAMES_LOOKED_AT = 4096


def _spread(numbers: np.ndarray, most: int) -> list[int]:
    """Drawn at random, as even steps through pairs of files would find only one of each pair."""
    return np.random.default_rng(0).choice(numbers, min(most, len(numbers)), replace=False).tolist()


def look_like_masks(source: Source, numbers: np.ndarray) -> bool:
    looks = []
    for number in _spread(numbers, _LOOK_AT):
        with contextlib.suppress(UnreadableImage):
            looks.append(looks_like_mask(source.read(number, reduction=lambda h, w: min(h, w) / 256).pixels))
    return 2 * sum(looks) > len(looks)


def pairing_key(file: str) -> tuple[str, ...]:
    """Equal for "7_sat.jpg", "7_mask.png", "mask_7.png" and "7_gtFine_color.png"."""
    kept: list[str] = []
    for word in words(stem(file)):
        if word in MASKS and kept:
            break
        if word not in MASKS and word not in IMAGES and word not in SPLITS:
            kept.append(word)
    return tuple(kept[:-2] if kept[-2:] == ["8", "bit"] else kept)


def _in_folders(inventory: Inventory, free: np.ndarray) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Folders that are named like masks. One that lies beside a folder called "images" needs no closer look."""
    batches = inventory.batches_of(free)
    beside_images = {(b.root, b.folder[:n]) for b in batches for n, name in enumerate(b.folder) if says_images(name)}
    named = {(n, name) for batch in batches for n, name in enumerate(batch.folder) if says_mask(name)}
    for depth, name in sorted(named):
        inner = [batch for batch in batches if batch.folder[depth : depth + 1] == (name,)]
        only_that = all(
            w in MASKS or w in SPLITS or w in FILLERS for w in words(name)
        ) and "labeled" not in name.lower().replace("ll", "l")
        sure = only_that and all((batch.root, batch.folder[:depth]) in beside_images for batch in inner)
        yield f"{name}/", inventory.within(lambda b, d=depth, n=name: b.folder[d : d + 1] == (n,)), sure  # type: ignore[misc]


def _by_names(inventory: Inventory, free: np.ndarray) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Files that are named like masks."""
    numbers = np.arange(len(free), dtype=np.int32)[free]
    if not any(says_mask(stem(inventory.file(number))) for number in _spread(numbers, _NAMES_LOOKED_AT)):
        return
    kinds: defaultdict[str, list[int]] = defaultdict(list)
    for number in numbers.tolist():
        if said := [word for word in words(stem(inventory.file(number))) if word in MASKS]:
            kinds[f"*{said[0]}*{inventory.batch(number).suffix}"].append(number)
    for kind, members in kinds.items():
        yield kind, np.isin(np.arange(len(free)), members), False


def _by_twins(inventory: Inventory, free: np.ndarray) -> Iterator[tuple[str, np.ndarray, bool]]:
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
            yield f"*{suffix}", own, False
        elif twinned.any():
            own[own] = twinned
            yield f"*{suffix} beside a picture of the same name", own, False


def find(inventory: Inventory) -> None:
    """Names raise the suspicion, and a look at a few files settles it: a class may well be called "mask"."""
    kinds = []
    unlisted = inventory.within(lambda batch: not inventory.roots[batch.root].listed)
    for suspects in (_in_folders, _by_names, _by_twins):
        free = inventory.pictures & unlisted
        candidates = [(kind, images & free, sure) for kind, images, sure in suspects(inventory, free)]
        like = [c for c in candidates if c[2] or look_like_masks(inventory.source, np.flatnonzero(c[1]))]
        if not like:
            continue
        others = np.flatnonzero(free & ~np.any([images for _, images, _ in like], axis=0))
        drawings = not len(others) or look_like_masks(inventory.source, others)
        for kind, images, sure in like:
            if images.any() and (
                sure or not drawings or (len(others) and kind.endswith("/") and words(kind) != ["mask"])
            ):
                inventory.roles[images] = Role.MASK
                kinds.append(kind)
    if kinds:
        count = int(((inventory.roles == Role.MASK) & ~inventory.named_as(Role.MASK)).sum())
        inventory.say(
            "masks", f"{count:,} masks are not trained on ({some(kinds, 3)}); --masks none takes them for pictures."
        )


def _folder_words(path: str) -> frozenset[str]:
    return frozenset(w for w in words(path) if w not in MASKS and w not in IMAGES and w not in FILLERS)


def pair(inventory: Inventory, masks: np.ndarray) -> None:
    """A mask belongs to the picture of its name. Among several, to the one whose folder is named most like its own."""
    if not masks.any():
        return
    folders = [_folder_words(os.path.abspath(inventory.place(batch.root, batch.folder))) for batch in inventory.batches]
    exact: dict[tuple[frozenset[str], tuple[str, ...]], int] = {}
    anywhere: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for number in np.flatnonzero(inventory.pictures).tolist():
        key = pairing_key(inventory.file(number))
        exact.setdefault((folders[inventory.batch_of[number]], key), number)
        anywhere[key].append(number)

    @functools.cache
    def likeness(batch: int, other: int) -> float:
        ours, theirs = ({w for w in folders[n] if w not in SPLITS} for n in (batch, other))
        parts = [
            {SPLITS[w] for w in folders[n] - folders[m] if w in SPLITS} for n, m in ((batch, other), (other, batch))
        ]
        return -1 if all(parts) and parts[0] != parts[1] else len(ours & theirs) / max(1, len(ours | theirs))

    paired, best = np.full(len(masks), -1, np.int32), np.full(len(masks), -1.0)
    for mask in np.flatnonzero(masks).tolist():
        batch, key = inventory.batch_of[mask], pairing_key(inventory.file(mask))
        key = key if key in anywhere else key[:-1]  # A last word that marks masks, as CamVid's "_L" does.
        if (picture := exact.get((folders[batch], key))) is not None:
            ranked = [(2.0, picture)]
        else:
            ranked = sorted(((likeness(batch, inventory.batch_of[n]), n) for n in anywhere.get(key, ())), reverse=True)
        if ranked and (len(ranked) == 1 or ranked[0][0] > ranked[1][0]) and ranked[0][0] > best[ranked[0][1]]:
            best[ranked[0][1]], paired[ranked[0][1]] = ranked[0][0], mask
    inventory.masks = paired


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
