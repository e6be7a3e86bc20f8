"""The files that are not data, and why."""

import contextlib
import fnmatch
import logging
import os
import re
from urllib.parse import unquote

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import Catalogue, LeftOut
from tutee.data.catalogue.label_tables import LOOK_AT
from tutee.data.catalogue.matching import Matcher
from tutee.data.images.formats import FORMATS
from tutee.data.sources.folder import COMPRESSED
from tutee.data.tables.cells import TABLE_SUFFIXES
from tutee.data.tables.columns import NamesNothing
from tutee.data.tables.headings import Wanted
from tutee.data.tables.table import read_table
from tutee.data.words import Role
from tutee.system.errors import InputError, some
from tutee.system.messages import held_back
from tutee.system.text import read_text

logger = logging.getLogger(__name__)

# Camera raw files and GDAL's overviews and masks are TIFFs inside, but not pictures of the set.
_SIDECARS = {".dng", ".cr2", ".nef", ".nrw", ".arw", ".pef", ".srw", ".3fr", ".iiq", ".ovr", ".msk", ".thm"}
_ADVICE = {
    **dict.fromkeys((".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"), "camera raw; develop them first"),
    **dict.fromkeys(COMPRESSED, "compressed; decompress it to a .tar"),
    **dict.fromkeys((".nii", ".nii.gz", ".mha", ".nrrd"), "volumes; save their slices as images"),
    **dict.fromkeys((".mp4", ".avi", ".mov", ".mkv"), "videos; save their frames as images"),
    ".npy": "arrays beside more numerous images; name them as DATA to read them",
}
_MOST_FIGURES = 3
_FIGURE = re.compile(r"!\[[^\]]*\]\(<?([^)>\s]+)|<img[^>]*\ssrc=[\"']([^\"']+)|(?:image|figure):: *(\S+)")


def _advice(suffix: str) -> str | None:
    missing = next((kind.missing for kind in FORMATS.values() if suffix in kind.suffixes), None)
    return missing or _ADVICE.get(suffix)


def passed_over(catalogue: Catalogue) -> str:
    """Such as "10 .heic (pip install pillow-heif), 1 .txt", with those first that could be read."""
    counts = sorted((+catalogue.passed_over).most_common(), key=lambda pair: not _advice(pair[0]))
    named = (
        f"{n:,} {suffix or 'without an extension'}" + (f" ({why})" if (why := _advice(suffix)) else "")
        for suffix, n in counts
    )
    return some(named, 8)


def _pass_over(catalogue: Catalogue, suffixes: set[str]) -> None:
    for suffix in suffixes & {batch.suffix for batch in catalogue.batches}:
        files = catalogue.pictures & catalogue.unlisted() & catalogue.ending_in(suffix)
        catalogue.roles[files] = Role.LEFT_OUT
        catalogue.passed_over[suffix] += int(files.sum())


def set_aside_sidecars(catalogue: Catalogue) -> None:
    _pass_over(catalogue, _SIDECARS | {s for kind in FORMATS.values() if kind.missing for s in kind.suffixes})
    if own := catalogue.source.own_outputs:
        catalogue.left_out.append(LeftOut("as folders that tutee wrote; name one to use it", len(own), own[0]))


def set_aside_arrays(catalogue: Catalogue) -> None:
    """Arrays count as pictures where most of the pictures are arrays."""
    arrays = catalogue.pictures & catalogue.ending_in(".npy")
    if 2 * arrays.sum() <= catalogue.pictures.sum():
        _pass_over(catalogue, {".npy"})


def _shown_in(readme: str) -> set[str]:
    with contextlib.suppress(InputError):
        links = ("".join(found) for found in _FIGURE.findall(read_text(readme).content))
        return {os.path.abspath(os.path.join(os.path.dirname(readme), unquote(link))) for link in links}
    return set()


