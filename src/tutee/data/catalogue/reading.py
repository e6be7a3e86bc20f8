"""From what the user names to the catalogue."""

import contextlib
import logging
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue import classes, other_files
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.classes import LABEL_WORDS
from tutee.data.catalogue.inventory import Root
from tutee.data.catalogue.label_tables import metadata_files, read_tables, wanted_columns
from tutee.data.catalogue.rows import Rows
from tutee.data.readers import choose_reader, parts
from tutee.data.readers.mask_suspects import folders_beside, look_like_masks
from tutee.data.readers.reading import Reading
from tutee.data.sources.folder import Folder
from tutee.data.sources.index import Column
from tutee.data.sources.locate import DECOMPRESS, Opener, expand
from tutee.data.sources.source import Source
from tutee.data.tables.cells import cells_of
from tutee.data.tables.class_names import read_class_names
from tutee.data.tables.columns import NamesNothing
from tutee.data.words import Role, split_of
from tutee.system.errors import InputError, some
from tutee.system.messages import held_back
from tutee.system.urls import is_url, lasting_path

logger = logging.getLogger(__name__)

_IN_A_SHARD = re.compile(r"(.+?\.(?:tar|zip|parquet))/", re.IGNORECASE)


def lasting(layout: Layout) -> Layout:
    """With paths that are found from any working folder."""
    roots = tuple(os.path.normpath(path) + os.sep for path in (*layout.train, *layout.val))
    paths = {
        name: given if (given := getattr(layout, name)) in LABEL_WORDS else tuple(map(lasting_path, given))
        for name in ("train", "val", "labels", "masks")
    }

    def is_a_path(pattern: str) -> bool:
        leads_inside = os.path.isdir(os.path.dirname(pattern)) and os.path.abspath(pattern).startswith(roots)
        return leads_inside or os.path.normpath(pattern).startswith(roots) or other_files.is_table(pattern)

    exclude = tuple(os.path.abspath(pattern) if is_a_path(pattern) else pattern for pattern in layout.exclude)
    return layout.model_copy(update=paths | {"exclude": exclude})


def _shards_in(file: str) -> list[str]:
    """The archives that a table's paths lead into, as those of an archive's own catalogue do."""
    found = (_IN_A_SHARD.match(row[0]) for row in cells_of(file).rows(","))
    names = dict.fromkeys(match[1] for match in found if match)
    paths = (name if is_url(name) else os.path.join(os.path.dirname(file), name) for name in names)
    return [path for path in paths if is_url(path) or os.path.isfile(path)]


def _by_ids(file: str, layout: Layout, opener: Opener, refusal: InputError) -> Source:
    """A table of IDs or bare names, as Kaggle's train.csv is, means images in its own folder, or else in the data."""
    shards = _shards_in(file)
    folders = dict.fromkeys((os.path.dirname(file) or ".", *filter(os.path.isdir, layout.train)))
    plain = Layout(masks=layout.masks if layout.masks == ("none",) else ())
    for place in [None] if shards else folders:
        with held_back():
            roots = [Root(Folder(place), Role.TRAIN, False)] if place else _roots(shards, Role.TRAIN, opener, layout)
            if not (catalogue := Catalogue(roots)).batches:
                continue
            _read_files(catalogue, plain, strict=False)
        with contextlib.suppress(NamesNothing):
            named = read_tables(catalogue, [file], wanted_columns(layout), for_labels=False)
            source = Rows(catalogue, named)
            held = [Role(role).name if role > Role.UNLABELLED else None for role in catalogue.roles[named].tolist()]
            source.index.columns["split"] = source.index.column("split").over(Column.of(held))
            return source
    raise InputError(f"{refusal}; relative paths start from its own folder")


def _roots(paths: Sequence[str], role: Role, opener: Opener, layout: Layout) -> list[Root]:
    roots = []
    for path in paths:
        remote = opener.open_remote(expand(path)) if is_url(path) else []
        found = [Root(source, role, source.location.lower().endswith(".parquet")) for source in remote]
        for each in () if remote else expand(path):
            try:
                source = opener.open(each)
            except NamesNothing as refusal:
                source = _by_ids(each, layout, opener, refusal)
            found.append(Root(source, role, os.path.isfile(each) and not each.lower().endswith((".tar", ".zip"))))
        if not any(len(root.source) for root in found):
            raise _nothing_in(path, Catalogue(found))
        roots += [root for root in found if len(root.source)]
    return roots


