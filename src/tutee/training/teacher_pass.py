"""Getting a run's stored targets: from its folder, or by running the teachers on all ranks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet
from tutee.features.extractor import Extractor
from tutee.features.placement import Placement
from tutee.model_io.pretrained import Pretrained
from tutee.parallel.world import World
from tutee.runs.folder import RunFolder
from tutee.system import terminal
from tutee.system.errors import InputError, first_line
from tutee.system.files import replacing_file
from tutee.system.migrations import STORED_TARGETS
from tutee.system.tensor_files import load_checked, save_checked
from tutee.training.resolve import ResolvedRun
from tutee.training.targets import reduce_targets, teacher_size


class _TeacherFeatures(NamedTuple):
    """One teacher's features of all the images that are trained on."""

    values: Tensor
    readable: Tensor
    """For each image, whether it could be read. The others have zeros."""


def stored_targets(resolved: ResolvedRun, run: RunFolder, world: World, workers: int) -> Tensor:
    """Return one row for each image that is trained on. All ranks must call it."""
    stored = world.on_first(lambda: _read(run))
    if stored is not None:
        return stored

    error = resolved.inputs.gone.get("--teacher")
    if error:
        raise InputError(f"{run.targets} is damaged, and the teacher cannot make it again: {first_line(error)}")
    targets = _compute(resolved, world, workers)
    world.on_first(lambda: _write(run, targets))
    return targets


def _compute(resolved: ResolvedRun, world: World, workers: int) -> Tensor:
    assert resolved.stored_targets
    width = resolved.stored_targets.width
    features = [_run_teacher(teacher, resolved, world, workers) for teacher in resolved.inputs.teachers]
    readable = torch.stack([each.readable for each in features]).all(0)

    targets = torch.zeros(len(readable), width, dtype=torch.half)  # An unreadable image is never trained on.
    targets[readable] = world.on_first(lambda: reduce_targets([each.values[readable] for each in features], width))
    return targets


def _run_teacher(teacher: Pretrained, resolved: ResolvedRun, world: World, workers: int) -> _TeacherFeatures:
    assert resolved.stored_targets
    source = resolved.trained_on
    size = teacher_size(teacher, resolved.inputs, resolved.stored_targets.size)
    preprocessing = teacher.preprocessing_for(resolved.settings.data, size)
    own_images = CropSet(source, np.arange(len(source)), preprocessing, workers).share(world.rank, world.size)
    extractor = Extractor(Backbone(teacher, preprocessing), Placement((world.device,), workers), cached=True)
    with terminal.counting(f"Running {teacher.name}", len(own_images)) as advance:
        own_share = extractor.table(own_images, advance)

    in_fp16 = own_share._replace(values=own_share.values.half())  # That is all that the cache keeps of them.
    shares = [share for share in world.gather(in_fp16) if len(share.numbers)]
    if not shares:
        raise InputError(f"{teacher.name} can read no image of {source.location}")
    _, some_values = shares[0]
    features = _TeacherFeatures(
        values=torch.zeros(len(source), some_values.shape[1], dtype=torch.half),
        readable=torch.zeros(len(source), dtype=torch.bool),
    )
    for numbers, values in shares:
        features.values[numbers] = values
        features.readable[numbers] = True
    return features


def _read(run: RunFolder) -> Tensor | None:
    """Return the targets in the run's folder, or None if they are missing or damaged."""
    try:
        stored = load_checked(run.targets, "")
    except InputError:
        return None
    STORED_TARGETS.upgrade(stored.metadata, run.targets)
    return stored.tensors["targets"]


def _write(run: RunFolder, targets: Tensor) -> None:
    with replacing_file(run.targets) as draft:
        save_checked({"targets": targets}, draft, STORED_TARGETS.metadata())
