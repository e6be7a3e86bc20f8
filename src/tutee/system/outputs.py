"""The one door for outputs: a command replaces only its own unedited output, and replaces it whole.

The checksums of what it wrote are in a hidden record: `.tutee` within a folder, and `.NAME.tutee` beside a file.
"""

import contextlib
import glob
import hashlib
import json
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import filelock

from tutee.system.errors import InputError, some
from tutee.system.files import (
    OUTPUT_RECORD,
    UNSUPPORTED,
    check_format,
    is_draft,
    settle,
    swap_folder,
    sync,
    write_json,
)

FORMAT = 1
# A killed command's loading workers share its lock, and take five seconds to notice that they are orphans.
_LOCK_WAIT = 7.0
_READY = ".ready.partial"
Sums = dict[str, list[str]]
"""By path within the output, which is empty for a file. While one is being replaced, it has both checksums."""


@contextlib.contextmanager
def locked(lock: Path, place: Path) -> Iterator[None]:
    """Refuse a second process at the same `place`."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(lock)
        held.acquire(timeout=_LOCK_WAIT)
    except filelock.Timeout:
        raise InputError(f"another process is already writing to {place}") from None
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in UNSUPPORTED:
            raise InputError(f"cannot write to {lock.parent}: {error.strerror}") from None
        warnings.warn(f"{place} cannot be locked; start only one job there at a time.", stacklevel=1)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a file that is open.
            lock.unlink()
        held.release()


def _checksum(file: Path) -> str:
    if not file.is_file():
        return "not a file"
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def _files_in(folder: Path) -> Iterator[str]:
    """With links and empty folders, and without the folder's record and the drafts that a kill left at its top."""
    for root, folders, files in os.walk(folder):
        if Path(root) == folder:
            folders[:] = [name for name in folders if not is_draft(Path(name))]
            files = [name for name in files if name != OUTPUT_RECORD and not is_draft(Path(name))]
        elif not (folders or files):
            yield Path(root).relative_to(folder).as_posix()
        links = [name for name in folders if os.path.islink(os.path.join(root, name))]
        yield from (Path(root, name).relative_to(folder).as_posix() for name in (*files, *links))


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def is_own_output(file: str) -> bool:
    """Whether tutee wrote this file, and nobody has changed it since."""
    output = OutputFile(Path(file), "")
    return _checksum(output.place) in (output.recorded(any_command=True) or {}).get("", ())


