"""The rules by which a data set's layout is recognised, in the order that they apply."""

import fnmatch
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tutee.config.settings import Layout
from tutee.data.images.formats import FORMATS
from tutee.data.layout import labels, masks, splits
from tutee.data.layout.inventory import Inventory
from tutee.data.layout.matching import Matcher
from tutee.data.sources.folder import COMPRESSED
from tutee.data.sources.index import Column
from tutee.data.sources.table import TABLE_SUFFIXES, NamesNothing, Table, Wanted
from tutee.data.words import Role, split_of
from tutee.errors import InputError, some

# Camera raw files and GDAL's overviews and masks are TIFFs inside, but not pictures of the set.
_SIDECARS = {".dng", ".cr2", ".nef", ".nrw", ".arw", ".pef", ".srw", ".3fr", ".iiq", ".ovr", ".msk", ".thm"}
_ADVICE = {
    **dict.fromkeys((".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"), "camera raw; develop them first"),
    **dict.fromkeys(COMPRESSED, "compressed; decompress it to a .tar"),
    **dict.fromkeys((".nii", ".nii.gz", ".mha", ".nrrd"), "volumes; save their slices as images"),
    **dict.fromkeys((".mp4", ".avi", ".mov", ".mkv"), "videos; save their frames as images"),
    ".npy": "arrays beside more numerous images; name them as DATA to read them",
}


def wanted_columns(layout: Layout) -> Wanted:
    return Wanted(layout.label_column, layout.group, layout.masks != ("none",))


def _advice(suffix: str) -> str | None:
    missing = next((kind.missing for kind in FORMATS.values() if suffix in kind.suffixes), None)
    return missing or _ADVICE.get(suffix)


def passed_over(inventory: Inventory) -> str:
    """Such as "10 .heic (pip install pillow-heif), 1 .txt", with those first that could be read."""
    counts = sorted(inventory.passed_over.most_common(), key=lambda pair: not _advice(pair[0]))
    named = (
        f"{n:,} {suffix or 'without an extension'}" + (f" ({why})" if (why := _advice(suffix)) else "")
        for suffix, n in counts
    )
    return some(named, 8)


def _pass_over(inventory: Inventory, suffixes: set[str]) -> None:
    unlisted = inventory.within(lambda batch: not inventory.roots[batch.root].listed)
    for suffix in suffixes & {batch.suffix for batch in inventory.batches}:
        files = inventory.pictures & unlisted & inventory.ending_in(suffix)
        if files.any():
            inventory.roles[files] = Role.LEFT_OUT
            inventory.passed_over[suffix] += int(files.sum())


def _other_files(inventory: Inventory, layout: Layout) -> None:
    _pass_over(inventory, _SIDECARS | {s for kind in FORMATS.values() if kind.missing for s in kind.suffixes})


def _arrays(inventory: Inventory, layout: Layout) -> None:
    arrays = inventory.pictures & inventory.ending_in(".npy")
    if 2 * arrays.sum() <= inventory.pictures.sum():
        _pass_over(inventory, {".npy"})


def _named_twice(inventory: Inventory, layout: Layout) -> None:
    """Images that --val or --masks names are not also training images, though they lie within the training data."""
    roles = [inventory.roots[batch.root].role for batch in inventory.batches]
    if set(roles) == {Role.TRAIN}:
        return
    real = [os.path.realpath(inventory.place(b.root, b.folder)) for b in inventory.batches]
    for role, option in ((Role.MASK, "--masks"), (Role.VAL, "--val")):
        claiming = inventory.roles == role
        shared = {real[n] for n in np.unique(inventory.batch_of[claiming])} & {
            f for f, r in zip(real, roles, strict=True) if r < role
        }
        near = np.array([folder in shared for folder in real], bool)[inventory.batch_of]
        claimed = {(real[inventory.batch_of[n]], inventory.file(n)) for n in np.flatnonzero(near & claiming).tolist()}
        others = np.flatnonzero(near & (inventory.roles < role)).tolist()
        twice = [n for n in others if (real[inventory.batch_of[n]], inventory.file(n)) in claimed]
        if not twice:
            continue
        if len(twice) < inventory.training.sum() or role == Role.MASK:
            inventory.roles[twice] = Role.LEFT_OUT
            if role == Role.VAL or layout.masks:  # Other masks were found beside a folder, and not named.
                inventory.say(
                    "named", f"{len(twice):,} images that {option} names lie within the data, and are not trained on."
                )
        elif not inventory.roots[inventory.batch(twice[0]).root].listed:
            raise InputError("--val names every training image; give other images, or a share such as --val 0.2")


