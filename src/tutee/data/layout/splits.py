"""Telling the parts of a data set apart by the names of folders and shards, or by a table's column."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from tutee.data.layout.inventory import Batch, Inventory
from tutee.data.words import Role, says_images, split_of, stem, words
from tutee.errors import some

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


def _descend(inventory: Inventory, batches: list[Batch], depth: int, role: Role | None, found: dict[int, Role]) -> None:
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
        _descend(inventory, inner, depth + 1, inherited, found)


def by_folders(inventory: Inventory) -> None:
    pictures, found = inventory.pictures, dict[int, Role]()
    by_root: defaultdict[int, list[Batch]] = defaultdict(list)
    for batch in inventory.batches_of(pictures):
        if not inventory.roots[batch.root].listed:
            by_root[batch.root].append(batch)
    for batches in by_root.values():
        _descend(inventory, batches, 0, None, found)
    roles = np.array([found.get(id(batch), Role.TRAIN) for batch in inventory.batches], np.int8)[inventory.batch_of]
    np.copyto(inventory.roles, roles, where=pictures)
    if (strays := pictures & (roles == Role.LEFT_OUT)).any():
        where = counted(inventory, strays)
        inventory.say("splits", f"Left out, as in no part of the split: {where}. Name them as DATA to train on them.")


def by_names(inventory: Inventory) -> None:
    """Files such as train_1.bmp and testA_1.bmp, where nearly all are so named and the folders have said nothing."""
    free = inventory.pictures & inventory.within(
        lambda b: inventory.roots[b.root].role == Role.TRAIN and not inventory.roots[b.root].listed
    )
    if not free.any() or (inventory.roles[free] != Role.TRAIN).any():
        return

    def roles_of(numbers: np.ndarray) -> np.ndarray | None:
        said = np.array([(split_of(stem(inventory.file(n))) or (Role.LEFT_OUT,))[0] for n in numbers.tolist()], np.int8)
        return said if (said != Role.LEFT_OUT).mean() >= 0.9 else None

    numbers = np.arange(len(free), dtype=np.int32)[free]
    roles = None if roles_of(numbers[:: 1 + len(numbers) // 200]) is None else roles_of(numbers)
    if roles is not None and Role.TRAIN in roles and _HELD_OUT & set(np.unique(roles).tolist()):
        inventory.roles[numbers] = np.where(roles == Role.LEFT_OUT, Role.TRAIN, roles)
        inventory.say("splits", "The files' names say which part each is in.")


def by_column(inventory: Inventory) -> None:
    column = inventory.column("split")
    if column.names:
        roles = np.array([*((split_of(name) or (Role.TRAIN,))[0] for name in column.names), Role.TRAIN], np.int8)
        np.copyto(inventory.roles, roles[column.codes], where=inventory.pictures & (column.codes >= 0))


def counted(inventory: Inventory, images: np.ndarray) -> str:
    """Such as "1,200 images in data/train"."""
    places = []
    for batch in inventory.batches_of(images):
        named = [n for n, name in enumerate(batch.folder) if batch.classes[n] is None and split_of(name)]
        depth = named[0] + 1 if named else batch.classes.index(None) + 1 if None in batch.classes else 0
        places.append(inventory.place(batch.root, batch.folder[:depth]))
    return f"{int(images.sum()):,} images in {some(dict.fromkeys(places), 2)}"
