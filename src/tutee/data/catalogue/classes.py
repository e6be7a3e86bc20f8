"""The classes that folders and file names give, and one name for each class."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import TARGETS, Catalogue
from tutee.data.catalogue.inventory import Batch, shared_start
from tutee.data.sources.index import Column
from tutee.data.tables.class_names import ClassNames, is_named_like_one, read_class_names
from tutee.data.words import FILLERS, Role, folded, is_shard, says_images, stem, words
from tutee.system.errors import InputError, some

logger = logging.getLogger(__name__)

TOP, DEEPEST = "top-folders", "deepest-folders"
LABEL_WORDS = (("names",), ("none",), (TOP,), (DEEPEST,))
"""What `--labels` takes in place of tables."""
_NUMBERED = re.compile(r"(^|[-_. ])\d+([-_.]|$)")
_SEPARATORS = r"[-_. ()]*"
# What may follow or precede the class in a file's name, from the least that is dropped to the most.
_AROUND_CLASS = (rf"{_SEPARATORS}\d+\)?$", rf"{_SEPARATORS}\d.*$", r"^\d+[-_. ]*", r"[-_. ].*$", r"^.*[-_. ]")
_OCCASION = re.compile(
    r"(day|week|batch|session|part|video|clip|run|scan)[-_ ]?\d+|\d{4}[-_.]?\d\d[-_.\d]*", re.IGNORECASE
)
_MOST_NAME_TABLES = 8
Path = tuple[str, ...]


def from_names(catalogue: Catalogue) -> None:
    """The class is what is left of a name such as rolled-in_scale_20.jpg without its number."""
    labelled = catalogue.pictures & (catalogue.roles != Role.UNLABELLED)
    stems = {number: stem(catalogue.file(number)) for number in np.flatnonzero(labelled).tolist()}
    for pattern in map(re.compile, _AROUND_CLASS):
        labels = Column.of(pattern.sub("", stems.get(number, "")) or None for number in range(len(labelled)))
        if 2 <= len(labels.names) <= len(stems) / 2:
            catalogue.columns["label"] = labels
            return
    raise InputError(
        f"--labels names finds no classes in names such as {some(stems.values(), 2)}; it takes names like "
        "scratch_20.jpg. Give a table with --labels FILE"
    )


def _class_paths(batches: Sequence[Batch]) -> list[Path]:
    """Each batch's folders, less those that only say "images", and less shards that are not a class each."""
    inside: defaultdict[Path, set[Path]] = defaultdict(set)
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
        paths.append(tuple(name for name in names if name and not says_images(name)))
    return paths


class _Folders:
    """Which folder of each path is its class. The `deciding` paths settle that."""

    def __init__(self, deciding: Collection[Path], asked: str | None, each_is_a_class: bool) -> None:
        levels = range(max(map(len, deciding), default=0))
        varying = [n for n in levels if len({path[n] for path in deciding if path[n:]}) > 1]
        self.level = varying[0] if varying else 0 if each_is_a_class else None
        self.deepest = asked == DEEPEST
        self.doubt: str | None = None
        self.remark: str | None = None
        self._holders = {path for path in deciding if path[self.level or 0 :]}
        if asked or self.level is None:
            self._holders = set()
            return
        leaves = sorted({self._outermost(path) for path in self._holders})
        deep = [path for path in leaves if path[self.level + 1 :]]
        if len({len(path) for path in self._holders}) > 1:
            self.deepest = True
            repeated = len({path[-1] for path in deep}) < len(deep)
            if repeated and len(deep) < len(leaves):
                self.doubt = (
                    f"the folders lie at different depths and repeat their names ({some(map('/'.join, leaves), 3)}); "
                    f"say which are the classes with --labels {TOP} or --labels {DEEPEST}"
                )
            self.remark = f"The deepest folders are the classes; --labels {TOP} takes the outer ones."
        elif len(varying) > 1:
            self.remark = f"The outer folders are the classes; --labels {DEEPEST} takes the inner ones."

    def _outermost(self, path: Path) -> Path:
        """A folder that holds pictures itself is a class, with all that lies within it. A date or a batch is none."""
        while self._holders and path[(self.level or 0) + 1 :] and _OCCASION.fullmatch(path[-1]):
            path = path[:-1]
        return next((path[:n] for n in range(1, len(path)) if path[:n] in self._holders), path)

    def class_of(self, path: Path) -> str | None:
        if self.doubt or (self.level is None and not self.deepest) or not path[self.level or 0 :]:
            return None
        return self._outermost(path)[-1] if self.deepest else path[self.level or 0]


