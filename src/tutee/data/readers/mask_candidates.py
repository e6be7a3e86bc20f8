"""Finding the images that may be masks: first by their names, and then by the pixels of a few of them."""

import contextlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tutee.data.catalogue.inventory import FileSet, Inventory, compact_numbers_of, numbers_of
from tutee.data.images.masks import looks_like_mask
from tutee.data.sources.source import Source
from tutee.data.words import (
    AMBIGUOUS_MASK_WORDS,
    FILLER_WORDS,
    IMAGE_WORDS,
    MASK_WORDS,
    SPLIT_WORDS,
    says_images,
    says_mask,
    says_overlay,
    stem,
    words,
)
from tutee.system.errors import UnreadableImage

_SAMPLE_IMAGES = 7
_SAMPLE_SIDE = 256
_SAMPLE_NAMES = 4096
_MAX_FILES_FOR_PARTNERS = 50_000
_MAX_KINDS_OF_PARTNERS = 4  # More folders whose files share their names are classes.
_NAME_WITH_SUFFIX = re.compile(r"(?P<name>.+)(?P<suffix>[-_.]\d*[^\W\d_][^-_.]*)")


class Candidates(NamedTuple):
    """Files of one kind that may be masks, such as those in one folder."""

    pattern: str
    """What they have in common, such as "masks/" or "*_L.png"."""
    files: np.ndarray
    """For each image, whether it is one of them."""
    is_certain: bool = False
    """Whether they are masks even if they belong to no picture."""
    judged_singly: bool = False
    """Whether one that belongs to a picture is a mask, whatever the others turn out to be."""


def all_files(candidates: Iterable[Candidates]) -> np.ndarray:
    """Return for each image whether it is among any of these candidates."""
    return np.any([kind.files for kind in candidates], axis=0)


def _sample(numbers: np.ndarray, size: int) -> list[int]:
    """Draw at random, because even steps through pairs of files would find only one of each pair."""
    return np.random.default_rng(0).choice(numbers, min(size, len(numbers)), replace=False).tolist()


def look_like_masks(source: Source, numbers: np.ndarray) -> bool:
    """Return whether most images in a small sample of these look like masks."""
    votes = []
    for number in _sample(numbers, _SAMPLE_IMAGES):
        with contextlib.suppress(UnreadableImage):
            image = source.read(number, reduction=lambda height, width: min(height, width) / _SAMPLE_SIDE)
            votes.append(looks_like_mask(image.pixels))
    return 2 * sum(votes) > len(votes)


def _says_only_masks(name: str) -> bool:
    if "labeled" in name.lower().replace("ll", "l"):  # Such a folder holds the pictures that have labels.
        return False
    return all(word in MASK_WORDS or word in SPLIT_WORDS or word in FILLER_WORDS for word in words(name))


def _by_folder(inventory: Inventory, free: np.ndarray) -> Iterator[Candidates]:
    """Yield the folders that are named like masks. One that lies beside a folder called "images" is certain."""
    parents_of_images = set()
    by_folder: defaultdict[tuple[int, str], set[FileSet]] = defaultdict(set)
    for files in inventory.file_sets_of(free):
        for depth, name in enumerate(files.folder):
            if says_images(name):
                parents_of_images.add((files.root, files.folder[:depth]))
            if says_mask(name):  # Folders that differ only by a number, as one for each picture does, are one kind.
                by_folder[depth, re.sub(r"\d+", "0", name)].add(files)

    for depth, name in sorted(by_folder):
        file_sets = by_folder[depth, name]
        beside_images = all((files.root, files.folder[:depth]) in parents_of_images for files in file_sets)
        inside = inventory.where(file_sets.__contains__)
        yield Candidates(f"{name}/", inside & free, is_certain=beside_images and _says_only_masks(name))


def _by_file_name(inventory: Inventory, free: np.ndarray) -> Iterator[Candidates]:
    """Yield the files that are named like masks."""
    sample = _sample(compact_numbers_of(free), _SAMPLE_NAMES)
    if not any(says_mask(stem(inventory.file_name(number))) for number in sample):
        return

    by_pattern: defaultdict[str, list[int]] = defaultdict(list)
    for number in numbers_of(free):
        mask_words = [word for word in words(stem(inventory.file_name(number))) if word in MASK_WORDS]
        if mask_words:
            by_pattern[f"*{mask_words[0]}*{inventory.file_set(number).extension}"].append(number)
    for pattern, numbers in by_pattern.items():
        yield Candidates(pattern, inventory.among(numbers), judged_singly=True)


def _by_extension(inventory: Inventory, free: np.ndarray) -> Iterator[Candidates]:
    """Yield the files that share their names with files of another extension, as x.png does with x.jpg."""
    extensions = sorted({files.extension for files in inventory.file_sets_of(free)})
    if len(extensions) < 2:
        return
    # Hashes take far less memory than a million names.
    stems = (name[name.rfind("/") + 1 :].partition(".")[0] for name in inventory.source.index.names())
    hashes = np.fromiter(map(hash, stems), np.int64, len(free))

    for extension in extensions:
        files = free & inventory.with_extension(extension)
        has_namesake = np.isin(hashes[files], hashes[free & ~files])
        if has_namesake.mean() >= 0.8:
            yield Candidates(f"*{extension}", files)
        elif has_namesake.any():
            files[files] = has_namesake
            yield Candidates(f"*{extension} beside a picture of the same name", files)


