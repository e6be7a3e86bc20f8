"""A record: a candidate's settings, images, starting state and every step's tensors, in safetensors and JSON."""

import platform
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from tutee.config.settings import Reading, Runtime, Settings
from tutee.config.tables import Table, merge, validate
from tutee.config.timeline import Timeline
from tutee.data.sources.memory import Encoded
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.architecture import Architecture
from tutee.parallel.layout import Layout
from tutee.system.errors import InputError, first_line
from tutee.system.files import write_json
from tutee.system.migrations import ALIGNMENT_RECORD, SETTINGS
from tutee.system.stored import Damaged
from tutee.training.given import Given
from tutee.training.inputs import OpenedInputs
from tutee.training.request import TrainingRequest
from tutee.training.resolve import ResolvedRun


class Description(BaseModel):
    """The content of record.json."""

    settings: Table
    architecture: Table
    """The backbone's timm name and arguments."""
    timeline: Timeline
    steps: list[int]
    older_teacher_from: int | None
    """The first step that learned from an older teacher, under tspipe."""
    teacher_crc32: int | None
    """The checksum of a frozen teacher that ran in every step."""
    ran_on: str

    @property
    def runtime(self) -> Runtime:
        return validate(Runtime, self.settings["runtime"], "runtime")


class Record:
    """A record's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._description_file = folder / "record.json"

    def save(self, name: str, tensors: dict[str, Tensor]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, self.folder / f"{name}.safetensors")

    def load(self, name: str) -> dict[str, Tensor]:
        try:
            # The file is read and not mapped, since a scratch record is deleted while its tensors are in use.
            return load((self.folder / f"{name}.safetensors").read_bytes())
        except (OSError, SafetensorError) as error:
            raise InputError(f"the record {self.folder} is damaged: {name}.safetensors: {first_line(error)}") from None

    def finish(self, resolved: ResolvedRun, layout: Layout, device: torch.device, steps: range) -> None:
        """Write the images, and last the description, without which a record is incomplete."""
        self._save_images(resolved.inputs.train)
        teacher = resolved.online_teacher
        description = Description(
            settings=resolved.settings.table(),
            architecture={"name": resolved.architecture.name, "args": dict(resolved.architecture.args)},
            timeline=resolved.timeline,
            steps=list(steps),
            older_teacher_from=layout.sync_steps if layout.schedule == "tspipe" else None,
            teacher_crc32=teacher.checksum() if teacher else None,
            ran_on=ran_on(resolved.settings, layout, device),
        )
        write_json(self._description_file, ALIGNMENT_RECORD.stamped(description.model_dump()))

    def description(self) -> Description:
        try:
            description = ALIGNMENT_RECORD.read(self._description_file, Description)
            description.settings = SETTINGS.upgrade(description.settings, self._description_file)
        except Damaged:
            raise InputError(f"{self.folder} is not a complete record; make one with tutee align --record") from None
        return description

    def resolved(self, request: TrainingRequest, runtime: Table) -> ResolvedRun:
        """Return the recorded set-up under another runtime. `request` may give the user's method or a moved teacher."""
        description = self.description()
        table = description.settings | {"runtime": runtime}
        if request.given.teachers:
            table = merge(table, {"teacher": {"model": request.given.teachers}})
        settings = validate(Settings, table)

        images = self._load_images()
        survey = Survey.of(images, Reading.of(table["data"]))
        return ResolvedRun(
            settings=settings,
            method_type=replace(request, given=Given.of(table)).method_type,
            architecture=Architecture(**description.architecture),
            inputs=OpenedInputs(images, None, survey, teachers=_online_teachers(settings, description)),
            timeline=description.timeline,
        )

    def _save_images(self, source: Source) -> None:
        contents = {}
        for number in range(len(source)):
            content = np.frombuffer(source.read_content(number), np.uint8)
            contents[str(number)] = torch.from_numpy(content.copy())
        self.save("images", contents)

    def _load_images(self) -> Encoded:
        contents = self.load("images")
        return Encoded([contents[str(number)].numpy().tobytes() for number in range(len(contents))])


def _online_teachers(settings: Settings, description: Description) -> list[Pretrained]:
    if description.teacher_crc32 is None:
        return []
    teacher = open_pretrained(settings.teacher.models[0])
    if teacher.checksum() != description.teacher_crc32:
        raise InputError(f"the teacher {teacher.name} has other weights than the record's")
    return [teacher]


def ran_on(settings: Settings, layout: Layout, device: torch.device) -> str:
    """Return one line on where and how a side computes."""
    runtime = settings.runtime
    hardware = f"{device.type} ({platform.machine()})"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    processes = "one process"
    if layout.devices > 1:
        processes = f"{layout.schedule or layout.plan} on {layout.devices} devices"
    mode = "compiled" if runtime.compile else "eager"
    paths = "fast paths" if runtime.fast else "plain paths"
    return f"{hardware}, {runtime.precision}, {processes}, {mode}, {paths}, torch {torch.__version__}"
