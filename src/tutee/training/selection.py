"""Never handing back something worse: the start and the checkpoints compete on the training labels alone."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from safetensors.torch import load_file, save_file
from torch import Tensor

from tutee.data.preprocess import Preprocessing
from tutee.evaluation.comparison import Features
from tutee.files import check_format, replacing_folder, write_json
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import fitted
from tutee.runs.folder import RunFolder
from tutee.runs.summary import Selection
from tutee.training.baselines import Baselines
from tutee.training.evaluator import Evaluator

FORMAT = 1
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
    """Keeps the best checkpoint so far in best/, with its step and score."""

    def __init__(self, evaluator: Evaluator, run: RunFolder) -> None:
        self.evaluator, self.run, self.resolved = evaluator, run, evaluator.resolved
        method = self.resolved.method_type
        # kNN says little of a pooled feature that the method does not train, and heads fit only their own backbone.
        self.enabled = bool(
            self.resolved.inputs.init and evaluator.bank and method.trains_pooled and not method.inference
        )

    def _best(self, before: int) -> tuple[int, Score] | None:
        try:
            about = json.loads((self.run.best / "score.json").read_text())
            check_format(self.run.best, about["format"], FORMAT)
            usable = about["identity"] == self.evaluator.bank_checksum and about["step"] < before
            return (about["step"], tuple(about["score"])) if usable else None
        except (OSError, json.JSONDecodeError, KeyError, TypeError):
            return None

    def consider(self, backbone: Mapping[str, Tensor], step: int) -> None:
        """All ranks must call it."""
        evaluator = self.evaluator
        score = evaluator.training_score(evaluator.features(evaluator.model(backbone), queries=False)[0])
        evaluator.release()

        def keep() -> None:
            if not (best := self._best(before=2**63)) or score > best[1]:
                with replacing_folder(self.run.best) as draft:
                    save_file(dict(backbone), draft / "model.safetensors")
                    about = {"step": step, "score": score, "identity": evaluator.bank_checksum}
                    write_json(draft / "score.json", {"format": FORMAT} | about)

        evaluator.world.on_first(keep)

    def choose(self, backbone: Mapping[str, Tensor], step: int, baselines: Baselines) -> Kept:
        """The best of these weights, an earlier checkpoint and the start; ties go to the later. Call on all ranks."""
        evaluator, resolved = self.evaluator, self.resolved
        last = Kept(backbone, resolved.architecture, evaluator.preprocessing)
        if not (evaluator.queries or self.enabled):
            return last
        bank, queries = last.bank, last.queries = evaluator.features(evaluator.model(backbone))
        if not self.enabled:
            return last
        own_size, score = evaluator.preprocessing.size, evaluator.training_score(bank)
        earlier = evaluator.world.on_first(lambda: self._best(before=step))
        best_step, best_score = earlier if earlier and earlier[1] > score else (step, score)
        starts = [s for s in baselines.start_scores if s.size == own_size or resolved.settings.monitor.resize_start]
        start = max(starts, key=lambda entry: entry.score)
        if start.score > best_score:
            kept, best_step = self._start(start.size), 0
        elif best_step < step:
            kept = self._trained(load_file(self.run.best / "model.safetensors"))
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
