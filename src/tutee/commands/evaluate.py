"""`tutee eval`: every probe on some models side by side, or on one beside its start and its untrained backbone."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutee.commands.accepted import check_accepted
from tutee.commands.evaluate_fitted import evaluate_fitted
from tutee.commands.evaluate_masks import by_masks, result_key
from tutee.commands.loaded_model import LoadedModel
from tutee.commands.placement import devices_of, place_of
from tutee.config.settings import Reading
from tutee.config.tables import Table, merge
from tutee.config.tuning import Tuning
from tutee.data.catalogue.split import Split, open_split
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.evaluation import probes
from tutee.evaluation.accuracy import Ranking, accuracy
from tutee.evaluation.comparison import Comparison, Predictions, Probe, Role, compare
from tutee.evaluation.cost import cost_of
from tutee.evaluation.features import CropSet, model_encoder
from tutee.evaluation.iou import MaskComparison
from tutee.evaluation.knn import knn_rankings
from tutee.evaluation.labelled import ALL_TWINNED, match_classes
from tutee.model_io.locate import check_architecture_is_needed
from tutee.model_io.pretrained import Pretrained
from tutee.request import Request
from tutee.runs.comparison_table import size_text
from tutee.runs.report.page import report_output, write_page
from tutee.runs.terminal import Terminal
from tutee.system.devices import inference_is_fast, inference_precision
from tutee.system.errors import InputError, TrainingError, some, unknown

PROBES = ("knn", "linear", "few-label", "finetune", "segmentation")
FineTuner = Callable[[Pretrained, Source, np.ndarray, Sequence[str], Table, bool], tuple[Pretrained, dict[str, Tensor]]]
"""Handed in, so that the other probes do not load the trainer."""


@dataclass
class _Encoded:
    """One part of the data, with its features under one model."""

    crops: CropSet
    numbers: np.ndarray
    labels: Tensor
    features: Tensor


def _open_data(models: Sequence[LoadedModel], request: Request) -> Split:
    """The first run among the models supplies it, unless the request names some. That run's split stays."""
    loaded = next((model for model in models if model.own_data()), models[0])
    given = loaded.data_settings(request)
    if request.train is None and "train" not in given:
        if not (own := loaded.own_data()).get("train"):
            raise InputError("give labelled images with --train, and held-out ones with --val")
        if request.val:
            own = {name: value for name, value in own.items() if name not in ("val", "val_share")}
        given = merge({"data": own}, {"data": given})["data"]
    kept = next(filter(None, (model.kept() for model in models)), None)
    workers = request.asked("runtime.workers")
    split = loaded.by_its_rules(
        given, lambda own: open_split(Reading.of(own), request.train, request.val, kept, workers)
    )
    if split.val is None:
        raise InputError("give held-out images with --val, or hold out a fifth of each class with --val 0.2")
    return split


