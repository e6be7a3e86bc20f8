"""Images beside masks: one mask for a picture, or one for each of its classes or objects."""

import contextlib
import itertools
import logging
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tutee.config.limits import USUAL
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.masks.files import NAMES_FILE, Layer, LayeredMask, MaskFile, marked, read_names
from tutee.data.readers.mask_pairing import Clash, Pair, pair_masks, without
from tutee.data.readers.mask_suspects import Suspects, find_overlays, find_suspects
from tutee.data.readers.reading import Reading
from tutee.data.words import FILLERS, MASKS, Role, folded, stem, words
from tutee.system.errors import UnreadableImage, some

logger = logging.getLogger(__name__)

_LOOK_AT = 7
_SAME_REGION = 0.6  # Intersection over union. Two people who outline one thing agree better than this.
_PREFERRED = {"label", "manual", "gt", "truth", "semantic", "class", "ids"}
_AVOIDED = {"instance", "instances", "object", "color", "colour", "nd", "second", "npy"}
_NUMBERED_OBJECT = re.compile(r"(obj|object|inst|instance)?[-_. ]*\d*")
ByPicture = Mapping[int, Sequence[Pair]]


def _paired(catalogue: Catalogue, suspects: Sequence[Suspects], others: np.ndarray) -> tuple[np.ndarray, list[Pair]]:
    """The masks, and their pairs. Suspects that mostly belong to no picture are pictures after all."""
    masks = np.any([kind.files for kind in suspects], axis=0)
    pairs = pair_masks(catalogue, catalogue.pictures & ~masks & ~others, masks & ~catalogue.excluded)
    paired = catalogue.marked(pair.mask for pair in pairs) | catalogue.excluded
    cleared = np.zeros_like(masks)
    for kind in suspects:
        if not kind.sure and 2 * (kind.files & paired).sum() <= kind.files.sum():
            cleared |= kind.files & ~paired if kind.each_counts else kind.files
    return masks & ~cleared, [pair for pair in pairs if not cleared[pair.mask]]


def _preference(catalogue: Catalogue, pair: Pair) -> int:
    """Among renderings of one annotation: class numbers before colours, and an expert's before a field of view."""
    batch = catalogue.batch(pair.mask)
    naming = [name for name in batch.folder[-2:] if MASKS.intersection(words(name))]
    said = {*words(batch.suffix), *(w for name in naming for w in words(name))}
    if not _NUMBERED_OBJECT.fullmatch(without(pair.tail, MASKS).lower()) or not re.search(r"\d", pair.tail):
        said |= set(words(pair.tail))
    return len(said & _PREFERRED) - 2 * len(said & _AVOIDED)


def _class_name(pair: Pair, numbers_count: bool) -> str:
    """What tells a mask from the picture's others. A number alone counts objects or batches, unless it is a class's."""
    folders = [without(name, MASKS | FILLERS) or name for name in pair.folders]
    tail = without(pair.tail, MASKS).strip("-_. ")
    if not numbers_count:
        folders = [name if "class" in words(name) else re.sub(r"[-_. ]*\d+$", "", name) for name in folders]
    if "class" not in words(tail):
        tail = "" if _NUMBERED_OBJECT.fullmatch(tail.lower()) else re.sub(r"[-_. ]*\d+$", "", tail)
    return "/".join(filter(None, (*folders, tail)))


def _class_names(by_picture: ByPicture, known: Collection[str]) -> dict[int, str]:
    """By mask; empty where the files do not tell classes apart."""
    several = any(len({pair.folders for pair in pairs}) > 1 for pairs in by_picture.values())
    paths = {pair.mask: _class_name(pair, several).split("/") for pairs in by_picture.values() for pair in pairs}
    distinct = {tuple(path) for path in paths.values()}
    named = {mask: [name for name in path if folded(name) in set(map(folded, known))] for mask, path in paths.items()}
    if all(named.values()):
        return {mask: names[-1] for mask, names in named.items()}
    if len(distinct) < 2:
        return {}
    common = set.intersection(*map(set, distinct))
    return {mask: "/".join(name for name in path if name not in common) or "object" for mask, path in paths.items()}


