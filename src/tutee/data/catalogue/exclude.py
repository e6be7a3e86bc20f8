"""`--exclude`: leaving images out by a shell pattern, or by a table that lists them."""

import fnmatch
import logging
import os
import re

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.label_tables import SAMPLE_ROWS, unmatched_cells
from tutee.data.catalogue.matching import Matcher
from tutee.data.tables.cells import TABLE_SUFFIXES
from tutee.data.tables.headings import Wanted
from tutee.data.tables.image_column import NamesNoImage
from tutee.data.tables.table import read_table
from tutee.data.words import Role
from tutee.system.messages import held_back

logger = logging.getLogger(__name__)


def is_table(entry: str) -> bool:
    """Return whether an entry of `--exclude` is a table's file, and not a pattern."""
    return entry.lower().endswith(TABLE_SUFFIXES) and os.path.isfile(entry)


def absolute_excludes(layout: Layout) -> tuple[str, ...]:
    """Return the entries of `--exclude`, with tables and with paths into the data made absolute."""
    roots = tuple(os.path.normpath(path) + os.sep for path in (*layout.train, *layout.val))

    def is_path(entry: str) -> bool:
        if is_table(entry) or os.path.normpath(entry).startswith(roots):
            return True
        return os.path.isdir(os.path.dirname(entry)) and os.path.abspath(entry).startswith(roots)

    return tuple(os.path.abspath(entry) if is_path(entry) else entry for entry in layout.exclude)


def _matching(catalogue: Catalogue, pattern: str) -> np.ndarray:
    """Choose the files that a pattern matches, or that lie in a folder or a video that it matches."""
    # The * of fnmatch crosses folders, so it does the work of ** too.
    glob = pattern.replace("\\", "/").removeprefix("./").removeprefix("**/").replace("/**/", "/*").rstrip("/")
    globs = [glob, f"{glob}/*", f"{glob}#*ms"]
    numbers = range(len(catalogue))
    if os.path.isabs(glob):
        paths = (os.path.abspath(catalogue.source.path(number)) for number in numbers)
    else:
        paths = (catalogue.name(number) for number in numbers)
        globs += [f"*/{each}" for each in globs]

    expression = re.compile("|".join(map(fnmatch.translate, globs)))
    return np.fromiter((expression.match(path) is not None for path in paths), bool)


def _listed_in(catalogue: Catalogue, file: str) -> np.ndarray:
    """Choose the pictures that a table names."""
    matcher = Matcher(catalogue, catalogue.pictures)
    try:
        with held_back():  # Its other columns are not used, so there is nothing to say about them.
            table = read_table(file, matcher.names_image, Wanted(masks=False), SAMPLE_ROWS)
    except NamesNoImage:
        return np.zeros(len(catalogue), bool)
    numbers = matcher.match_rows(table.images, file)
    catalogue.record_unmatched_rows(file, unmatched_cells(table, numbers))
    numbers = matcher.with_all_frames(table, numbers).numbers
    return catalogue.among(numbers[numbers >= 0])


def exclude(catalogue: Catalogue, entry: str) -> None:
    """Mark the files that one entry of `--exclude` names as excluded."""
    choose = _listed_in if is_table(entry) else _matching
    files = choose(catalogue, entry)
    in_use = ~catalogue.excluded & (catalogue.roles != Role.LEFT_OUT)
    catalogue.record_left_out(files & in_use, f"by --exclude {entry}")
    catalogue.excluded |= files
    if not files.any():
        logger.info(f"--exclude {entry} matches no image.")
