"""Checkpoints: flat tensors in safetensors files, and state.json beside them, written whole or not at all.

Where the ranks save together, each writes a file, and a tensor is its parts in the order of the files' names.
"""

import contextlib
import copy
import json
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tutee.system.errors import InputError, TrainingError, first_line
from tutee.system.files import cut_short, remove_folder, replacing_file, replacing_folder, wait_until_visible
from tutee.system.migrations import CHECKPOINT
from tutee.system.stored import Damaged, damaged, read_json

logger = logging.getLogger(__name__)

Value = TypeVar("Value")
Parts = dict[str, int]
"""The CRC-32 of each file of tensors, by the file's name."""

_STATE_FILE = "state.json"
_ONLY_PART = "tensors.safetensors"


@dataclass
class Progress:
    """Everything about a run so far that is not a tensor."""

    step: int = 0
    """The number of batches that are used up."""
    seconds: float = 0.0
    skipped_steps: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)
    baselines: dict[str, float] = field(default_factory=dict)
    loss_scale: dict[str, Any] | None = None
    baselines_for: int | None = None
    """A checksum of the images that the baselines were measured on."""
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
    """The seconds of the budget that are used up."""
    finish_seconds: float = 0.0
    """What the last evaluation and the report are expected to take."""
    trunk_seconds: float = 0.0
    """What they take on top of that while the frozen trunk's outputs are not in memory."""
    cooldown_from: int | None = None
    """Where the cool-down began, once it has. That step's checkpoint is kept, for a longer run to continue from."""
    end: int | None = None
    """The step that this cool-down ends at."""


class Checkpoint(NamedTuple):
    """A checkpoint that has passed its checksums."""

    path: Path
    progress: Progress


class _State(NamedTuple):
    """The content of state.json."""

    parts: Parts
    progress: Progress


def saved(folder: Path) -> list[Path]:
    """List the checkpoints in a folder, oldest first."""
    return sorted(path for path in folder.glob("step-*") if path.name.removeprefix("step-").isdecimal())


def any_saved(folder: Path) -> bool:
    """Whether there is a checkpoint. One that a kill caught while it was replaced counts, as it will be put back."""
    return bool(saved(folder) or cut_short(folder))


def _path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}"


def _file_checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def _state_checksum(stored: Mapping[str, Any]) -> int:
    """Return the checksum of all that state.json holds, apart from that checksum itself."""
    content = {key: value for key, value in stored.items() if key != "crc32"}
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _write_state(checkpoint: Path, parts: Parts, progress: Progress) -> None:
    stored = CHECKPOINT.stamped({"parts": parts, "progress": asdict(progress)})
    stored["crc32"] = _state_checksum(stored)
    (checkpoint / _STATE_FILE).write_text(json.dumps(stored, indent=1))


def _read_state(checkpoint: Path) -> _State:
    stored = read_json(checkpoint / _STATE_FILE)
    # The checksum comes first, or a damaged version number would pass for a later release's.
    if not isinstance(stored, dict) or stored.get("crc32") != _state_checksum(stored):
        raise damaged(checkpoint, "restore it")
    state = CHECKPOINT.upgrade(stored, checkpoint)
    return _State(state["parts"], Progress(**state["progress"]))


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"cannot write {target} ({first_line(error)}); the earlier checkpoints are whole") from None


def save(folder: Path, tensors: dict[str, Tensor], progress: Progress, keep: int) -> None:
    """Write a checkpoint from one process, and remove all but the newest `keep`."""
    target = _path(folder, progress.step)
    with _writing(target), replacing_folder(target) as draft:
        save_file(tensors, draft / _ONLY_PART)
        _write_state(draft, {_ONLY_PART: _file_checksum(draft / _ONLY_PART)}, progress)
    _remove_old(folder, progress, keep)


class Ranks(Protocol):
    """The processes that save together."""

    rank: int

    def gather(self, value: Value) -> list[Value]: ...

    def on_first(self, work: Callable[[], Value]) -> Value: ...


def save_parts(folder: Path, own: dict[str, Tensor], progress: Progress, keep: int, ranks: Ranks) -> None:
    """Write a checkpoint from all ranks, each of which calls this with its `own` tensors.

    The first rank makes the folder under a hidden name, and renames it once all have written.
    """
    target = _path(folder, progress.step)
    with contextlib.ExitStack() as drafting:

        def begin() -> str:
            with _writing(target):
                return drafting.enter_context(replacing_folder(target)).name

        draft = folder / ranks.on_first(begin)
        wait_until_visible(draft)
        parts = _write_parts(target, draft, own, ranks)

        def commit() -> None:
            with _writing(target):
                wait_until_visible(*(draft / name for name in parts))
                _write_state(draft, parts, progress)
                drafting.close()
            _remove_old(folder, progress, keep)

        ranks.on_first(commit)


