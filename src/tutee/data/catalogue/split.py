"""Opening a data set: as a split into training and held-out images, or as all its images at once."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tutee.config.settings import Layout, Reading
from tutee.data.catalogue.advice import advise
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.exclude import absolute_excludes
from tutee.data.catalogue.grouping import Grouping
from tutee.data.catalogue.inventory import numbers_of
from tutee.data.catalogue.labels import LABEL_KEYWORDS
from tutee.data.catalogue.listed import find_listed
from tutee.data.catalogue.reading import read_catalogue
from tutee.data.catalogue.rows import Rows
from tutee.data.catalogue.scored_part import choose_scored_part
from tutee.data.catalogue.share import hold_out_share, undo_drawn_share
from tutee.data.catalogue.stored import Entry, Kept, catalogue_bytes
from tutee.data.groups.held_out import TRAINED
from tutee.data.sources.source import Source
from tutee.data.sources.tiles import Tiled
from tutee.data.words import Role
from tutee.system.errors import InputError
from tutee.system.messages import held_back
from tutee.system.urls import lasting_path

logger = logging.getLogger(__name__)

_PART_NAMES = {Role.TRAIN: "train", Role.UNLABELLED: "unlabeled", Role.VAL: "val", Role.TEST: "test"}


@dataclass
class Split:
    """The parts of a catalogue, as sources of images or of their tiles."""

    catalogue: Catalogue
    grouping: Grouping
    layout: Layout
    """The settings that find these parts again, from any working folder."""
    train: Source
    val: Source | None
    unscored: Source | None
    """Held-out images that are not used, as those of test/ are beside val/."""

    @property
    def settings(self) -> dict[str, Any]:
        """`layout` as a table of `data` settings."""
        return self.layout.model_dump(exclude_none=True)

    def entries(self) -> Iterator[Entry]:
        """Yield the row of each picture. The rows have the groups that pixels give only if those have been found."""
        catalogue = self.catalogue
        source = catalogue.source
        groups = self.grouping.found
        stated_groups = catalogue.column("group")
        labels = catalogue.column("label")
        tags = catalogue.column("tags")
        measurements = catalogue.column("number")
        boxes = catalogue.column("boxes")
        has_mask = catalogue.has_mask()

        for number in numbers_of(catalogue.pictures & ~catalogue.excluded):
            group = stated_groups[number]
            digest = 0
            if groups:
                # A group is called what the user calls its first image, or else by that image's path.
                first = int(groups.first[number])
                group = stated_groups[first] or group or lasting_path(source.path(first))
                digest = int(groups.digests[number])
            mask = None
            if has_mask[number]:
                mask = catalogue.masks.get(number) or source.mask(number)

            yield Entry(
                path=lasting_path(source.path(number)),
                split=_PART_NAMES[Role(catalogue.roles[number])],
                group=group or None,
                label=labels[number],
                tags=tags[number],
                number=measurements[number],
                mask=mask.cell if mask else None,
                boxes=boxes[number],
                digest=digest,
            )

    def stored(self) -> bytes:
        """Return the content of a run's catalogue.jsonl.gz."""
        return catalogue_bytes(self.entries(), self.catalogue.reader, self.layout.val_share)


def _layout_of(given: Reading) -> Layout:
    return Layout(**{name: value for name, value in given.stated().items() if name in Layout.model_fields})


def _with_absolute_paths(layout: Layout) -> Layout:
    update = {"exclude": absolute_excludes(layout)}
    for name in ("train", "val", "labels", "masks"):
        keywords = LABEL_KEYWORDS if name in ("labels", "masks") else ()
        update[name] = tuple(path if path in keywords else lasting_path(path) for path in getattr(layout, name))
    return layout.model_copy(update=update)


def tiled(source: Source, given: Reading) -> Source:
    """Return the tiles of a source if `data.tile` is set, and otherwise the source itself."""
    if not given.tile:
        return source
    return Tiled(source, given.tile, given.limits, given.channels, given.bands)


def check_classes(source: Source, given: Reading) -> None:
    """Refuse a source with more classes than `data.max_classes`."""
    count = len(source.classes)
    if count > given.max_classes:
        raise InputError(
            f"{count:,} classes is over the limit of {given.max_classes:,} (data.max_classes); "
            "if those are not classes, give other --labels, or --labels none"
        )


def _draws_a_share(catalogue: Catalogue, layout: Layout, kept: Kept | None) -> bool:
    """Return whether a share is held out: because the user asks for one, or because an earlier run drew one."""
    if layout.val_share:
        return True
    if not kept or not kept.share or not layout.splits:
        return False
    # Images that --val names, and the data's own held-out part, come before an earlier run's share.
    names_val = any(root.role == Role.VAL for root in catalogue.roots)
    return not names_val and not (catalogue.pictures & ~catalogue.training).any()


def _rows(grouping: Grouping, images: np.ndarray) -> Rows | None:
    """Return those of the images that are not excluded, or None if none is left."""
    images = images & ~grouping.catalogue.excluded
    if not images.any():
        return None
    return Rows(grouping.catalogue, images, grouping)


