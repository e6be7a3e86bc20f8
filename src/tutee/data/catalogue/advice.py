"""What the user should know of a split, beyond what was left out."""

import logging
import os

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.reading import held_out_lists
from tutee.data.groups.finding import Groups
from tutee.data.sources.source import Source
from tutee.data.words import Role, split_of
from tutee.system.errors import some
from tutee.system.outputs import is_own_output

logger = logging.getLogger(__name__)

_LABEL_TABLES = (".csv", ".tsv", ".jsonl", ".xlsx")


def _of_labels(catalogue: Catalogue, layout: Layout, train: Source, val: Source | None) -> list[str]:
    if catalogue.no_classes:
        return [f"The images have no classes: {catalogue.no_classes}."]
    if len(train.classes) > 1:
        bare = int((train.index.column("label").codes < 0).sum())
        part = f"; {bare:,} training images have no label" if bare else ""
        others = "" if layout.labels else " --labels gives others."
        said = [f"{len(train.classes):,} classes ({some(train.classes)}){part}.{others}"]
        if val is None:
            said.append("Nothing is held out, so nothing can be scored; --val 0.2 holds out a fifth of each class.")
        return said
    tables = sorted(path for path in catalogue.unread if path.lower().endswith(_LABEL_TABLES))
    if not layout.labels and (table := next((path for path in tables if not is_own_output(path)), None)):
        return [f"The images have no labels. If {table} holds them, give it with --labels."]
    return []


def _of_parts(catalogue: Catalogue, layout: Layout, train: Source, val: Source | None) -> list[str]:
    said = []
    if val is None and (lists := held_out_lists(catalogue)):
        said.append(f"{some(lists, 2)} may list held-out images; to hold them out, give one with --val.")
    named = [os.path.basename(root.source.location) for root in catalogue.roots if root.role == Role.TRAIN]
    unlisted = [batch for batch in catalogue.batches_of(catalogue.training) if not catalogue.roots[batch.root].listed]
    wrappers = [batch.folder[0] for batch in unlisted if batch.folder and layout.splits]
    names = dict.fromkeys((*train.classes, *(named if named[1:] else ()), *wrappers))
    if suspects := [n for n in names if (part := split_of(n)) and part[0] >= Role.VAL and (not part[1] or n in named)]:
        said.append(f"The training data includes {some(suspects, 2)}; to hold that out, give it with --val.")
    return said


def _of_groups(catalogue: Catalogue, groups: Groups | None) -> list[str]:
    if groups is None:
        return []
    sizes = np.unique(groups.first[catalogue.pictures & ~catalogue.excluded], return_counts=True)[1]
    if sizes.max() == 1:
        return []
    how = "" if catalogue.column("group").names else " --set data.group=... names your own, such as patients."
    return [f"The {sizes.sum():,} images show {len(sizes):,} groups, of up to {sizes.max():,} images each.{how}"]


def advise(catalogue: Catalogue, layout: Layout, train: Source, val: Source | None, groups: Groups | None) -> None:
    notices = _of_labels(catalogue, layout, train, val) + _of_parts(catalogue, layout, train, val)
    for notice in notices + _of_groups(catalogue, groups):
        logger.info(notice)
