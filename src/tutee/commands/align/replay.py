"""Replaying a record step by step, as its reference or as its candidate."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from tutee.commands.align.compare import Comparer, has_kinks
from tutee.commands.align.record import Description, Record, ran_on
from tutee.commands.align.recorder import Recorder
from tutee.commands.align.result import Alignment, Row
from tutee.commands.align.splitting import split_rows
from tutee.commands.align.tolerances import BLIND_SPOTS, Tolerances, coarser, tolerances_for
from tutee.config.settings import RECIPE_SECTIONS
from tutee.config.tables import flatten
from tutee.methods.base import Method
from tutee.nets.backbones.families import has_batch_norm
from tutee.parallel.choose import make_plan
from tutee.parallel.launch import launch
from tutee.parallel.layout import Layout
from tutee.parallel.world import World, joined
from tutee.system.errors import InputError, some
from tutee.training.build import BuiltRun, build_run, step_inputs
from tutee.training.given import Given
from tutee.training.networks import build_method
from tutee.training.request import TrainingRequest

Side = Literal["candidate", "reference"]

_CPU = torch.device("cpu")
# The `runtime` settings that a candidate takes from the record, unless it is given others.
_INHERITED = ("micro_batch_size", "precision", "fast", "sync_steps")


def check_record(request: TrainingRequest, record: Record, overrides: Mapping[str, float]) -> Alignment:
    """Compare the record, as the candidate, with one plain fp64 process on the CPU."""
    description = record.description()
    recorded = description.runtime
    runtime = {"micro_batch_size": recorded.micro_batch_size, "device": "cpu", "precision": "fp64", "fast": False}
    resolved = record.resolved(request, runtime)
    built = BuiltRun(resolved, build_method(resolved), _CPU, _one_process(description), workers=0)

    tolerances = tolerances_for(recorded.precision, overrides)
    rows = _replay(built, World(_CPU), record, tolerances, record_is="candidate")
    return Alignment(
        candidate=description.ran_on,
        reference=ran_on(resolved.settings, built.layout, _CPU),
        setup=_setup(built),
        notes=_notes(built, rows, tolerances, recorded.precision),
        tolerances=tolerances,
        rows=rows,
    )


def check_against(request: TrainingRequest, record: Record, overrides: Mapping[str, float]) -> Alignment | None:
    """Compare this machine, as the candidate, with the record. Only the first rank gets a result."""
    description = record.description()
    _check_no_recipe(request.given)
    runtime = description.runtime.model_dump(include=set(_INHERITED))
    runtime |= request.given.runtime.model_dump(exclude_unset=True)
    built = build_run(record.resolved(request, runtime))
    _check_comparable(request.given, built, description)
    if built.layout.devices == 1:
        built.layout = _one_process(description)
    if built.needs_launch:
        return launch(built.layout.devices, check_against, request, record, overrides)

    settings = built.resolved.settings
    precision = coarser(description.runtime.precision, settings.runtime.precision)
    tolerances = tolerances_for(precision, overrides)
    with joined(built.device) as world:
        rows = _replay(built, world, record, tolerances, record_is="reference")
    if not world.first:
        return None
    return Alignment(
        candidate=ran_on(settings, built.layout, world.device),
        reference=f"the record: {description.ran_on}",
        setup=_setup(built),
        notes=_notes(built, rows, tolerances, precision),
        tolerances=tolerances,
        rows=rows,
    )


def _check_no_recipe(given: Given) -> None:
    """A teacher may have moved, and the user's own method has to be handed over again."""
    recipe = flatten({section: given.table.get(section, {}) for section in RECIPE_SECTIONS})
    surplus = sorted(recipe.keys() - {"teacher.model", "method.name"})
    if surplus:
        raise InputError(f"--against takes the recipe and the images from the record; leave out {some(surplus)}")


