"""`tutee eval`: every probe on some models side by side, or on one beside its start and its untrained backbone."""

import copy
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutee.commands.loaded_model import LoadedModel, place_of
from tutee.config.tables import merge
from tutee.data.layout.split import Split, open_split
from tutee.data.preprocess import Preprocessing
from tutee.data.survey import Survey, leaks
from tutee.errors import InputError, TrainingError, some, unknown
from tutee.evaluation import probes
from tutee.evaluation.accuracy import accuracy
from tutee.evaluation.comparison import Predictions, Probe, Role, compare
from tutee.evaluation.cost import cost_of
from tutee.evaluation.features import CropSet, fit_batch_norm, model_encoder
from tutee.evaluation.finetune import LabelledBatches, Tuning, finetune
from tutee.evaluation.knn import knn_votes
from tutee.evaluation.labelled import match_classes
from tutee.files import check_writable
from tutee.model_io.kept_copy import open_copy
from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.request import Request
from tutee.runs.comparison_table import size_text
from tutee.runs.report.page import write_comparison
from tutee.runs.terminal import Terminal

PROBES = ("knn", "linear", "few-label", "finetune")


@dataclass
class _Encoded:
    """One part of the data, with its features under one model."""

    crops: CropSet
    numbers: np.ndarray
    labels: Tensor
    features: Tensor


def _open_data(loaded: LoadedModel, request: Request) -> Split:
    given, held_out = loaded.data_settings(request), None
    if request.train is None and "train" not in given:
        if not (loaded.settings and loaded.settings.data.train):
            raise InputError("give labelled images with --train, and held-out ones with --val")
        own = {"train": loaded.settings.data.train, "val": () if request.val else loaded.settings.data.val}
        given, held_out = loaded.run.data_again(merge({"data": own}, {"data": given})["data"])
    return open_split(given, request.train, request.val, held_out)


class Probed:
    """One model's features of both parts, and the probes on them."""

    def __init__(
        self, role: Role, name: str, loaded: LoadedModel, model: nn.Module, data: "Evaluation", sets: Sequence[CropSet]
    ) -> None:
        self.role, self.name, self.loaded, self.model, self.data = role, name, loaded, model, data
        self.preprocessing = sets[0].preprocessing
        self.train, self.val = (self._encode(*part) for part in zip(sets, data.labelled.labels, strict=True))
        self.said: dict[Probe, list[list[int]]] = {}
        """The classes that the probes of the comparison gave."""

    def _encode(self, crops: CropSet, labels: np.ndarray) -> _Encoded:
        with self.data.terminal.counting(f"Embedding with {self.name}", len(crops.numbers)) as advance:
            numbers, (features,) = crops.encode(model_encoder(self.model, self.preprocessing), advance=advance)
        if not len(numbers):
            raise crops.none_readable()
        if self.role != "untrained" and not features.sum().isfinite():
            raise TrainingError(f"{self.name} gives features that are not finite")
        return _Encoded(crops, numbers, torch.from_numpy(labels[numbers]), features)

    def _score(self, draws: Sequence[Tensor], probe: Probe | None = None) -> dict[str, Any]:
        if probe:
            self.said[probe] = [draw.argmax(1).tolist() for draw in draws]
        return accuracy(draws, self.val.labels, self.data.classes)

    def knn(self) -> dict[str, Any]:
        queries = self.val.features.to(self.data.device)
        votes = knn_votes(self.train.features, self.train.labels, queries, len(self.data.classes))
        by_k = {str(k): int((vote.argmax(1) == self.val.labels).sum()) / len(vote) for k, vote in votes.items()}
        return self._score([votes[20]], "knn") | {"by_k": by_k}

    def linear(self) -> dict[str, Any]:
        data = self.data
        classify, rate = probes.linear_probe(
            self.train.features, self.train.labels, len(data.classes), data.seed, data.device
        )
        return self._score([classify(self.val.features)], "linear") | {"lr": rate}

    def few_label(self, shots: int) -> dict[str, Any]:
        data, train = self.data, self.train
        draws = probes.few_label(
            train.features, train.labels, self.val.features, len(data.classes), shots, data.seed, data.device
        )
        return self._score(draws, "five_labels" if shots == 5 else None)

    def finetune(self, tuning: Tuning) -> dict[str, Any]:
        if self.role == "untrained":  # Its early layers have everything to learn, so decay would handicap the baseline.
            tuning = replace(tuning, layer_decay=1.0)
        data, train, settings = self.data, self.train, self.loaded.settings
        flips = settings.views.model_dump(include={"flip", "vertical_flip", "quarter_turns"}) if settings else {}
        flips["fit"] = "squash" if settings and self.preprocessing.crop_mode == "squash" else "crop"
        batches = LabelledBatches(
            train.crops.source, train.numbers, train.labels, self.preprocessing, flips, tuning.batch_size, data.seed
        )
        data.terminal.say(f"Fine-tuning ({self.name}): {tuning.steps(len(train.numbers)):,} steps.")
        with (
            torch.random.fork_rng(devices=[data.device] if data.device.type == "cuda" else []),
            data.terminal.counting("Fine-tuning", tuning.steps(len(train.numbers))) as advance,
        ):
            torch.manual_seed(data.seed)
            head = nn.Linear(train.features.shape[1], len(data.classes)).to(data.device)
            model = finetune(copy.deepcopy(self.model), head, batches, tuning, data.workers, advance)
        numbers, (scores,) = self.val.crops.encode(model_encoder(model, self.preprocessing))
        if not np.array_equal(numbers, self.val.numbers):
            raise TrainingError("the held-out images changed while fine-tuning")
        return self._score([scores]) | asdict(tuning)

    def predictions(self) -> Predictions:
        size = self.preprocessing.size
        cost = cost_of(self.loaded.architecture, size, self.preprocessing.pixel_format.channels)
        images = self.val.numbers.tolist()
        return Predictions(
            role=self.role, name=self.name, size=size, **cost._asdict(), images=images, classes=self.said
        )