class Probed:
    """One model's features of both parts, and the probes on them."""

    def __init__(
        self, role: Role, name: str, loaded: LoadedModel, model: nn.Module, data: "Evaluation", sets: Sequence[CropSet]
    ) -> None:
        self.role, self.name, self.loaded, self.model, self.data = role, name, loaded, model, data
        self.preprocessing = sets[0].preprocessing
        self.train, self.val = (self._encode(*part) for part in zip(sets, data.labelled.labels, strict=True))
        self._counted = torch.from_numpy(~data.held_out.twinned()[self.val.numbers])
        if not self._counted.any():
            raise InputError(ALL_TWINNED)
        self.said: dict[Probe, list[list[int]]] = {}
        """The classes that the probes of the comparison gave."""

    def _encode(self, crops: CropSet, labels: np.ndarray) -> _Encoded:
        with self.data.terminal.counting(f"Embedding with {self.name}", len(crops.numbers)) as advance:
            batches = crops.through(self.model, self.data.devices, model_encoder)
            numbers, (features,) = crops.joined(((batch, [found]) for batch, found in batches), 1, advance)
        if not len(numbers):
            raise crops.none_readable()
        if self.role != "untrained" and not features.sum().isfinite():
            raise TrainingError(f"{self.name} gives features that are not finite")
        return _Encoded(crops, numbers, torch.from_numpy(labels[numbers]), features)

    def _score(self, draws: Sequence[Ranking], probe: Probe | None = None) -> dict[str, Any]:
        if probe:
            self.said[probe] = [draw.first.tolist() for draw in draws]
        counted = [Ranking(*(values[self._counted] for values in draw)) for draw in draws]
        groups = self.data.held_out.groups()[self.val.numbers][self._counted.numpy()]
        found = accuracy(counted, self.val.labels[self._counted], self.data.classes, groups)
        if not self._counted.all():
            found["top1_with_twins"] = float(torch.stack([d.first == self.val.labels for d in draws]).double().mean())
        return found

    def knn(self) -> dict[str, Any]:
        queries = self.val.features.to(self.data.device)
        said = knn_rankings(self.train.features, self.train.labels, queries, len(self.data.classes))
        right = {k: (each.first == self.val.labels)[self._counted] for k, each in said.items()}
        by_k = {str(k): int(hits.sum()) / len(hits) for k, hits in right.items()}
        return self._score([said[20]], "knn") | {"by_k": by_k}

    def linear(self) -> dict[str, Any]:
        data, groups = self.data, self.data.split.train.groups()[self.train.numbers]
        classify, rate = probes.linear_probe(
            self.train.features, self.train.labels, groups, len(data.classes), data.seed, data.device
        )
        return self._score([probes.ranked(classify, self.val.features, len(data.classes))], "linear") | {"lr": rate}

    def few_label(self, shots: int) -> dict[str, Any]:
        data, train = self.data, self.train
        draws = probes.few_label(
            train.features, train.labels, self.val.features, len(data.classes), shots, data.seed, data.device
        )
        return self._score(draws, "five_labels" if shots == 5 else None)

    def finetune(self, tuning: Tuning, tuner: FineTuner) -> dict[str, Any]:
        if self.role == "untrained":  # Its early layers have everything to learn, so decay would handicap the baseline.
            tuning = replace(tuning, layer_decay=1.0)
        data, train, own = self.data, self.train, self.loaded.settings
        views = own.views.model_dump(include={"flip", "vertical_flip", "quarter_turns"}) if own else {}
        views["fit"] = "squash" if self.preprocessing.crop_mode == "squash" else "crop"
        runtime = {"device": str(data.device), "workers": data.workers, "precision": inference_precision.get()}
        runtime["fast"] = inference_is_fast.get()
        settings = {"views": views, "runtime": runtime, "train": {"seed": data.seed}}
        state = {name: x.cpu() for name, x in self.model.state_dict().items()}
        start = Pretrained(self.name, self.loaded.architecture, state, self.preprocessing)
        data.terminal.say(f"Fine-tuning ({self.name}).")
        with data.terminal.waiting("Fine-tuning"):
            settings = merge(tuning.settings(len(train.numbers)), settings)
            tuned, head = tuner(start, train.crops.source, np.sort(train.numbers), data.classes, settings, True)
        numbers, (features,) = self.val.crops.encode(model_encoder(tuned.create().to(data.device), self.preprocessing))
        scores = probes.ranked(lambda x: nn.functional.linear(x, **head), features, len(data.classes))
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
    """The labelled data, and how each model sees it."""

    def __init__(self, models: Sequence[LoadedModel], split: Split, request: Request, terminal: Terminal) -> None:
        self.request, self.terminal, self.seed = request, terminal, request.asked("train.seed") or 0
        (self.device, self.workers), self.devices = place_of(request), devices_of(request)
        first = next((model for model in models if model.settings), models[0])
        assert split.val
        self.split, self.held_out = split, split.val
        if (labelled := match_classes(split.train, split.val)) is None or not len(labelled.queries):
            if labelled and (labelled.labels[1] >= 0).any():
                raise InputError(ALL_TWINNED)
            if split.catalogue.no_classes:
                raise InputError(split.catalogue.no_classes)
            raise InputError(
                "evaluation needs two classes or more in the training images, and labels on the held-out ones: "
                "one folder for each class, or --labels. For masks, give --probe segmentation"
            )
        self.labelled, self.classes = labelled, labelled.classes
        if models[1:]:
            side = max(Survey.of(split.train, Reading.of({"max_unreadable": 1.0})).typical_size)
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
        if request.asked("data.max_unreadable") is not None:  # Without it, any share is skipped and listed.
            Survey.of(split.train, Reading.of(request.given["data"]))
        self.preprocessing = [model.preprocessing(split.train, model.data_settings(request)) for model in models]
        self.notices = [*(n for model in models for n in model.notices), *split.notices]
        self.notices += labelled.notices

    def sets(self, preprocessing: Preprocessing) -> list[CropSet]:
        parts = (self.split.train, self.labelled.bank), (self.held_out, self.labelled.queries)
        return [CropSet(source, numbers, preprocessing, self.workers) for source, numbers in parts]

    def baselines(self, loaded: LoadedModel, sets: Sequence[CropSet]) -> Iterator[tuple[str, Probed]]:
        settings = loaded.settings
        untrained = loaded.untrained(sets[0], self.seed, self.device)
        yield "untrained", Probed("untrained", "untrained", loaded, untrained, self, sets)
        if not (settings and settings.backbone.init):
            return
        try:
            loaded.start(settings.backbone.init).load_into(model := loaded.create())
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


def _each_model(data: Evaluation, models: Mapping[str, LoadedModel], baselines: bool) -> Iterator[tuple[str, Probed]]:
    """One at a time, under its key in the results. Only a single model gets its baselines."""
    for place, ((name, loaded), preprocessing) in enumerate(zip(models.items(), data.preprocessing, strict=True)):
        sets, model = data.sets(preprocessing), loaded.create().to(data.device)
        yield result_key(place, name), Probed("baseline" if place else "model", name, loaded, model, data, sets)
        if baselines and len(models) == 1:
            yield from data.baselines(loaded, sets)


