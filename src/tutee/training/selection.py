"""Never handing back something worse.

The guard, which needs no targets, says how much of the change in the weights is safe. Where the training images have
targets, those weights then compete with the start and the checkpoints.
"""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel
from torch import Tensor

from tutee import tasks
from tutee.evaluation.knn import TrainingScore
from tutee.features.crops import FeatureTable
from tutee.model_io.pretrained import Pretrained
from tutee.runs import checkpoints
from tutee.runs.checkpoints import Progress
from tutee.runs.folder import RunFolder
from tutee.runs.summary import Guarded, Selection
from tutee.system import migrations
from tutee.system.files import remove_folder, replacing_folder, wait_until_visible, write_json
from tutee.system.tensor_files import load_checked, save_checked
from tutee.tasks.judge import Judge
from tutee.tasks.probe_table import Measurement
from tutee.training.baselines import Baselines
from tutee.training.evaluator import OWN_NAME, Evaluator
from tutee.training.guard import Guard

_KEPT_FOLDERS = 3
_REMEDY = "delete its folder, and the same command chooses among the other weights"
_SCORE_FILE = "score.json"
_WEIGHTS_FILE = "model.safetensors"


class _StoredScore(BaseModel):
    """The content of score.json."""

    step: int
    score: TrainingScore
    identity: int
    """A checksum of the images and the targets that gave the score."""


class _Trained(NamedTuple):
    """Trained weights that compete. They lie in a folder, or have just been measured."""

    step: int
    score: TrainingScore
    weights: "Path | Kept"


class Kept(NamedTuple):
    """The weights that go to backbone/. Each list has one measurement for each of the evaluator's judges."""

    weights: Pretrained
    measurements: list[Measurement]
    passed_over: list[Measurement] | None = None
    """Those of the last weights, where others were kept."""
    selection: Selection | None = None
    guarded: Guarded | None = None
    sample: FeatureTable | None = None
    """The features of some training images under these weights, where the guard has made them."""


