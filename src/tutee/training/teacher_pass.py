"""Getting a run's stored targets: from its folder, or by running the teachers on all ranks."""

import numpy as np
import torch
from torch import Tensor

from tutee.evaluation.feature_cache import CachedFeatures
from tutee.parallel.world import World
from tutee.runs.folder import RunFolder
from tutee.runs.terminal import Terminal
from tutee.system.errors import InputError, first_line
from tutee.system.files import check_format, replacing_file
from tutee.system.tensor_files import load_checked, save_checked
from tutee.training.resolve import ResolvedRun
from tutee.training.targets import reduce_targets, teacher_size

FORMAT = 1


def _compute(resolved: ResolvedRun, world: World, workers: int, terminal: Terminal) -> Tensor:
    source, inputs, wanted = resolved.trained_on, resolved.inputs, resolved.stored_targets
    assert wanted
    own, found = np.arange(len(source))[world.rank :: world.size], []
    readable = torch.ones(len(source), dtype=torch.bool)
    for teacher in inputs.teachers:
        preprocessing = teacher.preprocessing_for(resolved.settings.data, teacher_size(teacher, inputs, wanted.size))
        with terminal.counting(f"Running {teacher.name}", len(own)) as advance:
            share = CachedFeatures(teacher, preprocessing, world.device).of(source, own, workers, advance)
        if not (shares := [(numbers, values) for numbers, values in world.gather(share) if len(numbers)]):
            raise InputError(f"{teacher.name} can read no image of {source.location}")
        features, read = torch.zeros(len(source), shares[0][1].shape[1], dtype=torch.half), torch.zeros_like(readable)
        for numbers, values in shares:
            features[numbers], read[numbers] = values, True
        found.append(features)
        readable &= read
    targets = torch.zeros(len(source), wanted.width, dtype=torch.half)  # An unreadable image is never trained on.
    targets[readable] = world.on_first(lambda: reduce_targets([features[readable] for features in found], wanted.width))
    return targets


def _read(run: RunFolder) -> Tensor | None:
    try:
        tensors, metadata = load_checked(run.targets, "")
    except InputError:
        return None
    check_format(run.targets, int(metadata["format"]), FORMAT)
    return tensors["targets"]


def _write(run: RunFolder, targets: Tensor) -> None:
    with replacing_file(run.targets) as draft:
        save_checked({"targets": targets}, draft, {"format": str(FORMAT)})


def stored_targets(resolved: ResolvedRun, run: RunFolder, world: World, workers: int, terminal: Terminal) -> Tensor:
    """One row for each image that is trained on. All ranks must call it."""
    if (targets := world.on_first(lambda: _read(run))) is not None:
        return targets
    if error := resolved.inputs.gone.get("--teacher"):
        raise InputError(f"{run.targets} is damaged, and the teacher cannot make it again: {first_line(error)}")
    computed = _compute(resolved, world, workers, terminal)
    world.on_first(lambda: _write(run, computed))
    return computed
