"""The probes of `tutee eval` that use labels."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from tutee.data.sources.derived import Subset
from tutee.data.sources.source import Source
from tutee.evaluation.knn import USUAL_K
from tutee.evaluation.probes import SHOTS, Probes
from tutee.evaluation.ranking import TOP, Ranking
from tutee.evaluation.scores import ACCURACY, HeldOut, Score, Statistics, score
from tutee.evaluation.solver import Linear
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet, FeatureTable, none_readable
from tutee.features.extractor import Extractor
from tutee.system import terminal
from tutee.system.errors import InputError, TrainingError
from tutee.tasks.base import Task
from tutee.tasks.classes.labels import Labelled, match_classes
from tutee.tasks.classes.objective import CrossEntropy
from tutee.tasks.classes.probe_lines import accuracy_lines
from tutee.tasks.classes.table import Comparison, Predictions
from tutee.tasks.objective import FineTuner, TuningPlan
from tutee.tasks.probe_table import ALL_TWINNED, Contender, Role
from tutee.tasks.prober import Probed, ProbeJob, Prober

logger = logging.getLogger(__name__)

Figures = dict[str, Any]
"""One probe's part of the result."""


class LabelProber(Prober):
    """kNN is measured beside whichever of the others are asked for."""

    probes = ("knn", "linear", "few-label", "finetune")
    default_probes = ("knn", "linear", "few-label")
    table_type = Comparison

    def __init__(self, job: ProbeJob) -> None:
        super().__init__(job)
        self._labelled = _labelled_parts(job)
        self._held_out = HeldOut(job.val.groups(), job.val.twinned())
        self.train_numbers = self._labelled.bank
        self._predictions: list[Predictions] = []
        self._results: list[Figures] = []
        self._train_images = 0
        self._sets: list[CropSet] = []

    def measure(
        self, role: Role, name: str, backbone: Backbone, fitted: Task | None, fine_tuner: FineTuner | None
    ) -> None:
        job = self.job
        extractor = Extractor(backbone, job.placement, finite=role != "untrained")
        bank, queries = (self._features(name, extractor, images) for images in self._sets_for(backbone))
        if self._held_out.twinned[queries.numbers].all():
            raise InputError(ALL_TWINNED)
        self._train_images = self._train_images or len(bank.numbers)
        probes = Probes(
            features=bank.values,
            labels=torch.from_numpy(self._labelled.train_labels[bank.numbers]),
            groups=job.split.train.groups()[bank.numbers],
            queries=queries.values,
            classes=len(self._labelled.classes),
            seed=job.seed,
            device=job.placement.device,
        )
        predictions = Predictions(**Contender.of(role, name, backbone).identity(), images=queries.numbers.tolist())
        with terminal.waiting("Fitting the probes"):
            results = self._frozen_probes(probes, queries.numbers, predictions)
        if fine_tuner:
            terminal.say(f"Fine-tuning ({name}).")
            results["finetune"] = self._fine_tuned(fine_tuner, role, backbone, bank.numbers, queries.numbers)
        self._predictions.append(predictions)
        self._results.append(results)

    def conclude(self) -> Probed:
        labelled = self._labelled
        table = Comparison.of(
            self._predictions, labelled.val_labels, self._held_out, labelled.classes, self._train_images
        )
        return Probed(table, self._results, {"classes": labelled.classes, "knn": self._results[0]["knn"]["by_k"]})

    @classmethod
    def lines(cls, result: Mapping[str, Any]) -> list[str]:
        return [*Comparison(**result[Comparison.key]).lines(), *accuracy_lines(result["model"], result["results"])]

    def _sets_for(self, backbone: Backbone) -> list[CropSet]:
        """Return the training and the held-out images. Models that see them alike share one decoding."""
        if not self._sets or self._sets[0].preprocessing != backbone.preprocessing:
            parts: dict[Source, np.ndarray] = {
                self.job.split.train: self._labelled.bank,
                self.job.val: self._labelled.queries,
            }
            self._sets = [
                CropSet(source, numbers, backbone.preprocessing, self.job.placement.workers, keep=True)
                for source, numbers in parts.items()
            ]
        return self._sets

    def _features(self, name: str, extractor: Extractor, images: CropSet) -> FeatureTable:
        with terminal.counting(f"Embedding with {name}", len(images)) as advance:
            table = extractor.table(images, advance)
        self.job.unreadable.update(images.unreadable)
        if not len(table.numbers):
            raise none_readable(images.source, images.unreadable)
        return table

    def _frozen_probes(self, probes: Probes, numbers: np.ndarray, predictions: Predictions) -> Figures:
        """Return the figures of the probes that were asked for, and note their classes in `predictions`."""
        by_k = probes.knn()
        accuracies = {str(k): self._score([ranking], numbers).value for k, ranking in by_k.items()}
        results = {"knn": self._figures([by_k[USUAL_K]], numbers) | {"by_k": accuracies}}
        predictions.classes["knn"] = [by_k[USUAL_K].first.tolist()]

        if "linear" in self.wanted:
            ranking, strength = probes.linear()
            results["linear"] = self._figures([ranking], numbers) | {"strength": strength}
            predictions.classes["linear"] = [ranking.first.tolist()]

        if "few-label" not in self.wanted:
            return results
        for shots in _usable_shots(probes):
            draws = probes.few_label(shots)
            results.setdefault("few-label", {})[str(shots)] = self._figures(draws, numbers)
            if shots == 5:
                predictions.classes["five_labels"] = [draw.first.tolist() for draw in draws]
        return results

    def _fine_tuned(
        self, fine_tuner: FineTuner, role: Role, backbone: Backbone, bank: np.ndarray, queries: np.ndarray
    ) -> Figures:
        tuning = self.job.tuning
        if role == "untrained":  # Its early layers have everything to learn, so decay would handicap the baseline.
            tuning = replace(tuning, layer_decay=1.0)
        train = np.sort(bank)
        plan = TuningPlan(
            start=backbone,
            objective=CrossEntropy.for_labels(self._labelled.train_labels[train], self._labelled.classes),
            images=Subset(self.job.split.train, train),
            settings=tuning.settings(len(train)),
        )
        with terminal.waiting("Fine-tuning"):
            tuned, head = fine_tuner(plan)
        features = Extractor(tuned, self.job.placement, finite=False).table(self._sets[1])
        if not np.array_equal(features.numbers, queries):
            raise TrainingError("the held-out images changed while fine-tuning")
        return self._figures([Linear(**head).rank(features.values)], queries) | asdict(tuning)

    def _hits(self, draws: Sequence[Ranking], numbers: np.ndarray, top_five: bool = False) -> Statistics:
        truth = torch.from_numpy(self._labelled.val_labels[numbers])
        hits = [draw.top_five_hits(truth) if top_five else draw.hits(truth) for draw in draws]
        return Statistics(numbers, torch.stack(hits, dim=1).double().numpy())

    def _score(self, draws: Sequence[Ranking], numbers: np.ndarray) -> Score:
        return score(self._hits(draws, numbers), ACCURACY, self._held_out)

    def _figures(self, draws: Sequence[Ranking], numbers: np.ndarray) -> Figures:
        classes = self._labelled.classes
        hits = self._hits(draws, numbers)
        top1 = score(hits, ACCURACY, self._held_out)
        figures: Figures = _named("top1", top1) | {"top5": None, "top5_interval": None}
        if len(classes) > TOP:  # With fewer classes it cannot miss.
            figures |= _named("top5", score(self._hits(draws, numbers, top_five=True), ACCURACY, self._held_out))

        counted = hits.of_images(top1.images)
        truth = self._labelled.val_labels[counted.images]
        figures["per_class"] = {}
        for label in np.unique(truth).tolist():
            members = truth == label
            own = score(Statistics(counted.images[members], counted.values[members]), ACCURACY, self._held_out)
            figures["per_class"][classes[label]] = _named("top1", own) | {"images": len(own.images)}
        if top1.with_twins:
            figures["top1_with_twins"] = top1.with_twins.score
        return figures


def _named(name: str, found: Score) -> Figures:
    return {name: found.value, f"{name}_interval": list(found.interval)}


def _labelled_parts(job: ProbeJob) -> Labelled:
    labelled = match_classes(job.split.train, job.val)
    if labelled and len(labelled.queries):
        return labelled
    if labelled and (labelled.val_labels >= 0).any():
        raise InputError(ALL_TWINNED)
    raise InputError(
        job.split.catalogue.no_classes
        or "evaluation needs two classes or more in the training images, and labels on the held-out ones: "
        "one folder for each class, or --labels. For masks, give --probe segmentation"
    )


def _usable_shots(probes: Probes) -> list[int]:
    """Return the numbers of labels that at least half of the classes can supply."""
    sizes = probes.labels.bincount(minlength=probes.classes)
    usable = []
    for shots in SHOTS:
        short = int((sizes < shots).sum())
        outcome = "that count is left out"
        if probes.classes - short >= math.ceil(probes.classes / 2):
            usable.append(shots)
            outcome = "they give all that they have"
        if short:
            logger.info(f"{short} of {probes.classes} classes have under {shots} training images; {outcome}.")
    return usable
