"""Scoring the weights against their baselines, choosing which to keep, and writing those to backbone/."""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from tutee.evaluation import suspects
from tutee.features.crops import FeatureTable
from tutee.model_io.pretrained import Pretrained
from tutee.model_io.timm_folder import check_loads_back, write_timm_folder
from tutee.runs.pictures import contact_sheet
from tutee.runs.report.gallery import make_gallery
from tutee.runs.summary import Guarded, Selection
from tutee.runs.to_label import can_be_labelled, free_table, write_to_label
from tutee.system.files import replacing_file
from tutee.system.migrations import DECODER
from tutee.system.tensor_files import save_checked
from tutee.tasks.probe_table import ProbeTable
from tutee.training.baselines import Baselines, measure_baselines
from tutee.training.evaluator import Evaluator
from tutee.training.monitors.base import FinishedStep, LiveRun, Metrics, Monitor
from tutee.training.monitors.logs import LogMonitor
from tutee.training.monitors.unreadable import UnreadableMonitor
from tutee.training.selection import Kept, Selector

_REPORT_SECONDS = 5.0  # For the libraries that draw the report, which are slow to import.


@dataclass
class Evaluated:
    """The scores of the last evaluation, which is also the one that wrote backbone/."""

    step: int | None = None
    validation: Mapping[str, float | None] = field(default_factory=dict)
    selection: Selection | None = None
    guarded: Guarded | None = None
    to_label: str | None = None
    tables: list[ProbeTable] = field(default_factory=list)
    summary_fields: dict[str, Any] = field(default_factory=dict)
    """Those that the judges fill themselves."""


def _evaluated_earlier(run: LiveRun) -> Evaluated:
    """Return what an earlier command found, as far as it still holds for this command's images."""
    summary = run.folder.read_summary() if run.folder.backbone.is_dir() else None
    if summary is None:
        return Evaluated()
    if summary.judged_on not in (None, run.resolved.inputs.evidence):
        return Evaluated(step=summary.backbone_step)
    return Evaluated(
        step=summary.backbone_step,
        validation=summary.validation,
        selection=summary.selection,
        guarded=summary.guarded,
        to_label=summary.to_label,
        tables=summary.tables,
        summary_fields={"knn": summary.knn, "knn_images": summary.knn_images},
    )


