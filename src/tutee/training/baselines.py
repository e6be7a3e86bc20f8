"""What a run is compared with: its start, its teachers, the user's baselines, an untrained network and raw pixels.

Their predictions are made once and stored, so that a resume needs none of those models.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from tutee.evaluation.comparison import Predictions, Role
from tutee.evaluation.features import fit_batch_norm, pixel_encoder
from tutee.evaluation.iou import MaskPredictions
from tutee.model_io.locate import lasting_name
from tutee.model_io.pretrained import Pretrained
from tutee.runs.folder import RunFolder
from tutee.system.errors import InputError
from tutee.system.files import check_format, strict_json, write_bytes
from tutee.training.evaluator import Evaluator
from tutee.training.resolve import ResolvedRun
from tutee.training.targets import is_fair, teacher_size

FORMAT = 1
Size = tuple[int, int]


class Alternative(NamedTuple):
    """A trained model that the user already had, at a size that is fair to it."""

    role: Role
    model: Pretrained
    size: Size
    made_targets: bool = False
    """Whether its features of the training images are in the cache already."""


class StartScore(BaseModel):
    """How the starting weights do on the training labels."""

    size: Size
    score: tuple[float, float]


class Baselines(BaseModel):
    """The content of baselines.json."""

    format: int = FORMAT
    identity: int
    """A checksum of the images and labels that they were measured on."""
    evidence: int | None = None
    """Another, which covers the files' contents."""
    predictions: list[Predictions] = []
    start_scores: list[StartScore] = []
    masks: list[MaskPredictions] = []
    """The segmentation probe's, with the run's start first."""
    checksums: dict[str, int] = {}
    """Of each of the user's baselines, by name."""


def start_fair_size(resolved: ResolvedRun) -> Size | None:
    """Where the run's own size would be unfair to its start."""
    if (init := resolved.inputs.init) is None:
        return None
    fair = init.fair_size(max(resolved.inputs.survey.typical_size))
    return fair if math.prod(fair) > math.prod(resolved.settings.views.size) else None


def alternatives(resolved: ResolvedRun) -> list[Alternative]:
    """All but the start at the run's own size."""
    inputs, stored, found = resolved.inputs, resolved.stored_targets, []
    if inputs.init and (fair := start_fair_size(resolved)):
        found.append(Alternative("start", inputs.init, fair))
    for teacher in inputs.teachers:
        used = teacher_size(teacher, inputs, stored.size) if stored else None
        size = used if used and is_fair(teacher, inputs, used) else teacher_size(teacher, inputs, None)
        found.append(Alternative("teacher", teacher, size, size == used))
    side = max(*inputs.survey.typical_size, *resolved.settings.views.size)
    return found + [Alternative("baseline", model, model.fair_size(side)) for model in inputs.baselines]


def read_baselines(run: RunFolder) -> Baselines | None:
    try:
        stored = Baselines.model_validate(json.loads(run.baselines.read_text()))
    except (OSError, ValueError):
        return None
    check_format(run.baselines, stored.format, FORMAT)
    return stored


def _of_the_start(evaluator: Evaluator, start: Mapping[str, Tensor], baselines: Baselines) -> None:
    resolved, size = evaluator.resolved, evaluator.preprocessing.size
    init, train = resolved.settings.backbone.init, resolved.settings.train
    if init:
        bank, queries = evaluator.features(evaluator.model(start))
        baselines.start_scores.append(StartScore(size=size, score=evaluator.training_score(bank)))
        if queries:
            baselines.predictions.append(
                evaluator.predictions("start", init, resolved.architecture, size, bank, queries)
            )
    if not evaluator.queries:
        return
    if not (init and train.hold_from == 0):  # Beside trained weights it says little, so a time budget leaves it out.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(train.seed)
            model = evaluator.model(resolved.architecture.create().state_dict() if init else start)
        fit_batch_norm(model, evaluator.whole_bank, evaluator.preprocessing)
        found = evaluator.features(model, same_trunk=False)
        baselines.predictions.append(
            evaluator.predictions("untrained", "untrained", resolved.architecture, size, *found)
        )
    pixels = evaluator.encoded(pixel_encoder(evaluator.preprocessing))
    baselines.predictions.append(evaluator.predictions("pixels", "raw pixels", None, size, *pixels))


