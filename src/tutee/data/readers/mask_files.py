"""Images beside masks: one mask file for a picture, or one for each of its classes or objects.

Other layouts have such files too, so they are found once, before any reader runs. That takes three steps:

    mask_candidates   the images that may be masks
    mask_pairing      the picture that each of them belongs to
    mask_layers       what it means if a picture has several
"""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import numbers_of
from tutee.data.masks.files import NAMES_FILE, Layer, LayeredMask, MaskFile, read_names
from tutee.data.readers.mask_candidates import Candidates, all_files, find_candidates, find_overlays
from tutee.data.readers.mask_layers import PairsByPicture, class_names, find_conflict, without_other_renderings
from tutee.data.readers.mask_pairing import AmbiguousMask, Pair, pair_masks
from tutee.data.readers.result import ReaderResult
from tutee.data.sources.source import MaskSource
from tutee.data.words import Role, stem
from tutee.system.errors import some

logger = logging.getLogger(__name__)


class _Confirmed(NamedTuple):
    """The candidates that have turned out to be masks."""

    files: np.ndarray
    """For each image, whether it is one of them."""
    pairs: list[Pair]
    """Those that belong to a picture."""


def _confirm(catalogue: Catalogue, candidates: Sequence[Candidates], not_pictures: np.ndarray) -> _Confirmed:
    """Pair the candidates with pictures. Those of a kind that mostly finds no picture are pictures after all."""
    masks = all_files(candidates)
    pairs = pair_masks(catalogue, catalogue.pictures & ~masks & ~not_pictures, masks & ~catalogue.excluded)
    paired = catalogue.among(pair.mask for pair in pairs) | catalogue.excluded

    rejected = np.zeros_like(masks)
    for kind in candidates:
        if kind.is_certain or 2 * (kind.files & paired).sum() > kind.files.sum():
            continue
        if kind.judged_singly:
            rejected |= kind.files & ~paired
        else:
            rejected |= kind.files
    return _Confirmed(masks & ~rejected, [pair for pair in pairs if not rejected[pair.mask]])


class _Masks(NamedTuple):
    """The mask of each picture, and the files of class names that were used for them."""

    by_picture: dict[int, MaskSource]
    names_files: set[str]


def _build_masks(catalogue: Catalogue, pairs_of: PairsByPicture) -> _Masks:
    """Make one mask of each picture's files."""
    source = catalogue.source
    class_of = class_names(catalogue, pairs_of)
    if class_of:
        logger.info(f"Each class has its own masks: {some(sorted(set(class_of.values())), 8)}.")
    names_file_in = {os.path.dirname(path): path for path in source.documents if path.endswith(NAMES_FILE)}
    names_in = {folder: read_names(path) for folder, path in names_file_in.items()}

    masks = _Masks(by_picture={}, names_files=set())
    for picture, pairs in pairs_of.items():
        if class_of or len(pairs) > 1:
            layers = [Layer(class_of.get(pair.mask, ""), MaskFile(source, pair.mask)) for pair in pairs]
            masks.by_picture[picture] = LayeredMask(layers)
            continue
        folder = os.path.dirname(source.path(pairs[0].mask))
        masks.by_picture[picture] = MaskFile(source, pairs[0].mask, names_in.get(folder, ()))
        if folder in names_file_in:
            masks.names_files.add(names_file_in[folder])
    return masks


def _have_a_folder_each(catalogue: Catalogue, pictures: Collection[int]) -> bool:
    """Return whether the folders tell the pictures apart, so that they are not classes."""
    if len(pictures) < 2:
        return False
    folders = {(files.root, files.folder) for files in map(catalogue.file_set, pictures)}
    if len(folders) == len(pictures):
        return True
    return len({stem(catalogue.file_name(number)) for number in pictures}) == 1


def _result(catalogue: Catalogue, confirmed: _Confirmed, left_out: dict[str, set[int]]) -> ReaderResult:
    all_pairs_of: defaultdict[int, list[Pair]] = defaultdict(list)
    for pair in confirmed.pairs:
        all_pairs_of[pair.picture].append(pair)
    pairs_of = without_other_renderings(catalogue, all_pairs_of)
    masks = _build_masks(catalogue, pairs_of)

    paired = {pair.mask for pair in confirmed.pairs}
    used = {pair.mask for pairs in pairs_of.values() for pair in pairs}
    if used:
        example = next(iter(pairs_of.values()))[0]
        logger.info(
            f"{len(used):,} masks belong to {len(pairs_of):,} pictures, as {catalogue.source.path(example.mask)} does "
            f"to {catalogue.source.path(example.picture)}; --masks none takes them for pictures."
        )
    return ReaderResult(
        masks=masks.by_picture,
        mask_files=used,
        lone_masks=set(numbers_of(confirmed.files)) - paired,
        left_out={"as further masks of pictures that have one; --masks chooses others": paired - used} | left_out,
        refusal=find_conflict(catalogue, pairs_of),
        documents=masks.names_files,
        folders_are_classes=not _have_a_folder_each(catalogue, pairs_of),
        builds_on_mask_files=True,
    )


def find_mask_files(catalogue: Catalogue, only_named: bool) -> ReaderResult:
    """Find the images that are masks, and pair them with their pictures.

    With `only_named`, the files that `--masks` names are used, and any other masks are left out.
    """
    overlays = find_overlays(catalogue)
    discovered = find_candidates(catalogue, catalogue.pictures & catalogue.unlisted() & ~overlays)
    named = Candidates("--masks", catalogue.roles == Role.MASK, is_certain=True)

    is_frame = catalogue.column("video").codes >= 0
    for kind in (*discovered, named):
        if kind.is_certain and (kind.files & is_frame).any():
            refusal = f"{kind.pattern} holds videos, whose compression spoils masks; save those as clip.mp4#1500ms.png"
            return ReaderResult(lone_masks=set(numbers_of(kind.files)), refusal=refusal)
    discovered = [kind._replace(files=kind.files & ~is_frame) for kind in discovered if (kind.files & ~is_frame).any()]
    candidates = [*discovered, named] if named.files.any() else discovered
    if not candidates:
        return ReaderResult()

    unnamed = np.zeros(len(catalogue), bool)
    try:
        if only_named and discovered:
            unnamed = _confirm(catalogue, discovered, overlays).files
            candidates = [named]
        confirmed = _confirm(catalogue, candidates, overlays | unnamed)
    except AmbiguousMask as error:
        return ReaderResult(lone_masks=set(numbers_of(all_files(candidates))), refusal=str(error))
    if not confirmed.files.any():
        return ReaderResult()

    left_out = {
        "as masks that --masks does not name": set(numbers_of(unnamed)),
        "as pictures with their masks drawn over them": set(numbers_of(overlays)),
    }
    return _result(catalogue, confirmed, left_out)


def read(catalogue: Catalogue, found: ReaderResult) -> ReaderResult | None:
    """Recognise the layout that has mask files and nothing else."""
    return found if found.explained else None
