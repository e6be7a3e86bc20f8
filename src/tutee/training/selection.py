"""Never handing back something worse: the start and the checkpoints compete on the training labels and masks."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from tutee.data.preprocess import Preprocessing
from tutee.evaluation.comparison import Features
from tutee.evaluation.iou import MaskPredictions
from tutee.nets.backbones.architecture import Architecture
from tutee.runs import checkpoints
from tutee.runs.checkpoints import Progress
from tutee.runs.folder import RunFolder
from tutee.runs.summary import Selection
from tutee.system.errors import InputError
from tutee.system.files import check_format, remove_folder, replacing_folder, wait_until_visible, write_json
from tutee.system.tensor_files import load_checked, save_checked
from tutee.training.baselines import Baselines, StartScore, start_fair_size
from tutee.training.evaluator import Evaluator

FORMAT = 1
_KEPT = 3
_REMEDY = "delete its folder, and the same command chooses among the other weights"
_SCORE = "score.json"
Score = tuple[float, float]


class Candidate(NamedTuple):
    """Trained weights that compete. The present ones have no folder."""

    step: int
    score: Score
    folder: Path | None


@dataclass
class Kept:
    """The backbone that goes to backbone/, and its features of the evaluation's images."""

    state: Mapping[str, Tensor]
    architecture: Architecture
    preprocessing: Preprocessing
    bank: Features | None = None
    queries: Features | None = None
    selection: Selection | None = None
    passed_over: tuple[Features, Features | None] | None = None
    """The features of the last weights, where others were kept."""
    masks: list[MaskPredictions] = field(default_factory=list)
    """The segmentation probe's, and after it that of the last weights where others were kept."""


def _blended(by_labels: Score | None, masks: MaskPredictions | None) -> Score:
    """With both labels and masks, kNN accuracy and mIoU count alike."""
    if masks is None or by_labels is None:
        return by_labels or (masks.training if masks else 0.0, 0.0)
    return (by_labels[0] + masks.training) / 2, by_labels[1]


