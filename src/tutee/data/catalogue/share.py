"""Holding out a share of the training images, as `--val 0.2` does, while keeping what was drawn before."""

import logging
import os
import zlib

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.grouping import Grouping
from tutee.data.catalogue.rows import Rows
from tutee.data.groups.held_out import FREE, HELD, TRAINED, draw_groups
from tutee.data.tables.headings import SHARE
from tutee.data.words import Role
from tutee.system import keyed
from tutee.system.errors import InputError

logger = logging.getLogger(__name__)


def undo_drawn_share(catalogue: Catalogue, share: float | None) -> np.ndarray:
    """Return the side of each file that a table from `check` records for this very share, and `FREE` for the others.

    Whatever such a table has held out by a draw goes back to training, so that the share is drawn from all of it.
    """
    sides = np.full(len(catalogue), FREE, np.int8)
    column = catalogue.column(SHARE)
    if not share or not column.names:
        return sides

    # A spreadsheet may have saved the share with a decimal comma.
    codes = [code for code, cell in enumerate(column.names) if cell.replace(",", ".") == str(share)]
    has_this_share = np.isin(column.codes, codes)
    is_held_out = catalogue.roles == Role.VAL
    sides[has_this_share & catalogue.training] = TRAINED
    sides[has_this_share & is_held_out] = HELD
    catalogue.roles[is_held_out & (column.codes >= 0)] = Role.TRAIN
    return sides


def _kept_sides(pool: Rows, grouping: Grouping) -> np.ndarray | None:
    """Return each image's side in an earlier run's share, or None if that run held out none of these images."""
    kept = grouping.kept
    if not kept or not kept.share:
        return None
    if kept.held_names:
        sides = [HELD if name in kept.held_names else TRAINED for name in pool.index.names()]
    else:
        grouping()  # Finding the groups also recognises the run's images.
        sides = [kept.side_of(grouping.kept_entries[number]) for number in pool.numbers.tolist()]
    return np.array(sides, np.int8) if HELD in sides else None


def _strata(pool: Rows, counted: np.ndarray) -> np.ndarray:
    """Return the class of each `counted` image, and -1 for the others. Without labels, they are all one class."""
    labels = pool.labels(pool.classes)
    labels[~counted] = -1
    if not (labels >= 0).any():
        labels[counted] = 0
    return labels


def _draw(pool: Rows, grouping: Grouping, share: float, sides: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Move the share to val, and return for each image of the pool whether it is held out."""
    # The order depends only on the images' names, so neither a seed nor moving the data changes it.
    hashes = np.fromiter((zlib.crc32(os.fsencode(name)) for name in pool.index.names()), np.uint32)
    groups = grouping().first[pool.numbers]
    held = draw_groups(groups, _strata(pool, counted), keyed.key("held out", hashes), share, sides)
    if not held.any():
        raise InputError(
            f"--val {share:g} can hold out nothing: each class needs two images that are not twins or of one group. "
            "`tutee check DATA --table FILE.csv` shows the groups, and you may correct them there"
        )
    grouping.catalogue.roles[pool.numbers[held]] = Role.VAL
    return held


def _describe(catalogue: Catalogue, pool: Rows, held: np.ndarray) -> str:
    included = ~catalogue.excluded[pool.numbers]
    return f"{int((held & included).sum()):,} of {int(included.sum()):,} images"


def hold_out_share(catalogue: Catalogue, grouping: Grouping, asked: float | None, stated: np.ndarray) -> float | None:
    """Move a share of the training images to val, in whole groups. Return that share, or None if there is none.

    Args:
        asked: The share that the user gave. That of an earlier run whose images these are comes first.
        stated: The sides from `undo_drawn_share`, which come before those of the earlier run.
    """
    pool = Rows(catalogue, catalogue.training)
    sides = stated[pool.numbers]
    kept = grouping.kept
    kept_sides = _kept_sides(pool, grouping)

    if kept and kept.share and kept_sides is not None:
        sides = np.where(sides == FREE, kept_sides, sides)
        held = _draw(pool, grouping, kept.share, sides, counted=np.ones(len(pool), bool))
        counts = _describe(catalogue, pool, held)
        logger.info(f"The split of {kept.run} is kept: its --val {kept.share:g} holds out {counts}.")
        return kept.share
    if not asked:
        return None

    # The images of a table from `check` had no labels when the others were drawn, so they must not count now.
    held = _draw(pool, grouping, asked, sides, counted=sides == FREE)
    how = ", about that share of each class" if pool.classes else ""
    logger.info(f"--val {asked:g} holds out {_describe(catalogue, pool, held)}{how}. Each group stays on one side.")
    return asked
