"""`tutee eval`: every probe on a model, beside the same backbone untrained and the weights that it started from."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutee.commands.loaded_model import LoadedModel, place_of
from tutee.data.sources.locate import Split, open_split
from tutee.data.survey import leaks
from tutee.errors import InputError, TrainingError, some, unknown
from tutee.evaluation import probes
from tutee.evaluation.accuracy import accuracy
from tutee.evaluation.features import CropSet, fit_batch_norm, model_encoder
from tutee.evaluation.finetune import LabelledBatches, Tuning, finetune
from tutee.evaluation.knn import knn_votes
from tutee.evaluation.labelled import match_classes
from tutee.model_io.locate import open_pretrained
from tutee.request import Request
from tutee.runs.terminal import Terminal

PROBES = ("knn", "linear", "few-label", "finetune")


@dataclass
class _Encoded:
    """One part of the data, with its features under each model."""

    crops: CropSet
    numbers: np.ndarray
    labels: Tensor
    features: dict[str, Tensor]


def _open_data(loaded: LoadedModel, request: Request) -> tuple[Split, dict[str, Any]]:
    given = loaded.data_settings(request)
    if request.train is None and "train" not in given:
        if not (loaded.settings and loaded.settings.data.train):
            raise InputError("give labelled images with --train, and held-out ones with --val")
        given = {"train": loaded.settings.data.train, "val": () if request.val else loaded.settings.data.val} | given
    return open_split(given, request.train, request.val), given


class Evaluation:
    """The features of a model and its baselines, and the probes on them."""

    def __init__(self, loaded: LoadedModel, request: Request, baselines: bool, terminal: Terminal) -> None:
        self.loaded, self.terminal = loaded, terminal
        self.seed = request.given.get("train", {}).get("seed", 0)
        self.device, self.workers = place_of(request)
        split, given = _open_data(loaded, request)
        if split.val is None:
            raise InputError("give held-out images with --val, or a folder that has train/ beside val/")
        if (labelled := match_classes(split.train, split.val)) is None:
            raise InputError(
                "evaluation needs two classes or more in the training images, and labels on the held-out ones: "
                "one folder for each class, or a list with a label column"
            )
        self.classes, self.preprocessing = labelled.classes, loaded.preprocessing(split.train, given)
        self.notices = [*loaded.notices, *split.train.notices, *split.val.notices, *labelled.notices]
        if leaked := leaks(split.train, split.val):
            self.notices.append(
                f"{len(leaked)} sampled held-out images are also training images ({some(leaked, 1)}), which inflates "
                "every accuracy; `tutee check` lists all."
            )
        bank = CropSet(split.train, labelled.bank, self.preprocessing, self.workers)
        queries = CropSet(split.val, labelled.queries, self.preprocessing, self.workers)
        self.models = {"model": loaded.weights.create().to(self.device)}
        if baselines:
            self._add_baselines(bank)
        self.train, self.val = self._encode(bank, labelled.labels[0]), self._encode(queries, labelled.labels[1])

    def _add_baselines(self, bank: CropSet) -> None:
        loaded, settings = self.loaded, self.loaded.settings
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.train.seed if settings else self.seed)
            self.models["untrained"] = loaded.architecture.create().to(self.device).eval()
        fit_batch_norm(self.models["untrained"], bank, self.preprocessing)
        if not (settings and settings.backbone.init):
            return
        try:
            init, model = open_pretrained(settings.backbone.init), loaded.weights.create()
            if init.checksum() != loaded.run.read_origin()["checksums"]["--init"]:
                raise InputError(f"{init.name} has changed since the run began")
            init.load_into(model)
            self.models["init"] = model.to(self.device)
        except InputError as error:
            self.notices.append(f"The --init weights are left out: {error}.")

    def _encode(self, crops: CropSet, labels: np.ndarray) -> _Encoded:
        encoders = (model_encoder(model, self.preprocessing) for model in self.models.values())
        with self.terminal.counting("Embedding", len(crops.numbers)) as advance:
            numbers, features = crops.encode(*encoders, advance=advance)
        if not len(numbers):
            raise crops.none_readable()
        if not features[0].sum().isfinite():
            raise TrainingError(f"{self.loaded.weights.name} gives features that are not finite")
        return _Encoded(
            crops, numbers, torch.from_numpy(labels[numbers]), dict(zip(self.models, features, strict=True))
        )

    def _score(self, *draws: Tensor) -> dict[str, Any]:
        return accuracy(draws, self.val.labels, self.classes)

    def knn(self, name: str) -> dict[str, Any]:
        queries = self.val.features[name].to(self.device)
        votes = knn_votes(self.train.features[name], self.train.labels, queries, len(self.classes))
        by_k = {str(k): int((vote.argmax(1) == self.val.labels).sum()) / len(vote) for k, vote in votes.items()}
        return self._score(votes[20]) | {"by_k": by_k}

    def linear(self, name: str) -> dict[str, Any]:
        features, labels = self.train.features[name], self.train.labels
        classify, rate = probes.linear_probe(features, labels, len(self.classes), self.seed, self.device)
        return self._score(classify(self.val.features[name])) | {"lr": rate}

    def shots(self) -> list[int]:
        """The label counts that at least half of the classes can supply."""
        sizes = self.train.labels.bincount(minlength=len(self.classes))
        usable = [shots for shots in probes.SHOTS if (sizes >= shots).sum() >= math.ceil(len(sizes) / 2)]
        for shots in probes.SHOTS:
            if short := int((sizes < shots).sum()):
                outcome = "they give all that they have" if shots in usable else "that count is left out"
                self.notices.append(f"{short} of {len(sizes)} classes have under {shots} training images; {outcome}.")
        return usable

    def few_label(self, name: str, shots: int) -> dict[str, Any]:
        features, queries = self.train.features[name], self.val.features[name]
        return self._score(
            *probes.few_label(features, self.train.labels, queries, len(self.classes), shots, self.seed, self.device)
        )

    def finetune(self, name: str, tuning: Tuning) -> dict[str, Any]:
        if name == "untrained":  # Its early layers have everything to learn, so decay would handicap the baseline.
            tuning = replace(tuning, layer_decay=1.0)
        train, settings = self.train, self.loaded.settings
        flips = settings.views.model_dump(include={"flip", "vertical_flip", "quarter_turns"}) if settings else {}
        batches = LabelledBatches(
            train.crops.source, train.numbers, train.labels, self.preprocessing, flips, tuning.batch_size, self.seed
        )
        self.terminal.say(f"Fine-tuning ({name}): {tuning.steps(len(train.numbers)):,} steps.")
        with (
            torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []),
            self.terminal.counting("Fine-tuning", tuning.steps(len(train.numbers))) as advance,
        ):
            torch.manual_seed(self.seed)
            head = nn.Linear(train.features[name].shape[1], len(self.classes)).to(self.device)
            model = finetune(copy.deepcopy(self.models[name]), head, batches, tuning, self.workers, advance)
        numbers, (scores,) = self.val.crops.encode(model_encoder(model, self.preprocessing))
        if not np.array_equal(numbers, self.val.numbers):
            raise TrainingError("the held-out images changed while fine-tuning")
        return self._score(scores) | asdict(tuning)


@torch.inference_mode(False)
def evaluate(
    model: str, request: Request, wanted: Sequence[str], baselines: bool, tuning: dict[str, Any], terminal: Terminal
) -> dict[str, Any]:
    for probe in set(wanted) - set(PROBES):
        raise unknown("probe", probe, PROBES)
    if tuning and "finetune" not in wanted:
        raise InputError(f"--{next(iter(tuning)).replace('_', '-')} is for --probe finetune")
    tuned, work = Tuning(**tuning), Evaluation(LoadedModel(model), request, baselines, terminal)
    shots = work.shots() if "few-label" in wanted else []
    results: dict[str, dict[str, Any]] = {}
    for name in work.models:
        found = results[name] = {"knn": work.knn(name)}
        if "linear" in wanted:
            found["linear"] = work.linear(name)
        if shots:
            found["few-label"] = {str(count): work.few_label(name, count) for count in shots}
        if "finetune" in wanted:
            found["finetune"] = work.finetune(name, tuned)
    unreadable = work.train.crops.unreadable | work.val.crops.unreadable
    return {
        "model": model,
        "train_images": len(work.train.numbers),
        "val_images": len(work.val.numbers),
        "classes": work.classes,
        "knn": results["model"]["knn"]["by_k"],
        "results": results,
        "skipped_files": sorted(unreadable),
        "skip_reasons": unreadable,
        "notices": work.notices,
    }
