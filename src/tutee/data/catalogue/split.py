"""The one split: the images to train on, those that are held out, and the groups that both respect."""

import logging
import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tutee.config.settings import Layout, Reading
from tutee.data.catalogue.advice import advise
from tutee.data.catalogue.catalogue import TARGETS, Catalogue
from tutee.data.catalogue.grouping import Grouping
from tutee.data.catalogue.listed import find_listed
from tutee.data.catalogue.reading import lasting, read_catalogue
from tutee.data.catalogue.rows import Rows
from tutee.data.catalogue.stored import Entry, Kept, catalogue_bytes
from tutee.data.groups.held_out import FREE, HELD, TRAINED, draw_groups
from tutee.data.readers.parts import settle_held_out
from tutee.data.sources.derived import Tiled
from tutee.data.sources.source import Source
from tutee.data.tables.headings import SHARE
from tutee.data.words import Role
from tutee.system import keyed
from tutee.system.errors import InputError
from tutee.system.messages import Messages, held_back, recorded
from tutee.system.urls import lasting_path

logger = logging.getLogger(__name__)

_PARTS = {Role.TRAIN: "train", Role.UNLABELLED: "unlabeled", Role.VAL: "val", Role.TEST: "test"}


@dataclass
class Split:
    """The parts of a catalogue, as sources."""

    catalogue: Catalogue
    grouping: Grouping
    layout: Layout
    """The settings that find them again, from any working folder."""
    train: Source
    val: Source | None
    unscored: Source | None
    """Held-out images that are not used, as test/ is beside val/."""
    notices: list[str] = field(default_factory=list)  # BRIDGE: they are logged.

    @property
    def settings(self) -> dict[str, Any]:
        return self.layout.model_dump(exclude_none=True)

    def entries(self) -> Iterator[Entry]:
        """The table. It has the groups that pixels give if those were needed."""
        catalogue, found = self.catalogue, self.grouping.found
        source, stated = catalogue.source, catalogue.column("group")
        labels, tags, numbers, boxes = map(catalogue.column, (*TARGETS, "boxes"))
        masked = catalogue.has_mask()
        for number in np.flatnonzero(catalogue.pictures & ~catalogue.excluded).tolist():
            first = int(found.first[number]) if found else number
            group = stated[first] or stated[number] or (lasting_path(source.path(first)) if found else None)
            mask = catalogue.masks.get(number) or source.mask(number) if masked[number] else None
            yield Entry(
                lasting_path(source.path(number)),
                _PARTS[Role(catalogue.roles[number])],
                group,
                label=labels[number],
                tags=tags[number],
                number=numbers[number],
                mask=mask.cell if mask else None,
                boxes=boxes[number] and lasting_path(boxes[number] or ""),
                digest=int(found.digests[number]) if found else 0,
            )

    def stored(self) -> bytes:
        return catalogue_bytes(self.entries(), self.catalogue.reader, self.layout.val_share)


def layout_of(given: Reading) -> Layout:
    return Layout(**{name: value for name, value in given.stated().items() if name in Layout.model_fields})


def tiled(source: Source, given: Reading) -> Source:
    if not (tile := given.tile):
        return source
    return Tiled(source, tile, given.limits, given.channels, given.bands)


def check_classes(source: Source, given: Reading) -> None:
    if (count := len(source.classes)) > (limit := layout_of(given).max_classes):
        raise InputError(
            f"{count:,} classes is over the limit of {limit:,} (data.max_classes); "
            "if those are not classes, give other --labels, or --labels none"
        )


def _drawn_before(catalogue: Catalogue, share: float) -> np.ndarray:
    """Each image's side, where one of `check`'s tables says how this share was drawn. They all rejoin the pool."""
    sides = np.zeros(len(catalogue), np.int8)
    if (column := catalogue.column(SHARE)).names:
        same = np.array([*(name.replace(",", ".") == str(share) for name in column.names), False])[column.codes]
        sides[same & catalogue.training] = TRAINED
        sides[same & (catalogue.roles == Role.VAL)] = HELD
        catalogue.roles[(column.codes >= 0) & (catalogue.roles == Role.VAL)] = Role.TRAIN
    return sides


def _kept_sides(pool: Rows, grouping: Grouping) -> np.ndarray:
    kept = grouping.kept
    if not (kept and kept.share):
        return np.zeros(len(pool), np.int8)
    if kept.held_names:
        held = np.fromiter((name in kept.held_names for name in pool.index.names()), bool)
        return np.where(held, HELD, TRAINED * held.any()).astype(np.int8)
    grouping()
    return np.array([kept.side_of(grouping.known[number]) for number in pool.numbers.tolist()], np.int8)


def _draw(catalogue: Catalogue, grouping: Grouping, asked: float | None, before: np.ndarray | None) -> float | None:
    """Hold out a share, and return it. The order is keyed by names, so neither a seed nor a move changes it."""
    pool, kept = Rows(catalogue, catalogue.training), grouping.kept
    labels = pool.labels(pool.classes)
    sides = _kept_sides(pool, grouping)
    keeps = bool(kept and (sides == HELD).any())
    share = kept.share if kept and keeps else asked
    if not share:
        return None
    stated = np.zeros(len(pool), np.int8) if before is None else before[pool.numbers]
    sides = np.where((stated == FREE) & keeps, sides, stated)
    if not keeps:
        labels[sides != FREE] = -1  # As they were when the others were drawn.
    if not (labels >= 0).any():
        labels[keeps | (sides == FREE)] = 0
    names = np.fromiter((zlib.crc32(os.fsencode(name)) for name in pool.index.names()), np.uint32)
    held = draw_groups(grouping().first[pool.numbers], labels, keyed.key("held out", names), share, sides)
    if not held.any():
        raise InputError(
            f"--val {share:g} can hold out nothing: each class needs two images that are not twins or of one group. "
            "`tutee check DATA --table FILE.csv` shows the groups, and you may correct them there"
        )
    catalogue.roles[pool.numbers[held]] = Role.VAL
    used = ~catalogue.excluded[pool.numbers]
    counts = f"{int((held & used).sum()):,} of {int(used.sum()):,} images"
    if kept and keeps:
        logger.info(f"The split of {kept.run} is kept: its --val {share:g} holds out {counts}.")
    else:
        how = ", about that share of each class" if pool.classes else ""
        logger.info(f"--val {share:g} holds out {counts}{how}. Each group stays on one side.")
    return share


