"""From what the user names to the catalogue."""

import logging
import re
from collections.abc import Collection

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.exclude import absolute_excludes
from tutee.data.catalogue.labels import read_labels
from tutee.data.catalogue.other_files import describe_passed_over
from tutee.data.catalogue.roles import assign_roles
from tutee.data.catalogue.roots import no_images_error, open_roots
from tutee.data.sources.index import Column
from tutee.data.sources.source import Source
from tutee.system.errors import InputError, some
from tutee.system.messages import held_back

logger = logging.getLogger(__name__)


def _group_by_pattern(catalogue: Catalogue, expression: str, strict: bool) -> None:
    """Group the files by what a regular expression finds in their paths: its first group, or else its whole match."""
    try:
        pattern = re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"data.group = '{expression}' is neither a column nor a regular expression ({error})"
        ) from None
    capture = 1 if pattern.groups else 0
    matches = (pattern.search(catalogue.name(number)) for number in range(len(catalogue)))
    groups = Column.of(match[capture] if match else None for match in matches)

    needed = 2 if strict else 1
    if len(groups.names) < needed:
        example = catalogue.name(int(catalogue.pictures.argmax()))
        raise InputError(
            f"data.group = '{expression}' is no column of the labels, and as a pattern finds no groups in "
            f"paths such as {example}; '^[^_]+' takes what precedes the first underscore"
        )
    catalogue.columns["group"] = groups
    unmatched = int((catalogue.pictures & (groups.codes < 0)).sum())
    if unmatched:
        logger.info(f"data.group does not match {unmatched:,} images, so their pixels group those.")


def read_catalogue(
    layout: Layout,
    train: Source | None,
    val: Source | None,
    strict: bool = True,
    known_classes: Collection[str] = (),
) -> Catalogue:
    """Return the catalogue of the data that the settings name, and log how it was read.

    Args:
        train: Training images that were handed over in place of paths.
        val: Held-out images, likewise.
        strict: If false, masks that cannot be trusted are dropped with a notice, and images in no part are kept.
        known_classes: The classes of a fitted model that the images are meant for.
    """
    layout = layout.model_copy(update={"exclude": absolute_excludes(layout)})
    with held_back() as messages:
        for handed in filter(None, (train, val)):
            handed.log_what_is_unread()
        catalogue = Catalogue(open_roots(layout, train, val), known_classes)
        result = assign_roles(catalogue, layout, strict)
        read_labels(catalogue, layout, result.folders_are_classes, strict)
        if layout.group and not catalogue.column("group").names:  # No table has a column of that name.
            _group_by_pattern(catalogue, layout.group, strict)
        for entry in catalogue.left_out:
            logger.info(entry.sentence)

    if not (catalogue.pictures & ~catalogue.excluded).any():
        if messages.texts:  # They say where the images went.
            raise InputError(f"no image is left. {' '.join(messages.texts)}")
        raise no_images_error(some(layout.train, 1), catalogue)

    messages.pass_on()
    if +catalogue.passed_over:
        logger.info(f"Files that are passed over: {describe_passed_over(catalogue)}.")
    return catalogue
