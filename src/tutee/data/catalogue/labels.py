"""Finding the pictures' labels: in tables, in the names of the files, or in their folders."""

import logging
import re

import numpy as np

from tutee.config.settings import LabelType, Layout
from tutee.data.catalogue.catalogue import TARGETS, Catalogue
from tutee.data.catalogue.class_names import merge_spellings, name_numbered_classes
from tutee.data.catalogue.folder_labels import DEEPEST_FOLDERS, TOP_FOLDERS, labels_from_folders
from tutee.data.catalogue.inventory import numbers_of
from tutee.data.catalogue.label_tables import metadata_files, read_tables, wanted_columns, with_targets_in
from tutee.data.catalogue.parts import split_by_column
from tutee.data.sources.index import Column
from tutee.data.tables.class_names import read_class_names
from tutee.data.videos.names import file_of
from tutee.data.words import Role, folded, stem
from tutee.system.errors import InputError, some

logger = logging.getLogger(__name__)

LABEL_KEYWORDS = ("names", "none", TOP_FOLDERS, DEEPEST_FOLDERS)
"""The values of `--labels` that are no tables."""
# What may stand beside the class in a file's name, from the pattern that drops the least to those that drop the most.
_BESIDE_THE_CLASS = (r"[-_. ()]*\d+\)?$", r"[-_. ()]*\d.*$", r"^\d+[-_. ]*", r"[-_. ].*$", r"^.*[-_. ]")
_OTHER_TARGETS = {"tags": "several labels for an image", "number": "measurements"}


def _label_by_file_names(catalogue: Catalogue) -> None:
    """Take the class from what is left of a name such as rolled-in_scale_20.jpg without its number."""
    pictures = catalogue.pictures & (catalogue.roles != Role.UNLABELLED)
    stems = {number: stem(file_of(catalogue.file_name(number))) for number in numbers_of(pictures)}
    files = len({file_of(catalogue.source.path(number)) for number in stems})
    for pattern in map(re.compile, _BESIDE_THE_CLASS):
        labels = Column.of(pattern.sub("", stems.get(number, "")) or None for number in range(len(catalogue)))
        if 2 <= len(labels.names) <= files / 2:
            catalogue.columns["label"] = labels
            return
    raise InputError(
        f"--labels names finds no classes in names such as {some(stems.values(), 2)}; it takes names like "
        "scratch_20.jpg. Give a table with --labels FILE"
    )


def _label_by_folders(catalogue: Catalogue, asked: str | None) -> None:
    """Take the classes from the folders. Labels that the data states come first, unless folders were `asked` for."""
    found = labels_from_folders(catalogue, asked, catalogue.known_classes)
    stated = catalogue.column("label")
    if asked:
        catalogue.columns["label"] = found.labels.over(stated)
    else:
        catalogue.columns["label"] = stated.over(found.labels)

    if catalogue.known_classes:  # Those have settled which folders are the classes.
        return
    if found.ambiguity:
        catalogue.no_classes = found.ambiguity
    elif found.notice:
        logger.info(found.notice)


def _complete_training_labels(catalogue: Catalogue, named: np.ndarray) -> None:
    """Keep the folders' labels if the tables name only pictures without one, as the table from `check` does."""
    is_training = catalogue.roles == Role.TRAIN
    unnamed = is_training & ~named
    if not unnamed.any():
        return
    found = labels_from_folders(catalogue)
    relabelled = is_training & named & (found.labels.codes >= 0)
    if not found.ambiguity and not relabelled.any():
        catalogue.columns["label"] = catalogue.column("label").over(found.labels.without(~unnamed))


def _complete_held_out_labels(catalogue: Catalogue, named: np.ndarray) -> None:
    """Label the held-out pictures that no table names by their folders, if those are named after the classes."""
    unnamed = catalogue.pictures & ~catalogue.training & ~named
    if not unnamed.any():
        return
    stated = catalogue.column("label")
    by_folder = labels_from_folders(catalogue, known=stated.names).labels.without(~unnamed)
    if by_folder.names and set(map(folded, by_folder.names)).isdisjoint(map(folded, stated.names)):
        logger.info(
            f"The held-out folders {some(by_folder.names)} are none of the table's classes ({some(stated.names)}), so "
            "their images have no labels."
        )
    else:
        catalogue.columns["label"] = stated.over(by_folder)


def _complete_from_folders(catalogue: Catalogue, named: np.ndarray) -> None:
    """Let folders label the pictures that the tables have not `named`, where that does not contradict the tables."""
    if catalogue.column("label").names:
        _complete_training_labels(catalogue, named)
        _complete_held_out_labels(catalogue, named)


