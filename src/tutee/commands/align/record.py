"""A record: a candidate's settings, images, starting state and every step's tensors, in safetensors and JSON."""

import json
import platform
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from tutee.config.settings import Reading, Settings
from tutee.config.tables import Table, merge, migrated, validate
from tutee.config.timeline import Timeline
from tutee.data.sources.memory import Encoded
from tutee.data.survey import Survey
from tutee.model_io.locate import open_pretrained
from tutee.nets.backbones.architecture import Architecture
from tutee.parallel.layout import Layout
from tutee.request import Request
from tutee.system.errors import InputError, first_line
from tutee.system.files import check_format, write_json
from tutee.training.inputs import OpenedInputs
from tutee.training.resolve import ResolvedRun

FORMAT = 1
_FIELDS = {"settings", "architecture", "timeline", "steps", "older_teacher_from", "teacher_crc32", "ran_on"}


class Record:
    """A record's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, name: str, tensors: dict[str, Tensor]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, self.folder / f"{name}.safetensors")

    def load(self, name: str) -> dict[str, Tensor]:
        try:
            return load((self.folder / f"{name}.safetensors").read_bytes())  # Not mapped, as a scratch record goes.
        except (OSError, SafetensorError) as error:
            raise InputError(f"the record {self.folder} is damaged: {name}.safetensors: {first_line(error)}") from None

    def finish(self, resolved: ResolvedRun, layout: Layout, device: torch.device, steps: range) -> None:
        """The description goes last: a record without one is incomplete."""
        source, teacher = resolved.inputs.train, resolved.online_teacher
        self.save(
            "images",
            {
                str(n): torch.from_numpy(np.frombuffer(source.read_content(n), np.uint8).copy())
                for n in range(len(source))
            },
        )
        description = {
            "format": FORMAT,
            "settings": resolved.settings.table(),
            "architecture": {"name": resolved.architecture.name, "args": dict(resolved.architecture.args)},
            "timeline": asdict(resolved.timeline),
            "steps": list(steps),
            "older_teacher_from": layout.sync_steps if layout.schedule == "tspipe" else None,
            "teacher_crc32": teacher.checksum() if teacher else None,
            "ran_on": ran_on(resolved.settings, layout, device),
        }
        write_json(self.folder / "record.json", description)

    def description(self) -> dict[str, Any]:
        try:
            description = json.loads((self.folder / "record.json").read_text())
            if description["format"] <= FORMAT and _FIELDS - description.keys():
                raise KeyError
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self.folder} is not a complete record; make one with tutee align --record") from None
        check_format(self.folder, description["format"], FORMAT)
        return description

    def resolved(self, request: Request, runtime: Table) -> ResolvedRun:
        """The recorded set-up under another runtime. `request` may give the user's method, and a moved teacher."""
        description = self.description()
        stored = migrated(description["settings"]) | {"runtime": runtime}
        settings = validate(Settings, merge(stored, {"teacher": request.given.get("teacher", {})}))
        online = description["teacher_crc32"] is not None
        teacher = open_pretrained(settings.teacher.models[0]) if online else None
        if teacher and teacher.checksum() != description["teacher_crc32"]:
            raise InputError(f"the teacher {teacher.name} has other weights than the record's")
        contents = self.load("images")
        images = Encoded([contents[str(number)].numpy().tobytes() for number in range(len(contents))])
        inputs = OpenedInputs(
            images, None, Survey.of(images, Reading.of(stored["data"])), teachers=[teacher] if teacher else []
        )
        method_type = replace(request, given=stored).method_type
        return ResolvedRun(
            settings,
            method_type,
            Architecture(**description["architecture"]),
            inputs,
            Timeline(**description["timeline"]),
        )


def ran_on(settings: Settings, layout: Layout, device: torch.device) -> str:
    runtime = settings.runtime
    words = [
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})",
        runtime.precision,
    ]
    words += [f"{layout.schedule or layout.plan} on {layout.devices} devices" if layout.devices > 1 else "one process"]
    words += ["compiled" if runtime.compile else "eager", "fast paths" if runtime.fast else "plain paths"]
    return ", ".join([*words, f"torch {torch.__version__}"])
