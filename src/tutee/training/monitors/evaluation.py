"""Scoring the weights against their baselines, choosing which to keep, and writing those to backbone/."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from tutee.evaluation.comparison import Comparison, compare
from tutee.evaluation.features import CropSet
from tutee.evaluation.iou import MaskComparison
from tutee.model_io.timm_folder import check_loads_back, write_timm_folder
from tutee.runs.folder import RunFolder
from tutee.runs.pictures import contact_sheet
from tutee.runs.report.gallery import make_gallery
from tutee.runs.summary import Selection
from tutee.system import terminal
from tutee.system.files import replacing_file
from tutee.system.migrations import DECODER
from tutee.system.tensor_files import save_checked
from tutee.training.baselines import Baselines, measure_baselines, read_baselines
from tutee.training.build import BuiltRun
from tutee.training.evaluator import Evaluator as Evaluator
from tutee.training.monitors.base import FinishedStep, LiveRun, Metrics, Monitor
from tutee.training.monitors.logs import LogMonitor
from tutee.training.monitors.unreadable import UnreadableMonitor
from tutee.training.selection import Kept, Selector

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 5.0  # For the libraries that draw the report, which are slow to import.
_KNN_IMAGES_PER_SECOND = 10_000
# The names in summary.json of the baselines that it lists, by their role.
_SUMMARISED_BASELINES = {"start": "init", "untrained": "untrained", "pixels": "pixels"}


def make_evaluator(built: BuiltRun) -> Evaluator:
    """Choose the images that judge the run, and log what cannot be judged. Call it before a plan places the method."""
    # BRIDGE: the module has the `waiting` and `counting` that the evaluator expects of a `Terminal`.
    evaluator = Evaluator(built.resolved, built.method, built.workers, cast(Any, terminal))
    for notice in evaluator.notices:
        logger.info(notice)
    return evaluator


def scored_baselines(run: RunFolder) -> Mapping[str, int]:
    """Return the checksum of each of the user's baselines that the run has scored, by its name."""
    baselines = read_baselines(run)
    return baselines.checksums if baselines else {}


@dataclass
class Evaluated:
    """The scores of the last evaluation, which is also the one that wrote backbone/."""

    step: int | None = None
    knn: dict[str, float] = field(default_factory=dict)
    knn_images: int = 0
    validation: Mapping[str, float | None] = field(default_factory=dict)
    comparison: Comparison | None = None
    selection: Selection | None = None
    segmentation: MaskComparison | None = None


