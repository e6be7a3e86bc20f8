"""Checkpoints: flat tensors in safetensors and a JSON sidecar, written whole or not at all.

Format 1 has one file of tensors. Format 2 has one for each rank, and a tensor is its parts in the order of the files.
"""

import contextlib
import copy
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tutee.system.errors import InputError, TrainingError, first_line
from tutee.system.files import (
    check_format,
    cut_short,
    remove_folder,
    replacing_file,
    replacing_folder,
    wait_until_visible,
)

FORMAT = 2
Value = TypeVar("Value")
_TENSORS, _SIDECAR = "tensors.safetensors", "state.json"


@dataclass
class Progress:
    """Everything about a run so far that is not a tensor."""

    step: int = 0
    """Batches used up."""
    seconds: float = 0.0
    skipped_steps: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)
    baselines: dict[str, float] = field(default_factory=dict)
    loss_scale: dict[str, Any] | None = None
    baselines_for: int | None = None
    """A checksum of the images that they were measured on."""
    notices: list[str] = field(default_factory=list)
    health: dict[str, float] = field(default_factory=dict)
    health_at_start: dict[str, float] = field(default_factory=dict)
    health_seconds: float = 0.0
    ailing_since: int | None = None
    """The first of an unbroken series of logged steps with a symptom of collapse."""
    symptom: str | None = None
    collapse: str | None = None
    wandb_id: str | None = None
    budget: float | None = None
    """The seconds that the run may take, over all its commands."""
    spent: float = 0.0
    """How many of them are used up."""
    finish_seconds: float = 0.0
    """What the last evaluation and the report are expected to take."""
    trunk_seconds: float = 0.0
    """What they take on top of that while the frozen trunk's outputs are not in memory."""
    cooldown_from: int | None = None
    """Where the cool-down began, once it has. That step's checkpoint is kept, for a longer run to continue from."""
    end: int | None = None
    """The step that this cool-down ends at."""


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def _seal(sidecar: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({k: v for k, v in sidecar.items() if k != "crc32"}, sort_keys=True).encode())


def saved(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in folder.glob("step-*") if path.name[5:].isdecimal())


def any_saved(folder: Path) -> bool:
    """Also one that a kill caught while it was being replaced, and that the next run puts back."""
    return bool(saved(folder) or cut_short(folder))


def _path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}"


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"cannot write {target} ({first_line(error)}); the earlier checkpoints are whole") from None


def _write_sidecar(draft: Path, tensors: dict[str, Any], progress: Progress) -> None:
    sidecar = tensors | {"progress": asdict(progress)}
    (draft / _SIDECAR).write_text(json.dumps(sidecar | {"crc32": _seal(sidecar)}, indent=1))


def save(folder: Path, tensors: dict[str, Tensor], progress: Progress, keep: int) -> None:
    with _writing(target := _path(folder, progress.step)), replacing_folder(target) as draft:
        save_file(tensors, draft / _TENSORS)
        _write_sidecar(draft, {"format": 1, "tensors_crc32": _checksum(draft / _TENSORS)}, progress)
    _remove_old(folder, progress, keep)


class Ranks(Protocol):
    """The processes that save together."""

    rank: int

    def gather(self, value: Value) -> list[Value]: ...

    def on_first(self, work: Callable[[], Value]) -> Value: ...


def save_parts(folder: Path, own: dict[str, Tensor], progress: Progress, keep: int, ranks: Ranks) -> None:
    """Every rank calls this with its own part. The first one makes the folder, and names it once all have written."""
    target, name = _path(folder, progress.step), f"tensors-{ranks.rank:05d}.safetensors"
    with contextlib.ExitStack() as drafting:

        def begin() -> str:
            with _writing(target):
                return drafting.enter_context(replacing_folder(target)).name

        def commit() -> None:
            with _writing(target):
                wait_until_visible(*(draft / file for file in parts))
                _write_sidecar(draft, {"format": 2, "parts": parts}, progress)
                drafting.close()
            _remove_old(folder, progress, keep)

        wait_until_visible(draft := folder / ranks.on_first(begin))
        written: dict[str, int] | TrainingError = {}
        try:
            if own:
                with _writing(target), replacing_file(draft / name) as file:
                    save_file(own, file)
                    written = {name: _checksum(file)}
        except TrainingError as error:
            written = error
        parts: dict[str, int] = {}
        for result in ranks.gather(written):
            if isinstance(result, TrainingError):
                raise result
            parts |= result
        ranks.on_first(commit)


