"""From what the user names to the images to train on, and those that are held out."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tutee.config.limits import Limits
from tutee.config.settings import Layout
from tutee.data.layout import first_release, held_out, labels, masks
from tutee.data.layout.inventory import Finding, Inventory, Root
from tutee.data.layout.rules import RULES, passed_over, wanted_columns
from tutee.data.sources.derived import Tiled
from tutee.data.sources.folder import Folder
from tutee.data.sources.index import Column
from tutee.data.sources.locate import DECOMPRESS, Opener, expand
from tutee.data.sources.source import Source
from tutee.data.sources.table import TABLE_SUFFIXES, NamesNothing
from tutee.data.words import Role, split_of
from tutee.errors import InputError, some
from tutee.urls import is_url

_WORDS = (("names",), ("none",))


class Split(NamedTuple):
    """The images to train on, and those that are held out."""

    train: Source
    val: Source | None
    settings: dict[str, Any]
    """The `data` settings that find them again, from any working folder."""
    findings: list[Finding]
    held_out: list[str] | None = None
    """The names that `data.val_share` chose."""
    unscored: Source | None = None
    """Held-out images that are not used, as test/ is beside val/."""

    @property
    def notices(self) -> list[str]:
        return list(dict.fromkeys(finding.sentence for finding in self.findings))


def layout_of(given: Mapping[str, Any]) -> Layout:
    """A stored run keeps the first release's rules only while it asks for nothing that came later."""
    layout = Layout(**{name: value for name, value in given.items() if name in Layout.model_fields})
    first = given.get("rules") == 1 and layout == Layout(train=layout.train, val=layout.val)
    return layout.model_copy(update={"rules": 1 if first else 2})


def _lasting(layout: Layout) -> Layout:
    def absolute(paths: Sequence[str]) -> tuple[str, ...]:
        return (
            tuple(paths)
            if paths in _WORDS
            else tuple(path if is_url(path) else os.path.abspath(path) for path in paths)
        )

    roots = tuple(os.path.normpath(path) + os.sep for path in (*layout.train, *layout.val))
    exclude = tuple(
        os.path.abspath(pattern)
        if os.path.normpath(pattern).startswith(roots)
        or (pattern.lower().endswith(TABLE_SUFFIXES) and os.path.isfile(pattern))
        else pattern
        for pattern in layout.exclude
    )
    paths = {name: absolute(getattr(layout, name)) for name in ("train", "val", "labels", "masks")}
    return layout.model_copy(update=paths | {"exclude": exclude})


def _by_ids(file: str, layout: Layout, refusal: InputError) -> Source:
    """A table of IDs or bare names, as Kaggle's train.csv is, means images in its own folder, or else in the data."""
    for folder in (os.path.dirname(file) or ".", *filter(os.path.isdir, layout.train)):
        inventory = Inventory([Root(Folder(folder), Role.TRAIN, listed=False)])
        with contextlib.suppress(NamesNothing):
            for rule in RULES[: [rule.name for rule in RULES].index("labels")] if inventory.batches else ():
                rule.apply(inventory, Layout(masks=layout.masks if layout.masks == ("none",) else ()))
            named = labels.read_tables(inventory, [file], wanted_columns(layout), asked=False)
            break
    else:
        raise InputError(f"{refusal}; relative paths start from its own folder")
    source = inventory.take(named)
    source.notices = [finding.sentence for finding in inventory.findings if finding.rule == "labels"]
    parts = [Role(role).name if role > Role.UNLABELLED else None for role in inventory.roles[named].tolist()]
    source.index.columns["split"] = source.index.column("split").over(Column.of(parts))
    return source


