"""Finding the picture that each mask file belongs to: by its exact name, or by a looser one where that is safe."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import FileSet, common_folders, numbers_of, prefer
from tutee.data.words import (
    FILLER_WORDS,
    IMAGE_WORDS,
    MASK_WORDS,
    SPLIT_WORDS,
    Role,
    says_images,
    says_mask,
    stem,
    word_spans,
)

_SEPARATORS = "-_. "
_PICTURE_SUFFIX = re.compile(r"(_leftImg8bit|(?<=\d)_0000|_training|_test)$")  # Cityscapes, nnU-Net and DRIVE.
_GENERIC_WORDS = MASK_WORDS | IMAGE_WORDS | FILLER_WORDS | SPLIT_WORDS.keys()
_FIRST_SEGMENT = re.compile(r"^[^-_. ]+[-_. ]")
_BEFORE_LAST_SEGMENT = re.compile(r"(.*[^-_. ])[-_. ][^-_. ]+")
_MAX_SEGMENTS_DROPPED = 3

_Path = Sequence[str]
_FolderKey = tuple[str, ...]


class Pair(NamedTuple):
    """A mask and its picture, by their numbers in the catalogue."""

    mask: int
    picture: int
    folders: tuple[str, ...]
    """The mask's folders that have no counterpart among the pictures', such as the one for its class."""
    suffix: str
    """What the mask's name has beyond its picture's."""


class AmbiguousMask(Exception):
    """A mask fits two pictures."""


def _cut(name: str, start: int, stop: int) -> str:
    """Remove a stretch of a name with just one separator, so that the sign in mask_-1 stays."""
    if start > 0 and name[start - 1] in _SEPARATORS:
        return name[: start - 1] + name[stop:]
    if start == 0 and name[stop : stop + 1] in _SEPARATORS:
        return name[stop + 1 :]
    return name[:start] + name[stop:]


def without_words(name: str, unwanted: Collection[str]) -> str:
    """Return a name without these words, and otherwise spelt as it was."""
    for span in reversed(word_spans(name)):
        if all(word in unwanted for word in span.words):
            name = _cut(name, span.start, span.stop)
    return name


class _Location(NamedTuple):
    """What the folders of a file say about its partner."""

    key: _FolderKey
    """The names that the partner's folders must have too, such as that of a city or a patient."""
    parts: frozenset[Role]
    """The parts of the data set that the folders mention."""
    own_folders: tuple[str, ...]
    """The other folders whose names mean something."""


def _folder_paths(catalogue: Catalogue, file_sets: Iterable[FileSet]) -> dict[FileSet, _Path]:
    """Return the folders of each file set. Roots in different places add up to two of their own last folders."""
    roots = [os.path.abspath(root.source.location).split(os.sep) for root in catalogue.roots]
    shared = len(common_folders(roots))
    prefixes = [root[shared:][-2:] for root in roots]
    return {files: [*prefixes[files.root], *files.folder] for files in file_sets}


def _binding_names(picture_paths: Sequence[_Path], mask_paths: Sequence[_Path], essence: Mapping[str, str]) -> set[str]:
    """Return the folder names that partners must share: those that both sides have, and the siblings of those."""
    of_pictures = {essence[name] for path in picture_paths for name in path}
    of_masks = {essence[name] for path in mask_paths for name in path}
    shared = (of_pictures & of_masks) - {""}

    children: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in (*picture_paths, *mask_paths):
        for depth, name in enumerate(path):
            children[tuple(path[:depth])].add(essence[name])

    binding: set[str] = set()
    for siblings in children.values():
        if not siblings.isdisjoint(shared):
            binding |= siblings
    return binding - {""}


def _location(path: _Path, binding: Collection[str], essence: Mapping[str, str]) -> _Location:
    # Within a folder of masks, one that is called "label" is a class.
    nested = [inner for outer, inner in itertools.pairwise(path) if says_mask(outer) and says_mask(inner)]
    key = []
    own_folders = []
    parts: set[Role] = set()
    for name in path:
        if essence[name] in binding:
            key.append(essence[name])
        elif essence[name] or name in nested:
            own_folders.append(name)
        for span in word_spans(name):
            parts.update(SPLIT_WORDS[word] for word in span.words if word in SPLIT_WORDS)
    return _Location(tuple(key), frozenset(parts), tuple(own_folders))


def _locations(catalogue: Catalogue, pictures: np.ndarray, masks: np.ndarray) -> dict[FileSet, _Location]:
    picture_paths = _folder_paths(catalogue, catalogue.file_sets_of(pictures))
    mask_paths = _folder_paths(catalogue, catalogue.file_sets_of(masks))
    paths = picture_paths | mask_paths

    # The essence of a name is what is left without generic words, so berlin_images and berlin_masks have the same.
    names = {name for path in paths.values() for name in path}
    essence = {name: without_words(name, _GENERIC_WORDS).casefold() for name in names}
    binding = _binding_names(list(picture_paths.values()), list(mask_paths.values()), essence)
    return {files: _location(path, binding, essence) for files, path in paths.items()}


class _Guess(NamedTuple):
    """A name that a mask's picture may have."""

    name: str
    dropped: str = ""
    """What was dropped from the mask's own name to get it."""


def _guesses_by_mask_words(name: str) -> Iterator[_Guess]:
    """Yield the name itself, and then the name without words such as "mask", dropping the least first."""
    yield _Guess(name)
    spans = [span for span in word_spans(name) if MASK_WORDS.issuperset(span.words)]
    for span in reversed(spans):
        yield _Guess(_cut(name, span.start, span.stop), name[span.start : span.stop])
    if len(spans) > 1:
        yield _Guess(without_words(name, MASK_WORDS), " ".join(name[span.start : span.stop] for span in spans))
    for span in reversed(spans):
        yield _Guess(_cut(name, span.start, len(name)), name[span.start :])


