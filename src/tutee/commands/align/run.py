"""`tutee align`: one side records a few steps, the other replays them, and their tensors are compared."""

import fnmatch
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from tutee.commands.align.compare import Comparer, Row
from tutee.commands.align.record import Record, ran_on
from tutee.commands.align.recorder import Recorder
from tutee.commands.align.splitting import split_rows
from tutee.commands.align.tolerances import BLIND_SPOTS, Tolerances, coarser, tolerances_for
from tutee.config.settings import RECIPE_SECTIONS
from tutee.config.tables import flatten, merge
from tutee.data.sources.memory import Encoded
from tutee.nets.backbones.families import has_batch_norm
from tutee.parallel.choose import make_plan
from tutee.parallel.launch import launch
from tutee.parallel.layout import Layout
from tutee.parallel.world import World, joined, launched
from tutee.request import Request
from tutee.system.errors import InputError, UnreadableImage, some
from tutee.system.outputs import OutputFolder
from tutee.training.build import BuiltRun, build_run, step_inputs
from tutee.training.networks import build_method
from tutee.training.trial import middle_steps, perturb, resolve_trial

_BATCH = 8  # The reference is slow, and a fault shows in a few images.
_CPU = torch.device("cpu")


def record_steps(request: Request, record: Record, count: int) -> bool:
    """Run the set-up as given, through its real plan. True on the rank that wrote the record."""
    runtime = request.given.get("runtime", {})
    ranks = (launched() or (runtime.get("devices", 1),))[0]
    small: dict[str, Any] = {
        "train": {"batch_size": max(math.lcm(_BATCH, ranks), 2 * runtime.get("micro_batch_size", 0))}
    }
    small["runtime"] = {"precision": "fp32"}  # On CUDA too, since it reveals the most.
    resolved = resolve_trial(replace(request, given=merge(small, request.given)))
    source, contents = resolved.inputs.train, []
    for number in source.spread(count * resolved.settings.train.batch_size):
        try:
            contents.append(source.read_content(number))
        except UnreadableImage:
            contents.append(b"")
    resolved.inputs.train = Encoded(contents)  # Only these images are used, so the record can hold them all.
    built = build_run(resolved)
    if built.needs_launch:
        return launch(built.layout.devices, record_steps, request, record, count)
    perturb(built.method)
    steps = middle_steps(resolved.timeline, count)
    with joined(built.device) as world:
        recorder = Recorder(make_plan(built.method, world, built.layout))
        start = recorder.state(everywhere=False)
        world.on_first(lambda: record.save("start", start))
        for step, inputs in zip(steps, step_inputs(resolved, recorder.plan, steps, built.workers), strict=True):
            tensors = recorder.recorded_step(step, *inputs)
            if world.first:
                record.save(f"step-{step}", tensors)
        world.on_first(lambda: record.finish(resolved, built.layout, world.device, steps))
        return world.first


def _replay(built: BuiltRun, world: World, record: Record, limits: Tolerances, leads: str) -> tuple[list[Row], bool]:
    """The rows, on the first rank, and whether the networks have kinks. The record `leads` as that side."""
    comparer = Comparer(built.method, limits)
    recorder = Recorder(make_plan(built.method, world, built.layout))
    recorded = record.description()["steps"]
    steps, state, rows = range(recorded[0], recorded[-1] + 1), record.load("start"), []
    for step, (batch, _) in zip(steps, step_inputs(built.resolved, recorder.plan, steps, 0), strict=True):
        recorder.load_state(state)
        recorder.leader = led = record.load(f"step-{step}")
        own = recorder.recorded_step(step, batch, None)
        if world.first:
            # The fast twin skips a teacher that nothing uses at this step, and the plain twin does not.
            sides = [
                {n: x for n, x in side.items() if built.method.needs_teacher(step) or not n.startswith("teacher/")}
                for side in (led, own)
            ]
            candidate, reference = sides if leads == "candidate" else sides[::-1]
            rows += comparer.rows(step, candidate, reference, state)
            if leads == "candidate" and step == steps[-1]:
                place = next(n for n, row in enumerate(rows) if row.step == step and row.name.startswith("updated/"))
                rows[place:place] = split_rows(recorder.plan, step, batch)
        state = {name.removeprefix("updated/"): x for name, x in led.items() if name.startswith("updated/")}
    return rows, comparer.kinked