def _by_masks(evaluator: Evaluator, start: Mapping[str, Tensor], baselines: Baselines) -> None:
    resolved, world, monitor = evaluator.resolved, evaluator.world, evaluator.masks
    assert monitor
    if not baselines.masks and (init := resolved.inputs.init):
        baselines.masks.append(monitor.measure(world, "start", replace(init, name=lasting_name(init.name))))
    elif not baselines.masks:
        fit_batch_norm(untrained := evaluator.model(start), evaluator.whole_sample, evaluator.preprocessing)
        baselines.masks.append(monitor.of_weights(world, "untrained", untrained.cpu().state_dict()))
    known = {(entry.role, entry.name) for entry in baselines.masks}
    for role, model, _, _ in alternatives(resolved) if monitor.probe.val else ():
        if role != "start" and (role, name := lasting_name(model.name)) not in known:
            baselines.masks.append(monitor.measure(world, role, replace(model, name=name)))


def _check_nothing_drops_out(resolved: ResolvedRun, stored: Baselines | None) -> None:
    """A model that cannot be read any more must have been scored already, or the verdict would leave it out."""
    scored = {"--init"} | ({"--teacher", *(f"--baseline {name}" for name in stored.checksums)} if stored else set())
    if resolved.inputs.teachers:  # The run's own copy.
        scored.add("--teacher")
    for option, error in resolved.inputs.gone.items():
        if option not in scored:
            raise InputError(f"the verdict needs {option.partition(' ')[0]} for these held-out images: {error}")


def measure_baselines(evaluator: Evaluator, run: RunFolder, start: Mapping[str, Tensor]) -> Baselines:
    """Read what is stored, and measure the rest. All ranks must call it."""
    resolved, world, identity = evaluator.resolved, evaluator.world, evaluator.labels_checksum
    stored, evidence = world.on_first(lambda: (read_baselines(run), resolved.inputs.evidence))
    if stored and (stored.identity != identity or stored.evidence not in (None, evidence)):
        stored = None
    baselines = stored.model_copy(deep=True) if stored else Baselines(identity=identity, evidence=evidence)
    if not (evaluator.bank or evaluator.masks):
        return baselines
    if evaluator.queries or (evaluator.masks and evaluator.masks.probe.val):
        _check_nothing_drops_out(resolved, stored)
    if evaluator.bank and not stored:
        _of_the_start(evaluator, start, baselines)
    for model in resolved.inputs.baselines:
        name, checksum = lasting_name(model.name), model.checksum()
        if baselines.checksums.get(name) != checksum:
            baselines.predictions = [p for p in baselines.predictions if (p.role, p.name) != ("baseline", name)]
            baselines.masks = [p for p in baselines.masks if (p.role, p.name) != ("baseline", name)]
            baselines.checksums[name] = checksum
    if evaluator.masks:
        _by_masks(evaluator, start, baselines)
    for role, model, size, _ in alternatives(resolved) if evaluator.bank else ():
        name = lasting_name(model.name)
        if role == "start":
            needed = bool(evaluator.queries) or resolved.settings.monitor.resize_start
            known = any(entry.size == size for entry in baselines.start_scores)
        else:
            # A teacher is known by its weights, so it may have moved.
            needed, known = bool(evaluator.queries), role == "teacher" and bool(stored)
            known = known or any((entry.role, entry.name) == (role, name) for entry in baselines.predictions)
        if known or not needed:
            continue
        bank, queries = evaluator.features_of(model, size)
        if role == "start":
            baselines.start_scores.append(StartScore(size=size, score=evaluator.training_score(bank)))
        if queries:
            baselines.predictions.append(evaluator.predictions(role, name, model.architecture, size, bank, queries))
    if baselines != stored:
        world.on_first(lambda: write_bytes(run.baselines, strict_json(baselines.model_dump()).encode()))
    return baselines
