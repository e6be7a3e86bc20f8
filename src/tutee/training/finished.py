"""Whether a finished run still answers a command, or its results must be made again from its last checkpoint."""

from tutee.config.timeline import Length
from tutee.model_io.locate import lasting_name, open_pretrained
from tutee.request import Request
from tutee.runs import checkpoints
from tutee.runs.folder import RunFolder
from tutee.runs.summary import Summary
from tutee.system.errors import InputError, LaterFormat
from tutee.system.tensor_files import load_checked
from tutee.training.baselines import read_baselines
from tutee.training.resolve import ResolvedRun
from tutee.training.resume import has_more_time

_SCORED = ("queries", "bank", "mask_images", "sample")


def _is_judged(request: Request, resolved: ResolvedRun, run: RunFolder, summary: Summary) -> bool:
    """Other held-out images, labels or baselines ask for a new verdict. Leaving `--val` out does not."""
    stored, now, inputs = run.read_settings(), resolved.settings, resolved.inputs
    named = not now.data.val or list(now.data.val) == stored["data"]["val"]
    named = named and all(list(getattr(now.data, n)) == stored["data"].get(n, []) for n in ("labels", "ignore"))
    if not (named and set(now.monitor.baselines) <= set(stored["monitor"].get("baselines", ()))):
        return False
    if any(request.asked(f"monitor.{name}") not in (None, stored["monitor"].get(name)) for name in _SCORED):
        return False
    scored = baselines.checksums if (baselines := read_baselines(run)) else {}
    if any(scored.get(lasting_name(model.name)) not in (None, model.checksum()) for model in inputs.baselines):
        return False
    if summary.judged_on is None:  # The first release kept no record of what its scores came from.
        return not (inputs.val and checkpoints.any_saved(run.checkpoints))
    return (summary.held_out and not inputs.val) or summary.judged_on == inputs.evidence


def _is_whole(resolved: ResolvedRun, run: RunFolder, summary: Summary) -> bool:
    try:
        open_pretrained(run.backbone)
        run.read_assessment(summary)
        if resolved.method_type.inference or resolved.method_type.keeps_heads:
            load_checked(run.decoder, run.remedy)
    except LaterFormat:
        raise
    except InputError as error:
        run.notices.append(f"{str(error).rpartition('; ')[0] or error}. The last checkpoint rebuilds the results.")
        return False
    return True


def grows(request: Request, resolved: ResolvedRun, summary: Summary) -> bool:
    end = Length.of(resolved.settings, resolved.timeline).end or 0
    return summary.steps < end or has_more_time(request, summary)


def is_complete(request: Request, resolved: ResolvedRun, run: RunFolder, summary: Summary) -> bool:
    if summary.status != "finished" or grows(request, resolved, summary):
        return False
    return _is_judged(request, resolved, run, summary) and _is_whole(resolved, run, summary)
