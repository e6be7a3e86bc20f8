"""`tutee eval`: fitted models scored as they are, or any backbones measured by probes."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tutee.commands.accepted import check_accepted
from tutee.commands.evaluate_fitted import score_fitted
from tutee.commands.evaluate_probes import FineTunerFactory, probe_models, probers_for
from tutee.commands.evaluation_result import EvalResult
from tutee.commands.named_model import NamedModel
from tutee.commands.options import SharedOptions
from tutee.commands.placement import running_backbones
from tutee.config.tuning import Tuning
from tutee.model_io.locate import check_architecture_is_needed
from tutee.runs.report.page import report_output, unreadable_notes, write_eval_report
from tutee.system import messages, terminal
from tutee.system.errors import InputError

FINE_TUNING_PROBE = "finetune"


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The models, of which the others are compared with the first, and how they are measured."""

    models: Sequence[str]
    probes: Sequence[str]
    """Without any, fitted models that are given no training images are scored as they are."""
    baselines: bool
    report: Path | None
    shared: SharedOptions
    tuning: dict[str, Any] = field(default_factory=dict)
    """The fields of `Tuning` that were given."""
    fine_tuner: FineTunerFactory | None = None
    """Is handed in with the probe that fine-tunes, so that the others do not load the trainer."""


@torch.inference_mode(False)
def evaluate(options: EvalOptions) -> EvalResult:
    _check_options(options)
    shared = options.shared
    tuning = Tuning(**options.tuning)
    with contextlib.ExitStack() as stack:
        stack.enter_context(running_backbones(shared.runtime))
        said = stack.enter_context(messages.recorded())
        output = None
        if options.report:
            output = stack.enter_context(report_output(options.report, "eval", shared.overwrite).claimed())

        with terminal.waiting("Opening the models"):
            models = [NamedModel(name, shared.image_size, shared.architecture) for name in options.models]
        if not (options.probes or shared.names_images) and all(model.task for model in models):
            result = score_fitted(models, shared)
        else:
            result = probe_models(models, shared, options.probes, options.baselines, tuning, options.fine_tuner)

        result.notices = said.texts
        if output:
            result.report = os.fspath(output.path)
            with output.writing() as draft:
                notes = [*result.notices, *unreadable_notes(result.skip_reasons)]
                write_eval_report(draft, result.verdicts, result.panels, notes)
    return result


def _check_options(options: EvalOptions) -> None:
    probers_for(options.probes)
    if options.tuning and FINE_TUNING_PROBE not in options.probes:
        option = next(iter(options.tuning)).replace("_", "-")
        raise InputError(f"--{option} is for --probe {FINE_TUNING_PROBE}")
    if not options.models or len(set(options.models)) < len(options.models):
        raise InputError("name one model or more, each of them once")
    check_accepted("eval", options.shared)
    check_architecture_is_needed(options.models, options.shared.architecture)