def _one_process(description: Mapping[str, Any]) -> Layout:
    """One process imitates tspipe's older teacher."""
    older_from = description["older_teacher_from"]
    return Layout() if older_from is None else Layout(schedule="tspipe", sync_steps=older_from)


def check_record(request: Request, record: Record, overrides: Mapping[str, float]) -> dict[str, Any]:
    """The record as the candidate, against one plain fp64 process on the CPU."""
    description = record.description()
    recorded = description["settings"]["runtime"]
    runtime = {
        "micro_batch_size": recorded.get("micro_batch_size"),
        "device": "cpu",
        "precision": "fp64",
        "fast": False,
    }
    resolved = record.resolved(request, runtime)
    built = BuiltRun(resolved, build_method(resolved), _CPU, _one_process(description), 0)
    limits = tolerances_for(recorded["precision"], overrides)
    rows, kinked = _replay(built, World(_CPU), record, limits, leads="candidate")
    sides = {"candidate": description["ran_on"], "reference": ran_on(resolved.settings, built.layout, _CPU)}
    return sides | _findings(built, rows, limits, recorded["precision"], kinked)


def check_against(request: Request, record: Record, overrides: Mapping[str, float]) -> dict[str, Any] | None:
    """This machine as the candidate, against the record. None on all ranks but the first."""
    description = record.description()
    if given := flatten({name: request.given.get(name, {}) for name in RECIPE_SECTIONS}).keys() - {
        "teacher.model",
        "method.name",
    }:
        raise InputError(f"--against takes the recipe and the images from the record; leave out {some(sorted(given))}")
    recorded = description["settings"]["runtime"]
    inherited = {name: recorded.get(name) for name in ("micro_batch_size", "precision", "fast", "sync_steps")}
    built = build_run(record.resolved(request, inherited | request.given.get("runtime", {})))
    method, settings = built.method, built.resolved.settings

    if request.given.get("method", {}).get("name", method.name) != method.name:
        raise InputError(f"the record is of {method.name}; leave out --method")
    recorded_micro = min(recorded.get("micro_batch_size") or math.inf, settings.train.batch_size)
    if has_batch_norm(method.student) and settings.micro_batch_size != recorded_micro:
        raise InputError(
            f"BatchNorm must see the record's micro-batches of {recorded_micro}; leave out --micro-batch-size"
        )
    if built.layout.devices == 1:
        built.layout = _one_process(description)
    elif method.has_ema_teacher and (built.layout.schedule == "tspipe") != (
        description["older_teacher_from"] is not None
    ):
        raise InputError(
            "tspipe learns from an older teacher, so both sides must use it or neither; or replay on one device"
        )
    if built.needs_launch:
        return launch(built.layout.devices, check_against, request, record, overrides)
    precision = coarser(recorded["precision"], built.resolved.settings.runtime.precision)
    limits = tolerances_for(precision, overrides)
    with joined(built.device) as world:
        rows, kinked = _replay(built, world, record, limits, leads="reference")
    sides = {
        "candidate": ran_on(built.resolved.settings, built.layout, world.device),
        "reference": f"the record: {description['ran_on']}",
    }
    return sides | _findings(built, rows, limits, precision, kinked) if world.first else None


def _findings(built: BuiltRun, rows: list[Row], limits: Tolerances, precision: str, kinked: bool) -> dict[str, Any]:
    settings, notes = built.resolved.settings, [BLIND_SPOTS[precision]]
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
    if built.layout.schedule == "tspipe" and built.layout.devices > 1:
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


def _record(request: Request, folder: Path, steps: int) -> dict[str, Any]:
    if os.environ.get("RANK", "0") != "0":  # Only the first rank writes.
        record_steps(request, Record(folder), steps)
        return {}
    with OutputFolder(folder, "align", request.overwrite, "--record").claimed() as output, output.writing() as draft:
        record_steps(request, Record(draft), steps)
    return {"record": str(folder)}


def align(
    request: Request,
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
        return _record(request, record, steps)
    if against:
        findings = check_against(request, Record(against), tolerances)
    else:
        with tempfile.TemporaryDirectory(prefix="tutee-align-") as folder:
            scratch = Record(Path(folder))
            findings = check_record(request, scratch, tolerances) if record_steps(request, scratch, steps) else None
    return verdict(findings, only) if findings else {}
