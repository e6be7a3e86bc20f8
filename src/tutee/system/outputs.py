"""The one door for outputs: a command replaces only its own unedited output, and replaces it whole.

A command holds `claimed()` around all of its work, and then writes to the draft that `writing()` gives it. The
checksums of what it wrote are kept in a hidden record: `.tutee` within a folder, and `.NAME.tutee` beside a file.
"""

import contextlib
import glob
import hashlib
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import filelock

from tutee.system import migrations
from tutee.system.errors import InputError, some
from tutee.system.files import OUTPUT_RECORD, UNSUPPORTED, is_draft, settle, swap_folder, sync, write_json
from tutee.system.stored import Damaged

# A killed command's loading workers share its lock, and take five seconds to notice that they are orphans.
_LOCK_WAIT = 7.0
_LONGEST_NAME = 200  # A hidden name is longer than the output's own, and most file systems allow 255 bytes.
_READY = ".ready.partial"
_FILE_ITSELF = ""

Checksums = dict[str, list[str]]
"""The checksums that count as unedited, by each file's path within the output.

A single file has the path `_FILE_ITSELF`. It has two checksums while it is being replaced, the new and the old.
"""


class _Record(NamedTuple):
    """What the hidden record of an output says."""

    command: str
    files: Checksums


def _read_record(file: Path) -> _Record | None:
    """Return None if the record is missing or damaged."""
    try:
        stored = migrations.OUTPUT_RECORD.read_table(file)
    except Damaged:
        return None
    if "command" not in stored or not isinstance(stored.get("files"), dict):
        return None
    return _Record(stored["command"], stored["files"])


@contextlib.contextmanager
def locked(lock: Path, place: Path) -> Iterator[None]:
    """Hold the file `lock` within the block, or refuse because another process is writing to `place`."""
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
    """Yield the relative path of every file, link and empty folder, but not the record or the drafts at the top."""
    for root, folders, files in os.walk(folder):
        within = Path(root).relative_to(folder)
        if Path(root) == folder:
            folders[:] = [name for name in folders if not is_draft(Path(name))]
            files = [name for name in files if name != OUTPUT_RECORD and not is_draft(Path(name))]
        elif not folders and not files:
            yield within.as_posix()
        links = [name for name in folders if os.path.islink(os.path.join(root, name))]
        for name in (*files, *links):
            yield (within / name).as_posix()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make a hard link, or a copy where the file system has no links."""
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
    """Return whether tutee wrote this file, and nobody has changed it since."""
    output = OutputFile(Path(file), command="")
    record = _read_record(output.record)
    return record is not None and _checksum(output.place) in record.files.get(_FILE_ITSELF, ())


@dataclass
class Output:
    """A file or a folder that a command is to write."""

    path: Path
    command: str
    overwrite: bool = False
    option: str = "--out"
    """The option that names the output, for messages."""
    adopts: bool = False
    """Whether what is there without a record is the command's own, as within a run that an earlier release made."""
    place: Path = field(init=False)
    """Where `path` leads. Writing there lets a link stay a link."""

    def __post_init__(self) -> None:
        self.place = Path(os.path.realpath(self.path))

    @property
    def record(self) -> Path:
        """The hidden file that holds the checksums."""
        raise NotImplementedError

    def check(self) -> None:
        """Refuse whatever is there, unless it is this command's own unedited output."""
        raise NotImplementedError

    def recorded(self) -> Checksums | None:
        """Return the checksums of what this command wrote here, or None if it did not write what is here."""
        record = _read_record(self.record)
        if record is None or record.command != self.command:
            return None
        return record.files

    def refusal(self, reason: str) -> InputError:
        """Return the error for something that only `--overwrite` may replace."""
        return InputError(f"{reason}; give another {self.option}, or --overwrite to replace it")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Self]:
        """Lock and check the place. Hold this around all of a command's work, so that a refusal comes before it."""
        before = self._recorded_by_any_command()
        with locked(self._lock_file(), self.path):
            if self._recorded_by_any_command() != before:
                raise InputError(f"another process has just written to {self.path}")
            self._recover()
            self.check()
            self._check_writable()
            yield self

    @property
    def _drafts_folder(self) -> Path:
        return self.place.parent

    def _hidden_name(self, ending: str) -> str:
        return f".{self.place.name[:_LONGEST_NAME]}{ending}"

    def _lock_file(self) -> Path:
        if self.place.is_dir() and not os.access(self.place.parent, os.W_OK):
            return self.place / ".lock.partial"
        return self.place.with_name(self._hidden_name(".lock"))

    def _check_writable(self) -> None:
        try:
            tempfile.TemporaryFile(dir=self._drafts_folder).close()
        except OSError as error:
            raise InputError(f"cannot write to {self._drafts_folder}: {error.strerror}") from None

    def _recorded_by_any_command(self) -> Checksums | None:
        record = _read_record(self.record)
        return record.files if record else None

    def _is_adopted(self) -> bool:
        return self.adopts and not self.record.exists()

    def _needs_no_check(self) -> bool:
        return self.overwrite or not self.place.exists() or self._is_adopted()

    def _write_record(self, file: Path, checksums: Checksums) -> None:
        write_json(file, migrations.OUTPUT_RECORD.stamped({"command": self.command, "files": checksums}))

    def _recover(self) -> None:
        """Clear away what a killed command left."""
        pattern = glob.escape(self._hidden_name("")) + ".????????.new.partial"
        for draft in self._drafts_folder.glob(pattern):
            _remove(draft)

    @contextlib.contextmanager
    def _drafting(self) -> Iterator[Path]:
        draft = self._drafts_folder / self._hidden_name(f".{uuid.uuid4().hex[:8]}.new.partial")
        try:
            yield draft
        finally:
            _remove(draft)


