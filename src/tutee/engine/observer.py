"""Everything that a run shows and writes, apart from its checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tutee.data.views import Batch
from tutee.engine.checkpoints import Progress
from tutee.engine.health import Health
from tutee.engine.learner import Learner
from tutee.engine.monitor import Monitor
from tutee.engine.spans import trace
from tutee.errors import TrainingError, first_line, some
from tutee.methods.base import Method
from tutee.outputs.atomic import replacing_folder, write_bytes, write_json
from tutee.outputs.loggers import JsonLines, Logger
from tutee.outputs.pictures import contact_sheet
from tutee.outputs.report.gallery import make_gallery
from tutee.outputs.report.page import write_report
from tutee.outputs.run_folder import RunFolder
from tutee.outputs.terminal import Terminal
from tutee.outputs.timm_folder import write_timm_folder

_NAMED_FILES = 10
_UNEVALUATED: dict[str, Any] = {"backbone_step": None, "knn": {}, "knn_images": 0, "validation": {}}


class Observer:
    def __init__(
        self, run: RunFolder, learner: Learner, monitor: Monitor, progress: Progress, terminal: Terminal
    ) -> None:
        self.run, self.learner, self.monitor, self.progress, self.terminal = run, learner, monitor, progress, terminal
        self.setup, self.world = monitor.setup, monitor.world
        self.loggers: Sequence[Logger] = ()
        earlier = run.read_summary() if run.started and run.backbone.is_dir() else {}
        self.evaluated = {name: earlier.get(name, value) for name, value in _UNEVALUATED.items()}
        """The last evaluation, which is also the one that wrote backbone/. It outlasts a resume."""
        self.loss: float | None = None
        self.warnings: list[str] = []
        """What was said about the data at the start."""
        self.health = Health(learner.method, monitor, progress, self.backbone)

    def backbone(self) -> dict[str, Tensor]:
        """The weights that are evaluated and kept, under timm's names."""
        prefix = f"{self.learner.method.exported}.backbone."
        return {name.removeprefix(prefix): value for name, value in self.learner.state(prefix).items()}

    def measure_baselines(self) -> None:
        """Call while the weights are still the starting ones."""
        progress, identity = self.progress, self.monitor.identity
        if progress.baselines_for != identity:
            if progress.baselines:
                progress.notices.append(f"At step {progress.step}, the kNN monitor's images changed.")
            self.evaluated["knn"] = {}
            progress.baselines, progress.baselines_for = self.monitor.baselines(self.backbone()), identity
        self.health.begin()
        self.monitor.release()
        self.skipped(self.setup.sources.survey.unreadable | self.monitor.unreadable)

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
        sources = self.setup.sources
        total, limit = len(sources.train) + len(sources.val or ()), self.setup.settings.data.max_unreadable
        if new and len(known) > limit * total:
            raise TrainingError(
                f"{len(known)} of {total} images are unreadable ({some(known, 2)}), which is over "
                f"data.max_unreadable = {limit:g}"
            )

    def saw(self, batch: Batch, first: bool) -> None:
        self.terminal.advance(self.progress.step)
        if first and self.loggers:
            views = batch.views(slice(8), torch.float32)
            rows = [row for name, x in views.items() for row in x.chunk(batch.pixels[name].shape[1])]
            self.picture("views", contact_sheet(rows))

    def profile(self, steps_done: int | None) -> None:
        """Trace `monitor.profile` steps, after two that warm up. None ends a trace early."""
        spans, length = self.learner.plan.spans, self.setup.settings.monitor.profile
        if length and steps_done == min(2, self.setup.timeline.steps - 1):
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

    def evaluate(self) -> dict[str, float]:
        """Refresh the backbone and the summary, and return the new metrics."""
        backbone = self.backbone()
        knn = self.monitor.knn(backbone)
        self.monitor.release()
        method = self.learner.method
        pictures: dict[str, Tensor] = {}
        validation: dict[str, float] = {}
        if type(method).validate is not Method.validate:
            state = self.learner.state("student.", "teacher.")
            validation, pictures = self.monitor.validate(state, self.progress.step - 1)
            if pictures:
                self.picture("validation", contact_sheet(list(pictures.values())))
            if method.keeps_decoder and self.world.first:
                decoder = {name: state[f"student.{name}"] for name in method.student.stages[-1].state_dict()}
                write_bytes(self.run.decoder, safetensors.torch.save(decoder, {"format": "1"}))
        self.skipped(self.monitor.unreadable)
        if self.world.first:
            try:
                with replacing_folder(self.run.backbone) as draft:
                    write_timm_folder(draft, self.setup.architecture, backbone, self.monitor.preprocessing)
            except safetensors.SafetensorError as error:
                raise TrainingError(f"cannot write {self.run.backbone}: {first_line(error)}") from None
        self.evaluated = {
            "backbone_step": self.progress.step,
            "knn": knn,
            "knn_images": self.monitor.judged,
            "validation": validation,
        }
        self.summarise("running")
        self._for_report(lambda: self._draw(backbone, pictures))
        scores = {f"val_{name}": value for name, value in validation.items()}
        return scores | ({"knn": knn["20"]} if knn else {})

    def _draw(self, backbone: Mapping[str, Tensor], pictures: Mapping[str, Tensor]) -> None:
        monitor = self.monitor
        self.run.write_gallery(
            make_gallery(monitor.model(backbone), monitor.whole_sample, pictures, self.progress.step)
        )

    def report(self) -> None:
        self._for_report(lambda: write_report(self.run))

    def _for_report(self, work: Callable[[], None]) -> None:
        if not (self.world.first and self.setup.settings.monitor.report):
            return
        try:
            work()
        except Exception as error:  # No picture is worth a run.
            self.terminal.warn(f"The report could not be refreshed: {type(error).__name__}: {first_line(error)}")
        self.monitor.release()

    def summarise(self, status: str) -> None:
        progress, settings = self.progress, self.setup.settings
        summary: dict[str, Any] = {
            "status": status,
            "method": settings.method["name"],
            "backbone": settings.backbone.name,
            "images": len(self.setup.sources.train),
            "steps": progress.step,
            "planned_steps": self.setup.timeline.steps,
            "train_seconds": round(progress.seconds, 2),
            "loss": self.loss,
            **self.evaluated,
            "held_out": self.setup.sources.val is not None,
            "init": settings.backbone.init,
            "baselines": progress.baselines,
            "health": progress.health,
            "health_at_start": progress.health_at_start,
            "health_seconds": round(progress.health_seconds, 2),
            "collapse": progress.collapse,
            "symptom": progress.symptom,
            "skipped_files": sorted(progress.unreadable),
            "skip_reasons": progress.unreadable,
            "skipped_steps": progress.skipped_steps,
            "warnings": self.warnings,
            "notices": progress.notices,
        }
        if self.world.first:
            self.run.write_summary(summary)
