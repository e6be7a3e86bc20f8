"""Where labels come from: tables, file names, or the level of folders that varies."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tutee.data.layout.inventory import Batch, Inventory, shared_start
from tutee.data.layout.matching import Matcher
from tutee.data.sources.index import Column
from tutee.data.sources.table import Row, Table, Wanted
from tutee.data.words import FILLERS, Role, is_shard, says_images, split_of, stem, words
from tutee.errors import InputError, some

_LOOK_AT = 2000
_NUMBERED = re.compile(r"(^|[-_. ])\d+([-_.]|$)")
_SEPARATORS = r"[-_. ()]*"
# What may follow or precede the class in a file's name, from the least that is dropped to the most.
_AROUND_CLASS = (rf"{_SEPARATORS}\d+\)?$", rf"{_SEPARATORS}\d.*$", r"^\d+[-_. ]*", r"[-_. ].*$", r"^.*[-_. ]")


def read_tables(inventory: Inventory, files: Sequence[str], wanted: Wanted, asked: bool = True) -> np.ndarray:
    """Take what the tables state of the pictures, and return which of them they name."""
    matcher, found = Matcher(inventory, inventory.pictures), dict[int, tuple[int, Row]]()
    parts = [said[0].name if (said := split_of(Path(file).stem)) else None for file in files]
    stating = False
    for file, part in zip(files, parts, strict=True):
        table = Table(file, lambda cell: bool(matcher.find(cell)[0]), wanted, _LOOK_AT, labels=asked)
        if table.unused and asked:
            raise InputError(
                f"{file} has no column headed 'label' or 'class'; choose among {some(table.unused, 12)} with "
                "--set data.label_column=NAME"
            )
        rows, misses = list(table.rows()), []
        if asked and Role.TRAIN.name in parts and len(set(parts)) > 1:  # As train.csv and test.csv are.
            rows = [row._replace(split=row.split or part) for row in rows]
        for row in rows:
            numbers, fit = matcher.find(row.image)
            if not (numbers := numbers and matcher.settle(numbers, row.image, file, row.split)):
                misses.append(row.image)
            for number in numbers:
                earlier, other = found.setdefault(number, (fit, row))
                if earlier == fit and other.label and row.label and other.label != row.label:
                    raise InputError(
                        f"{file} gives {inventory.source.path(number)} two labels, '{other.label}' and '{row.label}'; "
                        "tutee takes one class for each image"
                    )
                if fit > earlier or (fit == earlier and not other.label):
                    found[number] = fit, row
        if any(row.label for row in rows) or asked:
            stating = True
            missed = f"; the first that does not is '{misses[0]}'" if misses else ""
            inventory.say(
                "labels", f"{len(rows) - len(misses):,} of {len(rows):,} rows of {file} match an image{missed}."
            )
            if table.columns:
                inventory.say("labels", table.columns)
            for notice in table.notices:
                inventory.say("labels", notice)
    named = np.zeros(len(inventory.roles), bool)
    named[list(found)] = True
    if stating:
        inventory.labelled_by_table = np.isin(inventory.roles, inventory.roles[named])
    if asked:  # The table replaces any other labels of the parts that it speaks of.
        inventory.columns["label"] = inventory.column("label").without(inventory.labelled_by_table)
    for name in ("label", "split", "group"):
        stated = Column.of(getattr(found[n][1], name) if n in found else None for n in range(len(named)))
        if stated.names:
            inventory.columns[name] = stated.over(inventory.column(name))
    return named


def metadata_files(inventory: Inventory) -> list[str]:
    """As Hugging Face's image folders have them."""
    return [path for path in inventory.source.tables if os.path.basename(path) in ("metadata.jsonl", "metadata.csv")]


def from_names(inventory: Inventory) -> None:
    """The class is what is left of a name such as rolled-in_scale_20.jpg without its number."""
    labelled = inventory.pictures & (inventory.roles != Role.UNLABELLED)
    stems = {number: stem(inventory.file(number)) for number in np.flatnonzero(labelled).tolist()}
    for pattern in map(re.compile, _AROUND_CLASS):
        labels = Column.of(pattern.sub("", stems.get(number, "")) or None for number in range(len(labelled)))
        if 2 <= len(labels.names) <= len(stems) / 2:
            inventory.columns["label"] = labels
            inventory.say("labels", f"The file names give {len(labels.names):,} classes: {some(sorted(labels.names))}.")
            return
    raise InputError(
        f"--labels names finds no classes in names such as {some(stems.values(), 2)}; it takes names like "
        "scratch_20.jpg. Give a table with --labels FILE"
    )


def _class_paths(batches: Sequence[Batch]) -> list[list[str]]:
    """Each batch's folders, less those that only say "images", and less shards that are not a class each."""
    inside: defaultdict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
    for batch in batches:
        for depth, name in enumerate(batch.folder):
            if is_shard(name):
                inside[batch.folder[: depth + 1]].add(batch.folder[depth + 1 :])
    wrapping = {shard: len(shared_start(inner)) for shard, inner in inside.items() if len(inner) > 1}
    paths = []
    for batch in batches:
        names = list(batch.classes)
        for depth, name in enumerate(batch.folder):
            if (shard := batch.folder[: depth + 1]) in wrapping:
                names[depth : depth + 1 + wrapping[shard]] = [None] * (1 + wrapping[shard])
            elif shard in inside and names[depth]:
                numbered = _NUMBERED.search(name) or all(w in FILLERS or w.isdigit() for w in words(name))
                names[depth] = None if numbered or batch.folder[depth + 1 :] else name.rpartition(".")[0]
        paths.append([name for name in names if name and not says_images(name)])
    return paths


def from_folders(inventory: Inventory) -> None:
    """The first level whose names differ among the training images. Held-out ones go by those same names."""
    roots, of_batch = inventory.roots, dict[int, str]()
    trained = {id(batch) for batch in inventory.batches_of(inventory.roles == Role.TRAIN)}
    by_root: defaultdict[int, list[Batch]] = defaultdict(list)
    by_table = inventory.labelled_by_table
    for batch in inventory.batches_of(inventory.pictures & (inventory.roles != Role.UNLABELLED) & ~by_table):
        if not roots[batch.root].listed and "label" not in roots[batch.root].source.index.columns:
            by_root[batch.root].append(batch)
    several = sum(root.role == Role.TRAIN for root in roots) > 1
    classes = set(inventory.column("label").names)
    for root, batches in by_root.items():
        paths = _class_paths(batches)
        deciding = [path for batch, path in zip(batches, paths, strict=True) if id(batch) in trained] or paths
        levels = range(max(map(len, deciding)))
        level = next((n for n in levels if len({path[n] for path in deciding if path[n:]}) > 1), None)
        if level is None and (several or roots[root].role == Role.VAL):  # A folder or an archive for each class.
            level = 0
        for batch, path in zip(batches, paths, strict=True):
            if id(batch) in trained and level is not None and path[level:]:
                classes.add(of_batch.setdefault(id(batch), path[level]))
        for batch, path in zip(batches, paths, strict=True):
            own = path[level : level + 1] if level is not None else []
            if id(batch) not in trained and (known := [name for name in own + path if name in classes] or own):
                of_batch[id(batch)] = known[0]
    if (by_table & inventory.training).any():  # Other folders then need not be classes.
        of_batch = {batch: name for batch, name in of_batch.items() if name in inventory.column("label").names}
    if of_batch:
        by_batch = Column.of(of_batch.get(id(batch)) for batch in inventory.batches)
        inventory.columns["label"] = inventory.column("label").over(
            Column(by_batch.codes[inventory.batch_of], by_batch.names).without(by_table)
        )