class OutputFile(Output):
    """One file."""

    @property
    def record(self) -> Path:
        return self.place.with_name(self._hidden_name(OUTPUT_RECORD))

    def check(self) -> None:
        if self.place.is_dir():
            raise InputError(f"{self.path} is a folder; give a file name for {self.option}")
        if self._needs_no_check():
            return
        checksums = self.recorded()
        if checksums is None:
            raise self.refusal(f"{self.path} exists, and is not an output of `tutee {self.command}`")
        if _checksum(self.place) not in checksums.get(_FILE_ITSELF, ()):
            raise self.refusal(f"{self.path} was edited after `tutee {self.command}` wrote it")

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a path to write to. That file takes the output's place when the block ends without an error."""
        with writing_together([self]) as (draft,):
            yield draft

    def _record_draft(self, draft: Path) -> None:
        """Record the draft beside the old file, so that either is known again if a kill comes before the rename."""
        sync(draft)
        checksums = [_checksum(draft)]
        old = _checksum(self.place)
        recorded = self.recorded() or {}
        if old in recorded.get(_FILE_ITSELF, ()) or self._is_adopted():
            checksums.append(old)
        self._write_record(self.record, {_FILE_ITSELF: checksums})


@contextlib.contextmanager
def writing_together(outputs: Sequence[OutputFile]) -> Iterator[list[Path]]:
    """Yield a draft for each of several files, which then never stand as a mixture of old and new.

    Among several outputs, one whose draft is not written is removed.
    """
    with contextlib.ExitStack() as drafting:
        drafts = [drafting.enter_context(output._drafting()) for output in outputs]
        yield drafts
        for output in outputs:
            output.check()  # The user may have edited it in the meantime.
        written = [(output, draft) for output, draft in zip(outputs, drafts, strict=True) if draft.exists()]
        for output, draft in written:
            output._record_draft(draft)
        if len(outputs) > 1:
            for output in reversed(outputs):
                output.place.unlink(missing_ok=True)
        for output, draft in written:
            draft.replace(output.place)
        sync(outputs[0].place.parent)