def _masks(inventory: Inventory, layout: Layout) -> None:
    if layout.masks != ("none",):
        masks.find(inventory)
        given = inventory.named_as(Role.MASK)
        masks.pair(inventory, given if layout.masks else inventory.roles == Role.MASK)
        masks.say_pairs(inventory)
        if layout.masks and not (inventory.masks is not None and (inventory.masks >= 0).any()):
            example = inventory.source.path(int(given.argmax()))
            raise InputError(
                f"no mask has the name of an image (such as {example}); x.png or x_mask.png belongs to x.jpg"
            )


def _splits(inventory: Inventory, layout: Layout) -> None:
    if layout.splits:
        splits.by_folders(inventory)
        splits.by_names(inventory)
    else:
        inventory.roles[inventory.pictures] = Role.TRAIN
        for batch in inventory.batches:  # They are still no classes.
            batch.classes = [None if (said := split_of(name)) and not said[1] else name for name in batch.folder]


def _tables(inventory: Inventory, layout: Layout) -> None:
    if layout.labels and layout.labels not in (("names",), ("none",)):
        labels.read_tables(inventory, layout.labels, wanted_columns(layout))
    elif not layout.labels and (files := labels.metadata_files(inventory)):
        try:
            labels.read_tables(inventory, files, wanted_columns(layout), asked=False)
        except InputError as error:  # The user did not ask for these files, so they stop nothing.
            inventory.say("labels", f"No labels were read: {error}.")
    if layout.splits:
        splits.by_column(inventory)


def _excluded(inventory: Inventory, layout: Layout) -> None:
    for pattern in layout.exclude:
        kept = inventory.roles != Role.LEFT_OUT
        if pattern.lower().endswith(TABLE_SUFFIXES) and os.path.isfile(pattern):
            hit = _listed_in(inventory, pattern)
        else:
            glob = pattern.replace("\\", "/").removeprefix("./").removeprefix("**/").replace("/**/", "/*").rstrip("/")
            starts = ("",) if os.path.isabs(glob) else ("", "*/")
            match = re.compile("|".join(fnmatch.translate(a + glob + b) for a in starts for b in ("", "/*"))).match
            names = (
                os.path.abspath(inventory.source.path(n)) if os.path.isabs(glob) else inventory.name(n)
                for n in range(len(kept))
            )
            hit = np.fromiter((bool(match(name)) for name in names), bool)
        inventory.roles[hit] = Role.LEFT_OUT
        count = int((hit & kept).sum())
        inventory.say(
            "exclude", f"--exclude {pattern} " + (f"leaves out {count:,} files." if hit.any() else "matches no image.")
        )
    if inventory.masks is not None:
        inventory.masks[inventory.roles[inventory.masks] == Role.LEFT_OUT] = -1


def _listed_in(inventory: Inventory, file: str) -> np.ndarray:
    matcher, hit = Matcher(inventory, inventory.pictures), np.zeros(len(inventory.roles), bool)
    try:
        for row in Table(
            file, lambda cell: bool(matcher.find(cell)[0]), Wanted(masks=False), 2000, labels=False
        ).rows():
            numbers = matcher.find(row.image)[0]
            hit[numbers and matcher.settle(numbers, row.image, file, None)] = True
    except NamesNothing:
        pass
    return hit


