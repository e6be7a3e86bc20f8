"""Never handing back something worse: the start and the checkpoints compete on the training targets."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor

from tutee import tasks
from tutee.evaluation.knn import TrainingScore
from tutee.features.backbone import Backbone
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.adaptor import Size
from tutee.runs import checkpoints
from tutee.runs.checkpoints import Progress
from tutee.runs.folder import RunFolder
from tutee.runs.summary import Selection
from tutee.system import migrations
from tutee.system.files import remove_folder, replacing_folder, wait_until_visible, write_json
from tutee.system.tensor_files import load_checked, save_checked
from tutee.tasks.judge import Judge
from tutee.tasks.probe_table import Measurement
from tutee.training.baselines import Baselines
from tutee.training.evaluator import OWN_NAME, Evaluator
from tutee.training.judges import start_fair_size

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
    """Trained weights that compete. The present ones have no folder."""

    step: int
    score: TrainingScore
    folder: Path | None


class _Start(NamedTuple):
    """The starting weights at one size."""

    size: Size
    measurements: list[Measurement]


class Kept(NamedTuple):
    """The weights that go to backbone/. Each list has one measurement for each of the evaluator's judges."""

    weights: Pretrained
    measurements: list[Measurement]
    passed_over: list[Measurement] | None = None
    """Those of the last weights, where others were kept."""
    selection: Selection | None = None


class Selector:
    """Keeps each checkpoint that beats the earlier ones in best/, with its score. All ranks must call its methods."""

    def __init__(self, evaluator: Evaluator, run: RunFolder) -> None:
        self._evaluator = evaluator
        self._run = run
        self._resolved = evaluator.resolved
        # A method's inference needs its heads, which fit only the last weights.
        can_be_replaced = not self._resolved.method_type.inference
        self.enabled = can_be_replaced and any(judge.job.selects for judge in evaluator.judges)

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
        if not self.enabled:
            return self._measured(state, baselines, final)
        results = self._earlier_results()
        last = self._measured(state, baselines, final)
        up_to = min(progress.step - 1, progress.cooldown_from or progress.step)
        checkpoint = self._evaluator.world.on_first(lambda: self._best_checkpoint(up_to))

        trained = [_Trained(progress.step, _blended(last.measurements), None), *filter(None, [checkpoint]), *results]
        best = max(trained, key=lambda entry: entry.score)
        start = max(self._starts(baselines), key=lambda entry: _blended(entry.measurements))
        start_score = _blended(start.measurements)
        if not any((*start_score, *best.score)):  # No image has another of its class outside its own group.
            return last

        kept = last
        step = best.step
        if start_score > best.score:
            kept = self._kept_start(start)
            step = 0
        elif best.folder:
            kept = self._measured(self._weights_in(best.folder), baselines, final)
        if kept is not last:
            renamed = {"role": "trained", "name": f"step {progress.step:,}"}
            kept = kept._replace(passed_over=[entry.model_copy(update=renamed) for entry in last.measurements])
        size = kept.weights.preprocessing.size
        selection = Selection(step=step, size=size, start=start_score.score, trained=best.score.score, **self._counts())
        return kept._replace(selection=selection)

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

    def _starts(self, baselines: Baselines) -> list[_Start]:
        """Return the sizes at which the start may be kept. Where no judge tells them apart, that is the fair one."""
        own = self._evaluator.preprocessing.size
        judges = self._evaluator.judges
        sizes = [own]
        if self._resolved.settings.monitor.resize_start and (fair := start_fair_size(self._resolved)):
            sizes = [own, fair] if any(judge.is_cheap for judge in judges) else [fair]
        return [_Start(size, [_start_at(size, judge, baselines) for judge in judges]) for size in sizes]

    def _kept_start(self, start: _Start) -> Kept:
        init = self._resolved.inputs.init
        assert init
        evaluator = self._evaluator
        if start.size == evaluator.preprocessing.size:
            with torch.random.fork_rng(devices=[]):
                module = self._resolved.architecture.create()
            init.load_into(module)
            weights = Pretrained(OWN_NAME, self._resolved.architecture, module.state_dict(), evaluator.preprocessing)
        else:
            weights = Backbone(init, init.preprocessing_for(self._resolved.settings.data, start.size)).stored()
        renamed = {"role": "model", "name": OWN_NAME}
        return Kept(weights, [entry.model_copy(update=renamed) for entry in start.measurements])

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
            step = summary.selection.step if summary.selection else summary.steps
            if step:
                results.append(self._scored_once(folder, step))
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


def _start_at(size: Size, judge: Judge, baselines: Baselines) -> Measurement:
    """Return the judge's measurement of the start at this size, or the only one that it has."""
    starts = [entry for entry in baselines.of(judge) if entry.role == "start"]
    return next((entry for entry in starts if entry.size == size), starts[0])
