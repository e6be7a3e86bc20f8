"""A run's folder: who may write to it, and what is in it."""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError

from tutee.config.settings import Layout, Section, Settings
from tutee.config.tables import Table, checked, merge, migrated, read_toml, toml_bytes, validate, with_added
from tutee.data.catalogue.stored import Kept
from tutee.data.sources.manifest import is_whole, listed_names
from tutee.methods import METHODS
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Summary
from tutee.system.errors import InputError, LaterFormat
from tutee.system.files import (
    check_format,
    check_holds_weights,
    is_draft,
    recover_folders,
    remove_folder,
    replacing_folder,
    standing,
    strict_json,
    write_bytes,
    write_json,
)
from tutee.system.outputs import OutputFile, OutputFolder, locked

FORMAT = 2
"""Of run.json and summary.json. The other small files are at 1."""
_START_AGAIN = "restore it, or give a new --out, with --init and a copy of backbone/ to keep what was learned"


Record = TypeVar("Record", bound=BaseModel)


class RunFolder:
    """The paths of a run's files, and the reading and writing of its small ones."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.marker = self.path / "run.json"
        self.config = self.path / "config.toml"
        self.manifest = self.path / "images.jsonl.gz"
        self.catalogue = self.path / "catalogue.jsonl.gz"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.assessment = self.path / "assessment.json"
        self.backbone = self.path / "backbone"
        self.decoder = self.path / "decoder.safetensors"
        self.best = self.path / "best"
        self.earlier = self.path / "earlier"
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
        self.remedy = f"the command that made {self.path} rebuilds it"
        self.notices: list[str] = []
        """The damage that reading has got around."""

    @classmethod
    def behind(cls, model: str | os.PathLike[str]) -> Self:
        """The run that a model's name stands for, be it the run's folder or its backbone/. It may not exist."""
        folder = standing(Path(os.fspath(model).removeprefix("local-dir:")).expanduser())
        inside = folder.resolve().name == "backbone" and not (folder / "backbone").is_dir()
        return cls(folder.resolve().parent if inside else folder)

    @property
    def started(self) -> bool:
        """Whether the run's start was completed, even if one of its files has been lost since."""
        later = (self.config, self.summary, self.metrics, self.checkpoints, self.backbone)
        return (
            any(map(Path.exists, later)) if self.marker.is_file() else self.config.is_file() and self.manifest.exists()
        )

    def check_ours(self, overwrite: bool = False) -> None:
        """Refuse a path that holds anything but a run."""
        check_holds_weights(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; give a new folder for the run")
        if (self.path / "fit.json").is_file():
            raise InputError(f"{self.path} is not a tutee run that trains, but a fitted one; give a new folder")
        if overwrite:
            return
        if self.marker.is_file() or self.started:
            self.read_origin()
        elif self.path.is_dir() and any(p != self._lock and not is_draft(p) for p in self.path.iterdir()):
            raise InputError(
                f"{self.path} is not empty and is not a tutee run; give a new folder for the run, or --overwrite"
            )

    def backbone_output(self, overwrite: bool) -> OutputFolder:
        return OutputFolder(self.backbone, "pretrain", overwrite, adopts=True)

    def report_output(self, overwrite: bool) -> OutputFile:
        return OutputFile(self.report, "report", overwrite, adopts=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self._lock, self.path):
            for folder in (self.path, self.checkpoints, self.best, self.earlier, self.init_copy.parent):
                recover_folders(folder)
            for draft in filter(is_draft, [*self.checkpoints.glob(".*")]):
                shutil.rmtree(draft, ignore_errors=True)
            yield

    def discard(self) -> None:
        """Remove what a run has under its own names. Its settings go last, so what a kill leaves is still a run."""
        steps = (step for folder in (self.checkpoints, self.best, self.earlier) for step in folder.glob("step-*"))
        for folder in filter(Path.is_dir, (*steps, self.init_copy, self.teacher_copy, self.tensorboard)):
            remove_folder(folder)
        self.backbone_output(overwrite=True).discard()
        results = (self.summary, self.assessment, self.metrics, self.baselines, self.targets, self.decoder, self.trace)
        for file in (*results, self.gallery, self.report, self.config, self.manifest, self.marker):
            file.unlink(missing_ok=True)

    def keep_result(self, steps: int) -> Path:
        """Before a finished run trains on: a copy of its backbone, with the summary and the report of it."""
        if not (folder := self.earlier / f"step-{steps:09d}").is_dir():
            with replacing_folder(folder) as draft:
                shutil.copytree(self.backbone, draft / self.backbone.name)
                for file in filter(Path.is_file, (self.summary, self.report)):
                    shutil.copy(file, draft)
        return folder

    def start(self, origin: Table, settings: Settings, manifest: bytes, catalogue: bytes) -> None:
        """The marker comes first and the settings last, so a kill in between leaves a run that starts again."""
        write_json(self.marker, {"tutee": "run", "format": FORMAT, "images_crc32": zlib.crc32(manifest)} | origin)
        write_bytes(self.manifest, manifest)
        write_bytes(self.catalogue, catalogue)
        self.write_settings(settings)

    def write_settings(self, settings: Settings) -> None:
        """run.json gets a spare copy, since the run cannot go on without them."""
        write_json(self.marker, self.read_origin() | {"settings": settings.table()})
        write_bytes(self.config, toml_bytes(settings.table()))

    def read_settings(self) -> Table:
        with contextlib.suppress(InputError):
            stored = read_toml(self.config)
            # A file that was cut short may still be TOML. Every release has written this setting last.
            if "report" in stored.get("monitor", ()):
                return migrated(stored)
        if "settings" not in (origin := self.read_origin()):
            raise self._damaged(self.config, _START_AGAIN)
        self._note(f"{self.config} is missing or damaged, so the copy in {self.marker.name} is used.")
        return migrated(origin["settings"])

    def readable_settings(self) -> Settings | None:
        """For using the run's backbone, which does not need them."""
        if self.started:
            with self._getting_around():
                return validate(Settings, self.read_settings())
        return None

    def data_again(self, given: Table) -> Table:
        """The `data` settings over those by which the run found its images."""
        stored = with_added(self.read_settings(), Section)["data"]
        kept = {name: stored[name] for name in Layout.model_fields if name in stored and name not in ("train", "val")}
        return merge(checked({"data": kept}), {"data": given})["data"]

    def kept_split(self) -> Kept | None:
        """Its groups and its held-out share. A run that drew no share and was given no groups has nothing to keep."""
        data = self.read_settings()["data"]
        if not (data.get("val_share") or data.get("group")):
            return None
        if self.read_origin()["format"] > 1:
            return Kept.read(self.catalogue, _START_AGAIN)
        if not data.get("val_share"):
            return None
        held_out = self._read(self.path / "held_out.json", _START_AGAIN)["images"]
        return Kept(str(self.path), data["val_share"], held_names=frozenset(held_out))

    def listed_images(self) -> list[str] | None:
        """What a run of format 1 trained on, with each image once in place of its tiles."""
        if self.read_origin()["format"] > 1 or not is_whole(self.manifest):
            return None
        names = listed_names(self.manifest)
        if self.read_settings()["data"].get("tile"):
            return list(dict.fromkeys(name.rpartition("#")[0] for name in names))
        return names

    def read_origin(self) -> Table:
        """What the first command asked for, what its budget chose, and the checksums of the models that it named."""
        return self._read(self.marker, _START_AGAIN)

    def write_summary(self, summary: Summary, assessment: Assessment) -> None:
        write_json(self.assessment, assessment.model_dump())
        write_json(self.summary, summary.model_dump())

    def read_summary(self) -> Summary | None:
        """None for a damaged one too: a resume writes it anew."""
        if self.summary.is_file():
            with self._getting_around():
                return self._read_record(self.summary, Summary)
        return None

    def read_assessment(self, summary: Summary) -> Assessment:
        """The first release stored none, so there a built-in method is asked again."""
        if self.assessment.is_file() or "comparison" in summary.model_fields_set:
            return self._read_record(self.assessment, Assessment)
        method = METHODS.get(summary.method)
        return Assessment.by(method, validate(Settings, self.read_settings()), summary) if method else Assessment()

    def write_gallery(self, gallery: dict[str, Any]) -> None:
        self.pictures.mkdir(exist_ok=True)
        write_bytes(self.gallery, strict_json({"format": 1} | gallery).encode())

    def read_gallery(self) -> dict[str, Any]:
        if self.gallery.is_file():
            with self._getting_around():
                return self._read(self.gallery, "the next evaluation draws its pictures again")
        return {}

    def _note(self, notice: str) -> None:
        self.notices = list(dict.fromkeys([*self.notices, notice]))

    @contextlib.contextmanager
    def _getting_around(self) -> Iterator[None]:
        try:
            yield
        except LaterFormat:
            raise
        except InputError as error:
            self._note(f"{error}.")

    def _damaged(self, path: Path, remedy: str) -> InputError:
        return InputError(
            f"{path} is {'damaged or was not written by tutee' if path.exists() else 'missing'}; {remedy}"
        )

    def _read_record(self, path: Path, kind: type[Record]) -> Record:
        try:
            return kind.model_validate(self._read(path, self.remedy))
        except ValidationError:
            raise self._damaged(path, self.remedy) from None

    def _read(self, path: Path, remedy: str) -> dict[str, Any]:
        try:
            stored = json.loads(path.read_text())
            ours = isinstance(stored["format"], int) and (path != self.marker or stored["tutee"] == "run")
        except (OSError, ValueError, KeyError, TypeError):
            ours = False
        if not ours:
            raise self._damaged(path, remedy)
        check_format(path, stored["format"], FORMAT if path in (self.marker, self.summary) else 1)
        return stored