class Selector:
    """Keeps each checkpoint that beats the earlier ones in best/, with its score. All ranks must call its methods."""

    def __init__(self, evaluator: Evaluator, run: RunFolder) -> None:
        self._evaluator = evaluator
        self._run = run
        self._resolved = evaluator.resolved
        # A method's inference needs its heads, which fit only the last weights.
        can_be_replaced = not self._resolved.method_type.inference
        self.enabled = can_be_replaced and any(judge.job.selects for judge in evaluator.judges)
        self._is_guarded = can_be_replaced and self._resolved.settings.monitor.guard_images > 0
        self._guard: Guard | None = None

    def prepare(self) -> None:
        """Look at the starting weights."""
        if self._is_guarded:
            self._guard = Guard(self._evaluator)

    @property
    def final_seconds(self) -> float:
        """What the last call of `choose` is likely to take."""
        measuring = sum(judge.final_seconds for judge in self._evaluator.judges)
        return measuring + (self._guard.final_seconds if self._guard else 0.0)

    def consider(self, state: Mapping[str, Tensor], step: int) -> None:
        """Let these weights compete for being kept."""
        score = self._training_score(state)
        self._evaluator.release()

        def keep_if_best() -> None:
            best = self._best_checkpoint(up_to=step - 1)
            if best and score <= best.score:
                return
            with replacing_folder(self._run.best / f"step-{step:09d}") as draft:
                save_checked(state, draft / _WEIGHTS_FILE)
                self._write_score(draft, step, score)
            for old in checkpoints.saved(self._run.best)[:-_KEPT_FOLDERS]:
                remove_folder(old)

        self._evaluator.world.on_first(keep_if_best)

    def choose(self, state: Mapping[str, Tensor], progress: Progress, baselines: Baselines, final: bool) -> Kept:
        """Return the best of these weights, earlier ones and the start. Ties go to the later.

        Only the `final` weights get every probe, and only if there is a trained model to compare them with.
        """
        tempered = self._guard.temper(state) if self._guard else None
        is_whole = tempered is None or tempered.record.share == 1
        safe = self._measured(tempered.state if tempered else state, baselines, final)
        if tempered:
            safe = safe._replace(guarded=tempered.record, sample=tempered.features)
        if not self.enabled:
            return safe

        last = safe if is_whole else self._measured(state, baselines, final)
        best = self._best_trained(safe, last, progress)
        start = [_start_of(judge, baselines) for judge in self._evaluator.judges]
        start_score = _blended(start)
        if not any((*start_score, *best.score)):  # No image has another of its class outside its own group.
            return safe

        step = best.step
        if start_score > best.score:
            kept = self._kept_start(start)
            step = 0
        elif isinstance(best.weights, Path):
            kept = self._measured(self._weights_in(best.weights), baselines, final)
        else:
            kept = best.weights
        if kept is not last:
            renamed = {"role": "trained", "name": f"step {progress.step:,}"}
            kept = kept._replace(passed_over=[entry.model_copy(update=renamed) for entry in last.measurements])
        trained = best.score if best.step else _blended(last.measurements)
        size = self._evaluator.preprocessing.size
        selection = Selection(step=step, size=size, start=start_score.score, trained=trained.score, **self._counts())
        return kept._replace(selection=selection)

    def _best_trained(self, safe: Kept, last: Kept, progress: Progress) -> _Trained:
        """Where the guard has held some change back, unguarded weights must lead by more than a standard error."""
        results = self._earlier_results()
        up_to = min(progress.step - 1, progress.cooldown_from or progress.step)
        checkpoint = self._evaluator.world.on_first(lambda: self._best_checkpoint(up_to))
        unguarded = [_Trained(progress.step, _blended(last.measurements), last), *filter(None, [checkpoint])]

        trained = unguarded
        if safe.guarded and safe is not last:
            score = _blended(safe.measurements)
            images = max(judge.train_images for judge in self._evaluator.judges)
            error = math.sqrt(max(score.score * (1 - score.score), 1 / images) / images)
            clearly_better = [entry for entry in unguarded if entry.score.score > score.score + error]
            trained = [_Trained(progress.step if safe.guarded.share else 0, score, safe), *clearly_better]
        return max([*trained, *results], key=lambda entry: entry.score)

    def _measured(self, state: Mapping[str, Tensor], baselines: Baselines, final: bool) -> Kept:
        evaluator = self._evaluator
        weights = Pretrained(OWN_NAME, self._resolved.architecture, state, evaluator.preprocessing)
        measurements = []
        for judge in evaluator.judges:
            has_rival = any(entry.role in ("start", "teacher", "baseline") for entry in baselines.of(judge))
            candidate = evaluator.candidate("model", state)
            measurements.append(judge.measure(evaluator.world, candidate, all_probes=final and has_rival))
        return Kept(weights, measurements)

    def _training_score(self, state: Mapping[str, Tensor]) -> TrainingScore:
        evaluator = self._evaluator
        candidate = evaluator.candidate("model", state)
        return _blended([judge.measure(evaluator.world, candidate, held_out=False) for judge in evaluator.judges])

    def _counts(self) -> dict[str, Any]:
        used = {judge.counted_as: judge.train_images for judge in self._evaluator.judges}
        return {kind.counted_as: 0 for kind in tasks.judges()} | used

    def _kept_start(self, measurements: list[Measurement]) -> Kept:
        evaluator = self._evaluator
        weights = Pretrained(OWN_NAME, self._resolved.architecture, evaluator.start_state(), evaluator.preprocessing)
        renamed = {"role": "model", "name": OWN_NAME}
        return Kept(weights, [entry.model_copy(update=renamed) for entry in measurements])

    def _best_checkpoint(self, up_to: int) -> _Trained | None:
        """A killed run may have got further than its resume does before the cool-down, so later steps do not count."""
        scored = filter(None, map(self._read_score, checkpoints.saved(self._run.best)))
        return max((entry for entry in scored if entry.step <= up_to), key=lambda entry: entry.score, default=None)

    def _earlier_results(self) -> list[_Trained]:
        """Return what the run gave when it was shorter, the latest first, unless that was its start."""
        world = self._evaluator.world
        results = []
        for folder in world.on_first(lambda: checkpoints.saved(self._run.earlier)):
            summary = world.on_first(RunFolder(folder).read_summary)
            if summary is None:
                continue
            if summary.kept_step:
                results.append(self._scored_once(folder, summary.kept_step))
        return results[::-1]

    def _scored_once(self, folder: Path, step: int) -> _Trained:
        world = self._evaluator.world
        stored = world.on_first(lambda: self._read_score(folder) if (folder / _SCORE_FILE).is_file() else None)
        if stored:
            return stored
        score = self._training_score(self._weights_in(folder))
        world.on_first(functools.partial(self._write_score, folder, step, score))
        return _Trained(step, score, folder)

    def _read_score(self, folder: Path) -> _Trained | None:
        """Return None if the weights were scored on other targets."""
        stored = migrations.BEST_SCORE.read(folder / _SCORE_FILE, _StoredScore, _REMEDY)
        if stored.identity != self._evaluator.train_checksum:
            return None
        return _Trained(stored.step, stored.score, folder)

    def _write_score(self, folder: Path, step: int, score: TrainingScore) -> None:
        stored = _StoredScore(step=step, score=score, identity=self._evaluator.train_checksum)
        write_json(folder / _SCORE_FILE, migrations.BEST_SCORE.stamped(stored.model_dump()))

    def _weights_in(self, folder: Path) -> Mapping[str, Tensor]:
        wait_until_visible(folder)
        if (inner := folder / self._run.backbone.name).is_dir():
            folder = inner
        return load_checked(folder / _WEIGHTS_FILE, _REMEDY).tensors


def _blended(measurements: Sequence[Measurement]) -> TrainingScore:
    """Every judge's score counts alike, and the first judge breaks a tie."""
    scores = [entry.training for entry in measurements if entry.training]
    return TrainingScore(statistics.fmean(own.score for own in scores), scores[0].tie_break)


def _start_of(judge: Judge, baselines: Baselines) -> Measurement:
    """The first measurement of the start is at the run's own size, and read as the run is."""
    return next(entry for entry in baselines.of(judge) if entry.role == "start")
