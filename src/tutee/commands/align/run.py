"""`tutee align`: one side records a few steps, the other replays them, and their tensors are compared."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tutee.commands.align.record import Record
from tutee.commands.align.recorder import Recorder
from tutee.commands.align.replay import check_against, check_record
from tutee.commands.align.result import Alignment
from tutee.commands.align.tolerances import tolerances_for
from tutee.config.tables import Table
from tutee.data.sources.memory import Encoded
from tutee.data.sources.source import Source
from tutee.parallel.choose import make_plan
from tutee.parallel.launch import launch
from tutee.parallel.world import joined, launched
from tutee.system.errors import InputError, UnreadableImage
from tutee.system.outputs import OutputFolder
from tutee.system.terminal import is_first_rank
from tutee.training.build import build_run, step_inputs
from tutee.training.given import Given
from tutee.training.request import TrainingRequest
from tutee.training.trial import middle_steps, perturb, resolve_trial

_STEPS = 3
_BATCH = 8  # The reference is slow, and a fault shows in a few images.


@dataclass(frozen=True)
class AlignOptions:
    """What to do with the set-up that a request describes."""

    steps: int | None = None
    record: Path | None = None
    """Only save the set-up's tensors, in this new folder."""
    against: Path | None = None
    """Take this record as the reference."""
    only: Sequence[str] = ()
    """Compare only the tensors whose names contain one of these shell patterns."""
    tolerances: Mapping[str, float] = field(default_factory=dict)
    """Replacements for the precision's own, by name."""


@dataclass(frozen=True)
class Recorded:
    """The result where a record was made, and nothing compared."""

    folder: Path


def align(request: TrainingRequest, options: AlignOptions) -> Alignment | Recorded | None:
    """Compare or record the set-up. Only the first rank gets a result."""
    _check(options)
    steps = options.steps or _STEPS
    if options.record:
        return _record(request, options.record, steps)

    if options.against:
        alignment = check_against(request, Record(options.against), options.tolerances)
    else:
        alignment = _check_against_reference(request, steps, options.tolerances)
    if alignment and options.only:
        return alignment.only(options.only)
    return alignment


def _check(options: AlignOptions) -> None:
    if options.record and options.against:
        raise InputError("give --record or --against, not both")
    if options.against and options.steps is not None:
        raise InputError("--against replays the record's own steps; leave out --steps")
    if options.steps is not None and options.steps < 1:
        raise InputError(f"--steps must be at least 1, not {options.steps}")
    tolerances_for("fp32", options.tolerances)  # Bad ones are refused now, and not after the candidate has run.


def _record(request: TrainingRequest, folder: Path, steps: int) -> Recorded | None:
    if not is_first_rank():  # Only the first rank writes.
        record_steps(request, Record(folder), steps)
        return None
    with OutputFolder(folder, "align", request.overwrite, "--record").claimed() as output, output.writing() as draft:
        record_steps(request, Record(draft), steps)
    return Recorded(folder)


def _check_against_reference(request: TrainingRequest, steps: int, tolerances: Mapping[str, float]) -> Alignment | None:
    with tempfile.TemporaryDirectory(prefix="tutee-align-") as folder:
        record = Record(Path(folder))
        if not record_steps(request, record, steps):
            return None
        return check_record(request, record, tolerances)


def record_steps(request: TrainingRequest, record: Record, count: int) -> bool:
    """Run the set-up as given, through its real plan. Return True on the rank that wrote the record."""
    resolved = resolve_trial(request.with_defaults(_small_defaults(request.given)))
    # Only so many images are used, so the record can hold them all.
    resolved.inputs.train = _in_memory(resolved.inputs.train, count * resolved.settings.train.batch_size)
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


def _small_defaults(given: Given) -> Table:
    """Return a small batch that the ranks can share, and fp32 even on CUDA, since it reveals the most."""
    started = launched()
    ranks = started.total if started else given.runtime.devices or 1
    two_micro_batches = 2 * (given.runtime.micro_batch_size or 0)
    batch_size = max(math.lcm(_BATCH, ranks), two_micro_batches)
    return {"train": {"batch_size": batch_size}, "runtime": {"precision": "fp32"}}


def _in_memory(source: Source, count: int) -> Encoded:
    contents = []
    for number in source.spread(count):
        try:
            contents.append(source.read_content(number))
        except UnreadableImage:
            contents.append(b"")
    return Encoded(contents)
