"""Giving each class one name: a name in place of its number, and one of several spellings."""

import glob
import logging
import os
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.tables.class_names import ClassNames, is_named_like_class_names, read_class_names
from tutee.data.words import folded
from tutee.system.errors import InputError, some

logger = logging.getLogger(__name__)

_MAX_FILES_TRIED = 8


def _find_name_tables(catalogue: Catalogue, layout: Layout) -> list[ClassNames]:
    """Return the tables of class names that lie within the data, or beside a table that the user has named."""
    folders = {os.path.dirname(file) for file in (*layout.labels, *layout.train) if os.path.isfile(file)}
    beside = sorted(file for folder in folders for file in glob.glob(os.path.join(glob.escape(folder), "*")))
    likely = filter(is_named_like_class_names, (*catalogue.unread, *beside))
    files = list(dict.fromkeys(map(os.path.abspath, likely)))
    return list(filter(None, map(read_class_names, files[:_MAX_FILES_TRIED])))


def name_numbered_classes(catalogue: Catalogue, layout: Layout, given: Sequence[ClassNames]) -> None:
    """Rename numbered classes by the `given` tables of names, or else by those that are found. All must agree."""
    labels = catalogue.column("label")
    if not all(table.names_for(labels.names) for table in given):
        raise InputError(
            f"{given[0].file} is a table of class names, and does not name the classes "
            f"({some(labels.names) or 'there are none'}); give it a column with each class's number, beside a table "
            "or folders of such numbers"
        )
    tables = given
    if not given and labels.names and all(map(str.isdecimal, labels.names)):
        tables = _find_name_tables(catalogue, layout)

    fitting = {}
    for table in tables:
        names = table.names_for(labels.names)
        if names:
            fitting[table.file] = names
    if not fitting:
        return
    file = next(iter(fitting))
    name_of = fitting[file]
    if any(names != name_of for names in fitting.values()):
        return

    catalogue.columns["label"] = labels.renamed(name_of.get)
    catalogue.mark_read_by_any_path([file])
    examples = some(f"{number} is {name}" for number, name in name_of.items())
    logger.info(f"{file} names the classes: {examples}.")


def merge_spellings(catalogue: Catalogue) -> None:
    """Merge labels that differ only in case or width. The class keeps its commonest spelling, in ASCII if it can."""
    labels = catalogue.column("label")
    if len({folded(name).casefold() for name in labels.names}) == len(labels.names):
        return
    spellings: defaultdict[str, list[str]] = defaultdict(list)
    for code in np.argsort(-labels.counts(), kind="stable").tolist():
        name = labels.names[code]
        spellings[folded(name)].append(name)

    merged = [" and ".join(f"'{name}'" for name in names) for names in spellings.values() if len(names) > 1]
    if merged:
        chosen = {key: next(filter(str.isascii, names), names[0]) for key, names in spellings.items()}
        catalogue.columns["label"] = labels.renamed(lambda name: chosen[folded(name)])
        logger.info(f"Labels that differ only in case or width are one class: {some(merged)}.")

    separate = [f"'{key}' and '{key.lower()}'" for key in spellings if key != key.lower() and key.lower() in spellings]
    if separate:
        logger.info(f"These short labels differ only in case, and stay separate classes: {some(separate)}.")
