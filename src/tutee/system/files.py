"""Writes that a kill or a full disk cannot leave half done: a draft under a hidden name, a sync, and a rename.

These write within a place that a command already holds. `outputs` decides whether it may have that place.
"""

import contextlib
import errno
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tutee.system.errors import InputError

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK}
"""How network file systems refuse to lock a file or to sync a folder."""
OUTPUT_RECORD = ".tutee"
"""The name of the hidden record in a folder that tutee wrote."""
_PREVIOUS = ".previous.partial"
_VISIBLE_SECONDS = 90  # NFS keeps what it knows of a folder for up to a minute.


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def is_draft(path: Path) -> bool:
    """Return whether this is the hidden name of something that is being written or removed."""
    return path.name.startswith(".") and path.name.endswith(".partial")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (is_folder and error.errno in UNSUPPORTED):
            raise
    finally:
        os.close(descriptor)


def wait_until_visible(*paths: Path) -> None:
    """Wait a while for what another machine has just written. What stays missing is left to its reader to report."""
    if _are_visible(paths):
        return
    import tenacity  # Slow to import, and only a network file system comes this far.

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda visible: not visible),
        wait=tenacity.wait_fixed(0.2),
        stop=tenacity.stop_after_delay(_VISIBLE_SECONDS),
    )
    with contextlib.suppress(tenacity.RetryError):
        retrying(_are_visible, paths)


def _are_visible(paths: tuple[Path, ...]) -> bool:
    missing = [path for path in paths if not path.exists()]
    for folder in {path.parent for path in missing}:
        with contextlib.suppress(OSError):
            os.listdir(folder)  # This makes NFS look at the folder again.
    return not missing


def check_holds_weights(folder: Path) -> None:
    """Refuse a folder whose path is not UTF-8, since safetensors opens no other."""
    try:
        os.fsencode(folder).decode()
    except UnicodeDecodeError:
        raise InputError(
            f"{folder} has a name that is not UTF-8, and weights cannot be kept there; give another --out"
        ) from None


@contextlib.contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Yield a path to write to. That file replaces `target` when the block ends without an error."""
    draft = _draft_of(target)
    try:
        yield draft
        sync(draft)
        draft.replace(target)
        sync(target.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(target: Path, content: bytes) -> None:
    with replacing_file(target) as draft:
        draft.write_bytes(content)


def write_json(target: Path, value: Any) -> None:
    text = strict_json(value, indent=2) + "\n"
    write_bytes(target, text.encode())


def strict_json(value: Any, indent: int | None = None) -> str:
    """Return `value` as JSON. NaN and the infinities, which JSON lacks, become null."""
    return json.dumps(_finite(value), indent=indent)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


@contextlib.contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It replaces `target` when the block ends without an error."""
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


def swap_folder(draft: Path, target: Path) -> None:
    """Put `draft` in the place of `target`. The old folder is set aside, and removed once the new one is there."""
    sync(draft)
    try:
        if target.exists():
            target.rename(_previous(target))
        draft.rename(target)
        sync(target.parent)
    finally:
        settle(target)


def remove_folder(folder: Path) -> None:
    """Remove a folder, after hiding it so that nobody finds half of it.

    NFS keeps a file that is still open somewhere, and with it the folder. The next removal beside it tries again.
    """
    folder.rename(folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.old.partial"))
    for hidden in folder.parent.glob(".*.old.partial"):
        shutil.rmtree(hidden, ignore_errors=True)


def _previous(target: Path) -> Path:
    """Return where the old folder is set aside while `target` is being replaced."""
    return target.with_name(f".{target.name}{_PREVIOUS}")


def standing(target: Path) -> Path:
    """Return where to read a folder. Between the two renames that replace it, and after a kill there, it is aside."""
    if target.name and not target.exists() and _previous(target).is_dir():
        return _previous(target)
    return target


def cut_short(parent: Path) -> list[Path]:
    """Return the old folders in `parent` whose replacement a kill cut short."""
    return list(parent.glob(f".*{_PREVIOUS}"))


def recover_folders(parent: Path) -> None:
    """Settle every replacement in `parent` that was cut short. Only the process that holds `parent` may do so."""
    for previous in cut_short(parent):
        name = previous.name.removeprefix(".").removesuffix(_PREVIOUS)
        settle(parent / name)


def settle(target: Path) -> None:
    """Finish the replacement of `target` if the new folder is in place, and otherwise put the old one back."""
    previous = _previous(target)
    if not previous.exists():
        return
    if target.exists():
        remove_folder(previous)
    else:
        previous.rename(target)


def json_values(value: Any) -> Any:
    """Return a value as JSON gives it back. pydantic's JSON mode would refuse a file name that is not text."""
    return json.loads(strict_json(value))
