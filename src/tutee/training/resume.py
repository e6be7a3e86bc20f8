"""Deciding whether a command continues the run that is already in its folder, and from which checkpoint."""

import json
import logging
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tutee.config.settings import RECIPE_SECTIONS, Layout, Train
from tutee.config.tables import LENGTHS, Table, flatten, merge, validate
from tutee.config.timeline import Length, Timeline
from tutee.data.sources.manifest import is_whole, manifest_bytes, manifest_difference
from tutee.runs import checkpoints
from tutee.runs.checkpoints import Progress
from tutee.runs.folder import Origin, RunFolder
from tutee.runs.loggers import read_metrics
from tutee.runs.summary import Summary
from tutee.system.errors import InputError, some
from tutee.system.files import write_bytes
from tutee.system.terminal import is_first_rank
from tutee.training.given import Given
from tutee.training.inputs import OpenedInputs
from tutee.training.request import TrainingRequest
from tutee.training.resolve import ResolvedRun, resolve

logger = logging.getLogger(__name__)

# Data and trained models are compared by content, so they may move. The limit only decides when a run gives up.
_MAY_CHANGE = {
    *(f"data.{name}" for name in Layout.model_fields),
    "data.max_unreadable",
    "backbone.init",
    "teacher.model",
}
_SELECTION = ("select", "select_every", "guard_images")
_LENGTH = {f"train.{name}" for name in (*LENGTHS, "horizon", "hold_from")}


@dataclass(frozen=True)
class Resumed:
    """A run that this command continues."""

    resolved: ResolvedRun
    """Its stored recipe, with this command's runtime."""
    summary: Summary | None
    runtime_changes: list[str]

    @property
    def finished_summary(self) -> Summary | None:
        """The summary, if the run had reached its end."""
        return self.summary if _has_finished(self.summary) else None


class StartingPoint(NamedTuple):
    """Where the training goes on from."""

    checkpoint: Path | None
    progress: Progress


def has_more_time(given: Given, summary: Summary) -> bool:
    return (given.time or 0) > (summary.time_budget or summary.train_seconds)


def resume(request: TrainingRequest, inputs: OpenedInputs, run: RunFolder) -> Resumed:
    """Return the run that is in the folder, or refuse a request with other images, models or another recipe."""
    origin = run.origin()
    _check_images(inputs, run, origin)
    _check_models(inputs, run, origin)

    stored = run.read_settings()
    summary = run.read_summary()
    length = _new_length(request.given, validate(Train, stored["train"], "train"), len(inputs.train), run, summary)
    asked_now = resolve(request, inputs, origin.chosen).settings.table()
    if request.given.time and length is None:
        if not _has_finished(summary):
            raise InputError(f"{run.path} was started without --time; let it finish first, or give a new --out")
        length = {}

    # Only the settings that either command gave are compared, so that a run outlives a change of defaults.
    compared = {"method.name", *_recipe(request.given.table), *_recipe(origin.request)}
    if length is not None:
        compared -= _LENGTH
    _check_same_recipe(compared, _recipe(stored), _recipe(asked_now), run, summary)

    given = _stored_recipe(request.given, stored, origin, length or {})
    # An earlier release may have accepted this recipe with settings that have no effect, so none counts as spelt out.
    resolved = resolve(replace(request, given=given, spelt_out=frozenset(), copied=frozenset()), inputs)
    changes = _runtime_changes(stored.get("runtime", {}), resolved.settings.table()["runtime"])
    return Resumed(resolved, summary, changes)


def _has_finished(summary: Summary | None) -> bool:
    return summary is not None and summary.status == "finished"


def _check_images(inputs: OpenedInputs, run: RunFolder, origin: Origin) -> None:
    if is_whole(run.manifest):
        difference = manifest_difference(run.manifest, inputs.train)
        if difference:
            raise InputError(f"{run.path} was trained on other images: {difference}; give a new --out")
        return

    manifest = manifest_bytes(inputs.train)
    if zlib.crc32(manifest) != origin.images_crc32:
        raise InputError(
            f"{run.manifest} is missing or damaged, so these images cannot be shown to be the run's; "
            "restore it, or give a new --out with --init"
        )
    if is_first_rank():
        write_bytes(run.manifest, manifest)
    logger.warning(f"{run.manifest} was missing or damaged, and is rebuilt.")


def _check_models(inputs: OpenedInputs, run: RunFolder, origin: Origin) -> None:
    for option, checksum in inputs.checksums().items():
        if option not in inputs.gone and checksum != origin.checksums[option]:
            began_with = "other weights" if checksum else "a model"
            raise InputError(f"{run.path} began with {began_with} for {option}; repeat it, or give a new --out")