@dataclass
class Output:
    """A file or a folder that a command is to write."""

    path: Path
    command: str
    overwrite: bool = False
    option: str = "--out"
    adopts: bool = False
    """Whether what is there without a record is the command's own, as within a run that an earlier release made."""
    place: Path = field(init=False)
    """Where `path` leads, so that a link stays a link."""

    def __post_init__(self) -> None:
        self.place = Path(os.path.realpath(self.path))

    @property
    def record(self) -> Path:
        raise NotImplementedError

    def _beside(self, ending: str) -> Path:
        return self.place.with_name(f".{self.place.name[:200]}{ending}")

    @property
    def _workshop(self) -> Path:
        """Where the drafts are made."""
        return self.place.parent

    def recorded(self, any_command: bool = False) -> Sums | None:
        try:
            stored = json.loads(self.record.read_bytes())
            version, command, sums = int(stored["format"]), stored["command"], dict(stored["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        check_format(self.record, version, FORMAT)
        return sums if any_command or command == self.command else None

    def _write_record(self, file: Path, sums: Sums) -> None:
        write_json(file, {"format": FORMAT, "command": self.command, "files": sums})

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{reason}; give another {self.option}, or --overwrite to replace it")

    def check(self) -> None:
        """Refuse whatever is not this command's own unedited output."""
        raise NotImplementedError

    def _recover(self) -> None:
        """Clear away what a kill left."""
        for draft in self._workshop.glob(f".{glob.escape(self.place.name[:200])}.{'?' * 8}.new.partial"):
            _remove(draft)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Self]:
        """Around all of a command's work, so that a refusal comes before it."""
        before = self.recorded(any_command=True)
        beside = not self.place.parent.is_dir() or os.access(self.place.parent, os.W_OK) or not self.place.is_dir()
        with locked(self._beside(".lock") if beside else self.place / ".lock.partial", self.path):
            if self.recorded(any_command=True) != before:
                raise InputError(f"another process has just written to {self.path}")
            self._recover()
            self.check()
            try:
                tempfile.TemporaryFile(dir=self._workshop).close()
            except OSError as error:
                raise InputError(f"cannot write to {self._workshop}: {error.strerror}") from None
            yield self

    @contextlib.contextmanager
    def _drafting(self) -> Iterator[Path]:
        draft = self._workshop / self._beside(f".{uuid.uuid4().hex[:8]}.new.partial").name
        try:
            yield draft
        finally:
            _remove(draft)


class OutputFile(Output):
    """One file."""

    @property
    def record(self) -> Path:
        return self._beside(OUTPUT_RECORD)

    def check(self) -> None:
        if self.place.is_dir():
            raise InputError(f"{self.path} is a folder; give a file name for {self.option}")
        if self.overwrite or not self.place.exists() or (self.adopts and not self.record.exists()):
            return
        if (sums := self.recorded()) is None:
            raise self.refusal(f"{self.path} exists, and is not an output of `tutee {self.command}`")
        if _checksum(self.place) not in sums.get("", ()):
            raise self.refusal(f"{self.path} was edited after `tutee {self.command}` wrote it")

    def _announce(self, draft: Path) -> None:
        """So that the file is known again whether or not the rename comes to pass."""
        sync(draft)
        standing = _checksum(self.place)
        is_ours = standing in (self.recorded() or {}).get("", ()) or (self.adopts and not self.record.exists())
        self._write_record(self.record, {"": [_checksum(draft), *[standing] * is_ours]})

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        with writing_together([self]) as (draft,):
            yield draft


@contextlib.contextmanager
def writing_together(outputs: Sequence[OutputFile]) -> Iterator[list[Path]]:
    """Files that belong together never stand as a mixture of old and new. One whose draft is not written is removed."""
    with contextlib.ExitStack() as drafting:
        drafts = [drafting.enter_context(output._drafting()) for output in outputs]
        yield drafts
        for output in outputs:
            output.check()  # The user may have edited it in the meantime.
        written = [(output, draft) for output, draft in zip(outputs, drafts, strict=True) if draft.exists()]
        for output, draft in written:
            output._announce(draft)
        for output in reversed(outputs) if outputs[1:] else ():
            output.place.unlink(missing_ok=True)
        for output, draft in written:
            draft.replace(output.place)
        sync(outputs[0].place.parent)


@dataclass
class OutputFolder(Output):
    """A folder, which changes as a whole. Whatever the user has added to it stays in it."""

    keeps: Collection[str] = ()
    """The entries that the command makes there by other means."""
    reads: Collection[str | Path] = ()
    """What the command reads, and so may never replace."""

    @property
    def record(self) -> Path:
        return self.place / OUTPUT_RECORD

    @property
    def _in_place(self) -> bool:
        """A mount cannot be renamed, and a shell that stands in a folder would be left in the old one."""
        if not self.place.is_dir():
            return False
        in_use = Path(os.path.realpath(os.curdir)).is_relative_to(self.place)
        return in_use or os.path.ismount(self.place) or not os.access(self.place.parent, os.W_OK)

    @property
    def _workshop(self) -> Path:
        return self.place if self._in_place else self.place.parent

    def _recover(self) -> None:
        settle(self.place)
        self._move_in()
        super()._recover()

    def check(self) -> None:
        if self.place.exists() and not self.place.is_dir():
            raise InputError(f"{self.path} is a file; give a folder for {self.option}")
        for read in filter(os.path.exists, map(os.path.expanduser, self.reads)):
            if Path(os.path.realpath(read)).is_relative_to(self.place):
                raise InputError(f"{self.path} holds {read}, which this command reads; give another {self.option}")
        if self.overwrite or not self.place.exists() or (self.adopts and not self.record.exists()):
            return
        if (sums := self.recorded()) is None:
            entries = {name.partition("/")[0] for name in _files_in(self.place) if not name.startswith(".")}
            if entries.difference(self.keeps):
                raise self.refusal(f"{self.path} is not empty, and was not made by `tutee {self.command}`")
            return
        present = (name for name in sums if os.path.lexists(self.place / name))
        if edited := [name for name in present if _checksum(self.place / name) not in sums[name]]:
            raise self.refusal(f"{self.path} has files that were edited or damaged since ({some(edited, 2)})")

    def _added(self, new: Sums) -> list[str]:
        """What the user has put there, and the new files leave alone."""
        own = self.recorded(any_command=True)
        added = [name for name in _files_in(self.place) if name not in (own or ())]
        clashing = [name for name in added if name in new]
        if clashing and not (self.overwrite or (self.adopts and own is None)):
            raise self.refusal(f"{self.path} has files of yours where new ones would go ({some(clashing, 2)})")
        return [name for name in added if name not in new]

    def discard(self) -> None:
        """Remove the command's own files, and leave those that the user has added."""
        own = self.recorded(any_command=True)
        for name in _files_in(self.place) if own is None else own:
            _remove(self.place / name)
        self.record.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.place.rmdir()

    def _swap(self, draft: Path, new: Sums) -> None:
        for name in self._added(new):
            source, target = self.place / name, draft / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir() and not source.is_symlink():
                target.mkdir(exist_ok=True)
            else:
                link_or_copy(source, target)
        if self.place.is_dir():
            shutil.copymode(self.place, draft)
        self._write_record(draft / OUTPUT_RECORD, new)
        swap_folder(draft, self.place)

    def _refill(self, draft: Path, new: Sums) -> None:
        self._added(new)
        self._write_record(draft / OUTPUT_RECORD, new)
        draft.rename(self.place / _READY)
        try:
            self._move_in()
        except KeyboardInterrupt:
            self._move_in()
            raise

    def _move_in(self) -> None:
        """The old files all go before a new one comes. After a kill, the next command here finishes the move."""
        if not (ready := self.place / _READY).is_dir():
            return
        if (ready / OUTPUT_RECORD).exists():
            for name in (*(self.recorded(any_command=True) or ()), *_files_in(ready)):
                (self.place / name).unlink(missing_ok=True)
            (ready / OUTPUT_RECORD).replace(self.record)
        for name in [name for name in _files_in(ready) if (ready / name).is_file()]:
            (self.place / name).parent.mkdir(parents=True, exist_ok=True)
            (ready / name).replace(self.place / name)
        sync(self.place)
        _remove(ready)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        self._recover()
        with self._drafting() as draft:
            draft.mkdir(parents=True)
            yield draft
            self.check()  # The user may have edited it in the meantime.
            for path in draft.rglob("*"):
                sync(path)
            new = {name: [_checksum(draft / name)] for name in _files_in(draft)}
            if self._in_place:
                self._refill(draft, new)
            else:
                self._swap(draft, new)