class Evaluation:
    """The labelled data, which the first run among the models supplies unless the request names some."""

    def __init__(self, models: Sequence[LoadedModel], request: Request, terminal: Terminal) -> None:
        self.request, self.terminal, self.seed = request, terminal, request.asked("train.seed") or 0
        self.device, self.workers = place_of(request)
        first = next((model for model in models if model.settings), models[0])
        self.split = split = _open_data(first, request)
        if split.val is None:
            raise InputError("give held-out images with --val, or hold out a fifth of each class with --val 0.2")
        self.held_out = split.val
        if (labelled := match_classes(split.train, split.val)) is None or not len(labelled.queries):
            raise InputError(
                "evaluation needs two classes or more in the training images, and labels on the held-out ones: "
                "one folder for each class, or --labels"
            )
        self.labelled, self.classes = labelled, labelled.classes
        if models[1:]:
            side = max(Survey.of(split.train, {"max_unreadable": 1.0}).typical_size)
            for model in models:
                model.show_as_in_a_verdict(
                    side, first.settings.data if first.settings else None, request.asked("views.size")
                )
        elif first.summary and (judged := first.summary.comparison):
            others = [
                e
                for e in judged.entries
                if e.role in ("teacher", "baseline") or (e.role == "start" and e.size != first.size)
            ]
            if others:
                first.notices.append(
                    f"The run's verdict also compared {some(f'{e.name} at {size_text(e.size)}' for e in others)}; "
                    "name a model after the run to compare it here."
                )
        self.preprocessing = [model.preprocessing(split.train, model.data_settings(request)) for model in models]
        self.notices = [*(n for model in models for n in model.notices), *split.notices]
        self.notices += labelled.notices
        if leaked := leaks(split.train, split.val):
            self.notices.append(
                f"{len(leaked)} sampled held-out images are also training images ({some(leaked, 1)}), which inflates "
                "every accuracy; `tutee check` lists all."
            )

    def sets(self, preprocessing: Preprocessing) -> list[CropSet]:
        parts = (self.split.train, self.labelled.bank), (self.held_out, self.labelled.queries)
        return [CropSet(source, numbers, preprocessing, self.workers) for source, numbers in parts]

    def baselines(self, loaded: LoadedModel, sets: Sequence[CropSet]) -> Iterator[tuple[str, Probed]]:
        settings = loaded.settings
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.train.seed if settings else self.seed)
            untrained = loaded.architecture.create().to(self.device).eval()
        fit_batch_norm(untrained, sets[0], sets[0].preprocessing)
        yield "untrained", Probed("untrained", "untrained", loaded, untrained, self, sets)
        if not (settings and settings.backbone.init):
            return
        try:
            _start_of(loaded, settings.backbone.init).load_into(model := loaded.create())
        except InputError as error:
            self.notices.append(f"The --init weights are left out: {error}.")
            return
        yield "init", Probed("start", settings.backbone.init, loaded, model.to(self.device), self, sets)

    def shots(self, labels: Tensor) -> list[int]:
        """The label counts that at least half of the classes can supply."""
        sizes = labels.bincount(minlength=len(self.classes))
        usable = [shots for shots in probes.SHOTS if (sizes >= shots).sum() >= math.ceil(len(sizes) / 2)]
        for shots in probes.SHOTS:
            if short := int((sizes < shots).sum()):
                outcome = "they give all that they have" if shots in usable else "that count is left out"
                self.notices.append(f"{short} of {len(sizes)} classes have under {shots} training images; {outcome}.")
        return usable


