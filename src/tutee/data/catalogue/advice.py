"""Telling the user what a split consists of, and what they may have meant otherwise."""

import logging
import os
from pathlib import Path

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.groups.finding import Groups
from tutee.data.sources.source import Source
from tutee.data.words import Role, says_held_out, says_only_split
from tutee.system.errors import some
from tutee.system.outputs import is_own_output

logger = logging.getLogger(__name__)

_LABEL_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx")


def _describe_classes(layout: Layout, train: Source, val: Source | None) -> None:
    notice = f"{len(train.classes):,} classes ({some(train.classes)})"
    unlabelled = int((train.index.column("label").codes < 0).sum())
    if unlabelled:
        notice += f"; {unlabelled:,} training images have no label"
    notice += "."
    if not layout.labels:
        notice += " --labels gives others."
    logger.info(notice)
    if val is None:
        logger.info("Nothing is held out, so nothing can be scored; --val 0.2 holds out a fifth of each class.")


def _suggest_label_table(catalogue: Catalogue) -> None:
    for path in sorted(catalogue.unread):
        if path.lower().endswith(_LABEL_TABLE_SUFFIXES) and not is_own_output(path):
            logger.info(f"The images have no labels. If {path} holds them, give it with --labels.")
            return


def _suggest_held_out_lists(catalogue: Catalogue) -> None:
    lists = sorted(path for path in catalogue.unread if says_held_out(Path(path).stem))
    if lists:
        logger.info(f"{some(lists, 2)} may list held-out images; to hold them out, give one with --val.")


def _point_out_held_out_names(catalogue: Catalogue, layout: Layout, train: Source) -> None:
    """Say so if a class, one of several roots or a top folder is trained on, though it is named like val or test."""
    roots = [os.path.basename(root.source.location) for root in catalogue.roots if root.role == Role.TRAIN]
    names = list(train.classes)
    if len(roots) > 1:
        names += roots
    if layout.splits:
        file_sets = catalogue.file_sets_of(catalogue.training)
        names += [files.folder[0] for files in file_sets if files.folder and not catalogue.is_listed(files)]

    held_out = filter(says_held_out, dict.fromkeys(names))
    suspects = [name for name in held_out if says_only_split(name) or name in roots]
    if suspects:
        logger.info(f"The training data includes {some(suspects, 2)}; to hold that out, give it with --val.")


def _describe_groups(catalogue: Catalogue, groups: Groups) -> None:
    _, sizes = np.unique(groups.first[catalogue.pictures & ~catalogue.excluded], return_counts=True)
    if sizes.max() == 1:
        return
    notice = f"The {sizes.sum():,} images show {len(sizes):,} groups, of up to {sizes.max():,} images each."
    if not catalogue.column("group").names:
        notice += " --set data.group=... names your own, such as patients."
    logger.info(notice)


def advise(catalogue: Catalogue, layout: Layout, train: Source, val: Source | None, groups: Groups | None) -> None:
    """Log notices about a split's classes, its parts, and its `groups` if those have been found."""
    if catalogue.no_classes:
        logger.info(f"The images have no classes: {catalogue.no_classes}.")
    elif len(train.classes) > 1:
        _describe_classes(layout, train, val)
    elif not layout.labels:
        _suggest_label_table(catalogue)

    if val is None:
        _suggest_held_out_lists(catalogue)
    _point_out_held_out_names(catalogue, layout, train)
    if groups is not None:
        _describe_groups(catalogue, groups)