def _by_labels(
    data: Evaluation,
    models: Mapping[str, LoadedModel],
    wanted: Sequence[str],
    baselines: bool,
    tuning: Tuning,
    tuner: FineTuner | None,
) -> dict[str, Any]:
    results: dict[str, dict[str, Any]] = {}
    unreadable: dict[str, str] = {}
    predictions, shots, train_images = [], [], 0
    for key, model in _each_model(data, models, baselines):
        if key == "model":
            train_images, shots = (
                len(model.train.numbers),
                data.shots(model.train.labels) if "few-label" in wanted else [],
            )
        with data.terminal.waiting("Fitting the probes"):
            found = results[key] = {"knn": model.knn()}
            if "linear" in wanted:
                found["linear"] = model.linear()
            if shots:
                found["few-label"] = {str(count): model.few_label(count) for count in shots}
        if tuner:
            found["finetune"] = model.finetune(tuning, tuner)
        predictions.append(model.predictions())
        unreadable |= model.train.crops.unreadable | model.val.crops.unreadable
    comparison = compare(
        predictions,
        data.labelled.labels[1],
        data.held_out.groups(),
        data.classes,
        train_images,
        data.held_out.twinned(),
    )
    return {
        "train_images": train_images,
        "val_images": comparison.val_images,
        "classes": data.classes,
        "knn": results["model"]["knn"]["by_k"],
        "results": results,
        "comparison": comparison.model_dump(mode="json"),
        "skip_reasons": unreadable,
        "notices": data.notices,
    }


@torch.inference_mode(False)
def evaluate(
    names: Sequence[str],
    request: Request,
    wanted: Sequence[str] | None,
    baselines: bool,
    tuning: dict[str, Any],
    tuner: FineTuner | None,
    report: Path | None,
    terminal: Terminal,
) -> dict[str, Any]:
    """Without `wanted` probes, fitted models that are given no training images are scored as they are."""
    as_they_are = wanted is None and request.train is None and not request.asked("data.train")
    wanted = wanted or PROBES[:3]
    for probe in set(wanted) - set(PROBES):
        raise unknown("probe", probe, PROBES)
    if tuning and "finetune" not in wanted:
        raise InputError(f"--{next(iter(tuning)).replace('_', '-')} is for --probe finetune")
    if not names or len(set(names)) < len(names):
        raise InputError("name one model or more, each of them once")
    check_accepted("eval", request)
    check_architecture_is_needed(names, request.given.get("backbone"))
    tuned = Tuning(**tuning)
    with contextlib.ExitStack() as held:
        output = held.enter_context(report_output(report, "eval", request.overwrite).claimed()) if report else None
        page = held.enter_context(output.writing()) if output else None
        with terminal.waiting("Opening the models"):
            size, backbone = request.asked("views.size"), request.given.get("backbone")
            models = {name: LoadedModel(name, size, backbone) for name in names}
        if as_they_are and all(model.head for model in models.values()):
            found = evaluate_fitted(models, request, page, terminal)
        else:
            found = _probed(models, request, wanted, baselines, tuned, tuner, page, terminal)
    return found | {"report": report and os.fspath(report)}


def _probed(
    models: Mapping[str, LoadedModel],
    request: Request,
    wanted: Sequence[str],
    baselines: bool,
    tuned: Tuning,
    tuner: FineTuner | None,
    report: Path | None,
    terminal: Terminal,
) -> dict[str, Any]:
    if "segmentation" not in wanted and (request.asked("data.ignore") or request.asked("data.mask_values")):
        raise InputError("--ignore and data.mask_values are for --probe segmentation")
    found = dict[str, Any](results={}, skip_reasons={}, notices=[])
    with terminal.waiting("Opening the images"):
        split = _open_data(list(models.values()), request)
        data = Evaluation(list(models.values()), split, request, terminal) if set(wanted) != {"segmentation"} else None
    if data:
        found = _by_labels(data, models, wanted, baselines, tuned, tuner)
    if "segmentation" in wanted:
        masks = by_masks(models, split, request, baselines, terminal)
        for key, entry in zip(masks.keys, masks.comparison.entries, strict=True):
            found["results"].setdefault(key, {})["segmentation"] = entry.model_dump(
                include={"miou", "interval", "per_class"}
            )
        found = {"train_images": masks.comparison.train_images, "val_images": masks.comparison.val_images} | found
        found["segmentation"] = masks.comparison.model_dump(mode="json")
        found["skip_reasons"] |= masks.unreadable
        found["notices"] = list(dict.fromkeys([*found["notices"], *masks.notices]))
    if report:
        tables = {"comparison": Comparison, "segmentation": MaskComparison}
        shown = {name: name in found and kind(**found[name]) for name, kind in tables.items()}
        write_page(report, "eval.html", name="Evaluation", notices=found["notices"], **shown)
    return {"model": next(iter(models))} | found | {"skipped_files": sorted(found["skip_reasons"])}