class Selector:
    """Keeps each checkpoint that beats the earlier ones in best/, with its score."""

    def __init__(self, evaluator: Evaluator, run: RunFolder) -> None:
        self.evaluator, self.run, self.resolved = evaluator, run, evaluator.resolved
        method = self.resolved.method_type
        # A method's inference needs its heads, which fit only the last weights.
        wanted = self.resolved.settings.monitor.select and self.resolved.inputs.init
        self.enabled = bool(wanted and (evaluator.bank or evaluator.masks) and not method.inference)

    def _folder(self, step: int) -> Path:
        return self.run.best / f"step-{step:09d}"

    def _read(self, folder: Path) -> Candidate | None:
        """None if it was scored on other labels."""
        try:
            about = json.loads((folder / _SCORE).read_text())
            version, identity = about["format"], about["identity"]
            found = Candidate(about["step"], tuple(about["score"]), folder)
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{folder / _SCORE} is missing or damaged; {_REMEDY}") from None
        check_format(folder, version, FORMAT)
        return found if identity == self.evaluator.bank_checksum else None

    def _write(self, folder: Path, step: int, score: Score) -> None:
        write_json(
            folder / _SCORE, {"format": FORMAT, "step": step, "score": score, "identity": self.evaluator.bank_checksum}
        )

    def _best(self, up_to: int) -> Candidate | None:
        """A killed run may have got further than its resume does before the cool-down, so later steps do not count."""
        found = filter(None, map(self._read, checkpoints.saved(self.run.best)))
        return max((entry for entry in found if entry.step <= up_to), key=lambda entry: entry.score, default=None)

    def _weights(self, folder: Path) -> Mapping[str, Tensor]:
        wait_until_visible(folder)
        inner = folder / self.run.backbone.name
        return load_checked((inner if inner.is_dir() else folder) / "model.safetensors", _REMEDY).tensors

    def _earlier_results(self) -> list[Candidate]:
        """What the run gave when it was shorter, unless that was its start. Each is scored once."""
        world, found = self.evaluator.world, []
        for folder in world.on_first(lambda: checkpoints.saved(self.run.earlier)):
            summary = world.on_first(RunFolder(folder).read_summary)
            if not summary or not (step := summary.selection.step if summary.selection else summary.steps):
                continue
            entry = world.on_first(functools.partial(self._read_if_scored, folder))
            if entry is None:
                entry = Candidate(step, self._score(self._trained(self._weights(folder), held_out=False)), folder)
                world.on_first(functools.partial(self._write, folder, step, entry.score))
            found.append(entry)
        return found

    def _read_if_scored(self, folder: Path) -> Candidate | None:
        return self._read(folder) if (folder / _SCORE).is_file() else None

    def consider(self, backbone: Mapping[str, Tensor], step: int) -> None:
        """All ranks must call it."""
        evaluator = self.evaluator
        score = self._score(self._trained(backbone, held_out=False))
        evaluator.release()

        def keep() -> None:
            if not (best := self._best(up_to=step - 1)) or score > best.score:
                with replacing_folder(self._folder(step)) as draft:
                    save_checked(backbone, draft / "model.safetensors")
                    self._write(draft, step, score)
                for old in checkpoints.saved(self.run.best)[:-_KEPT]:
                    remove_folder(old)

        evaluator.world.on_first(keep)

    def choose(self, backbone: Mapping[str, Tensor], progress: Progress, baselines: Baselines) -> Kept:
        """The best of these weights, earlier ones and the start; ties go to the later. Call on all ranks."""
        evaluator, resolved, step = self.evaluator, self.resolved, progress.step
        if not (evaluator.queries or evaluator.masks or self.enabled):
            return Kept(backbone, resolved.architecture, evaluator.preprocessing)
        results = self._earlier_results() if self.enabled else []
        last = self._trained(backbone)
        if not self.enabled:
            return last
        score = self._score(last)
        earlier = evaluator.world.on_first(lambda: self._best(up_to=min(step - 1, progress.cooldown_from or step)))
        trained = [Candidate(step, score, None), *filter(None, [earlier]), *reversed(results)]
        best_step, best_score, folder = max(trained, key=lambda entry: entry.score)
        start = max(self._starts(baselines), key=lambda entry: entry.score)
        if not any((*start.score, *best_score)):  # No image has another of its class outside its own group.
            return last
        if start.score > best_score:
            kept, best_step = self._start(start.size), 0
            kept.masks = [
                entry.model_copy(update={"role": "model", "name": "this run"}) for entry in baselines.masks[:1]
            ]
        elif folder:
            kept = self._trained(self._weights(folder))
        else:
            kept = last
        if kept is not last:
            kept.passed_over = last.bank and (last.bank, last.queries)
            kept.masks += [
                entry.model_copy(update={"role": "trained", "name": f"step {step:,}"}) for entry in last.masks
            ]
        kept.selection = Selection(
            step=best_step,
            size=kept.preprocessing.size,
            images=len(last.bank.numbers) if last.bank else 0,
            masks=len(evaluator.masks.probe.train[1]) if evaluator.masks else 0,
            start=start.score[0],
            trained=best_score[0],
        )
        return kept

    def _score(self, kept: Kept) -> Score:
        return _blended(kept.bank and self.evaluator.training_score(kept.bank), next(iter(kept.masks), None))

    def _starts(self, baselines: Baselines) -> list[StartScore]:
        """The sizes at which the start may be kept. Masks do not tell them apart, so they take the fair one."""
        own, resize = self.evaluator.preprocessing.size, self.resolved.settings.monitor.resize_start
        by_size: dict[tuple[int, int], Score | None] = {
            s.size: s.score for s in baselines.start_scores if s.size == own or resize
        }
        by_size = by_size or {(resize and start_fair_size(self.resolved)) or own: None}
        masks = next(iter(baselines.masks), None)
        return [StartScore(size=size, score=_blended(score, masks)) for size, score in by_size.items()]

    def _trained(self, state: Mapping[str, Tensor], held_out: bool = True, masks: bool = True) -> Kept:
        evaluator = self.evaluator
        kept = Kept(state, self.resolved.architecture, evaluator.preprocessing)
        if evaluator.bank:
            kept.bank, kept.queries = evaluator.features(evaluator.model(state), queries=held_out)
        if evaluator.masks and masks:
            kept.masks = [evaluator.masks.of_weights(evaluator.world, "model", state, held_out)]
        return kept

    def _start(self, size: tuple[int, int]) -> Kept:
        init, evaluator = self.resolved.inputs.init, self.evaluator
        assert init
        if size == evaluator.preprocessing.size:
            init.load_into(model := evaluator.model())
            return self._trained({name: x.to("cpu", copy=True) for name, x in model.state_dict().items()}, masks=False)
        start = init.as_seen(init.preprocessing_for(self.resolved.settings.data, size))
        bank, queries = evaluator.features_of(init, size) if evaluator.bank else (None, None)
        return Kept(start.state, start.architecture, start.preprocessing, bank, queries)
