"""The results in a resumed run's folder: whether they still answer a command, and whether they may be replaced."""

import logging

from tutee.config.tables import Table
from tutee.config.timeline import Length
from tutee.model_io.locate import lasting_name, open_pretrained
from tutee.runs import checkpoints
from tutee.runs.folder import RunFolder
from tutee.runs.summary import Summary
from tutee.system import terminal
from tutee.system.errors import InputError, LaterFormat
from tutee.system.tensor_files import load_checked
from tutee.training.baselines import read_baselines
from tutee.training.given import Given
from tutee.training.resolve import ResolvedRun
from tutee.training.resume import Resumed, has_more_time

logger = logging.getLogger(__name__)

# The `monitor` settings that decide which images a score comes from.
_SCORED_IMAGES = {"queries", "bank", "mask_images", "sample"}


def grows(given: Given, resumed: Resumed) -> bool:
    """Whether the run had finished, and this command gives it more steps or time."""
    summary = resumed.finished_summary
    if summary is None:
        return False
    end = Length.of(resumed.resolved.settings, resumed.resolved.timeline).end or 0
    return summary.steps < end or has_more_time(given, summary)


def is_complete(given: Given, resumed: Resumed, run: RunFolder) -> bool:
    """Whether this command has nothing left to train, score or repair."""
    summary = resumed.finished_summary
    if summary is None or grows(given, resumed):
        return False
    return _verdict_holds(given, resumed.resolved, run, summary) and _results_are_whole(resumed.resolved, run, summary)


def _verdict_holds(given: Given, resolved: ResolvedRun, run: RunFolder, summary: Summary) -> bool:
    """Other held-out images, labels or baselines ask for a new verdict. Leaving `--val` out does not."""
    if not _has_same_scoring(given, resolved, run.read_settings()):
        return False

    inputs = resolved.inputs
    stored = read_baselines(run)
    scored = stored.checksums if stored else {}
    for model in inputs.baselines:
        if scored.get(lasting_name(model.name)) not in (None, model.checksum()):
            return False

    if summary.judged_on is None:  # The first release kept no record of what its scores came from.
        return not (inputs.val and checkpoints.any_saved(run.checkpoints))
    if summary.held_out and not inputs.val:
        return True
    return summary.judged_on == inputs.evidence


def _has_same_scoring(given: Given, resolved: ResolvedRun, stored: Table) -> bool:
    data = resolved.settings.data
    if data.val and list(data.val) != stored["data"]["val"]:
        return False
    if list(data.labels) != stored["data"].get("labels", []) or list(data.ignore) != stored["data"].get("ignore", []):
        return False
    if not set(resolved.settings.monitor.baselines) <= set(stored["monitor"].get("baselines", ())):
        return False
    limits = given.monitor.model_dump(include=_SCORED_IMAGES, exclude_unset=True)
    return all(limit == stored["monitor"].get(name) for name, limit in limits.items())


def _results_are_whole(resolved: ResolvedRun, run: RunFolder, summary: Summary) -> bool:
    try:
        open_pretrained(run.backbone)
        run.read_assessment(summary)
        if resolved.method_type.inference or resolved.method_type.keeps_heads:
            load_checked(run.decoder, run.remedy)
    except LaterFormat:
        raise
    except InputError as error:
        without_remedy = str(error).rpartition("; ")[0] or error
        logger.warning(f"{without_remedy}. The last checkpoint rebuilds the results.")
        return False
    return True


def check_replaceable(resumed: Resumed, run: RunFolder, overwrite: bool) -> None:
    """Refuse to go on if the results could not be made again, or if the user has edited them."""
    has_results = run.backbone.is_dir() or resumed.finished_summary is not None
    if has_results and not checkpoints.any_saved(run.checkpoints):
        raise InputError(f"{run.path} has no checkpoint to go on from; use `tutee eval`, or a new --out with --init")
    run.report_output(overwrite).check()
    backbone = run.backbone_output(overwrite)
    # A backbone that no longer loads is damaged, and not the user's work.
    if backbone.recorded() and _backbone_loads(run):
        backbone.check()


def keep_earlier_result(run: RunFolder) -> None:
    """Copy the result of a finished run that is about to train on."""
    summary = run.read_summary()
    if summary and _backbone_loads(run):
        folder = run.keep_result(summary.steps)
        terminal.say(f"The result after {summary.steps:,} steps is kept in {folder}.")


def _backbone_loads(run: RunFolder) -> bool:
    try:
        open_pretrained(run.backbone)
    except InputError:
        return False
    return True
