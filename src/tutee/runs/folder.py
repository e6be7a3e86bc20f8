"""A run's folder: who may write to it, and what is in it."""

import contextlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import filelock
import tomli_w
from pydantic import BaseModel, ValidationError

from tutee.config.settings import Layout, Section, Settings
from tutee.config.tables import Table, checked, merge, read_toml, validate, with_added
from tutee.errors import InputError
from tutee.files import UNSUPPORTED, check_format, is_draft, strict_json, write_bytes, write_json
from tutee.methods import METHODS
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Summary

FORMAT = 1
# A killed run's loading workers share its lock, and take five seconds to notice that they are orphans.
_LOCK_WAIT = 7.0


Record = TypeVar("Record", bound=BaseModel)


class RunFolder:
    """The paths of a run's files, and the reading and writing of its small ones."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.marker = self.path / "run.json"
        self.config = self.path / "config.toml"
        self.manifest = self.path / "images.jsonl.gz"
        self.held_out = self.path / "held_out.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.assessment = self.path / "assessment.json"
        self.backbone = self.path / "backbone"
        self.decoder = self.path / "decoder.safetensors"
        self.best = self.path / "best"
        self.baselines = self.path / "baselines.json"
        self.targets = self.path / "targets.safetensors"
        self.init_copy, self.teacher_copy = self.path / "models" / "init", self.path / "models" / "teacher"
        self.pictures = self.path / "pictures"
        self.trace = self.path / "trace.json"
        self.gallery = self.pictures / "gallery.json"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self._lock = self.path / ".lock"

    @classmethod
    def behind(cls, model: str | os.PathLike[str]) -> Self:
        """The run that a model's name stands for, be it the run's folder or its backbone/. It may not exist."""
        folder = Path(os.fspath(model).removeprefix("local-dir:")).expanduser()
        inside = folder.resolve().name == "backbone" and not (folder / "backbone").is_dir()
        return cls(folder.resolve().parent if inside else folder)

    @property
    def started(self) -> bool:
        return self.marker.is_file() and self.config.is_file()

    def check_ours(self) -> None:
        """Refuse a path that holds anything but a run."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; give a new folder for the run")
        if self.marker.is_file():
            self._read(self.marker)
        elif self.path.is_dir() and any(p != self._lock and not is_draft(p) for p in self.path.iterdir()):
            raise InputError(f"{self.path} is not empty and is not a tutee run; give a new folder for the run")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self._lock)
            lock.acquire(timeout=_LOCK_WAIT)
        except filelock.Timeout:
            raise InputError(f"another process is already training in {self.path}") from None
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in UNSUPPORTED:
                raise InputError(f"cannot write to {self.path}: {error.strerror}") from None
            warnings.warn(f"{self.path} cannot be locked; start only one job in it at a time.", stacklevel=1)
        try:
            for draft in filter(is_draft, [*self.checkpoints.glob(".*")]):
                shutil.rmtree(draft, ignore_errors=True)
            yield
        finally:
            lock.release()

    def start(self, origin: Table, settings: Settings, manifest: bytes, held_out: list[str] | None) -> None:
        """The marker comes first and the settings last, so a kill in between leaves a run that starts again."""
        write_json(self.marker, {"tutee": "run", "format": FORMAT} | origin)
        write_bytes(self.manifest, manifest)
        if held_out:
            write_json(self.held_out, {"format": FORMAT, "images": held_out})
        self.write_settings(settings)

    def write_settings(self, settings: Settings) -> None:
        write_bytes(self.config, tomli_w.dumps(settings.table()).encode())

    def read_settings(self) -> Table:
        return read_toml(self.config)

    def data_again(self, given: Table) -> tuple[Table, list[str] | None]:
        """The `data` settings over those by which the run found its images, and the names that it held out."""
        stored = with_added(self.read_settings(), Section)["data"]
        kept = {name: stored[name] for name in Layout.model_fields if name in stored and name not in ("train", "val")}
        data = merge(checked({"data": kept}), {"data": given})["data"]
        same = all(data.get(name) == stored.get(name) for name in ("val_share", "group"))
        return data, self._read(self.held_out)["images"] if same and data.get(
            "val_share"
        ) and self.held_out.is_file() else None

    def read_origin(self) -> Table:
        """What the first command asked for, what its budget chose, and the checksums of the models that it named."""
        return self._read(self.marker)

    def write_summary(self, summary: Summary, assessment: Assessment) -> None:
        write_json(self.assessment, assessment.model_dump())
        write_json(self.summary, summary.model_dump())

    def read_summary(self) -> Summary | None:
        return self._read_record(self.summary, Summary) if self.summary.is_file() else None

    def read_assessment(self, summary: Summary) -> Assessment:
        """The first release stored none, so there a built-in method is asked again."""
        if self.assessment.is_file():
            return self._read_record(self.assessment, Assessment)
        method = METHODS.get(summary.method)
        return Assessment.by(method, validate(Settings, self.read_settings()), summary) if method else Assessment()

    def write_gallery(self, gallery: dict[str, Any]) -> None:
        self.pictures.mkdir(exist_ok=True)
        write_bytes(self.gallery, strict_json({"format": FORMAT} | gallery).encode())

    def read_gallery(self) -> dict[str, Any]:
        return self._read(self.gallery) if self.gallery.is_file() else {}

    def _read_record(self, path: Path, kind: type[Record]) -> Record:
        try:
            return kind.model_validate(self._read(path))
        except ValidationError:
            raise InputError(f"{path} is damaged or was not written by tutee") from None

    def _read(self, path: Path) -> dict[str, Any]:
        try:
            stored = json.loads(path.read_text())
            ours = isinstance(stored["format"], int) and (path != self.marker or stored["tutee"] == "run")
        except (OSError, ValueError, KeyError, TypeError):
            ours = False
        if not ours:
            raise InputError(f"{path} is damaged or was not written by tutee")
        check_format(path, stored["format"], FORMAT)
        return stored
