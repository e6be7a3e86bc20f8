"""Evaluation during a run. It works on copies of the weights, so it cannot change the training."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from tutee import keyed
from tutee.data.preprocess import Preprocessing
from tutee.engine.setup import Setup
from tutee.errors import InputError, some
from tutee.evaluate.features import CropSet, Encoder, fit_batch_norm, model_encoder, pixel_encoder
from tutee.evaluate.knn import knn_accuracy


class Monitor:
    def __init__(self, setup: Setup, device: torch.device, workers: int) -> None:
        self.setup, self.device = setup, device
        self.preprocessing = Preprocessing.of(setup.settings)
        train, val = setup.images.train, setup.images.val
        self.notices: list[str] = []
        self.sets: tuple[CropSet, CropSet] | None = None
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
        return {path: reason for crops in self.sets or () for path, reason in crops.unreadable.items()}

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
            raise InputError(
                f"no labelled {'validation' if len(bank_numbers) else 'training'} image can be read: {some(self.unreadable, 1)}"
            )
        labels, truth = torch.from_numpy(self.labels[0][bank_numbers]), torch.from_numpy(self.labels[1][query_numbers])
        return [
            knn_accuracy(bank, labels, query.to(self.device), truth) for bank, query in zip(banks, queries, strict=True)
        ]

    def baselines(self, backbone: Mapping[str, Tensor]) -> dict[str, float]:
        """kNN at k = 20 of the starting weights and of raw pixels."""
        if not self.sets:
            return {}
        model = self.model(backbone)
        fit_batch_norm(model, self.sets[0], self.preprocessing)
        untrained, pixels = self._accuracies(
            model_encoder(model, self.preprocessing), pixel_encoder(self.preprocessing)
        )
        return {"untrained": untrained["20"], "pixels": pixels["20"]}

    def knn(self, backbone: Mapping[str, Tensor]) -> dict[str, float]:
        return self._accuracies(model_encoder(self.model(backbone), self.preprocessing))[0] if self.sets else {}
