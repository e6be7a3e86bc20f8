"""`tutee align`: one side records a few steps, the other replays them, and their tensors are compared."""

import fnmatch
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from tutee.alignment.compare import Comparer, Row
from tutee.alignment.record import Record, ran_on
from tutee.alignment.tolerances import BLIND_SPOTS, Tolerances, coarser, tolerances_for
from tutee.alignment.witness import Witness
from tutee.config.request import flatten, merge
from tutee.config.settings import RECIPE_SECTIONS
from tutee.data.memory import Encoded
from tutee.engine.assemble import build_method
from tutee.engine.launch import launch
from tutee.engine.layout import Layout
from tutee.engine.plans.choose import make_plan
from tutee.engine.prepare import Prepared, prepare, step_inputs
from tutee.engine.setup import Job
from tutee.engine.trial import middle_steps, perturb, trial_setup
from tutee.engine.world import World, joined, launched
from tutee.errors import InputError, UnreadableImage, some
from tutee.nets.backbone import has_batch_norm

_BATCH = 8  # The reference is slow, and a fault shows in a few images.
_CPU = torch.device("cpu")


def record_steps(job: Job, record: Record, count: int) -> bool:
    """Run the set-up as given, through its real plan. True on the rank that wrote the record."""
    runtime = job.request.get("runtime", {})
    ranks = (launched() or (runtime.get("devices", 1),))[0]
    small = {"train": {"batch_size": max(math.lcm(_BATCH, ranks), 2 * runtime.get("micro_batch_size", 0))}}
    setup = trial_setup(replace(job, request=merge(small, job.request)))
    source, contents = setup.sources.train, []
    for number in source.spread(count * setup.settings.train.batch_size):
        try:
            contents.append(source.read_content(number))
        except UnreadableImage:
            contents.append(b"")
    setup.sources.train = Encoded(contents)  # Only these images are used, so the record can hold them all.
    prepared = prepare(setup)
    if prepared.needs_launch:
        return launch(prepared.layout.devices, record_steps, job, record, count)
    perturb(prepared.method)
    steps = middle_steps(setup.timeline, count)
    with joined(prepared.device) as world:
        witness = Witness(make_plan(prepared.method, world, prepared.layout))
        start = witness.state(everywhere=False)
        world.on_first(lambda: record.save("start", start))
        for step, inputs in zip(steps, step_inputs(setup, witness.plan, steps, prepared.workers), strict=True):
            tensors = witness.witnessed_step(step, *inputs)
            if world.first:
                record.save(f"step-{step}", tensors)
        world.on_first(lambda: record.finish(setup, prepared.layout, world.device, steps))
        return world.first


def _replay(prepared: Prepared, world: World, record: Record, limits: Tolerances, leads: str) -> tuple[list[Row], bool]:
    """The rows, on the first rank, and whether the networks have kinks. The record `leads` as that side."""
    comparer = Comparer(prepared.method, limits)
    witness = Witness(make_plan(prepared.method, world, prepared.layout))
    recorded = record.description()["steps"]
    steps, state, rows = range(recorded[0], recorded[-1] + 1), record.load("start"), []
    for step, (batch, _) in zip(steps, step_inputs(prepared.setup, witness.plan, steps, 0), strict=True):
        witness.load_state(state)
        witness.leader = led = record.load(f"step-{step}")
        own = witness.witnessed_step(step, batch, None)
        if world.first:
            # The fast twin skips a teacher that nothing uses at this step, and the plain twin does not.
            sides = [
                {n: x for n, x in side.items() if prepared.method.needs_teacher(step) or not n.startswith("teacher/")}
                for side in (led, own)
            ]
            candidate, reference = sides if leads == "candidate" else sides[::-1]
            rows += comparer.rows(step, candidate, reference, state)
        state = {name.removeprefix("updated/"): x for name, x in led.items() if name.startswith("updated/")}
    return rows, comparer.kinked


def _one_process(description: Mapping[str, Any]) -> Layout:
    """One process imitates tspipe's older teacher."""
    older_from = description["older_teacher_from"]
    return Layout() if older_from is None else Layout(schedule="tspipe", sync_steps=older_from)


def check_record(job: Job, record: Record, overrides: Mapping[str, float]) -> dict[str, Any]:
    """The record as the candidate, against one plain fp64 process on the CPU."""
    description = record.description()
    recorded = description["settings"]["runtime"]
    runtime = {
        "micro_batch_size": recorded.get("micro_batch_size"),
        "device": "cpu",
        "precision": "fp64",
        "fast": False,
    }
    setup = record.setup(job, runtime)
    prepared = Prepared(setup, build_method(setup), _CPU, _one_process(description), 0)
    limits = tolerances_for(recorded["precision"], overrides)
    rows, kinked = _replay(prepared, World(_CPU), record, limits, leads="candidate")
    sides = {"candidate": description["ran_on"], "reference": ran_on(setup.settings, prepared.layout, _CPU)}
    return sides | _findings(prepared, rows, limits, recorded["precision"], kinked)