def _check_comparable(given: Given, built: BuiltRun, description: Description) -> None:
    method = built.method
    if given.method_name not in (None, method.name):
        raise InputError(f"the record is of {method.name}; leave out --method")

    settings = built.resolved.settings
    recorded_size = min(description.runtime.micro_batch_size or math.inf, settings.train.batch_size)
    if has_batch_norm(method.student) and settings.micro_batch_size != recorded_size:
        raise InputError(
            f"BatchNorm must see the record's micro-batches of {recorded_size}; leave out --micro-batch-size"
        )

    record_lags = description.older_teacher_from is not None
    candidate_lags = built.layout.schedule == "tspipe"
    if built.layout.devices > 1 and method.has_ema_teacher and record_lags != candidate_lags:
        raise InputError(
            "tspipe learns from an older teacher, so both sides must use it or neither; or replay on one device"
        )


def _one_process(description: Description) -> Layout:
    """Return the layout of one process, which imitates tspipe's older teacher if the record has one."""
    if description.older_teacher_from is None:
        return Layout()
    return Layout(schedule="tspipe", sync_steps=description.older_teacher_from)


def _replay(built: BuiltRun, world: World, record: Record, tolerances: Tolerances, record_is: Side) -> list[Row]:
    """Run each of the record's steps from the record's own state, and return the rows on the first rank."""
    method = built.method
    comparer = Comparer(method, tolerances)
    recorder = Recorder(make_plan(method, world, built.layout))
    recorded_steps = record.description().steps
    steps = range(recorded_steps[0], recorded_steps[-1] + 1)

    rows: list[Row] = []
    state = record.load("start")
    for step, (batch, _) in zip(steps, step_inputs(built.resolved, recorder.plan, steps, 0), strict=True):
        recorded = record.load(f"step-{step}")
        recorder.load_state(state)
        recorder.leader = recorded
        replayed = recorder.recorded_step(step, batch, None)
        if world.first:
            sides = [_used(recorded, method, step), _used(replayed, method, step)]
            if record_is == "reference":
                sides.reverse()
            step_rows = comparer.rows(step, candidate=sides[0], reference=sides[1], before=state)
            if record_is == "candidate" and step == steps[-1]:
                step_rows = _before_updates(step_rows, split_rows(recorder.plan, step, batch))
            rows += step_rows
        state = {name.removeprefix("updated/"): x for name, x in recorded.items() if name.startswith("updated/")}
    return rows


def _used(tensors: Mapping[str, Tensor], method: Method[Any], step: int) -> Mapping[str, Tensor]:
    """The fast twin skips a teacher that nothing uses at this step, and the plain twin does not."""
    if method.needs_teacher(step):
        return tensors
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("teacher/")}


def _before_updates(rows: list[Row], further: list[Row]) -> list[Row]:
    place = next(place for place, row in enumerate(rows) if row.name.startswith("updated/"))
    return [*rows[:place], *further, *rows[place:]]


def _setup(built: BuiltRun) -> str:
    settings = built.resolved.settings
    return f"{settings.method['name']} on {settings.backbone.name}, batches of {settings.train.batch_size}"


def _notes(built: BuiltRun, rows: list[Row], tolerances: Tolerances, precision: str) -> list[str]:
    notes = []
    if precision != "fp64":
        notes.append(BLIND_SPOTS[precision])
        if has_kinks(built.method):
            allowed = tolerances.kinked_gradient
            notes.append(f"Rounding can tip a ReLU or an ordering here, so gradients may differ by {allowed:g}.")
    if any("running_mean" in row.name for row in rows):
        size = built.resolved.settings.micro_batch_size
        notes.append(f"BatchNorm sees micro-batches of {size}, as in the candidate.")
    if any(row.name.startswith("updated/older.") for row in rows):
        notes.append("Both sides learn from a teacher that is one step old, as tspipe does.")
    unchecked = {row.name for row in rows if row.name.startswith("gradient/") and row.tolerance >= 1}
    if unchecked:
        notes.append(f"{len(unchecked)} gradients are too small beside the others to be checked in {precision}.")
    if built.layout.schedule == "tspipe" and built.layout.devices > 1:
        notes.append("A replay does not work ahead as tspipe does; align without --against checks that.")
    return notes
