"""Storing files: format versions, the cache, and writes that a kill or a full disk cannot leave half done.

These write within a place that a command already holds. `outputs` decides whether it may have that place.
"""

import contextlib
import errno
import hashlib
import json
import math
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tutee.system.errors import InputError, LaterFormat

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK}
"""How network file systems refuse to lock a file or to sync a folder."""
OUTPUT_RECORD = ".tutee"
"""In a folder that tutee wrote."""
_PREVIOUS = ".previous.partial"
_VISIBLE_SECONDS = 90  # NFS keeps what it knows of a folder for up to a minute.


def check_format(stored: object, version: int, readable: int) -> None:
    """Refuse what a later release stored."""
    if version > readable:
        raise LaterFormat(f"{stored} has format {version}, and this tutee reads {readable}; upgrade tutee")


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def is_draft(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(".partial")


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in UNSUPPORTED):
            raise
    finally:
        os.close(descriptor)


def wait_until_visible(*paths: Path) -> None:
    """For what another machine has just written. Listing a folder makes NFS look at it again."""
    deadline = time.monotonic() + _VISIBLE_SECONDS
    for path in paths:
        while not path.exists() and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                os.listdir(path.parent)
            time.sleep(0.2)


def check_holds_weights(folder: Path) -> None:
    """safetensors opens only paths that are text."""
    if os.fsencode(folder).decode(errors="ignore").encode() != os.fsencode(folder):
        raise InputError(f"{folder} has a name that is not UTF-8, and weights cannot be kept there; give another --out")


@contextlib.contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    draft = _draft_of(target)
    try:
        yield draft
        sync(draft)
        draft.replace(target)
        sync(target.parent)
    finally:
        draft.unlink(missing_ok=True)


def remove_folder(folder: Path) -> None:
    """Take the folder out of sight first, so that nobody finds half of it.

    NFS keeps a file that is still open somewhere, and with it the folder. The next removal beside it tries again.
    """
    folder.rename(_draft_of(folder.with_name(f"{folder.name}.{uuid.uuid4().hex[:8]}.old")))
    for doomed in folder.parent.glob(".*.old.partial"):
        shutil.rmtree(doomed, ignore_errors=True)


def _previous(target: Path) -> Path:
    return target.with_name(f".{target.name}{_PREVIOUS}")


def standing(target: Path) -> Path:
    """Where a folder is. Between the two renames that replace it, and after a kill there, the old one stands in."""
    return _previous(target) if target.name and not target.exists() and _previous(target).is_dir() else target


def cut_short(parent: Path) -> list[Path]:
    """The old folders whose replacement a kill cut short."""
    return list(parent.glob(f".*{_PREVIOUS}"))


def recover_folders(parent: Path) -> None:
    """Put those back. Only for the process that may write there."""
    for previous in cut_short(parent):
        settle(parent / previous.name[1 : -len(_PREVIOUS)])


def settle(target: Path) -> None:
    """Finish or undo a replacement that was cut short."""
    if (previous := _previous(target)).exists():
        remove_folder(previous) if target.exists() else previous.rename(target)


def swap_folder(draft: Path, target: Path) -> None:
    """The old folder is removed only once the new one is in its place."""
    sync(draft)
    try:
        if target.exists():
            target.rename(_previous(target))
        draft.rename(target)
        sync(target.parent)
    finally:
        settle(target)


@contextlib.contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    draft = _draft_of(target)
    settle(target)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.iterdir():
            sync(path)
        swap_folder(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_bytes(target: Path, content: bytes) -> None:
    with replacing_file(target) as draft:
        draft.write_bytes(content)


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity: they become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: finite(entry) for name, entry in item.items()}
        if isinstance(item, list | tuple):
            return [finite(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def write_json(target: Path, value: Any) -> None:
    write_bytes(target, (strict_json(value, 2) + "\n").encode())


def cache_file(kind: str, identity: bytes, suffix: str) -> Path:
    """Where derived data is kept. Anything in the cache may be deleted between runs."""
    root = os.environ.get("TUTEE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutee"
    return Path(root) / kind / (hashlib.sha256(identity).hexdigest()[:32] + suffix)


def store(target: Path, write: Callable[[Path], object]) -> None:
    """Write an entry of the cache. Several ranks may store the same one at once, so each writes its own draft."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_stem(f".{uuid.uuid4().hex}")
    try:
        write(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _crc32(file: Path, size: int) -> bytes:
    value = 0
    with file.open("rb") as stream:
        for start in range(0, size, 2**22):
            value = zlib.crc32(stream.read(min(2**22, size - start)), value)
    return value.to_bytes(4)


def store_sealed(target: Path, write: Callable[[Path], object]) -> None:
    """Store an entry with a checksum at its end, for a format that has none and ignores what follows its data."""

    def sealing(draft: Path) -> None:
        write(draft)
        seal = _crc32(draft, draft.stat().st_size)
        with draft.open("ab") as stream:
            stream.write(seal)

    store(target, sealing)


def is_sealed(file: Path) -> bool:
    if not file.is_file() or (size := file.stat().st_size - 4) <= 0:
        return False
    with file.open("rb") as stream:
        stream.seek(size)
        return stream.read() == _crc32(file, size)
