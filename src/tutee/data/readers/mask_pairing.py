"""The picture that each mask file belongs to: by its exact name first, and by a looser one only where that is sure."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import shared_start
from tutee.data.words import FILLERS, IMAGES, MASKS, SPLITS, Role, says_images, says_mask, stem, word_spans

_SEPARATORS = "-_. "
_PICTURE_ENDINGS = re.compile(r"(_leftImg8bit|(?<=\d)_0000|_training|_test)$")  # Cityscapes, nnU-Net and DRIVE.
_FOLDER_WORDS = MASKS | IMAGES | FILLERS | SPLITS.keys()
_LAST_SEGMENT = re.compile(r"(.*[^-_. ])[-_. ]([^-_. ]+)")
_MOST_SEGMENTS = 3


class Pair(NamedTuple):
    """A mask and its picture."""

    mask: int
    picture: int
    folders: tuple[str, ...]
    """The names among the mask's folders that no picture's folder has, such as its class."""
    tail: str
    """What the mask's name has beyond its picture's."""


class Clash(Exception):
    """A mask fits two pictures."""


class _Place(NamedTuple):
    """What a folder must share with its partner's."""

    key: tuple[str, ...]
    parts: frozenset[Role]
    own: tuple[str, ...]


def _cut(name: str, start: int, stop: int) -> str:
    """Without a word and one separator, so that the sign in mask_-1 stays."""
    if start and name[start - 1] in _SEPARATORS:
        return name[: start - 1] + name[stop:]
    if not start and name[stop : stop + 1] in _SEPARATORS:
        return name[stop + 1 :]
    return name[:start] + name[stop:]


def without(name: str, known: Collection[str]) -> str:
    for start, stop, said in reversed(word_spans(name)):
        if all(word in known for word in said):
            name = _cut(name, start, stop)
    return name


def _folder_names(catalogue: Catalogue, batches: Collection[int]) -> dict[int, list[str]]:
    """From where the roots part. A root that lies elsewhere adds its last two names."""
    places = [os.path.abspath(root.source.location).split(os.sep) for root in catalogue.roots]
    shared = len(shared_start(places))
    roots = [place[shared:][-2:] for place in places]
    return {n: [*roots[catalogue.batches[n].root], *catalogue.batches[n].folder] for n in batches}


def _places(catalogue: Catalogue, pictures: Collection[int], masks: Collection[int]) -> dict[int, _Place]:
    """By batch. A name must agree if both pictures and masks have it, or if it stands beside such a name."""
    names = _folder_names(catalogue, {*pictures, *masks})
    telling = {name: without(name, _FOLDER_WORDS).casefold() for path in names.values() for name in path}
    of_pictures, of_masks = ({telling[name] for n in side for name in names[n]} for side in (pictures, masks))
    shared = (of_pictures & of_masks) - {""}
    steps = {(tuple(path[:depth]), telling[name]) for path in names.values() for depth, name in enumerate(path)}
    parents = {parent for parent, name in steps if name in shared}
    binding = {name for parent, name in steps if parent in parents and name}
    places = {}
    for batch, path in names.items():
        parts = frozenset(SPLITS[w] for name in path for _, _, said in word_spans(name) for w in said if w in SPLITS)
        key = tuple(telling[name] for name in path if telling[name] in binding)
        # Within a folder of masks, one that is called "label" is a class.
        inner = [name for outer, name in itertools.pairwise(path) if says_mask(outer) and says_mask(name)]
        own = tuple(name for name in path if (telling[name] or name in inner) and telling[name] not in binding)
        places[batch] = _Place(key, parts, own)
    return places


def _known_names(name: str) -> Iterator[tuple[str, str]]:
    """The names that a mask's picture may have, the nearest first, each with what was dropped."""
    spans = [(start, stop) for start, stop, said in word_spans(name) if MASKS.issuperset(said)]
    for start, stop in reversed(spans):
        yield _cut(name, start, stop), name[start:stop]
    if spans[1:]:
        yield without(name, MASKS), " ".join(name[start:stop] for start, stop in spans)
    for start, _ in reversed(spans):
        yield _cut(name, start, len(name)), name[start:]


def _shortened(name: str) -> Iterator[tuple[str, str]]:
    """Without an ending of its own, as CamVid's x_L has."""
    start = name
    for _ in range(_MOST_SEGMENTS):
        if not (found := _LAST_SEGMENT.fullmatch(start)):
            return
        start = found[1]
        yield start, name[len(start) + 1 :]


