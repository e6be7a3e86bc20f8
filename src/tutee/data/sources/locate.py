"""From what the user names to sources, and from a data set's own layout to its held-out part."""

import functools
import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tutee.data.images.decode import MAX_PIXELS
from tutee.data.sources.archives import Archive, ArchiveFile, Contents, Tar, Zip
from tutee.data.sources.derived import Joined, Tiled
from tutee.data.sources.folder import IMAGE_SUFFIXES, Folder, OneImage
from tutee.data.sources.listing import LIST_SUFFIXES, Listing
from tutee.data.sources.parquet import Parquet
from tutee.data.sources.source import Source
from tutee.errors import InputError, some

_HELD_OUT = ("val", "valid", "validation", "test")
_ARCHIVES: dict[str, type[ArchiveFile]] = {".tar": Tar, ".zip": Zip}
_COMPRESSED = (".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".tar.zst")


Scan = Callable[[Path], Contents]


def _scan(file: Path) -> Contents:
    return _ARCHIVES[file.suffix.lower()](str(file)).scan()


def _expand(path: str) -> list[str]:
    """Shards may be named as WebDataset does, shard-{000..127}.tar, or by a shell pattern."""
    if os.path.exists(path):
        return [path]
    if span := re.search(r"\{(\d+)\.\.(\d+)\}", path):
        numbers = (str(number).zfill(len(span[1])) for number in range(int(span[1]), int(span[2]) + 1))
        return [found for number in numbers for found in _expand(path.replace(span[0], number, 1))] or [path]
    return sorted(glob.glob(path)) or [path]


def _open(path: str, scan: Scan) -> list[Source]:
    if os.path.isdir(path):
        folder = Folder(path)
        if folder.shards and not len(folder):
            return [part for shard in folder.shards for part in _open(os.path.join(path, shard), scan)]
        if folder.shards:
            folder.notices.append(f"{path} holds images, so the archives in it are not read: {some(folder.shards, 2)}.")
        return [folder]
    # A path may go on inside an archive: data.zip/train.
    file = next((p for p in (Path(path), *Path(path).parents) if p.is_file()), None)
    if file and file.suffix.lower() in _ARCHIVES:
        inside = Path(path).relative_to(file).as_posix()
        return [Archive(scan(file), "" if inside == "." else inside)]
    if file != Path(path):
        raise InputError(f"{path} does not exist")
    if path.lower().endswith(".parquet"):
        return [Parquet(path)]
    if path.lower().endswith(LIST_SUFFIXES):
        return [Listing(path)]
    if path.lower().endswith(IMAGE_SUFFIXES):
        return [OneImage(path)]
    if path.lower().endswith(_COMPRESSED):
        raise InputError(f"{path} is compressed, so it cannot be read in shuffled order; decompress it to a .tar")
    raise InputError(
        f"{path} is not a folder, an image, a .tar, .zip or .parquet file, or a .csv or .txt list of paths"
    )


def open_source(paths: Sequence[str], scan: Scan = _scan) -> Source:
    parts = []
    for path in paths:
        found = [part for each in _expand(path) for part in _open(each, scan) if len(part)]
        if not found:
            raise InputError(f"{path} holds no images")
        parts += found
    return parts[0] if len(parts) == 1 else Joined(parts)


def _split_name(name: str) -> str:
    """ "train" for the folder train/ and for the shard train-00000-of-00004.parquet."""
    shard = re.fullmatch(r"([a-z]+)([-_][-_0-9a-fo]*)?\.(tar|zip|parquet)", name.lower())
    return shard[1] if shard else name.lower()


def _find_split(path: str, scan: Scan) -> tuple[list[str], list[str]] | None:
    """The training and held-out parts, if `path` holds train beside val or test."""
    if os.path.isfile(path) and Path(path).suffix.lower() in _ARCHIVES:
        archive = Archive(scan(Path(path)))
        path, names = archive.location, archive.classes
    else:
        try:
            names = sorted(name for name in os.listdir(path) if not name.startswith("."))
        except OSError:
            return None
        holders = [
            name for name in names if name.lower().endswith(tuple(_ARCHIVES)) or os.path.isdir(os.path.join(path, name))
        ]
        if len(holders) == 1 and not any(name.lower().endswith(IMAGE_SUFFIXES) for name in names):
            inner = os.path.join(path, holders[0])  # A wrapping folder, as in a data set repository of the hub.
            if not os.path.islink(inner) and (split := _find_split(inner, scan)):
                return split
    parts = {
        split: [os.path.join(path, n) for n in names if n[:1] in "tTvV" and _split_name(n) == split]
        for split in ("train", *_HELD_OUT)
    }
    held_out = next((parts[split] for split in _HELD_OUT if parts[split]), None)
    return (parts["train"], held_out) if parts["train"] and held_out else None


class Split(NamedTuple):
    """The images to train on, and those that are held out."""

    train: Source
    val: Source | None
    paths: dict[str, list[str]]
    """`data.train` and `data.val`, as absolute paths."""
    notices: list[str]


def open_split(given: Mapping[str, Any], train: Source | None = None, val: Source | None = None) -> Split:
    """The training and held-out images that the `data` settings name, unless they were handed over."""
    paths: dict[str, list[str]] = {"train": [], "val": list(given.get("val", ()))}
    notices, scan = [], functools.cache(_scan)  # One archive may hold both parts.
    for path in given.get("train", ()):
        trained, held_out = _find_split(path, scan) or ([path], [])
        paths["train"] += trained
        if held_out:
            notices.append(f"Training on {some(trained, 1)} only; {some(held_out, 1)} is held out.")
            paths["val"] += [] if given.get("val") or val else held_out
    if not paths["train"] and train is None:
        raise InputError("no training images: name a folder")
    for outer in paths["train"]:
        for inner in paths["val"]:
            if Path(inner).resolve().is_relative_to(Path(outer).resolve()) and not inner.lower().endswith(
                LIST_SUFFIXES
            ):
                raise InputError(f"the validation images {inner} lie inside the training data {outer}; move them out")
    train = train or open_source(paths["train"], scan)
    val = val or (open_source(paths["val"], scan) if paths["val"] else None)
    shards = [os.path.basename(part.location) for part in train.parts] if isinstance(train, Joined) else []
    if suspects := [name for name in (*train.classes, *shards) if _split_name(name) in _HELD_OUT]:
        notices.append(
            f"The training data includes {some(suspects, 2)}; name the training part alone to hold that out."
        )
    if tile := given.get("tile"):
        limit = given.get("max_pixels", MAX_PIXELS)
        train, val = Tiled(train, tile, limit), Tiled(val, tile, limit) if val else None
    notices += [*train.notices, *(val.notices if val else ())]
    return Split(
        train, val, {name: [os.path.abspath(path) for path in listed] for name, listed in paths.items()}, notices
    )
