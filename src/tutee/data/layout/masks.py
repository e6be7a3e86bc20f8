"""Finding the masks among the images, and the picture that each belongs to."""

import contextlib
import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from tutee.data.images.masks import looks_like_mask
from tutee.data.layout.inventory import Inventory
from tutee.data.sources.source import Source
from tutee.data.words import FILLERS, IMAGES, MASKS, PERHAPS_CLASSES, SPLITS, Role, says_images, says_mask, stem, words
from tutee.errors import UnreadableImage, some

_LOOK_AT = 7
_NAMES_LOOKED_AT = 4096
_PARTNERS_LOOKED_AT = 50_000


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


def _by_partners(inventory: Inventory, free: np.ndarray) -> Iterator[tuple[str, np.ndarray, bool]]:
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
        yield kind, np.isin(np.arange(len(free)), members), False


def _mostly_paired(inventory: Inventory, suspects: np.ndarray, others: np.ndarray) -> bool:
    keys = {pairing_key(inventory.file(number)) for number in others.tolist()}
    own = [pairing_key(inventory.file(number)) for number in _spread(np.flatnonzero(suspects), 50)]
    return 2 * sum(key in keys or key[:-1] in keys for key in own) > len(own)


def find(inventory: Inventory) -> None:
    """Names raise the suspicion, and a look at a few files settles it: a class may well be called "mask"."""
    kinds = []
    unlisted = inventory.within(lambda batch: not inventory.roots[batch.root].listed)
    for suspects in (_in_folders, _by_names, _by_twins, _by_partners):
        free = inventory.pictures & unlisted
        candidates = [(kind, images & free, sure) for kind, images, sure in suspects(inventory, free)]
        like = [c for c in candidates if c[2] or look_like_masks(inventory.source, np.flatnonzero(c[1]))]
        if not like:
            continue
        others = np.flatnonzero(free & ~np.any([images for _, images, _ in like], axis=0))
        drawings = not len(others) or look_like_masks(inventory.source, others)
        for kind, images, sure in like:
            folder, said = kind.endswith("/") and suspects is _in_folders, set(words(kind)) & MASKS
            if folder and not sure and said <= PERHAPS_CLASSES:
                taken = _mostly_paired(inventory, images, others)
            elif drawings and not sure:  # The pictures look like masks too, so only the names can tell.
                taken = bool(len(others)) and (
                    words(kind) != ["mask"] if folder else bool(said) and _mostly_paired(inventory, images, others)
                )
            else:
                taken = True
            if images.any() and taken:
                inventory.roles[images] = Role.MASK
                kinds.append(kind)
    if kinds:
        count = int(((inventory.roles == Role.MASK) & ~inventory.named_as(Role.MASK)).sum())
        inventory.say(
            "masks", f"{count:,} masks are not trained on ({some(kinds, 3)}); --masks none takes them for pictures."
        )


def _folder_words(path: str) -> frozenset[str]:
    return frozenset(w for w in words(path) if w not in MASKS and w not in IMAGES and w not in FILLERS)


def _preference(inventory: Inventory, mask: int) -> float:
    """Among several masks of one picture: class numbers before colours, and an expert's before a field of view."""
    said = {*words(stem(inventory.file(mask))), *words("/".join(inventory.batch(mask).folder[-1:]))}
    return len(said & {"label", "manual", "gt", "truth", "semantic", "class"}) - 2 * len(said & {"instance", "object"})


def say_pairs(inventory: Inventory) -> None:
    if inventory.masks is None:
        return
    paired, count = np.flatnonzero(inventory.masks >= 0), int((inventory.roles == Role.MASK).sum())
    if 0 < len(paired) < count:
        picture, mask = (inventory.source.path(int(n)) for n in (paired[0], inventory.masks[paired[0]]))
        inventory.say(
            "masks",
            f"{len(paired):,} masks belong to a picture, as {mask} does to {picture}; --masks chooses others.",
        )
    elif not len(paired):
        inventory.say("masks", "No mask has the name of exactly one picture, so none can be used for segmentation.")


def pair(inventory: Inventory, masks: np.ndarray) -> None:
    """A mask belongs to the picture of its name. Among several, to the one whose folder is named most like its own."""
    if not masks.any():
        return
    folders = [_folder_words(os.path.abspath(inventory.place(batch.root, batch.folder))) for batch in inventory.batches]
    # nnU-Net numbers a picture's channels, and not its mask's.
    channelled = all("_0000." in inventory.file(n) for n in _spread(np.flatnonzero(inventory.pictures), 20))
    exact: dict[tuple[frozenset[str], tuple[str, ...]], int] = {}
    anywhere: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for number in np.flatnonzero(inventory.pictures).tolist():
        key = pairing_key(
            re.sub(r"_0000(?=\.)(?<=\d_0000)", "", inventory.file(number)) if channelled else inventory.file(number)
        )
        exact.setdefault((folders[inventory.batch_of[number]], key), number)
        anywhere[key].append(number)

    @functools.cache
    def likeness(batch: int, other: int) -> float:
        ours, theirs = ({w for w in folders[n] if w not in SPLITS} for n in (batch, other))
        parts = [
            {SPLITS[w] for w in folders[n] - folders[m] if w in SPLITS} for n, m in ((batch, other), (other, batch))
        ]
        return -1 if all(parts) and parts[0] != parts[1] else len(ours & theirs) / max(1, len(ours | theirs))

    paired, best = np.full(len(masks), -1, np.int32), dict[int, tuple[float, float]]()
    for mask in np.flatnonzero(masks).tolist():
        batch, key = inventory.batch_of[mask], pairing_key(inventory.file(mask))
        if key not in anywhere:  # An ending that marks masks, as CamVid's "_L" does.
            key = key[:-1] if key[:-1] in anywhere else pairing_key(stem(inventory.file(mask)).rpartition("_")[0])
        if (picture := exact.get((folders[batch], key))) is not None:
            ranked = [(2.0, picture)]
        else:
            ranked = sorted(((likeness(batch, inventory.batch_of[n]), n) for n in anywhere.get(key, ())), reverse=True)
        if ranked and ranked[0][0] >= 0 and (len(ranked) == 1 or ranked[0][0] > ranked[1][0]):
            fit, picture = ranked[0]
            if (merit := (_preference(inventory, mask), fit)) > best.get(picture, (-np.inf, 0)):
                best[picture], paired[picture] = merit, mask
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