def _nothing_in(path: str, catalogue: Catalogue) -> InputError:
    if any(".tar." in suffix or suffix == ".tgz" for suffix in catalogue.passed_over):
        return InputError(f"{path} holds an archive that is {DECOMPRESS}")
    others = f"; passed over: {other_files.passed_over(catalogue)}" if +catalogue.passed_over else ""
    return InputError(f"{path} holds no images{others}")


def _masks_beside(roots: Sequence[Root]) -> list[Root]:
    places = (f for root in roots if isinstance(root.source, Folder) for f in folders_beside(root.source.location))
    named = {os.path.realpath(root.source.location) for root in roots}
    folders = [Folder(place) for place in dict.fromkeys(places) if os.path.realpath(place) not in named]
    return [Root(f, Role.MASK, False) for f in folders if look_like_masks(f, np.arange(len(f)))]


def _take(catalogue: Catalogue, reading: Reading, strict: bool) -> None:
    if reading.refusal and strict:
        raise InputError(reading.refusal)
    if reading.refusal:
        logger.info(f"No masks were read: {reading.refusal}.")
    catalogue.masks = {} if reading.refusal else reading.masks
    catalogue.lone_masks = catalogue.marked(reading.lone_masks) & catalogue.pictures
    catalogue.roles[catalogue.marked(reading.mask_files)] = Role.MASK
    catalogue.leave_out(catalogue.marked(reading.lone_masks), "as masks that belong to no picture")
    for reason, files in reading.left_out.items():
        catalogue.leave_out(catalogue.marked(files), reason)
    catalogue.have_read(reading.documents)
    for name, stated in (("label", reading.labels), ("boxes", reading.boxes)):
        if stated:
            catalogue.columns[name] = Column.of(map(stated.get, range(len(catalogue))))


def _read_files(catalogue: Catalogue, layout: Layout, strict: bool) -> Reading:
    """Say which files are pictures, with their masks and their parts."""
    other_files.set_aside_sidecars(catalogue)
    other_files.set_aside_figures(catalogue)
    other_files.set_aside_named_twice(catalogue, layout)
    for pattern in layout.exclude:
        if not other_files.is_table(pattern):
            other_files.exclude(catalogue, pattern)
    catalogue.reader, reading = choose_reader(catalogue, layout)
    _take(catalogue, reading, strict)
    if layout.masks not in ((), ("none",)) and not reading.masks and strict:
        example = catalogue.source.path(int(catalogue.named_as(Role.MASK).argmax()))
        raise InputError(f"no mask has the name of an image (such as {example}); x.png or x_mask.png belongs to x.jpg")
    other_files.set_aside_arrays(catalogue)
    if layout.splits:
        parts.by_folders(catalogue, keep_strays=not strict)
        parts.by_names(catalogue)
        stated = catalogue.marked(reading.parts) & catalogue.pictures
        catalogue.roles[stated] = [reading.parts[number] for number in np.flatnonzero(stated).tolist()]
    else:
        parts.as_one_part(catalogue)
    for table in filter(other_files.is_table, layout.exclude):
        other_files.exclude(catalogue, table)
    return reading