def _folder_pattern(files: FileSet) -> str:
    """Return the innermost folder that is not a part of the split, with a slash; or nothing."""
    for name in reversed(files.folder):
        if name.lower() not in SPLIT_WORDS:
            return f"{name}/"
    return ""


def _by_partner(inventory: Inventory, free: np.ndarray) -> Iterator[Candidates]:
    """Yield the files that are named after others: as x_L.png is after x.png, or target/x.png after input/x.png."""
    if free.sum() > _MAX_FILES_FOR_PARTNERS:
        return
    stems = {number: stem(inventory.file_name(number)) for number in numbers_of(free)}
    uses = Counter(stems.values())

    by_pattern: defaultdict[str, list[int]] = defaultdict(list)
    folder_sizes: Counter[str] = Counter()
    for number, name in stems.items():
        files = inventory.file_set(number)
        folder = _folder_pattern(files)
        folder_sizes[folder] += 1
        suffixed = _NAME_WITH_SUFFIX.fullmatch(name)
        if suffixed and suffixed["name"] in uses:
            by_pattern[f"*{suffixed['suffix']}{files.extension}"].append(number)
        elif uses[name] > 1 and folder and not folder[0].isdigit():
            by_pattern[folder].append(number)

    common = [each for each, numbers in by_pattern.items() if len(numbers) >= max(3, 0.8 * folder_sizes[each])]
    if len(common) <= _MAX_KINDS_OF_PARTNERS:
        for pattern in common:
            yield Candidates(pattern, inventory.among(by_pattern[pattern]))


def _judged(inventory: Inventory, free: np.ndarray, kinds: list[Candidates], are_folders: bool) -> list[Candidates]:
    """Return the kinds that look like masks where the other images do not, or whose names leave no doubt."""
    source = inventory.source
    kinds = [kind for kind in kinds if kind.is_certain or look_like_masks(source, np.flatnonzero(kind.files))]
    if not kinds:
        return []
    others = np.flatnonzero(free & ~all_files(kinds))
    if len(others) == 0:
        return [kind for kind in kinds if kind.is_certain]
    # If the pictures are drawings or documents, they look like masks too, and only the names can tell.
    are_drawings = look_like_masks(source, others)

    kept = []
    for kind in kinds:
        mask_words = MASK_WORDS.intersection(words(kind.pattern))
        may_be_a_class = mask_words <= AMBIGUOUS_MASK_WORDS or (are_drawings and words(kind.pattern) == ["mask"])
        if are_folders and not may_be_a_class:
            kept.append(kind._replace(is_certain=True))
        elif kind.is_certain or mask_words or not are_drawings:
            kept.append(kind)
    return kept


def find_candidates(inventory: Inventory, free: np.ndarray) -> list[Candidates]:
    """Return the kinds of `free` images that may be masks. A class may be called "mask", so a name is not enough."""
    found = []
    for search in (_by_folder, _by_file_name, _by_extension, _by_partner):
        for kind in _judged(inventory, free, list(search(inventory, free)), are_folders=search is _by_folder):
            found.append(kind)
            free = free & ~kind.files
    return found


def find_overlays(inventory: Inventory) -> np.ndarray:
    """Return for each image whether a tool has drawn a mask over it, as on LabelMe's label_viz.png."""

    def is_named_like_one(number: int) -> bool:
        return says_overlay(stem(inventory.file_name(number)))

    count = len(inventory)
    overlays = inventory.where(lambda files: says_overlay(files.folder_name))
    if any(map(is_named_like_one, _sample(np.arange(count, dtype=np.int32), _SAMPLE_NAMES))):
        overlays |= np.fromiter(map(is_named_like_one, range(count)), bool)
    if 2 * overlays.sum() >= count:  # So many are the data itself.
        return np.zeros(count, bool)
    return overlays & inventory.unlisted()


def _distinguishing_words(name: str) -> set[str]:
    return set(words(name)) - MASK_WORDS - IMAGE_WORDS - FILLER_WORDS


def _mask_siblings(folder: str) -> list[str]:
    """Return the paths beside a folder that are named like it, but for a word for masks."""
    parent, name = os.path.split(folder)
    try:
        siblings = [other for other in sorted(os.listdir(parent)) if other != name and says_mask(other)]
    except OSError:
        return []
    wanted = _distinguishing_words(name)
    return [os.path.join(parent, other) for other in siblings if _distinguishing_words(other) == wanted]


def mask_folders_beside(path: str) -> list[str]:
    """Return where the masks of a folder of images may be: trainannot for train, or masks/train for images/train."""
    folder = os.path.abspath(path)
    parent, name = os.path.split(folder)
    siblings = [os.path.join(sibling, "") for sibling in _mask_siblings(folder)]
    cousins = [os.path.join(sibling, name) for sibling in _mask_siblings(parent)]
    return list(filter(os.path.isdir, siblings + cousins))