def _twinned(catalogue: Catalogue, grouping: Grouping, val: Rows) -> np.ndarray:
    """The held-out images whose group is trained on, now or by the model that is being used."""
    first, kept = grouping().first, grouping.kept
    trained = catalogue.training & ~catalogue.excluded
    if kept and kept.taught and grouping.known:
        trained |= np.array([kept.side_of(entry) == TRAINED for entry in grouping.known])
    twinned = np.isin(first[val.numbers], first[trained])
    if grouping.unchecked:
        logger.info(f"Twins between the parts: not checked, as {grouping.unchecked}. `tutee check` looks for them.")
    if twinned.any():
        logger.info(
            f"{int(twinned.sum()):,} of {len(val):,} held-out images have a twin in training, such as "
            f"{val.path(int(twinned.argmax()))}, so scores leave them out; `tutee check` lists all."
        )
    return twinned


def open_split(
    given: Reading,
    train: Source | None = None,
    val: Source | None = None,
    kept: Kept | None = None,
    workers: int | None = None,
    thorough: bool = False,
    listed: Sequence[str] | None = None,
) -> Split:
    """The images that the `data` settings name, unless they were handed over.

    Args:
        kept: The split of a run, whose groups and held-out share stay as they are.
        thorough: Look for twins however many images there are.
        listed: The names of the images that a run of format 1 trained on, which it trains on again.
    """
    with held_back() as messages:
        split = _open_split(given, train, val, kept, workers, thorough, listed, messages)
    messages.pass_on()
    split.notices = messages.texts
    return split


def _open_split(
    given: Reading,
    train: Source | None,
    val: Source | None,
    kept: Kept | None,
    workers: int | None,
    thorough: bool,
    listed: Sequence[str] | None,
    messages: Messages,
) -> Split:
    layout = layout_of(given)
    if not layout.train and train is None:
        raise InputError("no training images: name a folder")
    if layout.val_share and (layout.val or val):
        raise InputError("give --val as a share or as images, not both")
    catalogue = read_catalogue(layout, train, val, strict=listed is None)
    may_keep = bool(kept and kept.share and layout.splits and not (layout.val or val))
    if may_keep and not layout.val_share:  # The data's own held-out part comes first.
        may_keep = not (catalogue.pictures & ~catalogue.training).any()
    drawing = bool(layout.val_share) or may_keep
    before = _drawn_before(catalogue, layout.val_share) if layout.val_share else None
    settle_held_out(catalogue, drawing)
    most = None if thorough or drawing else layout.max_compared
    grouping = Grouping(catalogue, given.limits, workers, most, kept)
    if drawing and catalogue.training.any():
        layout = layout.model_copy(update={"val_share": _draw(catalogue, grouping, layout.val_share, before)})

    def rows(chosen: np.ndarray) -> Rows | None:
        chosen = chosen & ~catalogue.excluded
        return Rows(catalogue, chosen, grouping) if chosen.any() else None

    trained = rows(catalogue.training)
    found_again = trained and listed and list(trained.index.names()) == list(listed)
    if listed and not found_again and (numbers := find_listed(catalogue, listed)) is not None:
        catalogue.roles[catalogue.training] = Role.LEFT_OUT
        catalogue.roles[numbers] = Role.TRAIN
        trained = Rows(catalogue, catalogue.training, grouping).named(numbers, listed)
    held_out, unscored = rows(catalogue.roles == Role.VAL), rows(catalogue.unscored & ~catalogue.training)
    if trained is None:
        raise InputError(f"no image is left to train on. {' '.join(messages.texts)}")
    if held_out and (held_out.classes or held_out.has_mask().any() or thorough):
        held_out.mark_twinned(_twinned(catalogue, grouping, held_out))
    if held_out and held_out.classes:
        check_classes(trained, given)
    advise(catalogue, layout, trained, held_out, grouping.found)
    return Split(
        catalogue,
        grouping,
        lasting(layout),
        tiled(trained, given),
        held_out and tiled(held_out, given),
        unscored and tiled(unscored, given),
    )


@dataclass
class Images:
    """Every picture of a catalogue, whichever part it is in."""

    catalogue: Catalogue
    rows: Rows
    source: Source
    """Those, or their tiles."""


def open_images(
    given: Reading, handed: Source | None = None, known: Collection[str] = (), lone_masks: bool = False
) -> Images:
    """`known` are a fitted model's classes. With `lone_masks`, a mask that belongs to no picture is a picture."""
    layout = layout_of(given)
    if not layout.train and handed is None:
        raise InputError("name the images")
    with recorded() as messages:
        catalogue = read_catalogue(layout, handed, None, strict=False, known=known)
    chosen = catalogue.pictures | (catalogue.lone_masks & lone_masks)
    rows = Rows(catalogue, chosen & ~catalogue.excluded)
    rows.notices = messages.texts  # BRIDGE: they are logged.
    return Images(catalogue, rows, tiled(rows, given))
