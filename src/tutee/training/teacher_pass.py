"""Getting a run's stored targets: from its folder, or by running the teachers on all ranks."""

import functools

import numpy as np
import torch
from torch import Tensor

from tutee.features.backbone import Backbone
from tutee.features.crops import FeatureTable
from tutee.features.network import POOLED
from tutee.model_io.pretrained import Pretrained
from tutee.parallel.world import World
from tutee.runs.folder import RunFolder
from tutee.system.errors import InputError, first_line
from tutee.system.migrations import STORED_TARGETS
from tutee.training.resolve import ResolvedRun
from tutee.training.stored_pass import features_on_all_ranks, read_or_compute
from tutee.training.targets import reduce_targets, teacher_size


def stored_targets(resolved: ResolvedRun, run: RunFolder, world: World, workers: int) -> Tensor:
    """Return one row for each image that is trained on. All ranks must call it."""
    compute = functools.partial(_compute, resolved, run, world, workers)
    return read_or_compute(run.targets, "targets", STORED_TARGETS, world, compute)


def _compute(resolved: ResolvedRun, run: RunFolder, world: World, workers: int) -> Tensor:
    error = resolved.inputs.gone.get("--teacher")
    if error:
        raise InputError(f"{run.targets} is damaged, and the teacher cannot make it again: {first_line(error)}")
    assert resolved.stored_targets
    width = resolved.stored_targets.width
    tables = [_run_teacher(teacher, resolved, world, workers) for teacher in resolved.inputs.teachers]
    readable = functools.reduce(np.intersect1d, (table.numbers for table in tables))
    features = [table.values[torch.from_numpy(np.isin(table.numbers, readable))] for table in tables]

    targets = torch.zeros(len(resolved.trained_on), width, dtype=torch.half)  # An unreadable image is never trained on.
    targets[readable] = world.on_first(lambda: reduce_targets(features, width))
    return targets


def _run_teacher(teacher: Pretrained, resolved: ResolvedRun, world: World, workers: int) -> FeatureTable:
    assert resolved.stored_targets
    source = resolved.trained_on
    size = teacher_size(teacher, resolved.inputs, resolved.stored_targets.size)
    backbone = Backbone(teacher, teacher.preprocessing_for(resolved.settings.data, size))
    numbers = np.arange(len(source))
    return features_on_all_ranks(f"Running {teacher.name}", backbone, POOLED, source, numbers, world, workers)