def _parts(inventory: Inventory, layout: Layout) -> None:
    """Settle on one held-out part: the one that the user names, or else val, or else test."""
    roles, is_val = inventory.roles, inventory.named_as(Role.VAL)
    for place, root in enumerate(inventory.roots):
        own = roles[slice(*inventory.source.index.starts[place : place + 2])]
        scored = next((role for role in (Role.VAL, Role.TEST) if (own == role).any()), None)
        if root.role == Role.VAL:
            own[own < Role.MASK] = np.where(
                (own[own < Role.MASK] == scored) | (scored is None), Role.VAL, Role.LEFT_OUT
            )
        elif root.listed and not (own <= Role.UNLABELLED).any():
            own[own < Role.MASK] = Role.TRAIN
    found = {role: images for role in (Role.VAL, Role.TEST) if (images := (roles == role) & ~is_val).any()}
    if found and not inventory.training.any():
        raise InputError(
            f"the data has only held-out parts ({splits.counted(inventory, inventory.pictures & ~is_val)}); name the "
            f"folder to train on, or train on all with {splits.OVERRIDE}"
        )
    if not found:
        return
    sentence = f"Training on {splits.counted(inventory, inventory.training)}."
    scoring = not (is_val.any() or layout.val_share)
    for images in found.values():
        sentence += f" {'Held out' if scoring else 'Not used'}: {splits.counted(inventory, images)}."
        inventory.unscored = inventory.unscored if scoring else inventory.unscored | images
        roles[images], scoring = Role.VAL if scoring else Role.LEFT_OUT, False
    inventory.say("splits", f"{sentence} {splits.OVERRIDE} trains on all.")


def _classes(inventory: Inventory, layout: Layout) -> None:
    if layout.labels == ("none",):
        inventory.columns.pop("label", None)
    elif layout.labels == ("names",):
        labels.from_names(inventory)
    else:
        labels.from_folders(inventory)


def _groups(inventory: Inventory, layout: Layout) -> None:
    if not layout.group or inventory.column("group").names:
        return
    try:
        pattern = re.compile(layout.group)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"data.group = '{layout.group}' is neither a column nor a regular expression ({error})"
        ) from None
    matches = (pattern.search(inventory.name(number)) for number in range(len(inventory.roles)))
    groups = inventory.columns["group"] = Column.of(match and match[min(1, pattern.groups)] for match in matches)
    if len(groups.names) < 2:
        example = inventory.name(int(inventory.training.argmax()))
        raise InputError(
            f"data.group = '{layout.group}' is no column of the labels, and as a pattern finds no groups in "
            f"paths such as {example}; '^[^_]+' takes what precedes the first underscore"
        )
    if alone := int((inventory.training & (groups.codes < 0)).sum()):
        inventory.say("groups", f"data.group does not match {alone:,} images, so each of those is a group of its own.")


class Rule(NamedTuple):
    """One step of the recognition, and how `check` explains it."""

    name: str
    apply: Callable[[Inventory, Layout], None]
    meaning: str


RULES = (
    Rule("files", _other_files, "Camera raw files, GDAL's sidecars and formats that need an extra are passed over."),
    Rule("named", _named_twice, "What --val or --masks names is not trained on, wherever it lies."),
    Rule("masks", _masks, "Files that are named like masks, or after a picture, are masks if they look like masks."),
    Rule("files", _arrays, "Arrays count as images where most of the files are arrays."),
    Rule(
        "splits", _splits, "Sibling folders, shards or files named like train, val, test and unlabeled are those parts."
    ),
    Rule("exclude", _excluded, "--exclude leaves out the paths, folders and names that fit it."),
    Rule("labels", _tables, "--labels FILE, or else metadata.jsonl, gives labels, parts and groups."),
    Rule("splits", _parts, "The part that is scored is --val, or else val, or else test. None of them is trained on."),
    Rule("labels", _classes, "Without a table or --labels names, the first level of folders that varies is the class."),
    Rule("groups", _groups, "data.group names a column or a pattern. A group counts as one, and --val keeps it whole."),
)