def _start_of(loaded: LoadedModel, name: str) -> Pretrained:
    if loaded.run.init_copy.is_dir():
        return open_copy(loaded.run.init_copy)
    if (init := open_pretrained(name)).checksum() != loaded.run.read_origin()["checksums"]["--init"]:
        raise InputError(f"{init.name} has changed since the run began")
    return init


def _each_model(data: Evaluation, models: Mapping[str, LoadedModel], baselines: bool) -> Iterator[tuple[str, Probed]]:
    """One at a time, under its key in the results. Only a single model gets its baselines."""
    for place, ((name, loaded), preprocessing) in enumerate(zip(models.items(), data.preprocessing, strict=True)):
        sets, model = data.sets(preprocessing), loaded.create().to(data.device)
        key = "model" if not place else f"./{name}" if name == "model" else name
        yield key, Probed("baseline" if place else "model", name, loaded, model, data, sets)
        if baselines and len(models) == 1:
            yield from data.baselines(loaded, sets)


@torch.inference_mode(False)
def evaluate(
    names: Sequence[str],
    request: Request,
    wanted: Sequence[str],
    baselines: bool,
    tuning: dict[str, Any],
    report: Path | None,
    terminal: Terminal,
) -> dict[str, Any]:
    for probe in set(wanted) - set(PROBES):
        raise unknown("probe", probe, PROBES)
    if tuning and "finetune" not in wanted:
        raise InputError(f"--{next(iter(tuning)).replace('_', '-')} is for --probe finetune")
    if not names or len(set(names)) < len(names):
        raise InputError("name one model or more, each of them once")
    if report:
        if report.suffix.lower() != ".html" or report.is_dir():
            raise InputError(f"--report must name a .html file, and {report} does not")
        check_writable(report)
    tuned = Tuning(**tuning)
    with terminal.waiting("Opening the models and the images"):
        models = {name: LoadedModel(name, request.asked("views.size"), request.given.get("backbone")) for name in names}
        data = Evaluation(list(models.values()), request, terminal)
    results: dict[str, dict[str, Any]] = {}
    unreadable: dict[str, str] = {}
    predictions, shots, train_images = [], [], 0
    for key, model in _each_model(data, models, baselines):
        if key == "model":
            train_images, shots = (
                len(model.train.numbers),
                data.shots(model.train.labels) if "few-label" in wanted else [],
            )
        with terminal.waiting("Fitting the probes"):
            found = results[key] = {"knn": model.knn()}
            if "linear" in wanted:
                found["linear"] = model.linear()
            if shots:
                found["few-label"] = {str(count): model.few_label(count) for count in shots}
        if "finetune" in wanted:
            found["finetune"] = model.finetune(tuned)
        predictions.append(model.predictions())
        unreadable |= model.train.crops.unreadable | model.val.crops.unreadable
    comparison = compare(predictions, data.labelled.labels[1], data.held_out.groups(), data.classes, train_images)
    if report:
        write_comparison(report, comparison, data.notices)
    return {
        "model": names[0],
        "train_images": train_images,
        "val_images": len(predictions[0].images),
        "classes": data.classes,
        "knn": results["model"]["knn"]["by_k"],
        "results": results,
        "comparison": comparison.model_dump(mode="json"),
        "report": report and os.fspath(report),
        "skipped_files": sorted(unreadable),
        "skip_reasons": unreadable,
        "notices": data.notices,
    }
