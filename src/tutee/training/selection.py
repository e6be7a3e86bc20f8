"""Never handing back something worse: the start and the checkpoints compete on the training labels alone."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from tutee.data.preprocess import Preprocessing
from tutee.evaluation.comparison import Features
from tutee.files import check_format, remove_folder, replacing_folder, write_json
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import fitted
from tutee.runs import checkpoints
from tutee.runs.checkpoints import Progress
from tutee.runs.folder import RunFolder
from tutee.runs.summary import Selection
from tutee.training.baselines import Baselines
from tutee.training.evaluator import Evaluator

FORMAT = 1
_KEPT = 3
Score = tuple[float, float]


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


class Selector:
    """Keeps each checkpoint that beats the earlier ones in best/, with its score."""

    def __init__(self, evaluator: Evaluator, run: RunFolder) -> None:
        self.evaluator, self.run, self.resolved = evaluator, run, evaluator.resolved
        method = self.resolved.method_type
        # A method's inference needs its heads, which fit only the last weights.
        wanted = self.resolved.settings.monitor.select and self.resolved.inputs.init
        self.enabled = bool(wanted and evaluator.bank and not method.inference)

    def _folder(self, step: int) -> Path:
        return self.run.best / f"step-{step:09d}"

    def _best(self, up_to: int) -> tuple[int, Score] | None:
        """A killed run may have got further than its resume does before the cool-down, so later steps do not count."""
        found = []
        for folder in checkpoints.saved(self.run.best):
            with contextlib.suppress(OSError, json.JSONDecodeError, KeyError, TypeError):
                about = json.loads((folder / "score.json").read_text())
                check_format(folder, about["format"], FORMAT)
                if about["identity"] == self.evaluator.bank_checksum and about["step"] <= up_to:
                    found.append((about["step"], tuple(about["score"])))
        return max(found, key=lambda entry: entry[1], default=None)

    def consider(self, backbone: Mapping[str, Tensor], step: int) -> None:
        """All ranks must call it."""
        evaluator = self.evaluator
        score = evaluator.training_score(evaluator.features(evaluator.model(backbone), queries=False)[0])
        evaluator.release()

        def keep() -> None:
            if not (best := self._best(up_to=step - 1)) or score > best[1]:
                with replacing_folder(self._folder(step)) as draft:
                    save_file(dict(backbone), draft / "model.safetensors")
                    about = {"step": step, "score": score, "identity": evaluator.bank_checksum}
                    write_json(draft / "score.json", {"format": FORMAT} | about)
                for old in checkpoints.saved(self.run.best)[:-_KEPT]:
                    remove_folder(old)

        evaluator.world.on_first(keep)

    def choose(self, backbone: Mapping[str, Tensor], progress: Progress, baselines: Baselines) -> Kept:
        """The best of these weights, an earlier checkpoint and the start; ties go to the later. Call on all ranks."""
        evaluator, resolved, step = self.evaluator, self.resolved, progress.step
        last = Kept(backbone, resolved.architecture, evaluator.preprocessing)
        if not (evaluator.queries or self.enabled):
            return last
        bank, queries = last.bank, last.queries = evaluator.features(evaluator.model(backbone))
        if not self.enabled:
            return last
        own_size, score = evaluator.preprocessing.size, evaluator.training_score(bank)
        earlier = evaluator.world.on_first(lambda: self._best(up_to=min(step - 1, progress.cooldown_from or step)))
        best_step, best_score = earlier if earlier and earlier[1] > score else (step, score)
        starts = [s for s in baselines.start_scores if s.size == own_size or resolved.settings.monitor.resize_start]
        start = max(starts, key=lambda entry: entry.score)
        if not any((*start.score, *best_score)):  # No image has another of its class outside its own group.
            return last
        if start.score > best_score:
            kept, best_step = self._start(start.size), 0
        elif best_step < step:
            kept = self._trained(load_file(self._folder(best_step) / "model.safetensors"))
        else:
            kept = last
        kept.passed_over = None if kept is last else (bank, queries)
        kept.selection = Selection(
            step=best_step,
            size=kept.preprocessing.size,
            images=len(bank.numbers),
            start=start.score[0],
            trained=best_score[0],
        )
        return kept

    def _trained(self, state: Mapping[str, Tensor]) -> Kept:
        evaluator = self.evaluator
        return Kept(
            state, self.resolved.architecture, evaluator.preprocessing, *evaluator.features(evaluator.model(state))
        )

    def _start(self, size: tuple[int, int]) -> Kept:
        init, evaluator = self.resolved.inputs.init, self.evaluator
        assert init
        if size == evaluator.preprocessing.size:
            init.load_into(model := evaluator.model())
            return self._trained({name: x.to("cpu", copy=True) for name, x in model.state_dict().items()})
        preprocessing = init.preprocessing_for(self.resolved.settings.data, size)
        channels = preprocessing.pixel_format.channels
        state, architecture = init.create(size, channels).state_dict(), fitted(init.architecture, size, channels)
        return Kept(state, architecture, preprocessing, *evaluator.features_of(init, size))