def _write_parts(target: Path, draft: Path, own: dict[str, Tensor], ranks: Ranks) -> Parts:
    """Write this rank's file, and return the files of all ranks. If any rank fails, every rank raises its error."""
    name = f"tensors-{ranks.rank:05d}.safetensors"
    outcome: Parts | TrainingError = {}
    if own:
        try:
            with _writing(target), replacing_file(draft / name) as file:
                save_file(own, file)
                outcome = {name: _file_checksum(file)}
        except TrainingError as error:
            outcome = error  # Raising it here would leave the others waiting for this rank.

    parts: Parts = {}
    for gathered in ranks.gather(outcome):
        if isinstance(gathered, TrainingError):
            raise gathered
        parts |= gathered
    return parts


def _remove_old(folder: Path, progress: Progress, keep: int) -> None:
    """Keep the newest `keep` checkpoints up to this step, and the one where the cool-down began."""
    latest = _path(folder, progress.step)
    so_far = [path for path in saved(folder) if path <= latest]
    for old in so_far[:-keep]:
        if progress.cooldown_from is not None and old == _path(folder, progress.cooldown_from):
            continue
        with contextlib.suppress(OSError):  # One that is busy only takes up room.
            remove_folder(old)


class Saver:
    """Writes one checkpoint at a time in a thread, while the training goes on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writing: Future[None] | None = None

    @property
    def failed(self) -> bool:
        """Whether the last checkpoint could not be written. `wait` raises the reason."""
        if self._writing is None or not self._writing.done():
            return False
        return self._writing.exception() is not None

    def start(self, tensors: dict[str, Tensor], progress: Progress, keep: int) -> None:
        """Begin to write a checkpoint. `tensors` must be copies that nothing else changes."""
        self.wait()
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing = thread.submit(save, self.folder, tensors, copy.deepcopy(progress), keep)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Return when the last checkpoint is on disk, or raise what stopped it."""
        if self._writing is None:
            return
        error = self._writing.exception()  # An interrupt here leaves it to be waited for again.
        self._writing = None
        if error:
            raise error


def set_aside(folder: Path, step: int) -> None:
    """Hide the checkpoint of `step` from a resume, because no finite step followed it.

    Nothing happens unless it is the newest, and there is an earlier one to resume from.
    """
    paths = saved(folder)
    suspect = _path(folder, step)
    if len(paths) < 2 or paths[-1] != suspect:
        return
    target = folder / f"suspect-{suspect.name}"
    if target.exists():
        remove_folder(target)
    suspect.rename(target)


def _verified(path: Path) -> Checkpoint | None:
    """Return the checkpoint at `path`, or None if any of its files is missing or fails its checksum."""
    try:
        state = _read_state(path)
        found = {name: _file_checksum(path / name) for name in state.parts}
    except (Damaged, OSError):
        return None
    if found != state.parts:
        return None
    return Checkpoint(path, state.progress)


def newest(folder: Path) -> Checkpoint | None:
    """Return the newest checkpoint that passes its checksums, or None if the folder has no checkpoint at all."""
    paths = saved(folder)
    if not paths:
        return None
    for path in reversed(paths):
        checkpoint = _verified(path)
        if checkpoint:
            return checkpoint
        logger.warning(f"{path} is damaged; trying the checkpoint before it.")
    raise InputError(f"every checkpoint in {folder} is damaged; restore one, or give a new --out")


def rewind(folder: Path, step: int) -> Checkpoint:
    """Remove the checkpoints after that of `step`, and return it."""
    path = _path(folder, step)
    checkpoint = _verified(path)
    if checkpoint is None:
        raise InputError(
            f"a longer run continues from {path}, which is missing or damaged; start a new run with --init"
        )
    for other in reversed(saved(folder)):
        if other > path:
            remove_folder(other)
    return checkpoint


class Rows:
    """A tensor in parts along its first axis. The files are mapped, so only the rows that are taken are read."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = parts
        self.ndim = parts[0].ndim

    def __len__(self) -> int:
        return sum(len(part) for part in self.parts)

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        pieces = []
        offset = 0
        for part in self.parts:
            pieces.append(part[max(start - offset, 0) : max(stop - offset, 0)])
            offset += len(part)

        filled = [piece for piece in pieces if len(piece)]
        if len(filled) == 1:
            return filled[0]  # Joining would copy it.
        return torch.cat(pieces)


def open_tensors(path: Path) -> dict[str, Tensor | Rows]:
    """Map a checkpoint's tensors, by name. One that several ranks wrote stays in its parts."""
    parts: dict[str, list[Tensor]] = {}
    for file in sorted(_read_state(path).parts):
        for name, part in load_file(path / file).items():
            parts.setdefault(name, []).append(part)
    return {name: Rows(found) if len(found) > 1 else found[0] for name, found in parts.items()}


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Return a checkpoint's tensors by name, each of them whole."""
    tensors = {}
    for name, tensor in open_tensors(path).items():
        if isinstance(tensor, Rows):
            tensor = tensor[:]
        tensors[name] = tensor
    return tensors
