"""Evaluation during a run. It works on copies of the weights, so it cannot change the training."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from tutee import keyed
from tutee.data.pixels import to_unit
from tutee.data.preprocess import Preprocessing
from tutee.engine.assemble import build_method
from tutee.engine.setup import Setup
from tutee.errors import InputError, some
from tutee.evaluate.features import CropSet, Encoder, fit_batch_norm, model_encoder, pixel_encoder
from tutee.evaluate.knn import knn_accuracy
from tutee.nets.stage import Context


class Monitor:
    def __init__(self, setup: Setup, device: torch.device, workers: int) -> None:
        self.setup, self.device = setup, device
        self.preprocessing = Preprocessing.of(setup.settings)
        train, val = setup.sources.train, setup.sources.val
        self.notices: list[str] = []
        self.sets: tuple[CropSet, CropSet] | None = None
        # A method's own validation needs no labels. Without held-out images it looks at training ones.
        shown = train if val is None else val
        self.sample = CropSet(
            shown, keyed.permutation(len(shown), "sample")[: setup.settings.monitor.sample], self.preprocessing, workers
        )
        if val is None:
            return
        classes = train.classes
        self.labels = train.labels(classes), val.labels(classes)
        if len(classes) < 2 or not val.classes:
            self.notices.append("No kNN monitor: it needs class labels for both the training and the held-out images.")
            return
        if strangers := sorted(set(val.classes) - set(classes)):
            if len(strangers) == len(val.classes):
                raise InputError(
                    f"no validation class ({some(strangers)}) is among the training classes ({some(classes)})"
                )
            self.notices.append(
                f"The kNN monitor leaves out classes that only the held-out images have: {some(strangers)}."
            )
        # Shuffled, so that a capped bank and the batches that fit BatchNorm both mix the classes.
        order = keyed.permutation(len(train), "bank")
        bank = order[self.labels[0][order] >= 0][: setup.settings.monitor.bank]
        self.sets = (
            CropSet(train, bank, self.preprocessing, workers),
            CropSet(val, np.flatnonzero(self.labels[1] >= 0), self.preprocessing, workers),
        )

    @property
    def unreadable(self) -> dict[str, str]:
        return {
            path: reason for crops in (self.sample, *(self.sets or ())) for path, reason in crops.unreadable.items()
        }

    def model(self, backbone: Mapping[str, Tensor]) -> nn.Module:
        """The backbone as timm will rebuild it."""
        with torch.random.fork_rng(devices=[]):
            model = self.setup.architecture.create()
        model.load_state_dict(backbone)
        return model.to(self.device).eval()

    def _accuracies(self, *encoders: Encoder) -> list[dict[str, float]]:
        assert self.sets
        (bank_numbers, banks), (query_numbers, queries) = (crops.encode(*encoders) for crops in self.sets)
        if not len(bank_numbers) or not len(query_numbers):
            side = "validation" if len(bank_numbers) else "training"
            raise InputError(f"no labelled {side} image can be read: {some(self.unreadable, 1)}")
        labels, truth = torch.from_numpy(self.labels[0][bank_numbers]), torch.from_numpy(self.labels[1][query_numbers])
        return [
            knn_accuracy(bank, labels, query.to(self.device), truth) for bank, query in zip(banks, queries, strict=True)
        ]

    def baselines(self, backbone: Mapping[str, Tensor]) -> dict[str, float]:
        """kNN at k = 20 of the starting weights and of raw pixels."""
        if not self.sets:
            return {}
        model = self.model(backbone)
        if not self.setup.sources.init:
            fit_batch_norm(model, self.sets[0], self.preprocessing)
        untrained, pixels = self._accuracies(
            model_encoder(model, self.preprocessing), pixel_encoder(self.preprocessing)
        )
        return {"untrained": untrained["20"], "pixels": pixels["20"]}

    def knn(self, backbone: Mapping[str, Tensor]) -> dict[str, float]:
        return self._accuracies(model_encoder(self.model(backbone), self.preprocessing))[0] if self.sets else {}

    @torch.no_grad()
    def validate(self, state: Mapping[str, Tensor], step: int) -> tuple[dict[str, float], dict[str, Tensor]]:
        """The method's own scores and pictures. The masks are the same at every evaluation."""
        method = build_method(self.setup)
        for network in filter(None, (method.student, method.teacher)):
            for name, tensor in (network.weights() | network.statistics()).items():
                tensor.copy_(state[f"{network.role}.{name}"])
            network.float().to(self.device).eval()
        totals: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        pictures: dict[str, Tensor] = {}
        for crops in self.sample:
            context = Context(0, 0, crops.numbers, self.device)
            context.step = step  # Schedules are current, while the keys stay those of step 0.
            if review := method.validate(to_unit(crops.pixels.to(self.device)).clamp(0, 1), context):
                totals.update({name: float(entry.total) for name, entry in review.sums.items()})
                counts.update({name: float(entry.count) for name, entry in review.sums.items()})
                pictures = pictures or review.pictures
        return method.scores({name: totals[name] / max(counts[name], 1) for name in totals}) if totals else {}, pictures
