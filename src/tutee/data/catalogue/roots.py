"""Opening the paths that the user names as training images, held-out images and masks."""

import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tutee.config.settings import Layout
from tutee.data.catalogue.catalogue import Catalogue
from tutee.data.catalogue.inventory import Root
from tutee.data.catalogue.label_tables import read_tables, wanted_columns
from tutee.data.catalogue.other_files import describe_passed_over
from tutee.data.catalogue.roles import assign_roles
from tutee.data.catalogue.rows import Rows
from tutee.data.readers import may_have_mask_files
from tutee.data.readers.mask_candidates import look_like_masks, mask_folders_beside
from tutee.data.sources.folder import Folder
from tutee.data.sources.index import Column
from tutee.data.sources.locate import DECOMPRESS, Opener, expand
from tutee.data.sources.source import Source
from tutee.data.tables.cells import read_cells
from tutee.data.tables.image_column import NamesNoImage
from tutee.data.words import Role
from tutee.system.errors import InputError
from tutee.system.messages import held_back
from tutee.system.urls import is_url

_PATH_INTO_SHARD = re.compile(r"(?P<shard>.+?\.(?:tar|zip|parquet))/", re.IGNORECASE)


def no_images_error(path: str, catalogue: Catalogue) -> InputError:
    """Return the error for a path without images, which says what the path holds instead."""
    if any(".tar." in extension or extension == ".tgz" for extension in catalogue.passed_over):
        return InputError(f"{path} holds an archive that is {DECOMPRESS}")
    if +catalogue.passed_over:
        return InputError(f"{path} holds no images; passed over: {describe_passed_over(catalogue)}")
    return InputError(f"{path} holds no images")


def _shards_named_in(table: str) -> list[str]:
    """Return the archives that a table's paths lead into, as those of an archive's own catalogue do."""
    matches = (_PATH_INTO_SHARD.match(row[0]) for row in read_cells(table).rows(","))
    shards = []
    for name in dict.fromkeys(match["shard"] for match in matches if match):
        path = os.path.join(os.path.dirname(table), name)
        if is_url(name):
            shards.append(name)
        elif os.path.isfile(path):
            shards.append(path)
    return shards


def _rows_named_in(table: str, catalogue: Catalogue, layout: Layout) -> Rows:
    """Return the pictures that a table names. Those in a held-out folder stay held out, unless the table says else."""
    named = read_tables(catalogue, [table], wanted_columns(layout), for_labels=False)
    rows = Rows(catalogue, named)
    roles = map(Role, catalogue.roles[named].tolist())
    held_out = Column.of(role.name if role > Role.UNLABELLED else None for role in roles)
    rows.index.columns["split"] = rows.index.column("split").over(held_out)
    return rows


class _RootOpener:
    """Opens paths by one command's settings."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.opener = Opener(wanted_columns(layout), layout.frame_rate)

    def open_all(self, paths: Sequence[str], role: Role) -> list[Root]:
        """Return the roots that have images. Each path must have some."""
        roots = []
        for path in paths:
            found = self._open_remote(path, role) or [self._open(each, role) for each in expand(path)]
            with_images = [root for root in found if len(root.source)]
            if not with_images:
                raise no_images_error(path, Catalogue(found))
            roots += with_images
        return roots

    def _open_remote(self, path: str, role: Role) -> list[Root]:
        if not is_url(path):
            return []
        sources = self.opener.open_remote(expand(path))
        return [Root(source, role, listed=source.location.lower().endswith(".parquet")) for source in sources]

    def _open(self, path: str, role: Role) -> Root:
        try:
            source = self.opener.open(path)
        except NamesNoImage as error:
            source = self._open_table_of_ids(path, error)
        is_list = os.path.isfile(path) and not path.lower().endswith((".tar", ".zip"))
        return Root(source, role, listed=is_list)

    def _places_for_ids(self, table: str) -> Iterator[list[Root]]:
        """Yield where a table's images may be: in the shards that it names, or else in its folder or the data's."""
        shards = _shards_named_in(table)
        if shards:
            with held_back():
                roots = self.open_all(shards, Role.TRAIN)
            yield roots
            return
        folders = [os.path.dirname(table) or ".", *filter(os.path.isdir, self.layout.train)]
        for folder in dict.fromkeys(folders):
            yield [Root(Folder(folder, self.layout.frame_rate), Role.TRAIN, listed=False)]

    def _open_table_of_ids(self, table: str, refusal: NamesNoImage) -> Source:
        """Open a table that has IDs or bare names in place of paths, as Kaggle's train.csv has."""
        defaults = Layout(masks=("none",) if self.layout.masks == ("none",) else ())
        for roots in self._places_for_ids(table):
            catalogue = Catalogue(roots)
            if len(catalogue) == 0:
                continue
            with held_back():  # The user has named the table, and not the other files that lie there.
                assign_roles(catalogue, defaults, strict=False)
            try:
                return _rows_named_in(table, catalogue, self.layout)
            except NamesNoImage:
                continue
        raise InputError(f"{refusal}; relative paths start from its own folder")


def _masks_beside(roots: Sequence[Root]) -> list[Root]:
    """Return the folders of masks that lie beside the named folders, and that the user has not named."""
    paths = []
    for root in roots:
        if isinstance(root.source, Folder):
            paths += mask_folders_beside(root.source.location)

    named = {os.path.realpath(root.source.location) for root in roots}
    folders = [Folder(path) for path in dict.fromkeys(paths) if os.path.realpath(path) not in named]
    return [Root(each, Role.MASK, listed=False) for each in folders if look_like_masks(each, np.arange(len(each)))]


def open_roots(layout: Layout, train: Source | None, val: Source | None) -> list[Root]:
    """Return the training images, the held-out images and the masks. `train` and `val` stand in for their paths."""
    opener = _RootOpener(layout)
    roots = []
    for handed, paths, role in ((train, layout.train, Role.TRAIN), (val, layout.val, Role.VAL)):
        if handed:
            roots.append(Root(handed, role, listed=True))
        else:
            roots += opener.open_all(paths, role)
    if may_have_mask_files(layout):
        roots += opener.open_all(layout.masks, Role.MASK) or _masks_beside(roots)
    return roots
