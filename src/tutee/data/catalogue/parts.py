"""Telling the parts of a data set apart: by the names of folders, shards or files, or by a table's column."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import FileSet, compact_numbers_of
from tutee.data.words import Role, SplitName, parse_split, says_images, says_only_split, stem, words
from tutee.system.errors import InputError

logger = logging.getLogger(__name__)

IGNORE_PARTS = "--set data.splits=false"
"""What a message tells the user to give in order to train on everything."""
_HELD_OUT = frozenset({Role.VAL, Role.TEST})
_SAMPLE_NAMES = 200


def _is_trainval(name: str) -> bool:
    found = set(words(name))
    return "trainval" in found or {"train", "val"} <= found


def _without_trainval(splits: Mapping[str, SplitName]) -> dict[str, Role]:
    """Return the role that each name mentions. Beside train and val, trainval only repeats them, and is left out."""
    roles = {name: split.role for name, split in splits.items()}
    has_own_train = any(role == Role.TRAIN and not _is_trainval(name) for name, role in roles.items())
    if has_own_train and Role.VAL in roles.values():
        roles |= dict.fromkeys(filter(_is_trainval, splits), Role.LEFT_OUT)
    return roles


def _roles_in_clear_split(names: Sequence[str], splits: Mapping[str, SplitName]) -> dict[str, Role] | None:
    """Return a role for every one of some sibling folders if they clearly are a split, and otherwise None.

    They are one if most of them name a part, or if two differ only in their part, as seg_train and seg_test do.
    """
    roles = _without_trainval(splits)
    of_training = {split.other_words for split in splits.values() if split.role == Role.TRAIN}
    of_others = {split.other_words for split in splits.values() if split.role != Role.TRAIN}
    shared_words = of_training & of_others

    has_both_sides = bool(of_training) and not _HELD_OUT.isdisjoint(roles.values())
    if has_both_sides and 2 * len(splits) >= len(names):
        parts = list(splits)
    elif shared_words:
        parts = [name for name, split in splits.items() if split.other_words in shared_words or not split.other_words]
    else:
        return None
    return dict.fromkeys(names, Role.LEFT_OUT) | {name: roles[name] for name in parts}


def _roles_of_siblings(has_subfolders: Mapping[str, bool], beside_images: bool) -> dict[str, Role]:
    """Return the roles of those sibling folders that are parts, and not classes such as "train" or "test_tube"."""
    names = list(has_subfolders)
    splits = {name: split for name, split in zip(names, map(parse_split, names), strict=True) if split}
    roles = _roles_in_clear_split(names, splits)
    if roles is not None:
        return roles

    roles = {name: split.role for name, split in splits.items() if not split.other_words}
    if len(names) == 1 and not beside_images:  # A held-out part that is all the data is trained on.
        return {name: Role.TRAIN if role in _HELD_OUT else role for name, role in roles.items()}

    among_classes = any(not has_subfolders[name] and not says_images(name) for name in names if name not in roles)
    if not among_classes:
        return roles
    # A name with a dot is a shard's.
    return {
        name: role for name, role in roles.items() if has_subfolders[name] or role == Role.UNLABELLED or "." in name
    }


def _parts_among(
    subfolders: Mapping[str, Sequence[FileSet]], depth: int, outer: Role | None, beside_images: bool
) -> dict[str, Role]:
    """Return the roles of those subfolders of one folder that are parts. `outer` is that folder's own role."""
    has_subfolders = {name: any(len(each.folder) > depth + 1 for each in inner) for name, inner in subfolders.items()}
    parts = _roles_of_siblings(has_subfolders, beside_images)
    if outer is not None and len(subfolders) > 1 and _HELD_OUT.isdisjoint(parts.values()):
        # Within a part, a folder called "train" among others is a class.
        return {name: role for name, role in parts.items() if role == Role.UNLABELLED}
    return parts


