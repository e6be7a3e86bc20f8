"""Telling the parts of a data set apart by the names of folders and shards, or by a table's column."""

import logging
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import Batch
from tutee.data.words import Role, says_images, split_of, stem, words
from tutee.system.errors import InputError, some

logger = logging.getLogger(__name__)

OVERRIDE = "--set data.splits=false"
_HELD_OUT = {Role.VAL, Role.TEST}


def _parts(names: Mapping[str, bool], loose: bool) -> dict[str, Role]:
    """The roles of the entries of one folder, each with whether it has folders. `loose` is whether images lie there.

    A class may be called "train" or "test_tube", so one name alone says little.
    """
    said = {name: found for name in names if (found := split_of(name))}
    roles = {name: role for name, (role, _) in said.items()}
    if Role.VAL in roles.values():  # Its images are in trainval too.
        both = [name for name in roles if {"trainval"} & set(words(name)) or {"train", "val"} <= set(words(name))]
        roles |= dict.fromkeys(both if list(roles.values()).count(Role.TRAIN) > len(both) else (), Role.LEFT_OUT)
    trained = {rest for role, rest in said.values() if role == Role.TRAIN}
    twins = {rest for role, rest in said.values() if role != Role.TRAIN} & trained
    mostly = trained and _HELD_OUT & set(roles.values()) and 2 * len(said) >= len(names)
    if twins or mostly:
        return {
            name: roles[name]
            if name in said and (mostly or said[name][1] in twins or not said[name][1])
            else Role.LEFT_OUT
            for name in names
        }
    plain = {name: role for name, (role, rest) in said.items() if not rest}
    rest = [name for name in names if name not in plain]
    if not (rest or loose or plain.keys() - set(list(plain)[:1])):
        return dict.fromkeys(plain, Role.TRAIN if set(plain.values()) <= _HELD_OUT else min(plain.values()))
    among_classes = any(not names[name] and not says_images(name) for name in rest)
    return {
        name: role
        for name, role in plain.items()
        if names[name] or not among_classes or role == Role.UNLABELLED or "." in name
    }


def _descend(catalogue: Catalogue, batches: list[Batch], depth: int, role: Role | None, found: dict[int, Role]) -> None:
    """Give each batch the role of the outermost split that it lies in."""
    below: defaultdict[str, list[Batch]] = defaultdict(list)
    for batch in batches:
        if len(batch.folder) > depth:
            below[batch.folder[depth]].append(batch)
    loose = [batch for batch in batches if len(batch.folder) == depth]
    deep = {name: any(len(batch.folder) > depth + 1 for batch in inner) for name, inner in below.items()}
    parts = _parts(deep, bool(loose)) if below else {}
    if role is not None and len(below) > 1 and not _HELD_OUT & set(parts.values()):
        parts = {name: part for name, part in parts.items() if part == Role.UNLABELLED}
    is_split = Role.TRAIN in parts.values() and len(set(parts.values())) > 1
    for batch in loose:
        found[id(batch)] = Role.LEFT_OUT if is_split else role or Role.TRAIN
    for name, inner in below.items():
        if name in parts:
            for batch in inner:
                batch.classes[depth] = None
        own = parts.get(name)
        # A wrapping folder decides nothing, and nothing within a held-out part is trained on.
        inherited = role if own is None or role not in (None, Role.TRAIN) or (len(below) == 1 and not loose) else own
        _descend(catalogue, inner, depth + 1, inherited, found)


def by_folders(catalogue: Catalogue, keep_strays: bool) -> None:
    pictures, found = catalogue.pictures, dict[int, Role]()
    by_root: defaultdict[int, list[Batch]] = defaultdict(list)
    for batch in catalogue.batches_of(pictures):
        if not catalogue.roots[batch.root].listed:
            by_root[batch.root].append(batch)
    for batches in by_root.values():
        _descend(catalogue, batches, 0, None, found)
    roles = np.array([found.get(id(batch), Role.TRAIN) for batch in catalogue.batches], np.int8)[catalogue.batch_of]
    roles[(roles == Role.LEFT_OUT) & keep_strays] = Role.UNLABELLED
    np.copyto(catalogue.roles, roles, where=pictures)
    catalogue.count_out(
        pictures & (roles == Role.LEFT_OUT), "as in no part of the split; name them as DATA to train on them"
    )


