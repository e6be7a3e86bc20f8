"""Evaluation during a run. It works on copies of the weights, so it cannot change the training."""

import copy
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutee import keyed
from tutee.data.images.pixels import to_unit
from tutee.data.preprocess import Preprocessing
from tutee.errors import InputError
from tutee.evaluation import health
from tutee.evaluation.features import CropSet, Encoder, fit_batch_norm, model_encoder, pixel_encoder
from tutee.evaluation.knn import NEIGHBOURS, knn_hits
from tutee.evaluation.labelled import match_classes
from tutee.methods.base import Method
from tutee.nets.stage import Context
from tutee.parallel.world import World
from tutee.training.resolve import ResolvedRun


class Evaluator:
    """Measures the weights on held-out images: kNN accuracy, health, and the method's own validation."""

    def __init__(self, resolved: ResolvedRun, method: Method[Any], workers: int) -> None:
        """Give `method` before a plan places it. A method that validates is copied here, once."""
        teacher = resolved.inputs.teacher
        self.validates = type(method).validate is not Method.validate
        self._method = copy.deepcopy(method, {id(teacher): teacher}) if self.validates else method
        self.resolved, self.world = resolved, World(torch.device("cpu"))
        self.preprocessing = Preprocessing.of(resolved.settings)
        train, val = resolved.inputs.train, resolved.inputs.val
        self.notices: list[str] = []
        self.sets: tuple[CropSet, CropSet] | None = None
        # A method's own validation needs no labels. Without held-out images it looks at training ones.
        shown = train if val is None else val
        order, watched = keyed.permutation(len(shown), "sample"), resolved.settings.monitor
        self.sample = self.whole_sample = CropSet(shown, order[: watched.sample], self.preprocessing, workers)
        self._watched = CropSet(shown, order[: watched.health_images], self.preprocessing, workers)
        self._model: nn.Module | None = None
        self.judged = 0
        """How many held-out images the accuracies count."""
        if val is None:
            return
        if (labelled := match_classes(train, val)) is None:
            self.notices.append("No kNN monitor: it needs class labels for both the training and the held-out images.")
            return
        self.labels, self.notices = labelled.labels, labelled.notices
        self.sets = (
            CropSet(train, labelled.bank[: watched.bank], self.preprocessing, workers),
            CropSet(val, labelled.queries, self.preprocessing, workers),
        )

    def spread_over(self, world: World) -> None:
        """Give this rank its share of every set. Shares may be uneven or empty; no image is in two."""
        self.world = world
        self.sample = self.sample.share(world.rank, world.size)
        self._watched = self._watched.share(world.rank, world.size)
        if self.sets:
            self._whole_bank = self.sets[0]
            self.sets = self.sets[0].share(world.rank, world.size), self.sets[1].share(world.rank, world.size)

    @property
    def identity(self) -> int | None:
        """Changes when the kNN monitor's images do."""
        val = self.resolved.inputs.val
        return (
            zlib.crc32(val.index.text + val.index.sizes.tobytes(), self.resolved.settings.monitor.bank) if val else None
        )

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def unreadable(self) -> dict[str, str]:
        return {
            path: reason for crops in (self.sample, *(self.sets or ())) for path, reason in crops.unreadable.items()
        }

    def model(self, backbone: Mapping[str, Tensor]) -> nn.Module:
        """The backbone as timm will rebuild it. The next call reuses it."""
        if self._model is None:
            with torch.random.fork_rng(devices=[]):
                self._model = self.resolved.architecture.create()
        self._model.load_state_dict(backbone)
        return self._model.to(self.device).eval()

    def release(self) -> None:
        """Give the device's memory back to the training."""
        if self._model is not None:
            self._model.cpu()

    def health(self, backbone: Mapping[str, Tensor]) -> dict[str, float]:
        numbers, (features,) = self._watched.encode(model_encoder(self.model(backbone), self.preprocessing))
        self.release()
        shares = [share for count, share in self.world.gather((len(numbers), features)) if count]
        return health.measure(torch.cat(shares)) if sum(map(len, shares)) > 1 else {}

    def _accuracies(self, *encoders: Encoder) -> list[dict[str, float]]:
        assert self.sets
        shares = [share for share in self.world.gather(self.sets[0].encode(*encoders)) if len(share[0])]
        numbers, queries = self.sets[1].encode(*encoders)
        total = self.judged = sum(self.world.gather(len(numbers)))
        if not shares or not total:
            raise InputError(f"no labelled {'validation' if shares else 'training'} image can be read")
        labels = torch.from_numpy(self.labels[0][np.concatenate([share[0] for share in shares])])
        accuracies = []
        for place, query in enumerate(queries):
            bank, truth = torch.cat([share[1][place] for share in shares]), torch.from_numpy(self.labels[1][numbers])
            hits = self.world.gather(knn_hits(bank, labels, query.to(self.device), truth) if len(numbers) else {})
            accuracies.append({str(k): sum(found.get(k, 0) for found in hits) / total for k in NEIGHBOURS})
        return accuracies

    def baselines(self, backbone: Mapping[str, Tensor]) -> dict[str, float]:
        """kNN at k = 20 of the starting weights and of raw pixels."""
        if not self.sets:
            return {}
        model = self.model(backbone)
        if not self.resolved.inputs.init:
            fit_batch_norm(model, self._whole_bank, self.preprocessing)
        untrained, pixels = self._accuracies(
            model_encoder(model, self.preprocessing), pixel_encoder(self.preprocessing)
        )
        return {"untrained": untrained["20"], "pixels": pixels["20"]}

    def knn(self, backbone: Mapping[str, Tensor]) -> dict[str, float]:
        return self._accuracies(model_encoder(self.model(backbone), self.preprocessing))[0] if self.sets else {}

    @torch.no_grad()
    def validate(self, state: Mapping[str, Tensor], step: int) -> tuple[dict[str, float], dict[str, Tensor]]:
        """The method's own scores and pictures. The masks are the same at every evaluation."""
        method = self._method
        networks = [network for network in (method.student, method.teacher) if network]
        method.state = {name: state[f"method.{name}"].float().to(self.device) for name in method.state}
        for network in networks:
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
        for network in networks:
            network.cpu()
        ranks = self.world.gather((totals, counts))
        names = {name: None for found, _ in ranks for name in found}
        means = {name: sum(t[name] for t, _ in ranks) / max(sum(c[name] for _, c in ranks), 1) for name in names}
        return method.scores(means) if means else {}, pictures