def _roles_below(file_sets: Sequence[FileSet], depth: int, outer: Role | None) -> dict[FileSet, Role]:
    """Give each file set in one folder the role of the outermost part that it lies in. `outer` is the folder's own."""
    loose = []
    subfolders: defaultdict[str, list[FileSet]] = defaultdict(list)
    for files in file_sets:
        if len(files.folder) == depth:
            loose.append(files)
        else:
            subfolders[files.folder[depth]].append(files)
    if not subfolders:
        return dict.fromkeys(loose, outer or Role.TRAIN)

    parts = _parts_among(subfolders, depth, outer, beside_images=bool(loose))
    loose_role = outer or Role.TRAIN
    if Role.TRAIN in parts.values() and len(set(parts.values())) > 1:  # They lie beside a split, and in no part of it.
        loose_role = Role.LEFT_OUT
    roles = dict.fromkeys(loose, loose_role)

    # A folder that only wraps everything decides nothing, and nothing within a held-out part is trained on.
    is_wrapper = len(subfolders) == 1 and not loose
    parts_decide = not is_wrapper and outer in (None, Role.TRAIN)
    for name, inner in subfolders.items():
        if name in parts:
            for files in inner:
                files.possible_classes[depth] = None
        role = parts.get(name, outer) if parts_decide else outer
        roles |= _roles_below(inner, depth + 1, role)
    return roles


def split_by_folders(catalogue: Catalogue, keep_strays: bool) -> None:
    """Put each picture in the part that its folders name. With `keep_strays`, those in no part are unlabelled."""
    pictures = catalogue.pictures
    role_of: dict[FileSet, Role] = {}
    for file_sets in catalogue.unlisted_by_root(pictures).values():
        role_of |= _roles_below(file_sets, depth=0, outer=None)

    roles = np.array([role_of.get(files, Role.TRAIN) for files in catalogue.file_sets], np.int8)
    if keep_strays:
        roles[roles == Role.LEFT_OUT] = Role.UNLABELLED
    np.copyto(catalogue.roles, roles[catalogue.file_set_of], where=pictures)
    strays = pictures & (catalogue.roles == Role.LEFT_OUT)
    catalogue.record_left_out(strays, "as in no part of the split; name them as DATA to train on them")


def _roles_in_names(catalogue: Catalogue, numbers: np.ndarray) -> np.ndarray | None:
    """Return the part that each file's name mentions, with -1 for none; or None unless nearly all mention one."""
    splits = (parse_split(stem(catalogue.file_name(number))) for number in numbers.tolist())
    roles = np.fromiter((split.role if split else -1 for split in splits), np.int8)
    return roles if (roles >= 0).mean() >= 0.9 else None


def split_by_file_names(catalogue: Catalogue) -> None:
    """Recognise names such as train_1.bmp and testA_1.bmp, where the folders have said nothing."""
    pictures = catalogue.pictures & catalogue.named_as(Role.TRAIN) & catalogue.unlisted()
    if not pictures.any() or (catalogue.roles[pictures] != Role.TRAIN).any():
        return
    numbers = compact_numbers_of(pictures)
    sample = numbers[:: 1 + len(numbers) // _SAMPLE_NAMES]
    if _roles_in_names(catalogue, sample) is None:
        return

    roles = _roles_in_names(catalogue, numbers)
    if roles is not None and Role.TRAIN in roles and (roles >= Role.VAL).any():
        catalogue.roles[numbers] = np.where(roles < 0, Role.TRAIN, roles)
        logger.info("The files' names say which part each is in.")


def split_by_column(catalogue: Catalogue, strict: bool) -> None:
    """Put each picture in the part that its table states. A part that is unknown is refused if `strict`, or trains."""
    column = catalogue.column("split")
    if not column.names:
        return
    roles = np.full(len(column.names), Role.TRAIN, np.int8)
    for code, name in enumerate(column.names):
        split = parse_split(name)
        if split:
            roles[code] = split.role
        elif strict:
            raise InputError(
                f"the table puts images in the part '{name}'; write train, val, test or unlabeled there, or train on "
                f"all with {IGNORE_PARTS}"
            )
    np.copyto(catalogue.roles, roles[column.codes], where=catalogue.pictures & (column.codes >= 0))


def ignore_parts(catalogue: Catalogue) -> None:
    """Train on all pictures. Folders that are named like parts are still not classes."""
    catalogue.roles[catalogue.pictures] = Role.TRAIN
    for files in catalogue.file_sets:
        files.possible_classes = [None if says_only_split(name) else name for name in files.folder]
