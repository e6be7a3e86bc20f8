"""Setting aside the files that are not data: sidecars, stray arrays, figures, and images that are named twice."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import Catalogue, LeftOut
from tutee.data.catalogue.inventory import numbers_of
from tutee.data.images.formats import FORMATS
from tutee.data.sources.folder import COMPRESSED
from tutee.data.videos.names import VIDEO_SUFFIXES
from tutee.data.words import Role
from tutee.system.errors import InputError, some
from tutee.system.text import read_text

logger = logging.getLogger(__name__)

# Camera raw files and GDAL's overviews and masks are TIFFs inside, but they are not pictures of the data set.
_SIDECARS = {".dng", ".cr2", ".nef", ".nrw", ".arw", ".pef", ".srw", ".3fr", ".iiq", ".ovr", ".msk", ".thm"}
_ADVICE = {
    **dict.fromkeys((".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"), "camera raw; develop them first"),
    **dict.fromkeys(COMPRESSED, "compressed; decompress it to a .tar"),
    **dict.fromkeys((".nii", ".nii.gz", ".mha", ".nrrd"), "volumes; save their slices as images"),
    **dict.fromkeys(VIDEO_SUFFIXES, "videos are read only outside archives, and with a --frame-rate above 0"),
    ".npy": "arrays beside more numerous images; name them as DATA to read them",
}
_MAX_UNLINKED_FIGURES = 3
# An image in Markdown, in HTML or in reStructuredText.
_FIGURE_LINK = re.compile(r"!\[[^\]]*\]\(<?([^)>\s]+)|<img[^>]*\ssrc=[\"']([^\"']+)|(?:image|figure):: *(\S+)")


def _missing_decoders() -> dict[str, str]:
    """Return what to install for each image extension that cannot be read here."""
    return {suffix: kind.missing for kind in FORMATS.values() if kind.missing for suffix in kind.suffixes}


def describe_passed_over(catalogue: Catalogue) -> str:
    """Return a text such as "10 .heic (pip install pillow-heif), 1 .txt". Files that could be used come first."""
    advice = _ADVICE | _missing_decoders()
    usable = []
    others = []
    for extension, count in (+catalogue.passed_over).most_common():
        if extension in advice:
            usable.append(f"{count:,} {extension} ({advice[extension]})")
        else:
            others.append(f"{count:,} {extension or 'without an extension'}")
    return some(usable + others, 8)


def _pass_over(catalogue: Catalogue, extensions: Iterable[str]) -> None:
    present = {files.extension for files in catalogue.file_sets}
    for extension in sorted(present.intersection(extensions)):
        files = catalogue.pictures & catalogue.unlisted() & catalogue.with_extension(extension)
        catalogue.roles[files] = Role.LEFT_OUT
        catalogue.passed_over[extension] += int(files.sum())


def set_aside_sidecars(catalogue: Catalogue) -> None:
    """Pass over sidecar files and formats without a decoder, and record the folders that tutee itself wrote."""
    _pass_over(catalogue, _SIDECARS.union(_missing_decoders()))
    outputs = catalogue.source.own_outputs
    if outputs:
        catalogue.left_out.append(LeftOut("as folders that tutee wrote; name one to use it", len(outputs), outputs[0]))


def set_aside_arrays(catalogue: Catalogue) -> None:
    """Pass over .npy files, unless they are most of the pictures."""
    arrays = catalogue.pictures & catalogue.with_extension(".npy")
    if 2 * arrays.sum() <= catalogue.pictures.sum():
        _pass_over(catalogue, [".npy"])


def _linked_images(readme: str) -> set[str]:
    """Return the absolute paths of the images that a README shows."""
    try:
        text = read_text(readme).content
    except InputError:
        return set()
    links = ("".join(groups) for groups in _FIGURE_LINK.findall(text))
    return {os.path.abspath(os.path.join(os.path.dirname(readme), unquote(link))) for link in links}


def _find_figures(catalogue: Catalogue, readmes: Sequence[str]) -> list[int]:
    linked = {path for readme in readmes for path in _linked_images(readme)}
    readme_folders = {os.path.abspath(os.path.dirname(readme)) for readme in readmes}
    folders = catalogue.absolute_folders()
    above_images = {folder[: cut.start()] for folder in folders for cut in re.finditer(re.escape(os.sep), folder)}

    suspect_folders = readme_folders.union(map(os.path.dirname, linked))
    in_suspect_folder = np.isin(folders, list(suspect_folders))[catalogue.file_set_of]
    pictures_in: defaultdict[str, list[int]] = defaultdict(list)
    for number in numbers_of(catalogue.pictures & in_suspect_folder):
        pictures_in[folders[catalogue.file_set_of[number]]].append(number)

    figures = []
    for folder, pictures in pictures_in.items():
        shown = [number for number in pictures if os.path.join(folder, catalogue.file_name(number)) in linked]
        has_readme = folder in readme_folders
        if has_readme and folder in above_images and len(pictures) <= _MAX_UNLINKED_FIGURES:
            figures += pictures
        elif has_readme or shown == pictures:  # A picture that is shown from among others is an example of the data.
            figures += shown
    return figures


def set_aside_figures(catalogue: Catalogue) -> None:
    """Leave out a README's figures. They lie beside it, or fill a folder by themselves."""
    readmes = [path for path in catalogue.source.documents if os.path.basename(path).lower().startswith("readme")]
    if not readmes:
        return
    figures = _find_figures(catalogue, readmes)
    if len(figures) < catalogue.pictures.sum():
        catalogue.leave_out(catalogue.among(figures) & catalogue.unlisted(), "as figures of a README")