@dataclass
class OutputFolder(Output):
    """A folder, which changes as a whole. Whatever the user has added to it stays in it.

    A new folder is usually renamed into the place of the old one. Where that cannot be, the files are moved into it.
    """

    keeps: Collection[str] = ()
    """The entries that the command makes there by other means."""
    reads: Collection[str | Path] = ()
    """What the command reads, and so may never replace."""

    @property
    def record(self) -> Path:
        return self.place / OUTPUT_RECORD

    def check(self) -> None:
        if self.place.exists() and not self.place.is_dir():
            raise InputError(f"{self.path} is a file; give a folder for {self.option}")
        self._check_holds_no_input()
        if self._needs_no_check():
            return
        checksums = self.recorded()
        if checksums is None:
            self._check_empty()
        else:
            self._check_unedited(checksums)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder to fill. Its files replace the output's when the block ends without an error."""
        self._recover()
        with self._drafting() as draft:
            draft.mkdir(parents=True)
            yield draft
            self.check()  # The user may have edited it in the meantime.
            for path in draft.rglob("*"):
                sync(path)
            checksums = {name: [_checksum(draft / name)] for name in _files_in(draft)}
            users_files = self._users_files(checksums)
            if self._must_stay_in_place():
                self._refill(draft, checksums)
            else:
                self._swap(draft, checksums, users_files)

    def discard(self) -> None:
        """Remove the command's own files, and leave those that the user has added."""
        own: Collection[str] | None = self._recorded_by_any_command()
        if own is None:
            own = list(_files_in(self.place))
        for name in own:
            _remove(self.place / name)
        self.record.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.place.rmdir()

    def _check_holds_no_input(self) -> None:
        for path in map(os.path.expanduser, self.reads):
            if os.path.exists(path) and Path(os.path.realpath(path)).is_relative_to(self.place):
                raise InputError(f"{self.path} holds {path}, which this command reads; give another {self.option}")

    def _check_empty(self) -> None:
        entries = {name.partition("/")[0] for name in _files_in(self.place) if not name.startswith(".")}
        if entries.difference(self.keeps):
            raise self.refusal(f"{self.path} is not empty, and was not made by `tutee {self.command}`")

    def _check_unedited(self, checksums: Checksums) -> None:
        present = [name for name in checksums if os.path.lexists(self.place / name)]
        edited = [name for name in present if _checksum(self.place / name) not in checksums[name]]
        if edited:
            raise self.refusal(f"{self.path} has files that were edited or damaged since ({some(edited, 2)})")

    def _users_files(self, new: Collection[str]) -> list[str]:
        """Return the files that the user has added. Refuse if one of the `new` files would replace one of them."""
        own = self._recorded_by_any_command()
        added = [name for name in _files_in(self.place) if name not in (own or ())]
        clashing = [name for name in added if name in new]
        may_replace = self.overwrite or (self.adopts and own is None)
        if clashing and not may_replace:
            raise self.refusal(f"{self.path} has files of yours where new ones would go ({some(clashing, 2)})")
        return [name for name in added if name not in new]

    def _must_stay_in_place(self) -> bool:
        """A mount cannot be renamed, and a shell that stands in a folder would be left in the old one."""
        if not self.place.is_dir():
            return False
        holds_the_shell = Path(os.path.realpath(os.curdir)).is_relative_to(self.place)
        return holds_the_shell or os.path.ismount(self.place) or not os.access(self.place.parent, os.W_OK)

    @property
    def _drafts_folder(self) -> Path:
        return self.place if self._must_stay_in_place() else self.place.parent

    def _recover(self) -> None:
        settle(self.place)
        self._move_in()
        super()._recover()

    def _swap(self, draft: Path, checksums: Checksums, users_files: Sequence[str]) -> None:
        """Give the draft the user's files too, and rename it into the folder's place."""
        for name in users_files:
            source = self.place / name
            target = draft / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir() and not source.is_symlink():
                target.mkdir(exist_ok=True)
            else:
                link_or_copy(source, target)
        if self.place.is_dir():
            shutil.copymode(self.place, draft)
        self._write_record(draft / OUTPUT_RECORD, checksums)
        swap_folder(draft, self.place)

    def _refill(self, draft: Path, checksums: Checksums) -> None:
        """Mark the draft as complete, and move its files into the folder."""
        self._write_record(draft / OUTPUT_RECORD, checksums)
        draft.rename(self.place / _READY)
        try:
            self._move_in()
        except KeyboardInterrupt:
            self._move_in()
            raise

    def _move_in(self) -> None:
        """Move a complete draft's files into the folder. After a kill, the next command here finishes the move."""
        ready = self.place / _READY
        if not ready.is_dir():
            return
        # All old files go before a new one comes. The new record then says that they have gone.
        new_record = ready / OUTPUT_RECORD
        if new_record.exists():
            old = self._recorded_by_any_command() or {}
            for name in (*old, *_files_in(ready)):
                (self.place / name).unlink(missing_ok=True)
            new_record.replace(self.record)
        new_files = [name for name in _files_in(ready) if (ready / name).is_file()]
        for name in new_files:
            target = self.place / name
            target.parent.mkdir(parents=True, exist_ok=True)
            (ready / name).replace(target)
        sync(self.place)
        _remove(ready)