class _ByFolders(NamedTuple):
    """The classes that folders give, and what there is to say of them."""

    labels: Column
    doubt: str | None
    remark: str | None


def _by_folders(catalogue: Catalogue, asked: str | None, known: Collection[str]) -> _ByFolders:
    """The training images say which folders are classes. Held-out ones go by those names, or by the `known` ones."""
    roots, of_batch = catalogue.roots, dict[int, str | None]()
    trained = {id(batch) for batch in catalogue.batches_of((catalogue.roles == Role.TRAIN) & ~catalogue.excluded)}
    by_root: defaultdict[int, list[Batch]] = defaultdict(list)
    for batch in catalogue.batches_of(catalogue.pictures & (catalogue.roles != Role.UNLABELLED)):
        if not roots[batch.root].listed and "label" not in roots[batch.root].source.index.columns:
            by_root[batch.root].append(batch)
    several = sum(root.role == Role.TRAIN for root in roots) > 1
    classes, doubt, remark = set(map(folded, known)), None, None
    for root, batches in by_root.items():
        paths = _class_paths(batches)
        deciding = {path for batch, path in zip(batches, paths, strict=True) if id(batch) in trained}
        folders = _Folders(deciding or set(paths), asked, several or roots[root].role == Role.VAL)
        if known and folders.level is None:
            folders = _Folders(set(paths) - deciding, asked, False)
        classes |= set() if known else {folded(name) for path in deciding if (name := folders.class_of(path))}
        outer = os.path.basename(os.path.abspath(roots[root].source.location))
        for batch, path in zip(batches, paths, strict=True):
            own = folders.class_of(path)
            if known or id(batch) not in trained:
                named = [name for name in (own, *path[::-1], outer) if name and folded(name) in classes]
                own = named[0] if named else own
            of_batch[id(batch)] = own
        doubt, remark = doubt or folders.doubt, remark or folders.remark
    by_batch = Column.of(of_batch.get(id(batch)) for batch in catalogue.batches)
    if not by_batch.names:
        return _ByFolders(Column.empty(len(catalogue)), doubt, remark)
    labels = Column(by_batch.codes[catalogue.batch_of], by_batch.names).without(~catalogue.pictures)
    return _ByFolders(labels, doubt, remark)


def from_folders(catalogue: Catalogue, asked: str | None) -> None:
    """Labels that the data itself states come first, unless the user has `asked` for folders."""
    known = catalogue.known
    labels, doubt, remark = _by_folders(catalogue, asked, known)
    stated = catalogue.column("label")
    catalogue.columns["label"] = labels.over(stated) if asked else stated.over(labels)
    if doubt and not known:
        catalogue.no_classes = doubt
    elif remark and not known:
        logger.info(remark)


def beside_tables(catalogue: Catalogue, named: np.ndarray) -> None:
    """Tables replace the training labels. Where they are silent on a held-out image, its folder still counts."""
    stated, is_training = catalogue.column("label"), catalogue.roles == Role.TRAIN
    if not stated.names:
        return
    if (is_training & ~named).any():
        own, doubt, _ = _by_folders(catalogue, None, ())
        # Tables that name only images without a folder's label add to those, as check's table to label does.
        if not (doubt or (named & is_training & (own.codes >= 0)).any()):
            stated = stated.over(own.without(~is_training | named))
    catalogue.columns["label"] = stated
    if not (silent := catalogue.pictures & ~catalogue.training & ~named).any():
        return
    held_out = _by_folders(catalogue, None, stated.names).labels.without(~silent)
    if held_out.names and set(map(folded, held_out.names)).isdisjoint(map(folded, stated.names)):
        logger.info(
            f"The held-out folders {some(held_out.names)} are none of the table's classes ({some(stated.names)}), so "
            "their images have no labels."
        )
    else:
        catalogue.columns["label"] = stated.over(held_out)