def _evaluated_earlier(run: LiveRun) -> Evaluated:
    """Return what an earlier command found, as far as it still holds for this command's images."""
    summary = run.folder.read_summary() if run.folder.backbone.is_dir() else None
    if summary is None:
        return Evaluated()
    if summary.judged_on not in (None, run.resolved.inputs.evidence):
        return Evaluated(step=summary.backbone_step)
    return Evaluated(
        step=summary.backbone_step,
        knn=summary.knn,
        knn_images=summary.knn_images,
        validation=summary.validation,
        comparison=summary.comparison,
        selection=summary.selection,
        segmentation=summary.segmentation,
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
        self._kept: Kept | None = None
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
            self.latest.knn = {}
            self.latest.comparison = None

        self._baselines = measure_baselines(evaluator, self._run.folder, self._backbone())
        progress.baselines_for = evaluator.identity
        progress.baselines = self._baseline_accuracies()
        evaluator.release()
        self._unreadable.add(self._run.resolved.inputs.survey.unreadable | evaluator.unreadable)

    def _baseline_accuracies(self) -> dict[str, float]:
        evaluator = self._evaluator
        accuracies = {}
        for entry in self._baselines.predictions:
            if entry.role in _SUMMARISED_BASELINES and entry.size == evaluator.preprocessing.size:
                hits = evaluator.labels[1][entry.images] == entry.classes["knn"][0]
                hits = hits[evaluator.counted(entry.images)]
                accuracies[_SUMMARISED_BASELINES[entry.role]] = int(hits.sum()) / max(len(hits), 1)
        return accuracies

    def start(self) -> None:
        progress = self._run.progress
        if not progress.finish_seconds:
            progress.finish_seconds = self._expected_seconds()
            progress.trunk_seconds = self._evaluator.trunk.seconds

    def _expected_seconds(self) -> float:
        """Estimate the last evaluation and its report, from what the same work took on the starting weights."""
        evaluator = self._evaluator
        settings = self._run.resolved.settings.monitor
        own_images = sum(len(crops.numbers) for crops in (evaluator.bank, evaluator.queries) if crops)
        images = self._run.world.size * own_images
        seconds = 1 + evaluator.pass_seconds * images + evaluator.probe_seconds + images / _KNN_IMAGES_PER_SECOND

        sample_seconds = self._health_seconds * settings.sample / max(settings.health_images, 1)
        seconds += self._health_seconds
        if settings.report:
            seconds += sample_seconds + _REPORT_SECONDS
        if evaluator.validates:
            seconds += 3 * sample_seconds
        if evaluator.masks:
            seconds += evaluator.masks.seconds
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
        evaluator = self._evaluator
        kept = self._selector.choose(self._backbone(), self._run.progress, self._baselines)
        evaluated = Evaluated(step=self._run.progress.step, selection=kept.selection)
        if kept.bank and kept.queries:
            evaluated.knn = evaluator.knn(kept.bank, kept.queries)
            evaluated.knn_images = int(evaluator.counted(kept.queries.numbers).sum())
            evaluated.comparison = self._compare(kept)
        if evaluator.masks:
            evaluated.segmentation = evaluator.masks.compare(kept.masks + self._baselines.masks)
        evaluator.release()
        validation = self._validate() if evaluator.validates else {}
        evaluated.validation = validation

        self._write_heads()
        self._unreadable.add(evaluator.unreadable)
        self._write_backbone(kept)
        self.latest = evaluated
        if self._run.world.first and self._run.resolved.settings.monitor.report:
            self._kept = kept

        scores = {f"val_{name}": value for name, value in validation.items()}
        # The curves follow the training, whichever weights are kept.
        if evaluated.comparison:
            last_weights = 1 if kept.passed_over else 0
            scores["knn"] = evaluated.comparison.entries[last_weights].scores["knn"]
        if evaluated.segmentation:
            scores["miou"] = evaluated.segmentation.entries[len(kept.masks) - 1].miou
        return scores

    def _compare(self, kept: Kept) -> Comparison:
        """Compare the kept weights with the last ones, where those differ, and with the baselines."""
        run = self._run
        evaluator = self._evaluator
        val = run.resolved.inputs.val
        assert val and kept.bank

        baselines = self._baselines.predictions
        with_probes = run.is_at_end and any("linear" in entry.classes for entry in baselines)
        size = kept.preprocessing.size
        models = [
            evaluator.predictions("model", "this run", kept.architecture, size, kept.bank, kept.queries, with_probes)
        ]
        if kept.passed_over:
            name = f"step {run.progress.step:,}"
            own_size = evaluator.preprocessing.size
            models.append(
                evaluator.predictions("trained", name, run.resolved.architecture, own_size, *kept.passed_over)
            )
        models += sorted(baselines, key=lambda entry: entry.role in ("untrained", "pixels"))
        bank_images = len(kept.bank.numbers)
        return compare(models, evaluator.labels[1], val.groups(), evaluator.classes, bank_images, val.twinned())

    def _validate(self) -> dict[str, float]:
        """Return the method's own scores, and show its pictures."""
        state = self._run.train_step.state("student.", "teacher.", "method.")
        scores, self._pictures = self._evaluator.validate(state, self._run.progress.step - 1)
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

    def _write_backbone(self, kept: Kept) -> None:
        if not self._run.world.first:
            return
        # Whether it may be replaced was checked before the training.
        with self._run.folder.backbone_output(overwrite=True).writing() as draft:
            write_timm_folder(draft, kept.architecture, kept.state, kept.preprocessing)
            if self._run.is_at_end:
                check_loads_back(draft, kept.architecture, kept.state, kept.preprocessing)

    def draw_gallery(self) -> dict[str, Any]:
        """Return the report's pictures of the weights that the last evaluation kept."""
        evaluator = self._evaluator
        kept = self._kept
        assert kept
        self._kept = None

        sample = evaluator.whole_sample
        try:
            if kept.preprocessing == evaluator.preprocessing:
                model = evaluator.model(kept.state)
            else:
                with torch.random.fork_rng(devices=[]):
                    model = kept.architecture.create().to(evaluator.device).eval()
                model.load_state_dict(kept.state)
                sample = CropSet(sample.source, sample.numbers, kept.preprocessing, sample.workers)
            return make_gallery(model, sample, self._pictures, self._run.progress.step)
        finally:
            evaluator.release()