def _new_length(given: Given, stored: Train, images: int, run: RunFolder, summary: Summary | None) -> Table | None:
    """Return the `train` settings of a run that may change its length, as it holds its rate or has finished."""
    timeline = Timeline.of(stored, images)
    planned = stored.steps or (stored.epochs or 1) * timeline.steps_per_epoch
    wanted = given.steps or (given.epochs or 0) * timeline.steps_per_epoch
    if stored.hold_from is not None:
        if 0 < wanted < planned:
            raise InputError(f"{run.path} is planned for {planned:,} steps, and can only grow; give a new --out")
        return {"steps": wanted or planned, "horizon": timeline.steps, "hold_from": stored.hold_from}

    if summary and _has_finished(summary) and (wanted > planned or has_more_time(given, summary)):
        # The cosine stays as it was, and a held rate follows it.
        return {"steps": wanted or planned + 1, "horizon": timeline.steps, "hold_from": planned}
    return None


def _recipe_sections(table: Table) -> Table:
    return {section: table.get(section, {}) for section in RECIPE_SECTIONS}


def _recipe(table: Table) -> dict[str, Any]:
    """Return the settings that must stay as they were, as {"section.key": value} in JSON's types."""
    settings = flatten(json.loads(json.dumps(_recipe_sections(table))))
    return {name: value for name, value in settings.items() if name not in _MAY_CHANGE}


def _check_same_recipe(names: set[str], old: Table, new: Table, run: RunFolder, summary: Summary | None) -> None:
    changed = sorted(name for name in names if old.get(name) != new.get(name))
    if not changed:
        return
    if set(changed) <= _LENGTH and run.backbone.is_dir() and summary is None:
        raise InputError(f"{run.summary} is missing or damaged; repeat the run's own length first, to rebuild it")
    changes = [f"{name} was {old.get(name, 'not set')} and is now {new.get(name, 'not set')}" for name in changed]
    raise InputError(f"{run.path} has another recipe: {some(changes)}; repeat its settings, or give a new --out")


def _stored_recipe(given: Given, stored: Table, origin: Origin, length: Table) -> Given:
    """Return this command's settings over all that the run has stored about what it trains and keeps."""
    selection = {name: value for name, value in stored["monitor"].items() if name in _SELECTION}
    kept = merge(origin.chosen, {"monitor": selection}, _recipe_sections(stored))
    table = merge(given.over_choices(kept).table, {"train": length})
    if given.precision in (None, "auto"):
        table = merge(table, {"runtime": {"precision": stored["runtime"]["precision"]}})
    return Given.of(table)


def _runtime_changes(before: Table, now: Table) -> list[str]:
    return [
        f"runtime.{name} changed from {before.get(name, 'its default')} to {now.get(name, 'its default')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name) and name != "workers"
    ]


def starting_point(given: Given, run: RunFolder, length: Length) -> StartingPoint:
    """Return the newest checkpoint or, for a run that is to grow, the one from before its cool-down."""
    newest = checkpoints.newest(run.checkpoints)
    if newest is None:
        start = StartingPoint(None, _first_progress(run))
    else:
        start = StartingPoint(newest.path, newest.progress)
        progress = newest.progress
        if progress.end is None and not progress.budget:  # Only its steps were timed, and not its commands.
            progress.spent = max(progress.spent, progress.seconds)
        if progress.end is not None and progress.cooldown_from is not None:
            if not _asks_for_more(given, length, progress):
                return start
            start = _before_cooldown(run, progress)
    _set_budget(given, length, start.progress, run)
    return start


def _first_progress(run: RunFolder) -> Progress:
    rows = read_metrics(run.metrics)
    if rows:
        reached = rows[-1]["step"]
        logger.warning(f"{run.path} reached step {reached:,} but has no checkpoint, so it starts again from step 0.")
    return Progress(budget=Given.of(run.origin().request).time)


def _asks_for_more(given: Given, length: Length, progress: Progress) -> bool:
    if given.steps or given.epochs:
        return (length.end or 0) > (progress.end or 0)
    return (given.time or 0) > (progress.budget or progress.spent)


def _before_cooldown(run: RunFolder, latest: Progress) -> StartingPoint:
    """Go back to where the cool-down began. The time that was spent since then still counts."""
    assert latest.cooldown_from is not None
    spent = latest.spent
    if latest.step == latest.end:
        spent = max(spent, latest.budget or 0)
    path, progress = checkpoints.rewind(run.checkpoints, latest.cooldown_from)
    return StartingPoint(path, replace(progress, cooldown_from=None, end=None, spent=spent))


def _set_budget(given: Given, length: Length, progress: Progress, run: RunFolder) -> None:
    """The clock ends a run that holds its rate, unless this command names its steps or epochs."""
    if given.steps or given.epochs or length.hold_from is None:
        progress.budget = None
    elif given.time:
        progress.budget = given.time

    is_past_cooldown = length.cooldown_from and length.cooldown_from < progress.step
    if is_past_cooldown and not progress.budget:
        raise InputError(
            f"{run.path} is past the step where {length.end:,} steps would cool down; give more, or --time"
        )
