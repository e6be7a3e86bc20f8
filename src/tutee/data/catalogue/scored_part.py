"""Choosing the one held-out part that is scored. Afterwards it alone has the role VAL."""

import logging

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import FileSet
from tutee.data.catalogue.parts import IGNORE_PARTS
from tutee.data.words import Role, parse_split
from tutee.system.errors import InputError, some

logger = logging.getLogger(__name__)


def _folder_of_part(files: FileSet) -> tuple[str, ...]:
    """Return a file set's folders down to the one that has decided its part. There are none if no folder has."""
    depths = [depth for depth, name in enumerate(files.possible_classes) if name is None]
    depths = [depth for depth in depths if parse_split(files.folder[depth])] or depths
    if not depths:
        return ()
    return files.folder[: depths[0] + 1]


def _describe(catalogue: Catalogue, images: np.ndarray) -> str:
    """Return a text such as "1,200 images in data/train"."""
    folders = (catalogue.folder_path(files.root, _folder_of_part(files)) for files in catalogue.file_sets_of(images))
    return f"{int(images.sum()):,} images in {some(dict.fromkeys(folders), 2)}"


def _settle_val_root(catalogue: Catalogue, span: slice) -> None:
    """Hold out the val part of a root that `--val` names, or else its test part, or else all of it."""
    roles = catalogue.roles[span]
    pictures = roles < Role.MASK
    scored = roles == Role.VAL
    if not scored.any():
        scored = roles == Role.TEST
    if not scored.any():
        scored = pictures

    others = np.zeros(len(catalogue), bool)
    others[span] = pictures & ~scored
    catalogue.leave_out(others, "as other parts of the data that --val names")
    roles[scored] = Role.VAL


def _settle_roots(catalogue: Catalogue) -> None:
    """Let the role that the user has given a root overrule the parts that were found in it."""
    starts = catalogue.source.index.starts
    for place, root in enumerate(catalogue.roots):
        span = slice(starts[place], starts[place + 1])
        roles = catalogue.roles[span]
        if root.role == Role.VAL:
            _settle_val_root(catalogue, span)
        elif root.listed and not (roles <= Role.UNLABELLED).any():
            roles[roles < Role.MASK] = Role.TRAIN


def choose_scored_part(catalogue: Catalogue, drawing_share: bool) -> None:
    """Score the images that `--val` names or the share that is about to be drawn; or else val; or else test.

    The data's other held-out parts are marked as `unscored`, and are not trained on either.
    """
    _settle_roots(catalogue)
    named_by_val = catalogue.named_as(Role.VAL)
    included = ~named_by_val & ~catalogue.excluded
    parts = [(catalogue.roles == role) & ~named_by_val for role in (Role.VAL, Role.TEST)]
    parts = [images for images in parts if (images & included).any()]
    if not parts:
        return
    if not catalogue.training.any():
        raise InputError(
            f"the data has only held-out parts ({_describe(catalogue, catalogue.pictures & ~named_by_val)}); name the "
            f"folder to train on, or train on all with {IGNORE_PARTS}"
        )

    sentences = [f"Training on {_describe(catalogue, catalogue.training & included)}."]
    if not named_by_val.any() and not drawing_share:
        scored = parts.pop(0)
        sentences.append(f"Held out: {_describe(catalogue, scored & included)}.")
        # If test is scored, any image that is still in val has been excluded.
        catalogue.roles[catalogue.roles == Role.VAL] = Role.LEFT_OUT
        catalogue.roles[scored] = Role.VAL
    for images in parts:
        sentences.append(f"Not used: {_describe(catalogue, images & included)}.")
        catalogue.unscored = catalogue.unscored | images
        catalogue.roles[images] = Role.TEST
    logger.info(" ".join([*sentences, f"{IGNORE_PARTS} trains on all."]))