def _roots(paths: Sequence[str], role: Role, opener: Opener, layout: Layout) -> list[Root]:
    roots = []
    for path in paths:
        remote = opener.open_remote(expand(path)) if is_url(path) else []
        found = [Root(source, role, source.location.lower().endswith(".parquet")) for source in remote]
        for each in () if remote else expand(path):
            try:
                source = opener.open(each)
            except NamesNothing as refusal:
                source = _by_ids(each, layout, refusal)
            found.append(Root(source, role, os.path.isfile(each) and not each.lower().endswith((".tar", ".zip"))))
        if not any(len(root.source) for root in found):
            raise _nothing_in(path, Inventory(found))
        roots += [root for root in found if len(root.source)]
    return roots


def _nothing_in(path: str, inventory: Inventory) -> InputError:
    if any(".tar." in suffix or suffix == ".tgz" for suffix in inventory.passed_over):
        return InputError(f"{path} holds an archive that is {DECOMPRESS}")
    others = f"; passed over: {passed_over(inventory)}" if inventory.passed_over else ""
    return InputError(f"{path} holds no images{others}")


def _masks_beside(roots: Sequence[Root]) -> list[Root]:
    places = (
        f for root in roots if isinstance(root.source, Folder) for f in masks.folders_beside(root.source.location)
    )
    named = {os.path.realpath(root.source.location) for root in roots}
    folders = [Folder(place) for place in dict.fromkeys(places) if os.path.realpath(place) not in named]
    return [Root(f, Role.MASK, False) for f in folders if masks.look_like_masks(f, np.arange(len(f)))]


def _recognise(layout: Layout, train: Source | None, val: Source | None) -> Inventory:
    opener = Opener(wanted_columns(layout))
    roots = [Root(train, Role.TRAIN, True)] if train else _roots(layout.train, Role.TRAIN, opener, layout)
    roots += [Root(val, Role.VAL, True)] if val else _roots(layout.val, Role.VAL, opener, layout)
    if layout.masks != ("none",):
        roots += _roots(layout.masks, Role.MASK, opener, layout) or _masks_beside(roots)
    inventory = Inventory(roots)
    inventory.findings += [Finding("files", notice) for notice in inventory.source.notices]
    layout = layout.model_copy(update={"exclude": _lasting(layout).exclude})
    for rule in RULES:
        rule.apply(inventory, layout)
    if not inventory.training.any():
        if not inventory.findings:
            raise _nothing_in(some(layout.train, 1), inventory)
        raise InputError(
            f"no image is left to train on. {' '.join(finding.sentence for finding in inventory.findings)}"
        )
    for table in {*map(os.path.abspath, (*layout.labels, *labels.metadata_files(inventory)))} & {
        *map(os.path.abspath, inventory.source.tables)
    }:
        inventory.passed_over -= Counter({os.path.splitext(table)[1].lower(): 1})
    if inventory.passed_over:
        inventory.say("files", f"Files that are passed over: {passed_over(inventory)}.")
    return inventory


def _hold_out(inventory: Inventory, share: float, stored: Collection[str] | None) -> list[str]:
    pool = inventory.take(inventory.training)
    names = set(stored or ())
    held = np.fromiter((name in names for name in pool.index.names()), bool)
    if not held.any():
        held = held_out.choose(pool, share)
    inventory.roles[pool.numbers[held]] = Role.VAL
    how = ", the same share of each class" if pool.classes else ""
    whole = "Groups and copies" if pool.index.column("group").names else "Copies"
    inventory.say(
        "splits",
        f"--val {share:g} holds out {int(held.sum()):,} of {len(pool):,} images{how}. {whole} stay on one side"
        + ("." if whole != "Copies" else "; --set data.group=... does the same for patients or videos."),
    )
    return [pool.index.name(number) for number in np.flatnonzero(held).tolist()]


