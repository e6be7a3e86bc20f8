"""What a run says before it trains: the remarks about its data and settings, its plan, and a dry run's estimate."""

import logging
from datetime import timedelta

from tutee.config.timeline import Length
from tutee.data.order import warn_of_slow_shuffle
from tutee.system import terminal
from tutee.system.errors import some
from tutee.training.build import BuiltRun
from tutee.training.description import describe
from tutee.training.estimate import Estimate, estimate
from tutee.training.opening import OpenedRun
from tutee.training.optimizers import warn_of_implausible_rate
from tutee.training.planning import expected_seconds
from tutee.training.request import TrainingRequest
from tutee.training.resume import has_more_time

logger = logging.getLogger(__name__)


def announce(request: TrainingRequest, opened: OpenedRun, built: BuiltRun) -> None:
    """Print the remarks that were held back, and then the plan."""
    with opened.remarks.collecting():
        _warn_of_likely_mistakes(built)
    if request.display.data_notices:
        opened.remarks.log_notices()
    opened.remarks.log_warnings()

    terminal.fields(describe(built, request.given.time))
    finished = opened.resumed.finished_summary if opened.resumed else None
    if finished and has_more_time(request.given, finished):
        terminal.say(
            "The run keeps its input size, blocks and images. A new one would choose them for the longer time."
        )


def _warn_of_likely_mistakes(built: BuiltRun) -> None:
    resolved = built.resolved
    resolved.inputs.survey.warn_of_blanks_and_repeats()
    warn_of_slow_shuffle(resolved.inputs.train, resolved.settings.data.shuffle)
    warn_of_implausible_rate(resolved.settings.optimizer)
    for concern in built.method.concerns():
        logger.warning(concern)
    ignored = sorted(resolved.copied & built.method.ignored_settings())
    if ignored:
        logger.warning(f"{built.method.name} with these settings does not use {some(ignored)}.")


def announce_estimate(request: TrainingRequest, opened: OpenedRun, built: BuiltRun, cost: Estimate | None) -> None:
    """Print the time and the memory that the run would take. `cost` is that of a step, if one has been timed."""
    with terminal.waiting("Trying a step"):
        cost = cost or estimate(built)
        seconds = request.given.time or expected_seconds(built, cost, _steps_left(opened, built))
    time = f"about {timedelta(seconds=round(seconds))}, at {cost.step_seconds:.2g} s a step"
    memory = f"{cost.memory_bytes / 2**30:.2g} GB of memory for the training's tensors on each device"
    terminal.fields({"Estimate": f"{time}; {memory}"})


def _steps_left(opened: OpenedRun, built: BuiltRun) -> int:
    end = Length.of(built.resolved.settings, built.resolved.timeline).end or 0
    if opened.resumed and opened.resumed.summary:
        return max(0, end - opened.resumed.summary.steps)
    return end
