"""Keeping summary.json up to date."""

from tutee.nets.backbones.architecture import AS_INIT
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Status, Summary
from tutee.training.monitors.base import LiveRun, Metrics, Monitor
from tutee.training.monitors.evaluation import EvaluationMonitor


class SummaryMonitor(Monitor):
    """Writes the summary at the start, at each evaluation and at the end."""

    def __init__(self, run: LiveRun, evaluation: EvaluationMonitor, remarks: list[str]) -> None:
        """`remarks` are what was said about the data and the settings at the start."""
        self._run = run
        self._evaluation = evaluation
        self._remarks = remarks

    def start(self) -> None:
        self._write("running")

    def evaluate(self) -> Metrics:
        self._write("running")
        return {}

    def end(self, status: Status) -> None:
        self._write(status)

    def _write(self, status: Status) -> None:
        run = self._run
        if run.world.first:
            summary = self._summary(status)
            run.folder.write_summary(summary, Assessment.by(run.resolved.method_type, run.resolved.settings, summary))

    def _summary(self, status: Status) -> Summary:
        resolved = self._run.resolved
        progress = self._run.progress
        evaluated = self._evaluation.latest
        backbone = resolved.settings.backbone
        return Summary(
            status=status,
            method=resolved.settings.method["name"],
            backbone=resolved.architecture.name if backbone.name == AS_INIT else backbone.name,
            images=len(resolved.inputs.train),
            steps=progress.step,
            planned_steps=self._run.planned_steps,
            train_seconds=round(progress.seconds, 2),
            loss=self._run.loss,
            backbone_step=evaluated.step,
            validation=dict(evaluated.validation),
            held_out=resolved.inputs.val is not None,
            init=backbone.init,
            baselines=progress.baselines,
            health=progress.health,
            health_at_start=progress.health_at_start,
            health_seconds=round(progress.health_seconds, 2),
            collapse=progress.collapse,
            symptom=progress.symptom,
            skipped_files=sorted(progress.unreadable),
            skip_reasons=progress.unreadable,
            skipped_steps=progress.skipped_steps,
            warnings=self._remarks,
            notices=progress.notices,
            selection=evaluated.selection,
            guarded=evaluated.guarded,
            to_label=evaluated.to_label,
            time_budget=progress.budget,
            tables=evaluated.tables,
            judged_on=resolved.inputs.evidence,
            **evaluated.summary_fields,
        )
