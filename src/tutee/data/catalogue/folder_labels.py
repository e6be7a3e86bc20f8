"""Taking each picture's class from one of its folders, at whatever depth the classes lie."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import FileSet, common_folders
from tutee.data.sources.index import Column
from tutee.data.words import FILLER_WORDS, Role, folded, is_shard, says_images, words
from tutee.system.errors import some

TOP_FOLDERS = "top-folders"
DEEPEST_FOLDERS = "deepest-folders"
_NUMBERED = re.compile(r"(^|[-_. ])\d+([-_.]|$)")
_SESSION_OR_DATE = re.compile(
    r"(day|week|batch|session|part|video|clip|run|scan)[-_ ]?\d+|\d{4}[-_.]?\d\d[-_.\d]*", re.IGNORECASE
)

_Path = tuple[str, ...]


def _folders_in_shards(file_sets: Sequence[FileSet]) -> dict[_Path, set[_Path]]:
    """Return the folders with images that lie within each shard."""
    inside: defaultdict[_Path, set[_Path]] = defaultdict(set)
    for files in file_sets:
        for depth, name in enumerate(files.folder, start=1):
            if is_shard(name):
                inside[files.folder[:depth]].add(files.folder[depth:])
    return inside


def _class_of_shard(name: str) -> str | None:
    """Return the class that a shard is named after, as cat.tar is and shard-0001.tar is not."""
    if _NUMBERED.search(name) or all(word in FILLER_WORDS or word.isdigit() for word in words(name)):
        return None
    return name.rpartition(".")[0]


def _class_paths(file_sets: Sequence[FileSet]) -> dict[FileSet, _Path]:
    """Return the folders of each file set that may be its class: not parts, not "images", and not mere shards."""
    inside = _folders_in_shards(file_sets)
    # A shard with several folders is no class, and neither are the folders that wrap all of those.
    wrappers = {shard: len(common_folders(folders)) for shard, folders in inside.items() if len(folders) > 1}

    paths = {}
    for files in file_sets:
        names = list(files.possible_classes)
        for depth, name in enumerate(files.folder):
            shard = files.folder[: depth + 1]
            if shard in wrappers:
                count = 1 + wrappers[shard]
                names[depth : depth + count] = [None] * count
            elif shard in inside and names[depth]:
                holds_images_itself = shard == files.folder
                names[depth] = _class_of_shard(name) if holds_images_itself else None
        paths[files] = tuple(name for name in names if name and not says_images(name))
    return paths


@dataclass
class _Rule:
    """Says which folder of a path is its class."""

    level: int | None
    """The outermost depth at which the folders differ, or None if they are all the same."""
    deepest: bool = False
    """Whether the class is the deepest folder, and not the one at `level`."""
    with_pictures: Collection[_Path] = ()
    """The folders that hold pictures themselves. Each is a class, together with all that lies within it."""
    ambiguity: str | None = None
    """Why no folder can be chosen, if none can."""
    notice: str | None = None

    def class_folder(self, path: _Path) -> _Path:
        """Return a path down to its deepest folder that can be a class. A date or a session is none."""
        if not self.with_pictures:
            return path
        while len(path) > (self.level or 0) + 1 and _SESSION_OR_DATE.fullmatch(path[-1]):
            path = path[:-1]
        for length in range(1, len(path)):
            if path[:length] in self.with_pictures:
                return path[:length]
        return path

    def class_of(self, path: _Path) -> str | None:
        if self.ambiguity or len(path) <= (self.level or 0):
            return None
        if self.deepest:
            return self.class_folder(path)[-1]
        if self.level is None:
            return None
        return path[self.level]


def _varying_levels(paths: Collection[_Path]) -> list[int]:
    levels = range(max(map(len, paths), default=0))
    return [level for level in levels if len({path[level] for path in paths if len(path) > level}) > 1]


def _rule_for_uneven_depths(level: int, paths: set[_Path]) -> _Rule:
    """Take the deepest folders, unless their names repeat, as in cat/old and dog/old beside owl."""
    notice = f"The deepest folders are the classes; --labels {TOP_FOLDERS} takes the outer ones."
    rule = _Rule(level, deepest=True, with_pictures=paths, notice=notice)

    classes = sorted(set(map(rule.class_folder, paths)))
    nested = [path for path in classes if len(path) > level + 1]
    names_repeat = len({path[-1] for path in nested}) < len(nested)
    if names_repeat and len(nested) < len(classes):
        rule.ambiguity = (
            f"the folders lie at different depths and repeat their names ({some(map('/'.join, classes), 3)}); "
            f"say which are the classes with --labels {TOP_FOLDERS} or --labels {DEEPEST_FOLDERS}"
        )
    return rule


def _find_rule(paths: Collection[_Path], asked: str | None, one_folder_is_a_class: bool) -> _Rule:
    """Decide from these paths which folder is the class. `asked` is what the user gave `--labels`, if anything."""
    varying = _varying_levels(paths)
    level = None
    if varying:
        level = varying[0]
    elif one_folder_is_a_class:
        level = 0
    if asked or level is None:
        return _Rule(level, deepest=asked == DEEPEST_FOLDERS)

    deep_enough = {path for path in paths if len(path) > level}
    if len(set(map(len, deep_enough))) > 1:
        return _rule_for_uneven_depths(level, deep_enough)
    if len(varying) > 1:
        notice = f"The outer folders are the classes; --labels {DEEPEST_FOLDERS} takes the inner ones."
        return _Rule(level, notice=notice)
    return _Rule(level)


class _Labeller:
    """Labels one root after another. The training images say which names are classes, unless those are `known`."""

    def __init__(self, catalogue: Catalogue, asked: str | None, known: Collection[str]) -> None:
        self.catalogue = catalogue
        self.asked = asked
        self.has_known = bool(known)
        self.classes = set(map(folded, known))
        self.training = set(catalogue.file_sets_of((catalogue.roles == Role.TRAIN) & ~catalogue.excluded))
        self.label_of: dict[FileSet, str | None] = {}
        self.ambiguity: str | None = None
        self.notice: str | None = None

    def add_root(self, place: int, file_sets: Sequence[FileSet]) -> None:
        root = self.catalogue.roots[place]
        paths = _class_paths(file_sets)
        training_paths = {path for files, path in paths.items() if files in self.training}
        rule = self._rule(root.role, set(paths.values()), training_paths)
        self.ambiguity = self.ambiguity or rule.ambiguity
        self.notice = self.notice or rule.notice
        if not self.has_known:
            self.classes.update(map(folded, filter(None, map(rule.class_of, training_paths))))

        root_name = os.path.basename(os.path.abspath(root.source.location))
        for files, path in paths.items():
            label = rule.class_of(path)
            if self.has_known or files not in self.training:
                # Held-out folders may be nested otherwise, so any folder that has the name of a class counts.
                label = self._first_class([label, *reversed(path), root_name]) or label
            self.label_of[files] = label

    def _rule(self, role: Role, paths: set[_Path], training_paths: set[_Path]) -> _Rule:
        several_roots = sum(root.role == Role.TRAIN for root in self.catalogue.roots) > 1
        rule = _find_rule(training_paths or paths, self.asked, one_folder_is_a_class=several_roots or role == Role.VAL)
        if self.has_known and rule.level is None:
            return _find_rule(paths - training_paths, self.asked, one_folder_is_a_class=False)
        return rule

    def _first_class(self, names: Sequence[str | None]) -> str | None:
        return next((name for name in names if name and folded(name) in self.classes), None)


class FolderLabels(NamedTuple):
    """The classes that folders give."""

    labels: Column
    ambiguity: str | None
    """Why some folders give none, if it is unclear which of them are the classes."""
    notice: str | None
    """What the user should know, if there was a choice."""


def labels_from_folders(catalogue: Catalogue, asked: str | None = None, known: Collection[str] = ()) -> FolderLabels:
    """Return the class that each picture's folders give it. The catalogue is not changed.

    Args:
        asked: `TOP_FOLDERS` or `DEEPEST_FOLDERS`, if the user has chosen.
        known: The classes to look for, if a fitted model or a table has already settled them.
    """
    labeller = _Labeller(catalogue, asked, known)
    may_have_labels = catalogue.pictures & (catalogue.roles != Role.UNLABELLED)
    for root, file_sets in catalogue.unlisted_by_root(may_have_labels).items():
        if "label" not in catalogue.roots[root].source.index.columns:
            labeller.add_root(root, file_sets)

    by_file_set = Column.of(map(labeller.label_of.get, catalogue.file_sets))
    labels = Column.empty(len(catalogue))
    if by_file_set.names:
        labels = Column(by_file_set.codes[catalogue.file_set_of], by_file_set.names).without(~catalogue.pictures)
    return FolderLabels(labels, labeller.ambiguity, labeller.notice)
