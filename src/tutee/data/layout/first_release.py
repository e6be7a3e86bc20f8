"""The images that the first release found in the same paths, so that its runs resume on what they listed."""

import os
import re
from pathlib import Path

from tutee.config.settings import Layout
from tutee.data.images.formats import FORMATS, HEAD, sniff
from tutee.data.layout.inventory import shared_start
from tutee.data.sources.archives import Archive
from tutee.data.sources.derived import Joined, Subset
from tutee.data.sources.folder import Folder
from tutee.data.sources.index import Column
from tutee.data.sources.locate import ARCHIVES, Opener, expand
from tutee.data.sources.source import Source
from tutee.data.sources.table import Wanted
from tutee.errors import InputError, UnreadableImage

_FORMATS = ("JPEG", "PNG", "TIFF", "WebP", "BMP", "GIF", "AVIF")
_SUFFIXES = tuple(suffix for name in _FORMATS for suffix in FORMATS[name].suffixes)
_HELD_OUT = ("val", "valid", "validation", "test")


def _was_image(source: Source, number: int, name: str) -> bool:
    if isinstance(source, Archive) and ".tar/" in name:
        return False
    try:
        return name.lower().endswith(_SUFFIXES) or sniff(source.read_content(number)[:HEAD]) in _FORMATS
    except UnreadableImage:
        return False


def _by_top_folder(source: Folder | Archive, inside: bool) -> Source:
    """The label was the top-level folder, below any that wraps a whole archive."""
    kept = {n: name for n, name in enumerate(source.index.names()) if _was_image(source, n, name)}
    folders = {tuple(name.split("/")[:-1]) for name in kept.values()}
    shared = shared_start(folders) if isinstance(source, Archive) else []
    part = Subset(source, list(kept), sum(len(name) + 1 for name in shared))
    part.location = "/".join((source.location, *shared))
    lone = shared[-1] if shared and len(folders) == 1 and not inside else None
    tops = Column.of(name.partition("/")[0] if "/" in name else lone for name in part.index.names())
    part.index.columns["label"] = part.index.column("label").over(tops)
    return part


def _open(path: str, opener: Opener) -> list[Source]:
    source = Folder(path) if os.path.isdir(path) else opener.open(path)
    if not isinstance(source, Folder | Archive):
        return [source]
    images = _by_top_folder(source, inside=not os.path.exists(path))
    if isinstance(source, Folder) and not len(images):
        return [part for shard in source.shards for part in _open(os.path.join(path, shard), opener)]
    return [images]


def _joined(paths: list[str], opener: Opener) -> Source:
    parts = []
    for path in paths:
        if not (found := [part for each in expand(path) for part in _open(each, opener) if len(part)]):
            raise InputError(f"{path} holds no images")
        parts += found
    return parts[0] if len(parts) == 1 else Joined(parts)


def _split_name(name: str) -> str:
    shard = re.fullmatch(r"([a-z]+)([-_][-_0-9a-fo]*)?\.(tar|zip|parquet)", name.lower())
    return shard[1] if shard else name.lower()


def _find_split(path: str, opener: Opener) -> tuple[list[str], list[str]] | None:
    """The training and held-out parts, if `path` holds train beside val or test."""
    if os.path.isfile(path) and Path(path).suffix.lower() in ARCHIVES:
        (archive,) = _open(path, opener)
        path, names = archive.location, archive.classes
    else:
        try:
            names = sorted(name for name in os.listdir(path) if not name.startswith("."))
        except OSError:
            return None
        holders = [n for n in names if n.lower().endswith(tuple(ARCHIVES)) or os.path.isdir(os.path.join(path, n))]
        if len(holders) == 1 and not any(name.lower().endswith(_SUFFIXES) for name in names):
            inner = os.path.join(path, holders[0])
            if not os.path.islink(inner) and (split := _find_split(inner, opener)):
                return split
    parts = {
        split: [os.path.join(path, n) for n in names if _split_name(n) == split] for split in ("train", *_HELD_OUT)
    }
    held_out = next((parts[split] for split in _HELD_OUT if parts[split]), None)
    return (parts["train"], held_out) if parts["train"] and held_out else None


def open_parts(layout: Layout, train: Source | None, val: Source | None) -> tuple[Source, Source | None, Layout]:
    """The training and the held-out images, and the layout with the paths of each."""
    opener, trained, scored = Opener(Wanted(masks=False, strict=False)), [], list(layout.val)
    for path in layout.train:
        found = _find_split(path, opener) or ([path], [])
        trained += found[0]
        scored += [] if layout.val or val else found[1]
    train = train or _joined(trained, opener)
    val = val or (_joined(scored, opener) if scored else None)
    return train, val, layout.model_copy(update={"train": tuple(trained), "val": tuple(scored)})
