"""Telling what a picture's several mask files are: its classes, its objects, or renderings of one annotation."""

import itertools
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tutee.config.limits import USUAL
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.masks.files import MaskFile, as_binary
from tutee.data.readers.mask_pairing import Pair, without_words
from tutee.data.words import FILLER_WORDS, MASK_WORDS, folded, says_mask, words
from tutee.system.errors import UnreadableImage

_SAMPLE_SIZE = 7
_SAME_REGION_IOU = 0.6  # Two people who outline the same thing agree better than this.
_PREFERRED_WORDS = {"label", "manual", "gt", "truth", "semantic", "class", "ids"}
_AVOIDED_WORDS = {"instance", "instances", "object", "color", "colour", "nd", "second", "npy"}
_RENDERING_WORDS = MASK_WORDS | _PREFERRED_WORDS | _AVOIDED_WORDS | {"st"}  # "st" and "nd" come from 1st and 2nd.
_NUMBERED_OBJECT = re.compile(r"(obj|object|inst|instance)?[-_. ]*\d*")
_TRAILING_NUMBER = re.compile(r"[-_. ]*\d+$")
_REMEDY = "name the right ones with --masks FOLDER, or leave the others out with --exclude"

PairsByPicture = Mapping[int, Sequence[Pair]]


def _sample(pairs_of: PairsByPicture, min_masks: int) -> list[Sequence[Pair]]:
    """Return the pairs of a few of the pictures that have at least so many masks."""
    enough = [pairs for pairs in pairs_of.values() if len(pairs) >= min_masks]
    return enough[:: 1 + len(enough) // _SAMPLE_SIZE]


def _read_binary(catalogue: Catalogue, pairs: Sequence[Pair]) -> list[np.ndarray | None]:
    """Read masks, with None for each that is not binary. If one is unreadable, none is returned."""
    try:
        return [as_binary(MaskFile(catalogue.source, pair.mask).read(USUAL)) for pair in pairs]
    except UnreadableImage:
        return []


class _Overlap(NamedTuple):
    """The intersection over union of two masks of one picture."""

    iou: float
    first: Pair
    second: Pair


def _iou(first: np.ndarray, second: np.ndarray) -> float | None:
    """Return the intersection over union, or None for masks that are both empty or differ in size."""
    if first.shape != second.shape:
        return None
    union = np.count_nonzero(np.logical_or(first, second))
    if not union:
        return None
    return np.count_nonzero(np.logical_and(first, second)) / union


def _has_two_masks(catalogue: Catalogue, first: Pair, second: Pair) -> str:
    path = catalogue.source.path
    return f"{path(first.picture)} has two masks, {path(first.mask)} and {path(second.mask)}"


def find_conflict(catalogue: Catalogue, pairs_of: PairsByPicture) -> str | None:
    """Return why the pictures' masks cannot be combined, or None if they are binary and mark different things."""
    largest_overlaps = []
    for pairs in _sample(pairs_of, min_masks=2):
        masks = zip(pairs, _read_binary(catalogue, pairs[:_SAMPLE_SIZE]), strict=False)
        overlaps = []
        for (first, first_pixels), (second, second_pixels) in itertools.combinations(masks, 2):
            if first_pixels is None or second_pixels is None:
                return f"{_has_two_masks(catalogue, first, second)}, and they are not both binary; {_REMEDY}"
            iou = _iou(first_pixels, second_pixels)
            if iou is not None:
                overlaps.append(_Overlap(iou, first, second))
        if overlaps:
            largest_overlaps.append(max(overlaps))

    if largest_overlaps and statistics.median(overlap.iou for overlap in largest_overlaps) > _SAME_REGION_IOU:
        worst = max(largest_overlaps)
        return f"{_has_two_masks(catalogue, worst.first, worst.second)}, and they mark the same pixels; {_REMEDY}"
    return None


def _without_counter(name: str) -> str:
    """Drop a trailing number, which counts objects or batches unless the name says that it is a class's."""
    if "class" in words(name):
        return name
    return _TRAILING_NUMBER.sub("", name)


def _layer_name(pair: Pair, keep_folder_numbers: bool) -> str:
    """Return what tells a mask from its picture's others: its own folders and its suffix, joined by slashes."""
    folders = [without_words(name, MASK_WORDS | FILLER_WORDS) or name for name in pair.folders]
    if not keep_folder_numbers:
        folders = list(map(_without_counter, folders))

    suffix = without_words(pair.suffix, MASK_WORDS).strip("-_. ")
    if _NUMBERED_OBJECT.fullmatch(suffix.lower()):
        suffix = ""
    return "/".join(filter(None, (*folders, _without_counter(suffix))))


def _are_classes(catalogue: Catalogue, pairs_of: PairsByPicture) -> bool:
    """Return whether a picture's masks are its classes. One of those may well be called "label" or "object"."""
    sampled = itertools.chain.from_iterable(_sample(pairs_of, min_masks=2))
    names = {_layer_name(pair, keep_folder_numbers=True) for pair in sampled}
    has_class_name = any(name and _RENDERING_WORDS.isdisjoint(words(name)) for name in names)
    return has_class_name and find_conflict(catalogue, pairs_of) is None


def _preference(catalogue: Catalogue, pair: Pair) -> int:
    """Score a rendering by its name. Class numbers beat colours, and an expert's outline beats a field of view."""
    files = catalogue.file_set(pair.mask)
    found = set(words(files.extension))
    for name in filter(says_mask, files.folder[-2:]):
        found.update(words(name))

    has_number = re.search(r"\d", pair.suffix)
    is_numbered_object = has_number and _NUMBERED_OBJECT.fullmatch(without_words(pair.suffix, MASK_WORDS).lower())
    if not is_numbered_object:
        found.update(words(pair.suffix))
    return len(found & _PREFERRED_WORDS) - 2 * len(found & _AVOIDED_WORDS)


def without_other_renderings(catalogue: Catalogue, pairs_of: PairsByPicture) -> PairsByPicture:
    """Keep only the best rendering of each picture's annotation, as labelIds is among the three of Cityscapes."""
    if _are_classes(catalogue, pairs_of):
        return pairs_of

    best_of = dict(pairs_of)
    for picture, pairs in pairs_of.items():
        if len(pairs) > 1:
            scores = [_preference(catalogue, pair) for pair in pairs]
            best = max(scores)
            best_of[picture] = [pair for pair, score in zip(pairs, scores, strict=True) if score == best]
    return best_of


def _as_known_classes(paths: Mapping[int, Sequence[str]], known: Collection[str]) -> dict[int, str] | None:
    """Return the innermost name in each mask's path that is a fitted model's class, or None if some path has none."""
    classes = set(map(folded, known))
    class_of = {}
    for mask, path in paths.items():
        names = [name for name in path if folded(name) in classes]
        if not names:
            return None
        class_of[mask] = names[-1]
    return class_of


def _as_distinct_names(paths: Mapping[int, Sequence[str]]) -> dict[int, str]:
    """Return each mask's path without the names that all paths share. If all are the same, there are no classes."""
    distinct = set(map(tuple, paths.values()))
    if len(distinct) < 2:
        return {}
    shared = set.intersection(*map(set, distinct))
    return {mask: "/".join(name for name in path if name not in shared) or "object" for mask, path in paths.items()}


def class_names(catalogue: Catalogue, pairs_of: PairsByPicture) -> dict[int, str]:
    """Return the class of each mask file, or nothing if the files are not one for each class."""
    in_several_folders = any(len({pair.folders for pair in pairs}) > 1 for pairs in pairs_of.values())
    paths = {}
    for pair in itertools.chain.from_iterable(pairs_of.values()):
        paths[pair.mask] = _layer_name(pair, keep_folder_numbers=in_several_folders).split("/")
    class_of = _as_known_classes(paths, catalogue.known_classes) or _as_distinct_names(paths)
    if not class_of:
        return {}

    # A mask that is not binary has several classes itself, whatever its folder is called.
    for pairs in _sample(pairs_of, min_masks=1):
        if any(pixels is None for pixels in _read_binary(catalogue, pairs[:1])):
            return {}
    return class_of