def one_name_each(catalogue: Catalogue) -> None:
    """Of several spellings, a class keeps its commonest."""
    labels = catalogue.column("label")
    if len({folded(name).casefold() for name in labels.names}) == len(labels.names):
        return
    spellings: defaultdict[str, list[str]] = defaultdict(list)
    for _, name in sorted(zip((-labels.counts()).tolist(), labels.names, strict=True), key=lambda pair: pair[0]):
        spellings[folded(name)].append(name)
    kept = {key: min(names, key=lambda name: not name.isascii()) for key, names in spellings.items()}
    if merged := [" and ".join(f"'{name}'" for name in names) for names in spellings.values() if names[1:]]:
        catalogue.columns["label"] = labels.renamed(lambda name: kept[folded(name)])
        logger.info(f"Labels that differ only in case or width are one class: {some(merged)}.")
    if apart := [f"'{name}' and '{name.lower()}'" for name in kept if name != name.lower() and name.lower() in kept]:
        logger.info(f"These short labels differ only in case, and stay separate classes: {some(apart)}.")


def name_numbers(catalogue: Catalogue, layout: Layout, given: Sequence[ClassNames]) -> None:
    """By the tables of names that were given, or else by one that lies with the data or beside the labels."""
    labels = catalogue.column("label")
    if not (given or (labels.names and all(map(str.isdecimal, labels.names)))):
        return
    tables = list(given)
    if not given:
        folders = {os.path.dirname(file) for file in (*layout.labels, *layout.train) if os.path.isfile(file)}
        beside = [file for folder in folders for file in glob.glob(os.path.join(glob.escape(folder), "*"))]
        files = dict.fromkeys(map(os.path.abspath, filter(is_named_like_one, (*catalogue.unread, *sorted(beside)))))
        tables = list(filter(None, map(read_class_names, list(files)[:_MOST_NAME_TABLES])))
    fitting = [(table.file, names) for table in tables if (names := table.of(labels.names))]
    if len(fitting) < len(given):
        raise InputError(
            f"{given[0].file} is a table of class names, and does not name the classes "
            f"({some(labels.names) or 'there are none'}); give it a column with each class's number, beside a table "
            "or folders of such numbers"
        )
    if fitting and all(names == fitting[0][1] for _, names in fitting):
        file, names = fitting[0]
        catalogue.columns["label"] = labels.renamed(names.get)
        logger.info(f"{file} names the classes: {some(f'{n} is {name}' for n, name in names.items())}.")
        catalogue.have_read([path for path in catalogue.unread if os.path.abspath(path) == os.path.abspath(file)])


def explain_other_targets(catalogue: Catalogue) -> None:
    """Several labels and measurements are never classes. Nor are the single labels that stand among them."""
    kinds = {
        "tags": "several labels for an image, and tutee cannot fit those yet",
        "number": "measurements, and tutee cannot fit those yet",
    }
    for name in TARGETS[1:]:
        if (column := catalogue.column(name)).names:
            example = max(column.names[:1000], key=len)
            catalogue.columns[name] = column.over(catalogue.column("label"))
            catalogue.columns.pop("label", None)
            catalogue.no_classes = (
                f"the labels, such as '{example}', are {kinds[name]}; if each is one class, give "
                "--set data.label_type=class"
            )
    if catalogue.column("boxes").names and not catalogue.column("label").names and not catalogue.masks:
        catalogue.no_classes = catalogue.no_classes or "the images have boxes, and tutee cannot fit a detector yet"