class EvaluationMonitor(Monitor):
    """Runs the evaluations. The other monitors get their scores, features and pictures of the weights from here."""

    def __init__(self, run: LiveRun, evaluator: Evaluator, logs: LogMonitor, unreadable: UnreadableMonitor) -> None:
        evaluator.spread_over(run.world)
        self.latest = _evaluated_earlier(run)
        self._run = run
        self._evaluator = evaluator
        self._logs = logs
        self._unreadable = unreadable
        self._selector = Selector(evaluator, run.folder)
        self._baselines = Baselines(identity=0)
        self._health_seconds = 0.0
        """What the last look at the features took."""
        self._kept: Pretrained | None = None
        """The weights of the last evaluation, until the report has drawn them."""
        self._pictures: Mapping[str, Tensor] = {}

    def _backbone(self) -> dict[str, Tensor]:
        """Return a copy of the weights that are evaluated and kept, under timm's names."""
        train_step = self._run.train_step
        prefix = f"{train_step.method.exported}.backbone."
        return {name.removeprefix(prefix): weight for name, weight in train_step.state(prefix).items()}

    def prepare(self) -> None:
        progress = self._run.progress
        evaluator = self._evaluator
        if progress.baselines_for != evaluator.identity:
            if progress.baselines:
                progress.notices.append(f"At step {progress.step}, the kNN monitor's images changed.")
            self.latest.tables = []
            self.latest.summary_fields = {}

        self._baselines = measure_baselines(evaluator, self._run.folder, self._backbone())
        progress.baselines_for = evaluator.identity
        progress.baselines = {}
        for judge in evaluator.judges:
            progress.baselines |= judge.levels(self._baselines.of(judge))
        self._selector.prepare()
        evaluator.release()
        self._unreadable.add(self._run.resolved.inputs.survey.unreadable | evaluator.unreadable)

    def start(self) -> None:
        progress = self._run.progress
        if not progress.finish_seconds:
            progress.finish_seconds = self._expected_seconds()
            progress.trunk_seconds = self._evaluator.trunk.seconds

    def _expected_seconds(self) -> float:
        """Estimate the last evaluation and its report, from what the same work took on the starting weights."""
        evaluator = self._evaluator
        settings = self._run.resolved.settings.monitor
        seconds = 1 + self._selector.final_seconds

        sample_seconds = self._health_seconds * settings.sample / max(settings.health_images, 1)
        seconds += self._health_seconds
        if settings.report:
            seconds += sample_seconds + _REPORT_SECONDS
        if evaluator.validator:
            seconds += 3 * sample_seconds
        return seconds

    def seconds_to_finish(self) -> float:
        progress = self._run.progress
        # After a resume, the frozen trunk's outputs have to be computed again.
        trunk_seconds = max(0.0, progress.trunk_seconds - self._evaluator.trunk.seconds)
        return progress.finish_seconds + trunk_seconds

    def feature_health(self) -> dict[str, float]:
        """Return the effective rank and the spread of the present weights' features."""
        began = time.perf_counter()
        health = self._evaluator.health(self._backbone())
        self._health_seconds = time.perf_counter() - began
        self._run.progress.health_seconds += self._health_seconds
        return health

    def after_step(self, step: FinishedStep) -> None:
        """Now and then, let the present weights compete for being kept."""
        run = self._run
        every = run.resolved.settings.monitor.select_every
        is_due = self._selector.enabled and every > 0 and run.progress.step % every == 0
        # A longer run would not share the steps of a cool-down. The last step competes in the last evaluation.
        may_compete = step.is_sound and run.progress.cooldown_from is None and not run.is_at_end
        if is_due and may_compete:
            began = time.perf_counter()
            self._selector.consider(self._backbone(), run.progress.step)
            run.budget.paused(time.perf_counter() - began)

    def evaluate(self) -> Metrics:
        run = self._run
        kept = self._selector.choose(self._backbone(), run.progress, self._baselines, final=run.is_at_end)
        evaluated = Evaluated(step=run.progress.step, selection=kept.selection, guarded=kept.guarded)
        curves = self._compare(kept, evaluated)
        self._evaluator.release()
        validation = self._validate()
        evaluated.validation = validation

        self._write_heads()
        self._unreadable.add(self._evaluator.unreadable)
        self._write_backbone(kept.weights)
        if run.is_at_end and kept.sample and not self._evaluator.judges:
            evaluated.to_label = run.world.on_first(functools.partial(self._write_to_label, kept.sample))
        self.latest = evaluated
        if run.world.first and run.resolved.settings.monitor.report:
            self._kept = kept.weights
        return {f"val_{name}": value for name, value in validation.items()} | curves

    def _compare(self, kept: Kept, evaluated: Evaluated) -> dict[str, float]:
        """Add each judge's table to `evaluated`, and return the scores of the last weights, whichever were kept."""
        curves = {}
        for place, judge in enumerate(self._evaluator.judges):
            if not judge.has_held_out:
                continue
            own = [kept.measurements[place]]
            if kept.passed_over:
                own.append(kept.passed_over[place])
            baselines = sorted(self._baselines.of(judge), key=lambda entry: entry.role in ("untrained", "pixels"))
            table = judge.compare([*own, *baselines])
            evaluated.tables.append(table)
            evaluated.summary_fields |= judge.summary_fields(own[0])
            curves[judge.curve] = table.standings()[len(own) - 1].score
        return curves

    def _validate(self) -> dict[str, float]:
        """Return the method's own scores, if it has any, and show its pictures."""
        run = self._run
        validator = self._evaluator.validator
        if validator is None:
            return {}
        state = run.train_step.state("student.", "teacher.", "method.")
        scores, self._pictures = validator.validate(state, run.progress.step - 1, self._evaluator.sample, run.world)
        if self._pictures:
            self._logs.picture("validation", contact_sheet(list(self._pictures.values())))
        return scores

    def _write_heads(self) -> None:
        """Write what the method's inference needs beside the backbone."""
        train_step = self._run.train_step
        method = train_step.method
        if not (method.inference or method.keeps_heads):
            return
        heads = [f"student.{name}" for stage in method.student.heads() for name in stage.state_dict()]
        state = train_step.state(*heads, "method.")
        if self._run.world.first:
            tensors = {name.removeprefix("student."): tensor for name, tensor in state.items()}
            with replacing_file(self._run.folder.decoder) as draft:
                save_checked(tensors, draft, DECODER.metadata())

    def _write_backbone(self, kept: Pretrained) -> None:
        if not self._run.world.first:
            return
        # Whether it may be replaced was checked before the training.
        with self._run.folder.backbone_output(overwrite=True).writing() as draft:
            write_timm_folder(draft, kept.architecture, kept.state, kept.preprocessing)
            if self._run.is_at_end:
                check_loads_back(draft, kept.architecture, kept.state, kept.preprocessing)

    def _write_to_label(self, sample: FeatureTable) -> str | None:
        """Choose among these training images, and return the name of the table."""
        inputs = self._run.resolved.inputs
        layout = self._run.resolved.settings.data
        if not can_be_labelled(layout):
            return None
        chosen = suspects.to_label(sample.values, np.arange(len(sample.numbers)), np.empty(0, np.int64))
        file = free_table(self._run.folder.path)
        write_to_label(file, inputs.train, inputs.val, chosen._replace(rows=sample.numbers[chosen.rows]), layout)
        return file.name

    def draw_gallery(self) -> dict[str, Any]:
        """Return the report's pictures of the weights that the last evaluation kept."""
        evaluator = self._evaluator
        kept = self._kept
        assert kept
        self._kept = None

        extractor = evaluator.extractor(evaluator.backbone(kept.state))
        try:
            return make_gallery(extractor, evaluator.whole_sample, self._pictures, self._run.progress.step)
        finally:
            evaluator.release()