def _training_rows(catalogue: Catalogue, grouping: Grouping, listed: Sequence[str] | None) -> Rows | None:
    """Return the training images. If a run has `listed` its own and they can all be found, they are those."""
    rows = _rows(grouping, catalogue.training)
    if not listed or (rows and list(rows.index.names()) == list(listed)):
        return rows
    numbers = find_listed(catalogue, listed)
    if numbers is None:
        return rows

    catalogue.roles[catalogue.training] = Role.LEFT_OUT
    catalogue.roles[numbers] = Role.TRAIN
    rows = Rows(catalogue, catalogue.training, grouping)
    rows.rename(numbers, listed)
    return rows


def _mark_twins(catalogue: Catalogue, grouping: Grouping, val: Rows) -> None:
    """Mark the held-out images whose group is trained on, either now or by the model that is being used."""
    groups = grouping().first
    trained = catalogue.training & ~catalogue.excluded
    kept = grouping.kept
    if kept and kept.taught and grouping.kept_entries:
        trained |= np.array([kept.side_of(entry) == TRAINED for entry in grouping.kept_entries])
    twinned = np.isin(groups[val.numbers], groups[trained])
    val.mark_twinned(twinned)

    if grouping.why_not_compared:
        logger.info(
            f"Twins between the parts: not checked, as {grouping.why_not_compared}. `tutee check` looks for them."
        )
    if twinned.any():
        logger.info(
            f"{int(twinned.sum()):,} of {len(val):,} held-out images have a twin in training, such as "
            f"{val.path(int(twinned.argmax()))}, so scores leave them out; `tutee check` lists all."
        )


def _held_out_rows(catalogue: Catalogue, grouping: Grouping, thorough: bool) -> Rows | None:
    """Return the images that are scored. Their twins are looked for only if they have targets, or if `thorough`."""
    held_out = catalogue.roles == Role.VAL
    rows = _rows(grouping, held_out)
    if rows and (thorough or catalogue.has_target()[held_out].any()):
        _mark_twins(catalogue, grouping, rows)
    return rows


def open_split(
    given: Reading,
    train: Source | None = None,
    val: Source | None = None,
    kept: Kept | None = None,
    workers: int | None = None,
    thorough: bool = False,
    listed: Sequence[str] | None = None,
) -> Split:
    """Return the training and the held-out images that the `data` settings name, and log how they were found.

    Args:
        train: Training images that were handed over in place of paths.
        val: Held-out images, likewise.
        kept: The split of an earlier run, whose groups and held-out share stay as they are.
        workers: The number of processes that read the images if twins are looked for.
        thorough: Whether to look for twins however many images there are.
        listed: The names of the images that a run of format 1 trained on, which it trains on again.
    """
    layout = _layout_of(given)
    if not layout.train and train is None:
        raise InputError("no training images: name a folder")
    if layout.val_share and (layout.val or val):
        raise InputError("give --val as a share or as images, not both")

    # Data that is refused gets one message, so the notices wait until it is accepted.
    with held_back() as messages:
        catalogue = read_catalogue(layout, train, val, strict=listed is None)
        drawing = _draws_a_share(catalogue, layout, kept)
        stated_sides = undo_drawn_share(catalogue, layout.val_share)
        choose_scored_part(catalogue, drawing)

        max_compared = None if thorough or drawing else layout.max_compared
        grouping = Grouping(catalogue, given.limits, workers, max_compared, kept)
        if drawing and catalogue.training.any():
            share = hold_out_share(catalogue, grouping, layout.val_share, stated_sides)
            layout = layout.model_copy(update={"val_share": share})

        training = _training_rows(catalogue, grouping, listed)
        if training is None:
            raise InputError(f"no image is left to train on. {' '.join(messages.texts)}")
        held_out = _held_out_rows(catalogue, grouping, thorough)
        if held_out and held_out.classes:
            check_classes(training, given)
        advise(catalogue, layout, training, held_out, grouping.found)
    messages.pass_on()

    unscored = _rows(grouping, catalogue.unscored & ~catalogue.training)
    return Split(
        catalogue=catalogue,
        grouping=grouping,
        layout=_with_absolute_paths(layout),
        train=tiled(training, given),
        val=held_out and tiled(held_out, given),
        unscored=unscored and tiled(unscored, given),
    )


@dataclass
class Images:
    """Every picture of a catalogue, whichever part it is in."""

    catalogue: Catalogue
    rows: Rows
    source: Source
    """Those rows, or their tiles if `data.tile` is set."""


def open_images(
    given: Reading, handed: Source | None = None, known: Collection[str] = (), lone_masks: bool = False
) -> Images:
    """Return every picture that the `data` settings name, and log how they were found.

    Args:
        handed: Images that were handed over in place of paths.
        known: The classes of a fitted model that the images are meant for.
        lone_masks: Whether a mask that belongs to no picture counts as a picture.
    """
    layout = _layout_of(given)
    if not layout.train and handed is None:
        raise InputError("name the images")
    catalogue = read_catalogue(layout, handed, None, strict=False, known_classes=known)

    chosen = catalogue.pictures
    if lone_masks:
        chosen |= catalogue.lone_masks
    rows = Rows(catalogue, chosen & ~catalogue.excluded)
    return Images(catalogue, rows, tiled(rows, given))