def set_aside_figures(catalogue: Catalogue) -> None:
    """A README's figures fill a folder by themselves, or are the few pictures beside it where the data lies below."""
    readmes = [path for path in catalogue.source.documents if os.path.basename(path).lower().startswith("readme")]
    if not readmes:
        return
    shown = set[str]().union(*map(_shown_in, readmes))
    described = {os.path.abspath(os.path.dirname(readme)) for readme in readmes}
    places = [os.path.abspath(catalogue.place(batch.root, batch.folder)) for batch in catalogue.batches]
    parents = {place[: cut.start()] for place in places for cut in re.finditer(re.escape(os.sep), place)}
    near = described | set(map(os.path.dirname, shown))
    by_place: dict[str, list[int]] = {}
    for number in np.flatnonzero(catalogue.pictures & np.isin(places, list(near))[catalogue.batch_of]).tolist():
        by_place.setdefault(places[catalogue.batch_of[number]], []).append(number)
    figures = []
    for place, numbers in by_place.items():
        linked = [n for n in numbers if os.path.join(place, catalogue.file(n)) in shown]
        few_above_the_data = place in described and place in parents and len(numbers) <= _MOST_FIGURES
        if few_above_the_data or len(linked) == len(numbers):
            figures += numbers
        elif place in described:
            figures += linked
    if len(figures) < catalogue.pictures.sum():
        catalogue.leave_out(catalogue.marked(figures) & catalogue.unlisted(), "as figures of a README")


def set_aside_named_twice(catalogue: Catalogue, layout: Layout) -> None:
    """Images that --val or --masks names are not also training images, though they lie within the training data."""
    roles = [catalogue.roots[batch.root].role for batch in catalogue.batches]
    if set(roles) == {Role.TRAIN}:
        return
    real = [os.path.realpath(catalogue.place(b.root, b.folder)) for b in catalogue.batches]
    for role, option in ((Role.MASK, "--masks"), (Role.VAL, "--val")):
        claiming = catalogue.roles == role
        claimed_folders = {real[n] for n in np.unique(catalogue.batch_of[claiming])}
        shared = claimed_folders & {folder for folder, own in zip(real, roles, strict=True) if own < role}
        near = np.array([folder in shared for folder in real], bool)[catalogue.batch_of]
        claimed = {(real[catalogue.batch_of[n]], catalogue.file(n)) for n in np.flatnonzero(near & claiming).tolist()}
        others = np.flatnonzero(near & (catalogue.roles < role)).tolist()
        twice = [n for n in others if (real[catalogue.batch_of[n]], catalogue.file(n)) in claimed]
        if not twice:
            continue
        if len(twice) < catalogue.training.sum() or role == Role.MASK:
            catalogue.roles[twice] = Role.LEFT_OUT
            if role == Role.VAL or layout.masks:  # Other masks were found beside a folder, and not named.
                logger.info(f"{len(twice):,} images that {option} names lie within the data, and are not trained on.")
        elif not catalogue.roots[catalogue.batch(twice[0]).root].listed:
            raise InputError("--val names every training image; give other images, or a share such as --val 0.2")


def is_table(pattern: str) -> bool:
    return pattern.lower().endswith(TABLE_SUFFIXES) and os.path.isfile(pattern)


def _fitting(catalogue: Catalogue, pattern: str) -> np.ndarray:
    glob = pattern.replace("\\", "/").removeprefix("./").removeprefix("**/").replace("/**/", "/*").rstrip("/")
    starts = ("",) if os.path.isabs(glob) else ("", "*/")
    match = re.compile("|".join(fnmatch.translate(a + glob + b) for a in starts for b in ("", "/*"))).match
    numbers = range(len(catalogue))
    if os.path.isabs(glob):
        return np.fromiter((bool(match(os.path.abspath(catalogue.source.path(n)))) for n in numbers), bool)
    return np.fromiter((bool(match(catalogue.name(n))) for n in numbers), bool)


def _listed_in(catalogue: Catalogue, file: str) -> np.ndarray:
    matcher = Matcher(catalogue, catalogue.pictures)
    try:
        with held_back():
            table = read_table(file, matcher.finds, Wanted(masks=False), LOOK_AT)
    except NamesNothing:
        return catalogue.marked(())
    numbers = matcher.rows(table.images, file)
    if missed := [cell for cell, number in zip(table.images, numbers, strict=True) if number < 0]:
        catalogue.left_out.append(LeftOut(f"as rows of {file} that name no image", len(missed), missed[0]))
    return catalogue.marked(numbers[numbers >= 0])


def exclude(catalogue: Catalogue, pattern: str) -> None:
    hit = _listed_in(catalogue, pattern) if is_table(pattern) else _fitting(catalogue, pattern)
    catalogue.count_out(hit & ~catalogue.excluded & (catalogue.roles != Role.LEFT_OUT), f"by --exclude {pattern}")
    catalogue.excluded |= hit
    if not hit.any():
        logger.info(f"--exclude {pattern} matches no image.")