def _also_named_as(catalogue: Catalogue, role: Role, real_folders: Sequence[str]) -> list[int]:
    """Return the rows of an earlier role whose files also have a row of this role."""
    has_role = catalogue.roles == role
    folders_of_role = {real_folders[place] for place in np.unique(catalogue.file_set_of[has_role])}
    earlier_folders = {
        folder
        for folder, files in zip(real_folders, catalogue.file_sets, strict=True)
        if catalogue.roots[files.root].role < role
    }
    # Only the files in folders that both have are compared by name.
    shared = folders_of_role & earlier_folders
    in_shared = np.array([folder in shared for folder in real_folders], bool)[catalogue.file_set_of]

    def real_path(number: int) -> str:
        return os.path.join(real_folders[catalogue.file_set_of[number]], catalogue.file_name(number))

    claimed = set(map(real_path, numbers_of(in_shared & has_role)))
    return [number for number in numbers_of(in_shared & (catalogue.roles < role)) if real_path(number) in claimed]


def _log_named_twice(count: int, option: str) -> None:
    logger.info(f"{count:,} images that {option} names lie within the data, and are not trained on.")


def set_aside_named_twice(catalogue: Catalogue, layout: Layout) -> None:
    """Keep the images that `--masks` or `--val` names from being trained on, if they lie within the training data."""
    if all(root.role == Role.TRAIN for root in catalogue.roots):
        return
    real_folders = [os.path.realpath(catalogue.folder_path(files.root, files.folder)) for files in catalogue.file_sets]

    masks = _also_named_as(catalogue, Role.MASK, real_folders)
    catalogue.roles[masks] = Role.LEFT_OUT
    if masks and layout.masks:  # Otherwise the masks were found beside a folder, and the user has not named them.
        _log_named_twice(len(masks), "--masks")

    held_out = _also_named_as(catalogue, Role.VAL, real_folders)
    if not held_out:
        return
    if len(held_out) < catalogue.training.sum():
        catalogue.roles[held_out] = Role.LEFT_OUT
        _log_named_twice(len(held_out), "--val")
    elif not catalogue.is_listed(catalogue.file_set(held_out[0])):
        raise InputError("--val names every training image; give other images, or a share such as --val 0.2")