def _remove_old(folder: Path, progress: Progress, keep: int) -> None:
    target = _path(folder, progress.step)
    spared = None if progress.cooldown_from is None else _path(folder, progress.cooldown_from)
    for old in {*[path for path in saved(folder) if path <= target][:-keep]} - {spared}:
        assert old
        with contextlib.suppress(OSError):  # One that is busy only takes up room.
            remove_folder(old)


class Saver:
    """Writes one checkpoint at a time in a thread, while the training goes on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writing: Future[None] | None = None

    @property
    def failed(self) -> bool:
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def start(self, tensors: dict[str, Tensor], progress: Progress, keep: int) -> None:
        """`tensors` must be copies that nothing else changes."""
        self.wait()
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing = thread.submit(save, self.folder, tensors, copy.deepcopy(progress), keep)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return when the last checkpoint is on disk, or raise what stopped it."""
        if writing := self._writing:
            error = writing.exception()  # An interrupt here leaves it to be waited for again.
            self._writing = None
            if error:
                raise error


def set_aside(folder: Path, step: int) -> None:
    """No finite step followed the checkpoint of `step`, so a resume should take the one before, if there is one."""
    *earlier, suspect = saved(folder) or [folder]
    if earlier and suspect.name == f"step-{step:09d}":
        if (target := folder / f"suspect-{suspect.name}").exists():
            remove_folder(target)
        suspect.rename(target)


def _files(sidecar: Mapping[str, Any]) -> dict[str, int]:
    return sidecar["parts"] if sidecar["format"] == 2 else {_TENSORS: sidecar["tensors_crc32"]}


def _verified(path: Path) -> Progress | None:
    try:
        sidecar = json.loads((path / _SIDECAR).read_text())
        if sidecar["crc32"] != _seal(sidecar):
            return None
        if sidecar["format"] <= FORMAT and any(crc != _checksum(path / name) for name, crc in _files(sidecar).items()):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    check_format(path, sidecar["format"], FORMAT)
    return Progress(**sidecar["progress"])


def newest(folder: Path, warn: Callable[[str], None]) -> tuple[Path, Progress] | None:
    """The newest checkpoint that passes its checksums."""
    paths = saved(folder)
    for path in reversed(paths):
        if progress := _verified(path):
            return path, progress
        warn(f"{path} is damaged; trying the checkpoint before it.")
    if paths:
        raise InputError(f"every checkpoint in {folder} is damaged; restore one, or give a new --out")
    return None


def rewind(folder: Path, step: int) -> tuple[Path, Progress]:
    """Make the checkpoint of `step` the newest."""
    if (progress := _verified(path := _path(folder, step))) is None:
        raise InputError(
            f"a longer run continues from {path}, which is missing or damaged; start a new run with --init"
        )
    for later in reversed([other for other in saved(folder) if other > path]):
        remove_folder(later)
    return path, progress


class Rows:
    """A tensor in parts along its first axis. The files are mapped, so only the rows that are taken are read."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts, self.ndim = parts, parts[0].ndim

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, rows: slice) -> Tensor:
        (start, stop, _), taken = rows.indices(len(self)), []
        for part in self.parts:
            taken.append(part[max(start, 0) : max(stop, 0)])
            start, stop = start - len(part), stop - len(part)
        filled = [part for part in taken if len(part)]
        return filled[0] if len(filled) == 1 else torch.cat(taken)


def open_tensors(path: Path) -> dict[str, Tensor | Rows]:
    parts: dict[str, list[Tensor]] = {}
    for file in sorted(_files(json.loads((path / _SIDECAR).read_text()))):
        for name, part in load_file(path / file).items():
            parts.setdefault(name, []).append(part)
    return {name: Rows(found) if found[1:] else found[0] for name, found in parts.items()}


def load_tensors(path: Path) -> dict[str, Tensor]:
    return {name: x if isinstance(x, Tensor) else x[:] for name, x in open_tensors(path).items()}
