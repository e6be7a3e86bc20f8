"""What a run is compared with: its start, its teachers, the user's baselines, an untrained network and raw pixels.

They are measured once and stored, so that a resume needs none of those models.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, SerializeAsAny, field_validator
from torch import Tensor

from tutee import tasks
from tutee.features.backbone import Backbone
from tutee.model_io.locate import lasting_name
from tutee.runs.folder import RunFolder
from tutee.system import migrations
from tutee.system.errors import InputError
from tutee.system.files import strict_json, write_bytes
from tutee.system.stored import Damaged
from tutee.tasks.judge import Candidate, Judge
from tutee.tasks.probe_table import Measurement
from tutee.training.evaluator import Evaluator
from tutee.training.judges import Alternative, alternatives
from tutee.training.resolve import ResolvedRun


class Baselines(BaseModel):
    """The content of baselines.json."""

    identity: int
    """A checksum of the images and the targets that they were measured on."""
    evidence: int | None = None
    """Another, which covers the files' contents."""
    measurements: dict[str, list[SerializeAsAny[Measurement]]] = {}
    """Each judge's, under the key of its table."""
    checksums: dict[str, int] = {}
    """Of the weights of each of the user's baselines, by name."""
    incomplete: bool = False
    """Whether some of today's probes are missing. All is then measured again, unless a model for that is gone."""

    @field_validator("measurements", mode="before")
    @classmethod
    def _as_the_judges_own(cls, stored: Mapping[str, Any]) -> dict[str, list[Measurement]]:
        kinds = {judge.table_type.key: judge.measurement_type for judge in tasks.judges()}
        return {key: list(map(kind.model_validate, stored[key])) for key, kind in kinds.items() if key in stored}

    def of(self, judge: Judge) -> list[Measurement]:
        """Return the judge's own list, which may be added to."""
        return self.measurements.setdefault(judge.table_type.key, [])


def measure_baselines(evaluator: Evaluator, run: RunFolder, start: Mapping[str, Tensor]) -> Baselines:
    """Read what is stored, and measure the rest. All ranks must call it, with the weights that the run began with."""
    resolved = evaluator.resolved
    world = evaluator.world
    evidence = world.on_first(lambda: resolved.inputs.evidence)
    stored = world.on_first(lambda: read_baselines(run))
    if stored and (stored.identity != evaluator.checksum or stored.evidence not in (None, evidence)):
        stored = None
    if stored and stored.incomplete and not _missing_models(resolved, None):
        stored = None
    baselines = Baselines(identity=evaluator.checksum, evidence=evidence)
    if stored:
        baselines = stored.model_copy(deep=True)
    if not evaluator.judges:
        return baselines

    if any(judge.has_held_out for judge in evaluator.judges):
        for option, error in _missing_models(resolved, stored).items():
            raise InputError(f"the verdict needs {option.partition(' ')[0]} for these held-out images: {error}")
    _forget_changed_models(baselines, resolved)
    for judge in evaluator.judges:
        measured = baselines.of(judge)
        # A teacher is known by its weights, so it may have moved since it was measured.
        teachers_are_measured = bool(measured)
        if not measured:
            measured += _of_the_start(evaluator, judge, start)
        for other in alternatives(resolved):
            if not (other.role == "teacher" and teachers_are_measured) and _is_missing(other, judge, measured):
                measured.append(_of_alternative(evaluator, judge, other))

    if baselines != stored:
        content = strict_json(migrations.BASELINES.stamped(baselines.model_dump())).encode()
        world.on_first(lambda: write_bytes(run.baselines, content))
    return baselines


def read_baselines(run: RunFolder) -> Baselines | None:
    """Return None if the file is missing or damaged, as they are then measured again."""
    try:
        return migrations.BASELINES.read(run.baselines, Baselines)
    except Damaged:
        return None


def _missing_models(resolved: ResolvedRun, stored: Baselines | None) -> dict[str, InputError]:
    """Return why each model that still has to be measured cannot be read any more, by its option."""
    scored = {"--init"}
    if stored:
        scored.update(f"--baseline {name}" for name in stored.checksums)
    if stored or resolved.inputs.teachers:  # The latter is then the run's own copy.
        scored.add("--teacher")
    return {option: error for option, error in resolved.inputs.gone.items() if option not in scored}


def _forget_changed_models(baselines: Baselines, resolved: ResolvedRun) -> None:
    for model in resolved.inputs.baselines:
        name = lasting_name(model.name)
        checksum = model.checksum()
        if baselines.checksums.get(name) == checksum:
            continue
        baselines.checksums[name] = checksum
        for measured in baselines.measurements.values():
            measured[:] = [entry for entry in measured if (entry.role, entry.name) != ("baseline", name)]


def _of_the_start(evaluator: Evaluator, judge: Judge, state: Mapping[str, Tensor]) -> list[Measurement]:
    """Measure the starting weights at the run's own size, and the baselines that need no trained model."""
    resolved = evaluator.resolved
    world = evaluator.world
    settings = resolved.settings
    own = evaluator.backbone(state)
    measured = []
    if (init := resolved.inputs.init) and settings.backbone.init:
        start = Backbone(init, evaluator.preprocessing, own.module)
        candidate = Candidate("start", settings.backbone.init, start, evaluator.trunk)
        measured.append(judge.measure(world, candidate, all_probes=True))
        if judge.has_held_out and judge.table_type.reads_pooled and start.all_depths.depths:
            measured.append(judge.measure(world, candidate._replace(all_depths=True), all_probes=True))
    if not judge.has_held_out:
        return measured

    # Beside trained weights an untrained network says little, so a time budget leaves it out.
    is_timed = settings.train.hold_from == 0
    if not init or (judge.is_cheap and not is_timed):
        if init:
            untrained = own.untrained(judge.training_sample(), settings.train.seed, world.device)
        else:
            untrained = own.with_statistics_of(judge.training_sample(), world.device)
        measured.append(judge.measure(world, Candidate("untrained", "untrained", untrained)))
    return measured + judge.baselines_without_model(world)


def _is_missing(other: Alternative, judge: Judge, measured: list[Measurement]) -> bool:
    """Return whether the judge needs this model, and has not measured it."""
    if other.role == "start":
        is_needed = judge.is_cheap and judge.has_held_out
        return is_needed and not any(entry.role == "start" and entry.size == other.size for entry in measured)
    known = {(entry.role, entry.name) for entry in measured}
    return judge.has_held_out and (other.role, lasting_name(other.model.name)) not in known


def _of_alternative(evaluator: Evaluator, judge: Judge, other: Alternative) -> Measurement:
    backbone = Backbone(other.model, other.model.preprocessing_for(evaluator.resolved.settings.data, other.size))
    candidate = Candidate(other.role, lasting_name(other.model.name), backbone, cached=True)
    return judge.measure(evaluator.world, candidate, all_probes=True)