def check_against(job: Job, record: Record, overrides: Mapping[str, float]) -> dict[str, Any] | None:
    """This machine as the candidate, against the record. None on all ranks but the first."""
    description = record.description()
    if given := flatten({name: job.request.get(name, {}) for name in RECIPE_SECTIONS}).keys() - {
        "teacher.model",
        "method.name",
    }:
        raise InputError(f"--against takes the recipe and the images from the record; leave out {some(sorted(given))}")
    recorded = description["settings"]["runtime"]
    inherited = {name: recorded.get(name) for name in ("micro_batch_size", "precision", "fast", "sync_steps")}
    prepared = prepare(record.setup(job, inherited | job.request.get("runtime", {})))
    method, settings = prepared.method, prepared.setup.settings
    averaged = bool(method.teacher and method.teacher.weights())
    if job.request.get("method", {}).get("name", method.name) != method.name:
        raise InputError(f"the record is of {method.name}; leave out --method")
    recorded_micro = min(recorded.get("micro_batch_size") or math.inf, settings.train.batch_size)
    if has_batch_norm(method.student) and settings.micro_batch_size != recorded_micro:
        raise InputError(
            f"BatchNorm must see the record's micro-batches of {recorded_micro}; leave out --micro-batch-size"
        )
    if prepared.layout.devices == 1:
        prepared.layout = _one_process(description)
    elif averaged and (prepared.layout.schedule == "tspipe") != (description["older_teacher_from"] is not None):
        raise InputError(
            "tspipe learns from an older teacher, so both sides must use it or neither; or replay on one device"
        )
    if prepared.needs_launch:
        return launch(prepared.layout.devices, check_against, job, record, overrides)
    precision = coarser(recorded["precision"], prepared.setup.settings.runtime.precision)
    limits = tolerances_for(precision, overrides)
    with joined(prepared.device) as world:
        rows, kinked = _replay(prepared, world, record, limits, leads="reference")
    sides = {
        "candidate": ran_on(prepared.setup.settings, prepared.layout, world.device),
        "reference": f"the record: {description['ran_on']}",
    }
    return sides | _findings(prepared, rows, limits, precision, kinked) if world.first else None


def _findings(prepared: Prepared, rows: list[Row], limits: Tolerances, precision: str, kinked: bool) -> dict[str, Any]:
    settings, notes = prepared.setup.settings, [BLIND_SPOTS[precision]]
    if kinked and precision != "fp64":
        notes.append(
            f"Rounding can tip a ReLU or an ordering here, so gradients may differ by {limits.kinked_gradient:g}."
        )
    if any("running_mean" in row.name for row in rows):
        notes.append(f"BatchNorm sees micro-batches of {settings.micro_batch_size}, as in the candidate.")
    if any(row.name.startswith("updated/older.") for row in rows):
        notes.append("Both sides learn from a teacher that is one step old, as tspipe does.")
    if small := {row.name for row in rows if row.name.startswith("gradient/") and row.tolerance >= 1}:
        notes.append(f"{len(small)} gradients are too small beside the others to be checked in {precision}.")
    if prepared.layout.schedule == "tspipe" and prepared.layout.devices > 1:
        notes.append("A replay does not work ahead as tspipe does; align without --against checks that.")
    setting = f"{settings.method['name']} on {settings.backbone.name}, batches of {settings.train.batch_size}"
    return {"setup": setting, "notes": list(filter(None, notes)), "tolerances": asdict(limits), "rows": rows}


def verdict(findings: Mapping[str, Any], only: Sequence[str] = ()) -> dict[str, Any]:
    rows: list[Row] = findings["rows"]
    for pattern in only:
        if not any(fnmatch.fnmatchcase(row.name, f"*{pattern}*") for row in rows):
            raise InputError(f"no tensor matches '{pattern}'; --list prints their names")
    rows = [row for row in rows if not only or any(fnmatch.fnmatchcase(row.name, f"*{p}*") for p in only)]
    first = next((row.name for row in rows if not row.ok), None)
    return {"aligned": first is None, "first_divergence": first, **findings, "rows": [asdict(row) for row in rows]}


def align(
    job: Job,
    steps: int | None,
    record: Path | None = None,
    against: Path | None = None,
    only: Sequence[str] = (),
    tolerances: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """The verdict and its rows. Empty on all ranks but the first."""
    if record and against:
        raise InputError("give --record or --against, not both")
    if against and steps is not None:
        raise InputError("--against replays the record's own steps; leave out --steps")
    steps = 3 if steps is None else steps
    if steps < 1:
        raise InputError(f"--steps must be at least 1, not {steps}")
    tolerances = tolerances or {}
    tolerances_for("fp32", tolerances)  # Refused now rather than after the candidate has run.
    if record:
        Record(record).check_empty()
        return {"record": str(record)} if record_steps(job, Record(record), steps) else {}
    if against:
        findings = check_against(job, Record(against), tolerances)
    else:
        with tempfile.TemporaryDirectory(prefix="tutee-align-") as folder:
            scratch = Record(Path(folder))
            findings = check_record(job, scratch, tolerances) if record_steps(job, scratch, steps) else None
    return verdict(findings, only) if findings else {}