def _read_labels(catalogue: Catalogue, layout: Layout, reading: Reading, strict: bool) -> None:
    """From tables, which may also state parts; and from names or folders."""
    files = () if layout.labels in LABEL_WORDS else layout.labels
    names = {file: found for file in files if (found := read_class_names(file))}
    named: np.ndarray | None = None
    if tables := [file for file in files if file not in names]:
        named = read_tables(catalogue, tables, wanted_columns(layout), for_labels=True)
    elif layout.labels not in LABEL_WORDS and (tables := metadata_files(catalogue)):
        before = dict(catalogue.columns)
        try:
            listed = read_tables(catalogue, tables, wanted_columns(layout), for_labels=False)
            named = listed if catalogue.column("label").names else None
        except InputError as error:  # The user did not ask for these files, so they stop only a fit.
            catalogue.columns |= before
            catalogue.no_classes, reading.folders_are_classes = str(error), False
    if layout.splits:
        parts.by_column(catalogue, strict)
    word = layout.labels[0] if layout.labels in LABEL_WORDS else None
    if word == "none":
        for name in ("label", "tags", "number"):
            catalogue.columns.pop(name, None)
    elif word == "names":
        classes.from_names(catalogue)
    elif named is not None:
        classes.beside_tables(catalogue, named)
    elif word or reading.folders_are_classes:
        classes.from_folders(catalogue, word)
    classes.explain_other_targets(catalogue)
    classes.name_numbers(catalogue, layout, list(names.values()))
    classes.one_name_each(catalogue)


def _read_groups(catalogue: Catalogue, layout: Layout, strict: bool) -> None:
    """`data.group` is a column, which the tables have filled, or else a pattern."""
    if not layout.group or catalogue.column("group").names:
        return
    try:
        pattern = re.compile(layout.group)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"data.group = '{layout.group}' is neither a column nor a regular expression ({error})"
        ) from None
    matches = (pattern.search(catalogue.name(number)) for number in range(len(catalogue)))
    groups = catalogue.columns["group"] = Column.of(match and match[min(1, pattern.groups)] for match in matches)
    if len(groups.names) < (2 if strict else 1):
        example = catalogue.name(int(catalogue.pictures.argmax()))
        raise InputError(
            f"data.group = '{layout.group}' is no column of the labels, and as a pattern finds no groups in "
            f"paths such as {example}; '^[^_]+' takes what precedes the first underscore"
        )
    if alone := int((catalogue.pictures & (groups.codes < 0)).sum()):
        logger.info(f"data.group does not match {alone:,} images, so their pixels group those.")


def held_out_lists(catalogue: Catalogue) -> list[str]:
    """The tables that nothing has read, and that are named like a held-out part."""
    return sorted(path for path in catalogue.unread if (said := split_of(Path(path).stem)) and said[0] >= Role.VAL)


def read_catalogue(
    layout: Layout, train: Source | None, val: Source | None, strict: bool = True, known: Collection[str] = ()
) -> Catalogue:
    """`train` and `val` were handed over in place of paths. `known` are the classes of a model that is being scored.

    Unless `strict`, masks that cannot be trusted are dropped with a notice, and images in no part are kept.
    """
    with held_back() as messages:
        catalogue = _read_catalogue(layout, train, val, strict, known)
    if not (catalogue.pictures & ~catalogue.excluded).any():
        if messages.texts:
            raise InputError(f"no image is left. {' '.join(messages.texts)}")
        raise _nothing_in(some(layout.train, 1), catalogue)
    messages.pass_on()
    if +catalogue.passed_over:
        logger.info(f"Files that are passed over: {other_files.passed_over(catalogue)}.")
    return catalogue


def _read_catalogue(
    layout: Layout, train: Source | None, val: Source | None, strict: bool, known: Collection[str]
) -> Catalogue:
    opener = Opener(wanted_columns(layout))
    roots = [Root(train, Role.TRAIN, True)] if train else _roots(layout.train, Role.TRAIN, opener, layout)
    roots += [Root(val, Role.VAL, True)] if val else _roots(layout.val, Role.VAL, opener, layout)
    if layout.masks != ("none",) and (layout.masks or layout.layout != "class-folders"):
        roots += _roots(layout.masks, Role.MASK, opener, layout) or _masks_beside(roots)
    catalogue = Catalogue(roots, known)
    for notice in getattr(catalogue.source, "notices", ()):  # BRIDGE: until sources log their own.
        logger.info(notice)
    layout = layout.model_copy(update={"exclude": lasting(layout).exclude})
    reading = _read_files(catalogue, layout, strict)
    _read_labels(catalogue, layout, reading, strict)
    _read_groups(catalogue, layout, strict)
    for entry in catalogue.left_out:
        logger.info(entry.sentence)
    return catalogue