def _guesses_by_shortening(name: str) -> Iterator[_Guess]:
    """Yield the name without its last segments, as CamVid's x_L belongs to x."""
    shortened = name
    for _ in range(_MAX_SEGMENTS_DROPPED):
        match = _BEFORE_LAST_SEGMENT.fullmatch(shortened)
        if not match:
            return
        shortened = match[1]
        yield _Guess(shortened, name[len(shortened) + 1 :])


class _PictureIndex:
    """Looks up the pictures that masks may belong to, by their location and their name."""

    def __init__(self, catalogue: Catalogue, pictures: np.ndarray, masks: np.ndarray) -> None:
        self.catalogue = catalogue
        self._locations = _locations(catalogue, pictures, masks)
        self._by_location: defaultdict[_FolderKey, list[int]] = defaultdict(list)
        self._by_exact_name: defaultdict[tuple[_FolderKey, str], list[int]] = defaultdict(list)
        self._by_loose_name: defaultdict[tuple[_FolderKey, str], list[int]] = defaultdict(list)
        for number in numbers_of(pictures):
            self._add(number)

    def _add(self, picture: int) -> None:
        key = self._location(picture).key
        file = self.catalogue.file_name(picture)
        name = stem(file)
        self._by_location[key].append(picture)
        for exact in {file, name}:  # x.jpg.png belongs to x.jpg.
            self._by_exact_name[key, exact].append(picture)
        for loose in {name, without_words(_PICTURE_SUFFIX.sub("", name), IMAGE_WORDS)}:
            self._by_loose_name[key, loose.casefold()].append(picture)

    def _location(self, number: int) -> _Location:
        return self._locations[self.catalogue.file_set(number)]

    def _choose(self, mask: int, pictures: list[int]) -> int | None:
        """Return the one of these pictures that the mask belongs to, or None if all are in another part."""
        catalogue = self.catalogue
        parts = self._location(mask).parts
        if parts:
            pictures = [number for number in pictures if self._location(number).parts in (parts, frozenset())]
        if len(pictures) > 1:
            folder = catalogue.file_set(mask).folder
            pictures = catalogue.prefer_included(pictures)
            pictures = prefer(pictures, lambda number: catalogue.file_set(number).folder == folder)
            pictures = prefer(pictures, lambda number: says_images(catalogue.file_set(number).folder_name))
        if len(pictures) > 1:
            path = catalogue.source.path
            raise AmbiguousMask(
                f"the mask {path(mask)} fits both {path(pictures[0])} and {path(pictures[1])}; give each mask its "
                "picture's name and folders, leave one picture out with --exclude, or give --masks none"
            )
        return pictures[0] if pictures else None

    def pair_by_name(self, mask: int, guesses: Iterable[_Guess]) -> Pair | None:
        """Pair a mask with the picture that has the first of these names."""
        location = self._location(mask)
        for guess in guesses:
            exact = self._by_exact_name.get((location.key, guess.name))
            loose = self._by_loose_name.get((location.key, guess.name.casefold()))
            for pictures in filter(None, (exact, loose)):
                picture = self._choose(mask, pictures)
                if picture is not None:
                    return Pair(mask, picture, location.own_folders, guess.dropped)
        return None

    def pair_by_folder_name(self, mask: int) -> Pair | None:
        """Pair a mask with the picture that its folder is named after."""
        folder = self.catalogue.file_set(mask).folder_name
        if not folder or says_mask(folder):
            return None
        pair = self.pair_by_name(mask, [_Guess(folder)])
        if pair is None:
            return None
        return pair._replace(folders=pair.folders[:-1])

    def pair_by_location(self, masks: Iterable[int]) -> list[Pair]:
        """Pair masks of any name, provided that every picture has a folder to itself."""
        if any(len(pictures) > 1 for pictures in self._by_location.values()):
            return []
        pairs = []
        for mask in masks:
            location = self._location(mask)
            picture = self._choose(mask, self._by_location.get(location.key, []))
            if picture is not None:
                pairs.append(Pair(mask, picture, location.own_folders, ""))
        return pairs


def _without_orphans(pairs: Sequence[Pair]) -> list[Pair]:
    """Drop the pairs whose names were shortened too far. Among many x_L, a lone x_2_L has lost its picture x_2."""
    uses = Counter(pair.suffix for pair in pairs)
    return [pair for pair in pairs if uses[pair.suffix] > 1 or uses[_FIRST_SEGMENT.sub("", pair.suffix)] <= 1]


def pair_masks(catalogue: Catalogue, pictures: np.ndarray, masks: np.ndarray) -> list[Pair]:
    """Return a pair for each of the `masks` that belongs to one of the `pictures`. Raises `AmbiguousMask`."""
    index = _PictureIndex(catalogue, pictures, masks)
    names = {mask: stem(catalogue.file_name(mask)) for mask in numbers_of(masks)}

    pairs = []
    unpaired = []
    for mask, name in names.items():
        pair = index.pair_by_name(mask, _guesses_by_mask_words(name))
        if pair:
            pairs.append(pair)
        else:
            unpaired.append(mask)

    # Where some masks of a folder have their pictures' names, the others have lost their pictures.
    named_alike = {catalogue.file_set(pair.mask) for pair in pairs}
    shortened = []
    for mask in unpaired:
        pair = index.pair_by_folder_name(mask)
        if pair:
            pairs.append(pair)
        elif catalogue.file_set(mask) not in named_alike:
            shortened.append(index.pair_by_name(mask, _guesses_by_shortening(names[mask])))

    pairs += _without_orphans(list(filter(None, shortened)))
    return pairs or index.pair_by_location(names)