class _Pairing:
    """The pictures, by their place and their name."""

    def __init__(self, catalogue: Catalogue, pictures: np.ndarray, masks: np.ndarray) -> None:
        self.catalogue = catalogue
        self.places = _places(catalogue, *(set(catalogue.batch_of[side].tolist()) for side in (pictures, masks)))
        self.exact: defaultdict[tuple[tuple[str, ...], str], list[int]] = defaultdict(list)
        self.loose: defaultdict[tuple[tuple[str, ...], str], list[int]] = defaultdict(list)
        self.by_place: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for number in np.flatnonzero(pictures).tolist():
            key, file = self.place(number).key, catalogue.file(number)
            self.by_place[key].append(number)
            for name in {file, stem(file)}:  # x.jpg.png belongs to x.jpg.
                self.exact[key, name].append(number)
            for name in {stem(file), without(_PICTURE_ENDINGS.sub("", stem(file)), IMAGES)}:
                self.loose[key, name.casefold()].append(number)

    def place(self, number: int) -> _Place:
        return self.places[self.catalogue.batch_of[number]]

    def one_of(self, mask: int, pictures: list[int]) -> int | None:
        catalogue, parts = self.catalogue, self.place(mask).parts
        fitting = [n for n in pictures if not (parts and self.place(n).parts) or parts == self.place(n).parts]
        if fitting[1:]:
            fitting = [n for n in fitting if not catalogue.excluded[n]] or fitting[:1]
            fitting = [n for n in fitting if catalogue.batch(n).folder == catalogue.batch(mask).folder] or fitting
            fitting = [n for n in fitting if any(map(says_images, catalogue.batch(n).folder[-1:]))] or fitting
        if fitting[1:]:
            first, second = map(catalogue.source.path, fitting[:2])
            raise Clash(
                f"the mask {catalogue.source.path(mask)} fits both {first} and {second}; give each mask its picture's "
                "name and folders, leave one picture out with --exclude, or give --masks none"
            )
        return fitting[0] if fitting else None

    def by_names(self, mask: int, names: Iterator[tuple[str, str]] | list[tuple[str, str]]) -> Pair | None:
        place = self.place(mask)
        for name, tail in names:
            for pictures in (self.exact.get((place.key, name)), self.loose.get((place.key, name.casefold()))):
                if pictures and (picture := self.one_of(mask, pictures)) is not None:
                    return Pair(mask, picture, place.own, tail)
        return None


def pair_masks(catalogue: Catalogue, pictures: np.ndarray, masks: np.ndarray) -> list[Pair]:
    """Raises `Clash` rather than guess."""
    pairing, pairs = _Pairing(catalogue, pictures, masks), list[Pair]()
    names = {mask: stem(catalogue.file(mask)) for mask in np.flatnonzero(masks).tolist()}
    left = []
    for mask, name in names.items():
        found = pairing.by_names(mask, [(name, "")]) or pairing.by_names(mask, _known_names(name))
        if found:
            pairs.append(found)
        else:
            left.append(mask)
    # Where a folder's masks have their pictures' names, one that has not has lost its picture.
    exact, shortened = {catalogue.batch_of[pair.mask] for pair in pairs}, list[Pair]()
    for mask in left:
        folder = catalogue.batch(mask).folder[-1:]
        if folder and not says_mask(folder[0]) and (found := pairing.by_names(mask, [(folder[0], "")])):
            pairs.append(found._replace(folders=found.folders[:-1]))  # A folder that is named after the picture.
        elif catalogue.batch_of[mask] not in exact and (found := pairing.by_names(mask, _shortened(names[mask]))):
            shortened.append(found)
    tails = Counter(pair.tail for pair in shortened)  # Beside many x_L, a lone x_2_L has lost its picture too.
    pairs += [p for p in shortened if tails[p.tail] > 1 or tails[re.sub(r"^[^-_. ]+[-_. ]", "", p.tail)] <= 1]
    if pairs or any(len(own) > 1 for own in pairing.by_place.values()):
        return pairs
    # A folder for each picture, whose masks may be called anything.
    pictures_of = {mask: pairing.one_of(mask, pairing.by_place.get(pairing.place(mask).key, [])) for mask in names}
    return [Pair(mask, n, pairing.place(mask).own, "") for mask, n in pictures_of.items() if n is not None]