def _sample(by_picture: ByPicture, least: int) -> list[Sequence[Pair]]:
    enough = [pairs for pairs in by_picture.values() if len(pairs) >= least]
    return enough[:: 1 + len(enough) // _LOOK_AT]


def _regions(catalogue: Catalogue, pairs: Sequence[Pair]) -> list[np.ndarray | None]:
    with contextlib.suppress(UnreadableImage):
        return [marked(MaskFile(catalogue.source, pair.mask).read(USUAL)) for pair in pairs]
    return []


def _doubt(catalogue: Catalogue, by_picture: ByPicture) -> str | None:
    """Several masks of a picture are its classes or its objects only if they are binary and mark different things."""
    overlaps: list[tuple[float, Pair, Pair]] = []
    remedy = "name the right ones with --masks FOLDER, or leave the others out with --exclude"
    for pairs in _sample(by_picture, 2):
        regions = _regions(catalogue, pairs := pairs[:_LOOK_AT])
        shared = []
        for (first, ours), (second, theirs) in itertools.combinations(zip(pairs, regions, strict=False), 2):
            if ours is None or theirs is None:
                return f"{_two_masks(catalogue, first, second)}, and they are not both binary; {remedy}"
            if ours.shape == theirs.shape and (either := np.count_nonzero(np.logical_or(ours, theirs))):
                shared.append((np.count_nonzero(np.logical_and(ours, theirs)) / either, first, second))
        overlaps += [max(shared)] if shared else []
    if overlaps and statistics.median(share for share, _, _ in overlaps) > _SAME_REGION:
        return f"{_two_masks(catalogue, *max(overlaps)[1:])}, and they mark the same pixels; {remedy}"
    return None


def _are_classes(catalogue: Catalogue, by_picture: ByPicture) -> bool:
    """Whether a picture's masks are classes, though one may be called "label" or "object"."""
    names = {_class_name(pair, True) for pairs in _sample(by_picture, 2) for pair in pairs}
    plain = [name for name in names if name and (MASKS | _PREFERRED | _AVOIDED | {"st"}).isdisjoint(words(name))]
    return bool(plain) and _doubt(catalogue, by_picture) is None


def _two_masks(catalogue: Catalogue, first: Pair, second: Pair) -> str:
    picture, ours, theirs = map(catalogue.source.path, (first.picture, first.mask, second.mask))
    return f"{picture} has two masks, {ours} and {theirs}"


def _join(catalogue: Catalogue, by_picture: ByPicture, reading: Reading) -> None:
    """Make one mask of each picture's files."""
    reading.refusal = _doubt(catalogue, by_picture)
    names = _class_names(by_picture, catalogue.known)
    if names and any(region is None for pairs in _sample(by_picture, 1) for region in _regions(catalogue, pairs[:1])):
        names = {}  # Masks of several classes each lie in these folders.
    if names:
        logger.info(f"Each class has its own masks: {some(sorted(set(names.values())), 8)}.")
    name_files = {os.path.dirname(path): path for path in catalogue.source.documents if path.endswith(NAMES_FILE)}
    named = {folder: read_names(path) for folder, path in name_files.items()}
    for picture, pairs in by_picture.items():
        if names or pairs[1:]:
            layers = [Layer(names.get(pair.mask, ""), MaskFile(catalogue.source, pair.mask)) for pair in pairs]
            reading.masks[picture] = LayeredMask(layers)
            continue
        folder = os.path.dirname(catalogue.source.path(pairs[0].mask))
        reading.masks[picture] = MaskFile(catalogue.source, pairs[0].mask, named.get(folder, ()))
        if folder in named:
            reading.documents.add(name_files[folder])


def _one_folder_each(catalogue: Catalogue, pictures: Sequence[int]) -> bool:
    folders = {(batch.root, batch.folder) for batch in map(catalogue.batch, pictures)}
    return len(folders) == len(pictures) or len({stem(catalogue.file(number)) for number in pictures}) == 1


def read(catalogue: Catalogue, named: bool) -> Reading:
    """With `named`, only the files that `--masks` names are used."""
    overlays, given = find_overlays(catalogue), catalogue.roles == Role.MASK
    found = find_suspects(catalogue, catalogue.pictures & catalogue.unlisted() & ~overlays)
    suspects = [*found, Suspects("--masks", given, sure=True)] if given.any() else found
    reading = Reading()
    if not suspects:
        return reading
    try:
        unasked = np.zeros_like(given)
        if named:
            unasked = _paired(catalogue, found, overlays)[0] if found else unasked
            suspects = suspects[-1:]
        masks, pairs = _paired(catalogue, suspects, overlays | unasked)
    except Clash as clash:
        reading.lone_masks = set(np.flatnonzero(np.any([kind.files for kind in suspects], axis=0)).tolist())
        reading.refusal = str(clash)
        return reading
    if not masks.any():
        return reading
    by_picture: defaultdict[int, list[Pair]] = defaultdict(list)
    for pair in pairs:
        by_picture[pair.picture].append(pair)
    for own in () if _are_classes(catalogue, by_picture) else (own for own in by_picture.values() if own[1:]):
        merits = [_preference(catalogue, pair) for pair in own]
        own[:] = [pair for pair, merit in zip(own, merits, strict=True) if merit == max(merits)]
    _join(catalogue, by_picture, reading)
    reading.mask_files = {pair.mask for own in by_picture.values() for pair in own}
    reading.lone_masks = set(np.flatnonzero(masks).tolist()) - {pair.mask for pair in pairs}
    reading.left_out = {
        "as further masks of pictures that have one; --masks chooses others": {p.mask for p in pairs}
        - reading.mask_files,
        "as masks that --masks does not name": set(np.flatnonzero(unasked).tolist()),
        "as pictures with their masks drawn over them": set(np.flatnonzero(overlays).tolist()),
    }
    if pairs:
        reading.folders_are_classes = len(by_picture) < 2 or not _one_folder_each(catalogue, list(by_picture))
        picture, mask = (
            catalogue.source.path(number) for number in (pairs[0].picture, by_picture[pairs[0].picture][0].mask)
        )
        logger.info(
            f"{len(reading.mask_files):,} masks belong to {len(by_picture):,} pictures, as {mask} does to {picture}; "
            "--masks none takes them for pictures."
        )
    return reading
