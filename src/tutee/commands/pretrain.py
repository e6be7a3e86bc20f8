"""`tutee pretrain` and `tutee adapt`: train a run, and say what came of it."""

from datetime import timedelta

from tutee.model_io.locate import open_pretrained
from tutee.model_io.timm_folder import loading_snippet
from tutee.runs.folder import RunFolder
from tutee.runs.messages import result_lines
from tutee.runs.summary import Summary
from tutee.system import terminal
from tutee.system.errors import InputError
from tutee.training.request import TrainingRequest
from tutee.training.stages import TrainingResult, train


def pretrain(request: TrainingRequest) -> TrainingResult:
    """Start or resume the run in `request.out`. A dry run only prints its plan."""
    if request.out is None and not request.dry_run:
        raise InputError("give the run's folder with --out")
    if request.adapting:
        request = request.with_adapt_defaults()
    result = train(request)

    summary = result.summary
    if summary and request.out and terminal.is_first_rank():
        with request.display.showing():
            if not result.was_complete:
                duration = timedelta(seconds=round(summary.train_seconds))
                terminal.say(f"Finished {summary.steps:,} steps in {duration}.", "bold")
            _say_result(RunFolder(request.out), summary)
    return result


def _say_result(run: RunFolder, summary: Summary) -> None:
    for line in result_lines(summary, run.read_assessment(summary), run.path):
        terminal.say(line)
    if run.report.is_file():
        terminal.say(f"Open {run.report} for the curves and pictures.")
    terminal.say(f"The backbone is in {run.backbone}. To use it:\n")
    terminal.say(loading_snippet(run.backbone, open_pretrained(run.backbone)), "cyan")