def _advise(inventory: Inventory, layout: Layout, train: Source, val: Source | None) -> None:
    labelled = int((train.index.column("label").codes >= 0).sum())
    if len(train.classes) > 1:
        part = f"; {len(train) - labelled:,} images have no label" if labelled < len(train) else ""
        if not any(finding.rule == "labels" for finding in inventory.findings):
            inventory.say(
                "labels", f"{len(train.classes):,} classes ({some(train.classes)}){part}. --labels gives others."
            )
        elif part:
            inventory.say("labels", f"{labelled:,} training images are in {len(train.classes):,} classes{part}.")
        if val is None:
            inventory.say(
                "splits", "Nothing is held out, so nothing can be scored; --val 0.2 holds out a fifth of each class."
            )
    elif not layout.labels and (tables := sorted(set(inventory.source.tables) - set(labels.metadata_files(inventory)))):
        inventory.say("labels", f"The images have no labels. If {tables[0]} holds them, give it with --labels.")
    lists = [t for t in inventory.source.tables if (said := split_of(Path(t).stem)) and said[0] >= Role.VAL]
    if val is None and lists:
        inventory.say(
            "splits", f"{some(sorted(lists), 2)} may list held-out images; to hold them out, give one with --val."
        )
    named = [os.path.basename(root.source.location) for root in inventory.roots if root.role == Role.TRAIN]
    wrappers = [
        batch.folder[0]
        for batch in inventory.batches_of(inventory.training)
        if batch.folder and not inventory.roots[batch.root].listed
    ]
    names = dict.fromkeys((*train.classes, *(named if named[1:] else ()), *(wrappers if layout.splits else ())))
    suspects = [n for n in names if (said := split_of(n)) and said[0] >= Role.VAL and (not said[1] or n in named)]
    if suspects:
        inventory.say(
            "splits", f"The training data includes {some(suspects, 2)}; to hold that out, give it with --val."
        )


def _tiled(source: Source, given: Mapping[str, Any]) -> Source:
    if not (tile := given.get("tile")):
        return source
    return Tiled(source, tile, Limits.among(given), given.get("channels"), given.get("bands"))


def check_classes(source: Source, given: Mapping[str, Any]) -> None:
    if (count := len(source.classes)) > (limit := layout_of(given).max_classes):
        raise InputError(
            f"{count:,} classes is over the limit of {limit:,} (data.max_classes); "
            "if those are not classes, give other --labels, or --labels none"
        )


def open_split(
    given: Mapping[str, Any],
    train: Source | None = None,
    val: Source | None = None,
    stored: Collection[str] | None = None,
) -> Split:
    """The images that the `data` settings name, unless they were handed over. `stored` is a run's held-out names."""
    layout, held, unscored = layout_of(given), None, None
    if not layout.train and train is None:
        raise InputError("no training images: name a folder")
    if layout.val_share and (layout.val or val):
        raise InputError("give --val as a share or as images, not both")
    if layout.rules == 1:
        train, val, layout = first_release.open_parts(layout, train, val)
        findings = [Finding("files", notice) for source in (train, val) if source for notice in source.notices]
    else:
        inventory = _recognise(layout, train, val)
        held = _hold_out(inventory, layout.val_share, stored) if layout.val_share else None
        train, scored = inventory.take(inventory.training), inventory.roles == Role.VAL
        val = inventory.take(scored) if scored.any() else None
        unscored = inventory.take(inventory.unscored) if inventory.unscored.any() else None
        _advise(inventory, layout, train, val)
        findings = inventory.findings
    if val and val.classes:
        check_classes(train, given)
    settings = _lasting(layout).model_dump(exclude_none=True)
    return Split(
        _tiled(train, given), val and _tiled(val, given), settings, findings, held, unscored and _tiled(unscored, given)
    )


def open_images(given: Mapping[str, Any], handed: Source | None = None) -> Source:
    """Every picture that the `data` settings name, whichever part it is in."""
    layout = layout_of({**given, "splits": False})
    if not layout.train and handed is None:
        raise InputError("name the images")
    inventory = _recognise(layout, handed, None)
    images = inventory.take(inventory.training)
    images.notices = list(dict.fromkeys(finding.sentence for finding in inventory.findings))
    return _tiled(images, given)