def _read_metadata(catalogue: Catalogue, layout: Layout) -> np.ndarray | None:
    """Read the data's own metadata files. Return the pictures that they name, or None if there are no labels."""
    files = metadata_files(catalogue)
    if not files:
        return None
    try:
        named = read_tables(catalogue, files, wanted_columns(layout), for_labels=False)
    except InputError as error:  # The user has not asked for these files, so they stop only what needs classes.
        catalogue.no_classes = str(error)
        return None
    return named if any(catalogue.column(name).names for name in TARGETS) else None


def _with_metadata(catalogue: Catalogue, tables: list[str], layout: Layout) -> list[str]:
    """Put the data's own metadata before tables that only label further pictures, as a filled-in to_label.csv does."""
    metadata = metadata_files(catalogue)
    if not metadata:
        return tables
    wanted = wanted_columns(layout)
    try:
        labelled = with_targets_in(catalogue, metadata, wanted)
        relabelled = labelled & with_targets_in(catalogue, tables, wanted)
    except InputError:  # The metadata was not asked for, and a fault of the tables shows when they are read.
        return tables
    if labelled.any() and not relabelled.any():
        return [*metadata, *tables]
    return tables


def _explain_other_targets(catalogue: Catalogue, stated: LabelType | None) -> None:
    """Say why tags, measurements and boxes give no classes. Nor do the single labels among tags or measurements."""
    for name, description in _OTHER_TARGETS.items():
        column = catalogue.column(name).over(catalogue.column("label"))
        if not (catalogue.column(name).names or (name == stated and column.names)):
            continue
        catalogue.columns[name] = column
        catalogue.columns.pop("label", None)
        example = max(column.names[:1000], key=len)
        catalogue.no_classes = (
            f"the labels, such as '{example}', are {description}; if each is one class, give "
            "--set data.label_type=class"
        )

    has_only_boxes = catalogue.column("boxes").names and not catalogue.column("label").names and not catalogue.masks
    if has_only_boxes and not catalogue.no_classes:
        catalogue.no_classes = "they have boxes"


def _label_by_keyword(catalogue: Catalogue, keyword: str) -> None:
    if keyword == "none":
        for name in TARGETS:
            catalogue.columns.pop(name, None)
    elif keyword == "names":
        _label_by_file_names(catalogue)
    else:
        _label_by_folders(catalogue, asked=keyword)


def _complete_by_keyword(catalogue: Catalogue, keyword: str, named: np.ndarray) -> None:
    """Label the pictures that the tables have not `named` as the keyword says."""
    stated = catalogue.column("label").without(~named)
    _label_by_keyword(catalogue, keyword)
    catalogue.columns["label"] = stated.over(catalogue.column("label").without(named))


def _keyword_among(labels: tuple[str, ...]) -> str | None:
    keywords = [word for word in labels if word in LABEL_KEYWORDS]
    if len(keywords) > 1 or ("none" in labels and len(labels) > 1):
        raise InputError(f"--labels {keywords[0]} contradicts the other --labels; leave out one of them")
    return keywords[0] if keywords else None


def read_labels(catalogue: Catalogue, layout: Layout, folders_are_classes: bool, strict: bool) -> None:
    """Fill the catalogue's targets as `--labels` says. Tables may also move pictures into other parts.

    Args:
        folders_are_classes: Whether the layout allows the names of folders to serve as labels.
        strict: Whether a table is refused if it states a part that is unknown.
    """
    keyword = _keyword_among(layout.labels)
    files = [file for file in layout.labels if file != keyword]
    name_tables = {table.file: table for table in map(read_class_names, files) if table}
    label_tables = [file for file in files if file not in name_tables]

    named = None
    if label_tables:
        if not keyword:
            label_tables = _with_metadata(catalogue, label_tables, layout)
        named = read_tables(catalogue, label_tables, wanted_columns(layout), for_labels=True)
    elif not keyword:
        named = _read_metadata(catalogue, layout)
    if layout.splits:
        split_by_column(catalogue, strict)

    if keyword and named is not None:
        _complete_by_keyword(catalogue, keyword, named)
    elif keyword:
        _label_by_keyword(catalogue, keyword)
    elif named is not None:
        _complete_from_folders(catalogue, named)
    elif folders_are_classes and not catalogue.no_classes:
        _label_by_folders(catalogue, asked=None)

    _explain_other_targets(catalogue, layout.label_type)
    name_numbered_classes(catalogue, layout, list(name_tables.values()))
    merge_spellings(catalogue)