def by_names(catalogue: Catalogue) -> None:
    """Files such as train_1.bmp and testA_1.bmp, where nearly all are so named and the folders have said nothing."""
    free = catalogue.pictures & catalogue.within(
        lambda b: catalogue.roots[b.root].role == Role.TRAIN and not catalogue.roots[b.root].listed
    )
    if not free.any() or (catalogue.roles[free] != Role.TRAIN).any():
        return

    def roles_of(numbers: np.ndarray) -> np.ndarray | None:
        said = np.array([(split_of(stem(catalogue.file(n))) or (Role.LEFT_OUT,))[0] for n in numbers.tolist()], np.int8)
        return said if (said != Role.LEFT_OUT).mean() >= 0.9 else None

    numbers = np.arange(len(free), dtype=np.int32)[free]
    roles = None if roles_of(numbers[:: 1 + len(numbers) // 200]) is None else roles_of(numbers)
    if roles is not None and Role.TRAIN in roles and _HELD_OUT & set(np.unique(roles).tolist()):
        catalogue.roles[numbers] = np.where(roles == Role.LEFT_OUT, Role.TRAIN, roles)
        logger.info("The files' names say which part each is in.")


def by_column(catalogue: Catalogue, strict: bool) -> None:
    column = catalogue.column("split")
    if not column.names:
        return
    said = {name: split_of(name) for name in column.names}
    if strict and (strange := [name for name, found in said.items() if not found]):
        raise InputError(
            f"the table puts images in the part '{strange[0]}'; write train, val, test or unlabeled there, or train on "
            f"all with {OVERRIDE}"
        )
    roles = np.array([*(found[0] if found else Role.TRAIN for found in said.values()), Role.TRAIN], np.int8)
    np.copyto(catalogue.roles, roles[column.codes], where=catalogue.pictures & (column.codes >= 0))


def as_one_part(catalogue: Catalogue) -> None:
    """All pictures train, and folders that are named like parts are still no classes."""
    catalogue.roles[catalogue.pictures] = Role.TRAIN
    for batch in catalogue.batches:
        batch.classes = [None if (said := split_of(name)) and not said[1] else name for name in batch.folder]


def settle_held_out(catalogue: Catalogue, drawing: bool) -> None:
    """One part is scored: the one that the user names or that is being drawn, or else val, or else test."""
    roles, is_val = catalogue.roles, catalogue.named_as(Role.VAL)
    for place, root in enumerate(catalogue.roots):
        span = slice(*catalogue.source.index.starts[place : place + 2])
        own, pictures = roles[span], roles[span] < Role.MASK
        if root.role == Role.VAL:
            scored = next((own == role for role in (Role.VAL, Role.TEST) if (own == role).any()), pictures)
            others = np.zeros(len(catalogue), bool)
            others[span] = pictures & ~scored
            catalogue.leave_out(others, "as other parts of the data that --val names")
            own[scored] = Role.VAL
        elif root.listed and not (own <= Role.UNLABELLED).any():
            own[pictures] = Role.TRAIN
    kept = ~is_val & ~catalogue.excluded
    found = [images for role in (Role.VAL, Role.TEST) if ((images := (roles == role) & ~is_val) & kept).any()]
    if not found:
        return
    if not catalogue.training.any():
        raise InputError(
            f"the data has only held-out parts ({counted(catalogue, catalogue.pictures & ~is_val)}); name the "
            f"folder to train on, or train on all with {OVERRIDE}"
        )
    sentence = f"Training on {counted(catalogue, catalogue.training & kept)}."
    if not (is_val.any() or drawing):
        sentence += f" Held out: {counted(catalogue, found[0] & kept)}."
        roles[(roles == Role.VAL) & ~found[0]] = Role.LEFT_OUT
        roles[found.pop(0)] = Role.VAL
    for images in found:
        sentence += f" Not used: {counted(catalogue, images & kept)}."
        catalogue.unscored = catalogue.unscored | images
        roles[images] = Role.TEST
    logger.info(f"{sentence} {OVERRIDE} trains on all.")


def counted(catalogue: Catalogue, images: np.ndarray) -> str:
    """Such as "1,200 images in data/train"."""
    places = []
    for batch in catalogue.batches_of(images):
        named = [n for n, name in enumerate(batch.folder) if batch.classes[n] is None and split_of(name)]
        depth = named[0] + 1 if named else batch.classes.index(None) + 1 if None in batch.classes else 0
        places.append(catalogue.place(batch.root, batch.folder[:depth]))
    return f"{int(images.sum()):,} images in {some(dict.fromkeys(places), 2)}"
