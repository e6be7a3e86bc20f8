"""Everything that a run shows and writes, apart from its checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tutee.data.augment.views import Batch
from tutee.evaluation.comparison import Comparison, compare
from tutee.evaluation.features import CropSet
from tutee.evaluation.iou import MaskComparison
from tutee.model_io.timm_folder import check_loads_back, write_timm_folder
from tutee.nets.backbones.architecture import AS_INIT
from tutee.parallel.spans import trace
from tutee.runs.assessment import Assessment
from tutee.runs.checkpoints import Progress
from tutee.runs.folder import RunFolder
from tutee.runs.loggers import JsonLines, Logger
from tutee.runs.pictures import contact_sheet
from tutee.runs.report.gallery import make_gallery
from tutee.runs.report.page import write_report
from tutee.runs.summary import Selection, Status, Summary
from tutee.runs.terminal import Terminal
from tutee.system.errors import TrainingError, first_line, some
from tutee.system.files import replacing_file, write_json
from tutee.system.tensor_files import save_checked
from tutee.training.baselines import Baselines, measure_baselines
from tutee.training.evaluator import Evaluator
from tutee.training.health import Health
from tutee.training.selection import Kept, Selector
from tutee.training.step import TrainStep

_NAMED_FILES = 10
_REPORT_SECONDS = 5.0  # For the libraries that draw the report, which are slow to import.


@dataclass
class _Evaluated:
    """The last evaluation, which is also the one that wrote backbone/. It outlasts a resume."""

    step: int | None = None
    knn: dict[str, float] = field(default_factory=dict)
    knn_images: int = 0
    validation: Mapping[str, float | None] = field(default_factory=dict)
    comparison: Comparison | None = None
    selection: Selection | None = None
    segmentation: MaskComparison | None = None


class Reporter:
    """Writes the logs, the summary, the backbone and the report, and tells the terminal."""

    def __init__(
        self, run: RunFolder, train_step: TrainStep, evaluator: Evaluator, progress: Progress, terminal: Terminal
    ) -> None:
        self.run, self.train_step, self.evaluator, self.progress, self.terminal = (
            run,
            train_step,
            evaluator,
            progress,
            terminal,
        )
        self.resolved, self.world = evaluator.resolved, evaluator.world
        self.loggers: Sequence[Logger] = ()
        self.overwrite = False
        """Whether a report that the user has edited is replaced."""
        self.evaluated = _Evaluated()
        if run.started and run.backbone.is_dir() and (earlier := run.read_summary()):
            self.evaluated = _Evaluated(
                earlier.backbone_step,
                earlier.knn,
                earlier.knn_images,
                earlier.validation,
                earlier.comparison,
                earlier.selection,
                earlier.segmentation,
            )
            if earlier.judged_on not in (None, self.resolved.inputs.evidence):
                self.evaluated = _Evaluated(earlier.backbone_step)
        self.selector, self.baselines = Selector(evaluator, run), Baselines(identity=0)
        self.planned_steps = train_step.length.end or self.resolved.timeline.steps
        self.loss: float | None = None
        self.warnings: list[str] = []
        """What was said about the data at the start."""
        self.health = Health(train_step.method, evaluator, progress, self.backbone)

    def backbone(self) -> dict[str, Tensor]:
        """The weights that are evaluated and kept, under timm's names."""
        prefix = f"{self.train_step.method.exported}.backbone."
        return {name.removeprefix(prefix): value for name, value in self.train_step.state(prefix).items()}

    def measure_baselines(self) -> None:
        """Call while the weights are still the starting ones."""
        progress, evaluator = self.progress, self.evaluator
        if progress.baselines_for != evaluator.identity:
            if progress.baselines:
                progress.notices.append(f"At step {progress.step}, the kNN monitor's images changed.")
            self.evaluated.knn, self.evaluated.comparison = {}, None
        self.baselines, progress.baselines_for = (
            measure_baselines(evaluator, self.run, self.backbone()),
            evaluator.identity,
        )
        progress.baselines = {}
        for entry in self.baselines.predictions:
            if entry.role in ("start", "untrained", "pixels") and entry.size == evaluator.preprocessing.size:
                right = evaluator.labels[1][entry.images] == entry.classes["knn"][0]
                right = right[evaluator.counted(entry.images)]
                progress.baselines["init" if entry.role == "start" else entry.role] = int(right.sum()) / max(
                    len(right), 1
                )
        health_before = progress.health_seconds
        self.health.begin()
        if not progress.finish_seconds:
            self._time_the_finish(progress.health_seconds - health_before)
        evaluator.release()
        self.skipped(self.resolved.inputs.survey.unreadable | self.evaluator.unreadable)

    def _time_the_finish(self, health_seconds: float) -> None:
        """From what the same work took at the start."""
        evaluator, progress, monitor = self.evaluator, self.progress, self.resolved.settings.monitor
        images = self.world.size * sum(len(crops.numbers) for crops in (evaluator.bank, evaluator.queries) if crops)
        probes = evaluator.probe_seconds + images / 10_000
        looks = 1 + monitor.sample / max(monitor.health_images, 1) * (monitor.report + 3 * evaluator.validates)
        progress.finish_seconds = evaluator.pass_seconds * images + probes + health_seconds * looks + 1
        progress.finish_seconds += _REPORT_SECONDS if monitor.report else 0
        progress.finish_seconds += evaluator.masks.seconds if evaluator.masks else 0
        progress.trunk_seconds = evaluator.trunk.seconds

    @property
    def seconds_to_finish(self) -> float:
        """What the run will need after its last step."""
        return self.progress.finish_seconds + max(0.0, self.progress.trunk_seconds - self.evaluator.trunk.seconds)

    def check_health(self, row: Mapping[str, float], evaluating: bool) -> dict[str, float]:
        before, found = self.progress.collapse, self.health.check(row, evaluating)
        if self.progress.collapse and not before:
            self.terminal.warn(self.progress.collapse)
        elif before and not self.progress.collapse:
            self.terminal.say(f"The run has recovered from its collapse by step {self.progress.step:,}.")
        return found

    def is_news(self, unreadable: Mapping[str, str]) -> bool:
        return any(path not in self.progress.unreadable for path in unreadable)

    def skipped(self, unreadable: Mapping[str, str]) -> None:
        """Add each rank's unreadable images to the run's list."""
        unreadable = {path: reason for found in self.world.gather(unreadable) for path, reason in found.items()}
        known = self.progress.unreadable
        new = [path for path in unreadable if path not in known]
        for path in new:
            known[path] = unreadable[path]
            if len(known) <= _NAMED_FILES:
                self.terminal.warn(f"Skipping {path}: {known[path]}")
            elif len(known) == _NAMED_FILES + 1:
                self.terminal.warn("More images are unreadable; summary.json will list them.")
        inputs = self.resolved.inputs
        total, limit = len(inputs.train) + len(inputs.val or ()), self.resolved.settings.data.max_unreadable
        if new and len(known) > limit * total:
            raise TrainingError(
                f"{len(known)} of {total} images are unreadable ({some(known, 2)}), which is over "
                f"data.max_unreadable = {limit:g}"
            )

    def saw(self, batch: Batch, first: bool) -> None:
        self.terminal.advance(self.progress.step, self.planned_steps)
        if first and self.loggers:
            views = batch.views(slice(8), torch.float32)
            rows = [row for name, pixels in batch.pixels.items() for row in views[name].chunk(pixels.shape[1])]
            self.picture("views", contact_sheet(rows))

    def profile(self, steps_done: int | None) -> None:
        """Trace `monitor.profile` steps, after two that warm up. None ends a trace early."""
        spans, length = self.train_step.plan.spans, self.resolved.settings.monitor.profile
        if length and steps_done == min(2, self.resolved.timeline.steps - 1):
            spans.recorded = []
        elif spans.recorded is not None and steps_done in (None, 2 + length):
            ranks, spans.recorded = self.world.gather(spans.recorded), None
            self.world.on_first(lambda: write_json(self.run.trace, trace(ranks)))

    def picture(self, name: str, image: Tensor) -> None:
        for logger in self.loggers:
            logger.picture(name, image, self.progress.step)

    def log(self, row: Mapping[str, float], provisional: bool = False) -> None:
        """A `provisional` row only goes to metrics.jsonl, where the full row of the same step replaces it."""
        self.loss = row["loss"]
        for logger in self.loggers:
            if not provisional or isinstance(logger, JsonLines):
                logger.metrics(row)

    def consider(self) -> None:
        """Let the weights as they are now compete for being kept."""
        if self.selector.enabled:
            self.selector.consider(self.backbone(), self.progress.step)

    def _compare(self, kept: Kept, probes: bool) -> Comparison | None:
        evaluator, val = self.evaluator, self.resolved.inputs.val
        if not (val and kept.bank and kept.queries):
            return None
        size = kept.preprocessing.size
        models = [evaluator.predictions("model", "this run", kept.architecture, size, kept.bank, kept.queries, probes)]
        if kept.passed_over:
            own = self.resolved.architecture, evaluator.preprocessing.size
            models.append(evaluator.predictions("trained", f"step {self.progress.step:,}", *own, *kept.passed_over))
        models += sorted(self.baselines.predictions, key=lambda entry: entry.role in ("untrained", "pixels"))
        return compare(
            models, evaluator.labels[1], val.groups(), evaluator.classes, len(kept.bank.numbers), val.twinned()
        )

    def evaluate(self) -> dict[str, float]:
        """Refresh the backbone and the summary, and return the new metrics."""
        with self.terminal.waiting("Evaluating"):
            return self._evaluate()

    def _evaluate(self) -> dict[str, float]:
        evaluator, method = self.evaluator, self.train_step.method
        kept = self.selector.choose(self.backbone(), self.progress, self.baselines)
        knn = evaluator.knn(kept.bank, kept.queries) if kept.bank and kept.queries else {}
        probed = any("linear" in entry.classes for entry in self.baselines.predictions)
        comparison = self._compare(kept, probes=probed and self.progress.step == self.train_step.length.end)
        segmentation = evaluator.masks.compare(kept.masks + self.baselines.masks) if evaluator.masks else None
        evaluator.release()
        pictures: dict[str, Tensor] = {}
        validation: dict[str, float] = {}
        if self.evaluator.validates:
            state = self.train_step.state("student.", "teacher.", "method.")
            validation, pictures = self.evaluator.validate(state, self.progress.step - 1)
            if pictures:
                self.picture("validation", contact_sheet(list(pictures.values())))
        if method.inference or method.keeps_heads:
            self._keep_heads()
        self.skipped(self.evaluator.unreadable)
        if self.world.first:
            with self.run.backbone_output(overwrite=True).writing() as draft:  # It was checked before the training.
                write_timm_folder(draft, kept.architecture, kept.state, kept.preprocessing)
                if self.progress.step == self.train_step.length.end:
                    check_loads_back(draft, kept.architecture, kept.state, kept.preprocessing)
        judged = int(evaluator.counted(kept.queries.numbers).sum()) if kept.queries else 0
        self.evaluated = _Evaluated(
            self.progress.step, knn, judged, validation, comparison, kept.selection, segmentation
        )
        self.summarise("running")
        self._for_report(lambda: self._draw(kept, pictures))
        scores = {f"val_{name}": value for name, value in validation.items()}
        if comparison:  # The curve follows the training, whichever weights are kept.
            scores["knn"] = comparison.entries[bool(kept.passed_over)].scores["knn"]
        if segmentation:
            scores["miou"] = segmentation.entries[len(kept.masks) - 1].miou
        return scores

    def _keep_heads(self) -> None:
        """What the method's inference needs beside the backbone."""
        heads = [f"student.{name}" for stage in self.train_step.method.student.heads() for name in stage.state_dict()]
        kept = {name.removeprefix("student."): x for name, x in self.train_step.state(*heads, "method.").items()}
        if self.world.first:
            with replacing_file(self.run.decoder) as draft:
                save_checked(kept, draft, {"format": "1"})

    def _draw(self, kept: Kept, pictures: Mapping[str, Tensor]) -> None:
        evaluator, sample = self.evaluator, self.evaluator.whole_sample
        if kept.preprocessing == evaluator.preprocessing:
            model = evaluator.model(kept.state)
        else:
            with torch.random.fork_rng(devices=[]):
                model = kept.architecture.create().to(evaluator.device).eval()
            model.load_state_dict(kept.state)
            sample = CropSet(sample.source, sample.numbers, kept.preprocessing, sample.workers)
        self.run.write_gallery(make_gallery(model, sample, pictures, self.progress.step))

    def report(self) -> None:
        self._for_report(lambda: write_report(self.run, self.overwrite))

    def _for_report(self, work: Callable[[], None]) -> None:
        if not (self.world.first and self.resolved.settings.monitor.report):
            return
        try:
            with self.terminal.waiting("Writing the report"):
                work()
        except Exception as error:  # The weights matter more than their report, so the training goes on.
            self.terminal.warn(f"The report could not be refreshed: {type(error).__name__}: {first_line(error)}")
        self.evaluator.release()

    def write_settings(self) -> None:
        """With the end that a time budget has chosen, so that the file repeats the run without a clock."""
        settings, end = self.resolved.settings, self.progress.end
        if end:
            train = settings.train.model_copy(update={"steps": end, "epochs": None})
            settings = settings.model_copy(update={"train": train})
        self.world.on_first(lambda: self.run.write_settings(settings))

    def summarise(self, status: Status) -> None:
        progress, settings, evaluated = self.progress, self.resolved.settings, self.evaluated
        summary = Summary(
            status=status,
            method=settings.method["name"],
            backbone=self.resolved.architecture.name if settings.backbone.name == AS_INIT else settings.backbone.name,
            images=len(self.resolved.inputs.train),
            steps=progress.step,
            planned_steps=self.planned_steps,
            train_seconds=round(progress.seconds, 2),
            loss=self.loss,
            backbone_step=evaluated.step,
            knn=evaluated.knn,
            knn_images=evaluated.knn_images,
            validation=dict(evaluated.validation),
            held_out=self.resolved.inputs.val is not None,
            init=settings.backbone.init,
            baselines=progress.baselines,
            health=progress.health,
            health_at_start=progress.health_at_start,
            health_seconds=round(progress.health_seconds, 2),
            collapse=progress.collapse,
            symptom=progress.symptom,
            skipped_files=sorted(progress.unreadable),
            skip_reasons=progress.unreadable,
            skipped_steps=progress.skipped_steps,
            warnings=self.warnings,
            notices=progress.notices,
            comparison=evaluated.comparison,
            selection=evaluated.selection,
            time_budget=progress.budget,
            segmentation=evaluated.segmentation,
            judged_on=self.resolved.inputs.evidence,
        )
        if self.world.first:
            self.run.write_summary(summary, Assessment.by(self.resolved.method_type, settings, summary))
