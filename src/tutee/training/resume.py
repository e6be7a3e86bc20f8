"""Deciding whether a command continues the run that is already in its folder, and from which checkpoint."""

import json
import os
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tutee.config.settings import RECIPE_SECTIONS, Layout, Train
from tutee.config.tables import LENGTHS, Table, flatten, merge, validate, with_added
from tutee.config.timeline import Length, Timeline
from tutee.data.sources.manifest import is_whole, manifest_bytes, manifest_difference
from tutee.request import Request
from tutee.runs import checkpoints
from tutee.runs.checkpoints import Progress
from tutee.runs.folder import RunFolder
from tutee.runs.loggers import read_metrics
from tutee.runs.summary import Summary
from tutee.system.errors import InputError, some
from tutee.system.files import write_bytes
from tutee.training.inputs import OpenedInputs
from tutee.training.planning import beneath
from tutee.training.resolve import ResolvedRun, resolve

# Data and trained models are compared by content, so they may move. The limit only decides when a run gives up.
_FREE = (
    *(f"data.{name}" for name in (*Layout.model_fields, "max_unreadable")),
    "backbone.init",
    "teacher.model",
)
_LENGTH = {f"train.{name}" for name in (*LENGTHS, "horizon", "hold_from")}


def _recipe(table: Table) -> dict[str, Any]:
    flat = flatten(json.loads(json.dumps({name: table.get(name, {}) for name in RECIPE_SECTIONS})))
    return {name: value for name, value in flat.items() if name not in _FREE}


def has_more_time(request: Request, summary: Summary) -> bool:
    return (request.asked("train.time") or 0) > (summary.time_budget or summary.train_seconds)


def _new_length(request: Request, stored: Train, images: int, run: RunFolder) -> Table | None:
    """The `train` settings of a run that may change its length: one that holds its rate, or one that has finished."""
    timeline, summary = Timeline.of(stored, images), run.read_summary()
    had = stored.steps or (stored.epochs or 1) * timeline.steps_per_epoch
    wanted = request.asked("train.steps") or (request.asked("train.epochs") or 0) * timeline.steps_per_epoch
    if stored.hold_from is not None:
        if 0 < wanted < had:
            raise InputError(f"{run.path} is planned for {had:,} steps, and can only grow; give a new --out")
        return {"steps": wanted or had, "horizon": timeline.steps, "hold_from": stored.hold_from}
    if summary and summary.status == "finished" and (wanted > had or has_more_time(request, summary)):
        return {"steps": wanted or had + 1, "horizon": timeline.steps, "hold_from": had}  # The cosine stays as it was.
    return None


def _check_images(inputs: OpenedInputs, run: RunFolder) -> None:
    if not is_whole(run.manifest):
        if zlib.crc32(listed := manifest_bytes(inputs.train)) != run.read_origin().get("images_crc32"):
            raise InputError(
                f"{run.manifest} is missing or damaged, so these images cannot be shown to be the run's; "
                "restore it, or give a new --out with --init"
            )
        if os.environ.get("RANK", "0") == "0":
            write_bytes(run.manifest, listed)
        run.notices.append(f"{run.manifest} was missing or damaged, and is rebuilt.")
    elif difference := manifest_difference(run.manifest, inputs.train):
        raise InputError(f"{run.path} was trained on other images: {difference}; give a new --out")


def resolve_resumed(request: Request, inputs: OpenedInputs, run: RunFolder) -> tuple[ResolvedRun, list[str]]:
    """The stored recipe with this command's runtime, and notices of what changed.

    Only settings that either command gave are compared, so that a run outlives a change of defaults.
    """
    _check_images(inputs, run)
    origin = run.read_origin()
    for option, checksum in inputs.checksums().items():
        if option not in inputs.gone and checksum != origin["checksums"][option]:
            began = "other weights" if checksum else "a model"
            raise InputError(f"{run.path} began with {began} for {option}; repeat it, or give a new --out")
    stored, chosen = with_added(run.read_settings(), request.method_type.Options), origin.get("chosen", {})
    length = _new_length(request, validate(Train, stored["train"], "train"), len(inputs.train), run)
    given = beneath(chosen, request)
    old, new = _recipe(stored), _recipe(resolve(request, inputs, given).settings.table())
    asked = _recipe(request.given).keys() | _recipe(origin["request"]).keys() | {"method.name"}
    if request.asked("train.time") and length is None:
        if not ((summary := run.read_summary()) and summary.status == "finished"):
            raise InputError(f"{run.path} was started without --time; let it finish first, or give a new --out")
        length = {}
    if changed := [
        name for name in sorted(asked if length is None else asked - _LENGTH) if old.get(name) != new.get(name)
    ]:
        if set(changed) <= _LENGTH and run.backbone.is_dir() and not run.read_summary():
            raise InputError(f"{run.summary} is missing or damaged; repeat the run's own length first, to rebuild it")
        listed = (f"{name} was {old.get(name, 'not set')} and is now {new.get(name, 'not set')}" for name in changed)
        raise InputError(f"{run.path} has another recipe: {some(listed)}; repeat its settings, or give a new --out")
    recipe = {name: stored.get(name, {}) for name in RECIPE_SECTIONS}
    selecting = {
        "monitor": {name: stored["monitor"][name] for name in ("select", "select_every")}
    }  # Decides what is kept.
    given = merge(beneath(merge(chosen, selecting, recipe), request), {"train": length or {}})
    if request.asked("runtime.precision") in (None, "auto"):
        given = merge(given, {"runtime": {"precision": stored["runtime"]["precision"]}})
    # The recipe is the stored one, which an earlier release may have accepted with settings that have no effect.
    resolved = resolve(replace(request, spelt_out=frozenset(), copied=frozenset()), inputs, given)
    before, now = stored.get("runtime", {}), resolved.settings.table()["runtime"]
    notices = [
        f"runtime.{name} changed from {before.get(name, 'its default')} to {now.get(name, 'its default')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name) and name != "workers"
    ]
    return resolved, notices


def resume_point(
    request: Request, run: RunFolder, length: Length, warn: Callable[[str], None]
) -> tuple[Path | None, Progress]:
    """The newest checkpoint or, for a run that is to grow, the one from before its cool-down."""
    path, progress = checkpoints.newest(run.checkpoints, warn) or (None, Progress())
    budget, fixed = request.asked("train.time"), request.asked("train.steps") or request.asked("train.epochs")
    if progress.end is None and not progress.budget and path:  # Its steps were counted, and not its commands.
        progress.spent = max(progress.spent, progress.seconds)
    if progress.end is not None and progress.cooldown_from is not None:
        longer = (length.end or 0) > progress.end if fixed else (budget or 0) > (progress.budget or progress.spent)
        if not longer:
            return path, progress
        spent = max(progress.spent, progress.budget or 0) if progress.step == progress.end else progress.spent
        path, progress = checkpoints.rewind(run.checkpoints, progress.cooldown_from)
        progress.cooldown_from, progress.end, progress.spent = None, None, spent
    if not path:
        if done := read_metrics(run.metrics):
            warn(f"{run.path} reached step {done[-1]['step']:,} but has no checkpoint, so it starts again from step 0.")
        progress.budget = run.read_origin()["request"].get("train", {}).get("time")
    progress.budget = None if fixed or length.hold_from is None else budget or progress.budget
    if not progress.budget and (length.cooldown_from or progress.step) < progress.step:
        raise InputError(
            f"{run.path} is past the step where {length.end:,} steps would cool down; give more, or --time"
        )
    return path, progress
