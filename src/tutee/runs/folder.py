"""A run's folder: who may write to it, and what is in it."""

import contextlib
import logging
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from tutee.config.settings import Layout, Settings
from tutee.config.tables import Table, checked, merge, read_toml, toml_bytes, validate
from tutee.data.catalogue.stored import Kept
from tutee.data.sources.manifest import is_whole, listed_names
from tutee.methods import METHODS
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Summary
from tutee.system.errors import InputError, LaterFormat
from tutee.system.files import (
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
from tutee.system.migrations import ASSESSMENT, GALLERY, HELD_OUT, RUN, SETTINGS, SUMMARY
from tutee.system.outputs import OutputFile, OutputFolder, locked
from tutee.system.stored import Damaged, damaged

logger = logging.getLogger(__name__)

_START_AGAIN = "restore it, or give a new --out, with --init and a copy of backbone/ to keep what was learned"


class Origin(BaseModel):
    """How a run began, as its run.json holds it."""

    request: Table
    """The settings that the first command gave."""
    chosen: Table = {}
    """The settings that its time budget chose."""
    checksums: dict[str, int | None]
    """The checksums of the weights that `--init` and `--teacher` named, by option."""
    revisions: dict[str, str] = {}
    """The commit of each model that was downloaded, by the model's name."""
    images_crc32: int | None = None
    """The checksum of the list of images, by which a lost list can be rebuilt."""
    has_catalogue: bool = True
    """False for a run that began before runs stored one."""
    settings: Table | None = None
    """A spare copy of config.toml, since the run cannot go on without its settings."""


class _StoredOrigin(Origin):
    """Other programs write files called run.json too. This key tells ours from theirs."""

    tutee: Literal["run"]


class _HeldOut(BaseModel):
    """The content of held_out.json."""

    images: list[str]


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
        self.neighbours = self.path / "neighbours.safetensors"
        self.init_copy = self.path / "models" / "init"
        self.teacher_copy = self.path / "models" / "teacher"
        self.pictures = self.path / "pictures"
        self.trace = self.path / "trace.json"
        self.gallery = self.pictures / "gallery.json"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self._lock = self.path / ".lock"
        self.remedy = f"the command that made {self.path} rebuilds it"
        self._warned: set[str] = set()

    @classmethod
    def behind(cls, model: str | os.PathLike[str]) -> Self:
        """Return the run that a model's name stands for, be it the run's folder or its backbone/. It may not exist."""
        name = os.fspath(model).removeprefix("local-dir:")
        folder = standing(Path(name).expanduser())
        if folder.resolve().name == "backbone" and not (folder / "backbone").is_dir():
            return cls(folder.resolve().parent)
        return cls(folder)

    @property
    def started(self) -> bool:
        """Whether the run's start was completed, even if one of its files has been lost since."""
        if not self.marker.is_file():
            return self.config.is_file() and self.manifest.exists()
        written_later = (self.config, self.summary, self.metrics, self.checkpoints, self.backbone)
        return any(path.exists() for path in written_later)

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
            self.origin()  # This refuses another program's run.json, and a later release's.
        elif not self._is_empty():
            raise InputError(
                f"{self.path} is not empty and is not a tutee run; give a new folder for the run, or --overwrite"
            )

    def _is_empty(self) -> bool:
        if not self.path.is_dir():
            return True
        return all(path == self._lock or is_draft(path) for path in self.path.iterdir())

    def backbone_output(self, overwrite: bool) -> OutputFolder:
        return OutputFolder(self.backbone, "pretrain", overwrite, adopts=True)

    def report_output(self, overwrite: bool) -> OutputFile:
        return OutputFile(self.report, "report", overwrite, adopts=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the run against other processes, and first tidy up after one that was killed."""
        with locked(self._lock, self.path):
            for folder in (self.path, self.checkpoints, self.best, self.earlier, self.init_copy.parent):
                recover_folders(folder)
            for path in list(self.checkpoints.glob(".*")):
                if is_draft(path):
                    shutil.rmtree(path, ignore_errors=True)
            yield

    def discard(self) -> None:
        """Remove what a run has under its own names. Its settings go last, so what a kill leaves is still a run."""
        folders: list[Path] = []
        for parent in (self.checkpoints, self.best, self.earlier):
            folders += parent.glob("step-*")
        folders += [self.init_copy, self.teacher_copy, self.tensorboard]
        for folder in folders:
            if folder.is_dir():
                remove_folder(folder)

        self.backbone_output(overwrite=True).discard()

        results = (self.summary, self.assessment, self.metrics, self.baselines, self.decoder, self.trace)
        stored_passes = (self.targets, self.neighbours)
        for file in (*results, *stored_passes, self.gallery, self.report, self.config, self.manifest, self.marker):
            file.unlink(missing_ok=True)

    def keep_result(self, steps: int) -> Path:
        """Copy the backbone, summary and report of a finished run that is to train on, and return their folder."""
        folder = self.earlier / f"step-{steps:09d}"
        if folder.is_dir():
            return folder
        with replacing_folder(folder) as draft:
            shutil.copytree(self.backbone, draft / self.backbone.name)
            for file in (self.summary, self.report):
                if file.is_file():
                    shutil.copy(file, draft)
        return folder

    def start(self, origin: Origin, settings: Settings, manifest: bytes, catalogue: bytes) -> None:
        """Write a new run's first files. The settings come last, so a kill in between leaves a run that starts anew."""
        self._write_origin(origin.model_copy(update={"images_crc32": zlib.crc32(manifest)}))
        write_bytes(self.manifest, manifest)
        write_bytes(self.catalogue, catalogue)
        self.write_settings(settings)

    def origin(self) -> Origin:
        """Read run.json."""
        return RUN.read(self.marker, _StoredOrigin, _START_AGAIN)

    def _write_origin(self, origin: Origin) -> None:
        write_json(self.marker, {"tutee": "run"} | RUN.stamped(origin.model_dump(exclude_none=True)))

    def write_settings(self, settings: Settings) -> None:
        """Write config.toml, and its spare copy in run.json."""
        origin = self.origin()
        origin.settings = settings.table()
        self._write_origin(origin)
        write_bytes(self.config, toml_bytes(settings.table()))

    def read_settings(self) -> Table:
        """Return the stored settings in today's format, from the spare copy if config.toml cannot be used."""
        with contextlib.suppress(Damaged):
            return self._read_config()

        spare = self.origin().settings
        if spare is None:
            raise damaged(self.config, _START_AGAIN)
        self._warn_once(f"{self.config} is missing or damaged, so the copy in {self.marker.name} is used.")
        return SETTINGS.upgrade(spare, self.marker, _START_AGAIN)

    def _read_config(self) -> Table:
        try:
            stored = read_toml(self.config)
        except InputError:
            raise damaged(self.config, _START_AGAIN) from None
        settings = SETTINGS.upgrade(stored, self.config)
        # A file that was cut short may still be TOML. Every release has written this setting last.
        if "report" not in settings.get("monitor", ()):
            raise damaged(self.config, _START_AGAIN)
        return settings

    def readable_settings(self) -> Settings | None:
        """Return the settings, or None if there are none to be had. Using the run's backbone does not need them."""
        if self.started:
            with self._warning_of_damage():
                return validate(Settings, self.read_settings())
        return None

    def data_again(self, given: Table) -> Table:
        """Return the `given` data settings, on top of those by which the run read the layout of its images."""
        stored = self.read_settings()["data"]
        names = Layout.model_fields.keys() - {"train", "val"}
        layout = {name: value for name, value in stored.items() if name in names}
        return merge(checked({"data": layout}), {"data": given})["data"]

    def kept_split(self) -> Kept | None:
        """Return the run's groups and its held-out share, or None if it drew no share and was given no groups."""
        data = self.read_settings()["data"]
        share = data.get("val_share")
        if not (share or data.get("group")):
            return None
        if self.origin().has_catalogue:
            return Kept.read(self.catalogue, _START_AGAIN)
        if not share:
            return None
        held_out = HELD_OUT.read(self.path / "held_out.json", _HeldOut, _START_AGAIN)
        return Kept(str(self.path), share, held_names=frozenset(held_out.images))

    def listed_images(self) -> list[str] | None:
        """Return the images that a run without a catalogue trained on, each once in place of its tiles.

        A run with a catalogue gives None, and so does one whose list is lost.
        """
        if self.origin().has_catalogue or not is_whole(self.manifest):
            return None
        names = listed_names(self.manifest)
        if self.read_settings()["data"].get("tile"):
            return list(dict.fromkeys(name.rpartition("#")[0] for name in names))
        return names

    def write_summary(self, summary: Summary, assessment: Assessment) -> None:
        write_json(self.assessment, ASSESSMENT.stamped(assessment.model_dump()))
        write_json(self.summary, summary.stored())

    def read_summary(self) -> Summary | None:
        """Return the summary, or None if it is missing or damaged. A resume writes it anew."""
        if self.summary.is_file():
            with self._warning_of_damage():
                return SUMMARY.read(self.summary, Summary, self.remedy)
        return None

    def read_assessment(self, summary: Summary) -> Assessment:
        """Return what the method said about the run. If the run never stored that, a built-in method is asked now."""
        if self.assessment.is_file() or SUMMARY.read_table(self.summary, self.remedy).get("has_assessment", True):
            return ASSESSMENT.read(self.assessment, Assessment, self.remedy)
        if summary.method not in METHODS:
            return Assessment()
        settings = validate(Settings, self.read_settings())
        return Assessment.by(METHODS[summary.method], settings, summary)

    def write_gallery(self, gallery: Table) -> None:
        self.pictures.mkdir(exist_ok=True)
        write_bytes(self.gallery, strict_json(GALLERY.stamped(gallery)).encode())

    def read_gallery(self) -> Table:
        """Return the report's pictures, or an empty table if they are missing or damaged."""
        if self.gallery.is_file():
            with self._warning_of_damage():
                return GALLERY.read_table(self.gallery, "the next evaluation draws its pictures again")
        return {}

    @contextlib.contextmanager
    def _warning_of_damage(self) -> Iterator[None]:
        """Turn the failure to read a file that the run can do without into a warning."""
        try:
            yield
        except LaterFormat:
            raise
        except InputError as error:
            self._warn_once(f"{error}.")

    def _warn_once(self, message: str) -> None:
        """One command reads the same file several times."""
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)
