"""Evaluation during a run. It works on copies of the weights, so it cannot change the training."""

import copy
import itertools
import time
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutee.data.images.pixels import to_unit
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.evaluation import health
from tutee.evaluation.comparison import PROBES, Features, Predictions, Role, predict
from tutee.evaluation.cost import Cost, cost_of
from tutee.evaluation.feature_cache import CachedFeatures
from tutee.evaluation.features import CropSet, Encoder, model_encoder
from tutee.evaluation.knn import NEIGHBOURS, knn_hits, leave_one_out
from tutee.evaluation.labelled import match_classes
from tutee.evaluation.trunk import TrunkOutputs
from tutee.methods.base import Method
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.layers.norms import follows_the_batch
from tutee.nets.stage import Context, Stage
from tutee.parallel.world import World
from tutee.runs.terminal import Terminal
from tutee.system import keyed
from tutee.system.errors import InputError
from tutee.training.mask_monitor import MaskMonitor, masks_can_judge
from tutee.training.resolve import ResolvedRun


def _is_constant(stage: Stage) -> bool:
    return not any(weight.requires_grad for weight in stage.parameters()) and not follows_the_batch(stage)


def _checksum(source: Source | None, crops: CropSet | None, start: int) -> int:
    """Of which images a set holds, and of their labels."""
    if not (source and crops):
        return start
    parts = source.labels(source.classes).tobytes(), ascii(source.classes).encode(), crops.numbers.tobytes()
    return zlib.crc32(b"".join(parts), source.index.checksum(start))


class Evaluator:
    """Measures the weights on held-out images: kNN accuracy, health, and the method's own validation."""

    def __init__(self, resolved: ResolvedRun, method: Method[Any], workers: int, terminal: Terminal) -> None:
        """Give `method` before a plan places it. A method that validates is copied here, once."""
        teacher = resolved.online_teacher
        self.validates = type(method).validate is not Method.validate
        self._method = copy.deepcopy(method, {id(teacher): teacher}) if self.validates else method
        self.resolved, self.world, self.workers, self.terminal = resolved, World(torch.device("cpu")), workers, terminal
        self.preprocessing = Preprocessing.of(resolved.settings)
        train, val = resolved.inputs.train, resolved.inputs.val
        # A method's own validation needs no labels. Without held-out images it looks at training ones.
        shown = train if val is None else val
        order, watched = keyed.permutation(len(shown), "sample"), resolved.settings.monitor
        order = order if shown.twinned().all() else order[~shown.twinned()[order]]
        self.sample = self.whole_sample = CropSet(shown, order[: watched.sample], self.preprocessing, workers)
        self._watched = CropSet(shown, order[: watched.health_images], self.preprocessing, workers)
        self._model: nn.Module | None = None
        constant = itertools.takewhile(_is_constant, method.student.stages)
        self.trunk = TrunkOutputs({stage.name for stage in constant})
        self.pass_seconds = self.probe_seconds = 0.0
        """What the last pass of the run's own backbone took for each image, and the last probes for a model."""

        self.bank: CropSet | None = None
        self.queries: CropSet | None = None
        labelled = match_classes(train, val)
        self.notices = labelled.notices if labelled else []
        self.masks: MaskMonitor | None = None
        try:
            self.masks = MaskMonitor(resolved, workers, terminal) if masks_can_judge(resolved) else None
        except InputError as error:
            self.notices.append(f"The masks cannot judge this run: {error}.")
        if self.masks:
            self.notices += self.masks.probe.masks.notices
        if (
            val
            and not val.twinned().any()
            and not (labelled and len(labelled.queries))
            and not (self.masks and self.masks.probe.val)
        ):
            self.notices.append("No kNN monitor: it needs class labels for both the training and the held-out images.")
        if labelled and (len(labelled.queries) or (resolved.inputs.init and watched.select)):
            self.classes, self.labels = labelled.classes, labelled.labels
            self.bank = self.whole_bank = CropSet(train, labelled.bank[: watched.bank], self.preprocessing, workers)
        if labelled and val and len(labelled.queries):
            some = labelled.queries[keyed.permutation(len(labelled.queries), "queries")]
            some = np.sort(some[np.argsort(val.twinned()[some], kind="stable")][: watched.queries])
            self.queries = CropSet(val, some, self.preprocessing, workers)
        self.bank_checksum = _checksum(train, self.bank, 0)
        self.labels_checksum = _checksum(val, self.queries, self.bank_checksum)
        if self.masks:
            self.bank_checksum ^= self.masks.checksum
            self.labels_checksum ^= self.masks.checksum_with_held_out

    def spread_over(self, world: World) -> None:
        """Give this rank its share of every set. Shares may be uneven or empty; no image is in two."""
        self.world = world
        self.sample, self._watched = (crops.share(world.rank, world.size) for crops in (self.sample, self._watched))
        self.bank, self.queries = (crops and crops.share(world.rank, world.size) for crops in (self.bank, self.queries))

    @property
    def identity(self) -> int | None:
        """Changes when the kNN monitor's images do."""
        val = self.resolved.inputs.val
        return val.index.checksum(self.resolved.settings.monitor.bank) if val else None

    @property
    def device(self) -> torch.device:
        return self.world.device

    @property
    def unreadable(self) -> dict[str, str]:
        found = [crops.unreadable for crops in (self.sample, self.bank, self.queries) if crops]
        found += [self.masks.probe.unreadable] if self.masks else []
        return {path: reason for reasons in found for path, reason in reasons.items()}

    def model(self, backbone: Mapping[str, Tensor] | None = None) -> nn.Module:
        """The backbone as timm will rebuild it. The next call reuses it."""
        if self._model is None:
            with torch.random.fork_rng(devices=[]):
                self._model = self.resolved.architecture.create()
        if backbone:
            self._model.load_state_dict(backbone)
        return self._model.to(self.device).eval()

    def _encoder(self, model: nn.Module) -> Encoder:
        return model_encoder(model, self.preprocessing)

    def release(self) -> None:
        """Give the device's memory back to the training."""
        if self._model is not None:
            self._model.cpu()

    def health(self, backbone: Mapping[str, Tensor]) -> dict[str, float]:
        numbers, (features,) = self._watched.encode(self._encoder(self.model(backbone)))
        self.release()
        shares = [share for count, share in self.world.gather((len(numbers), features)) if count]
        return health.measure(torch.cat(shares)) if sum(map(len, shares)) > 1 else {}

    def _gathered(
        self,
        what: str,
        encode: Callable[[CropSet, Callable[[int], None]], tuple[np.ndarray, Tensor]],
        queries: bool = True,
    ) -> tuple[Features, Features | None]:
        """The features of the bank and of the held-out images, from all ranks, in the order of the images."""
        sets = [crops for crops in (self.bank, self.queries if queries else None) if crops]
        with self.terminal.counting(what, sum(len(crops.numbers) for crops in sets)) as advance:
            own = [encode(crops, advance) for crops in sets]
        found = []
        for share, labels, part in zip(own, self.labels, ("training", "validation"), strict=False):
            if not (shares := [each for each in self.world.gather(share) if len(each[0])]):
                raise InputError(f"no labelled {part} image can be read")
            numbers, values = np.concatenate([each[0] for each in shares]), torch.cat([each[1] for each in shares])
            order = np.argsort(keyed.key("bank", numbers), kind="stable")
            found.append(Features(numbers[order], values[order].float(), torch.from_numpy(labels[numbers[order]])))
        return found[0], found[1] if found[1:] else None

    def encoded(self, encoder: Encoder, queries: bool = True) -> tuple[Features, Features | None]:
        def encode(crops: CropSet, advance: Callable[[int], None]) -> tuple[np.ndarray, Tensor]:
            numbers, (features,) = crops.encode(encoder, advance=advance)
            return numbers, features

        return self._gathered("Evaluating", encode, queries)

    def features(
        self, model: nn.Module, queries: bool = True, same_trunk: bool = True
    ) -> tuple[Features, Features | None]:
        """Under the run's own architecture. With `same_trunk`, the frozen blocks hold the starting weights."""
        began, trunk_before = time.perf_counter(), self.trunk.seconds
        if same_trunk and self.trunk.stages:
            found = self._gathered(
                "Evaluating", lambda crops, advance: self.trunk.encode(model, crops, advance), queries
            )
        else:
            found = self.encoded(self._encoder(model), queries)
        seconds = time.perf_counter() - began - (self.trunk.seconds - trunk_before)
        self.pass_seconds = seconds / sum(len(part.numbers) for part in found if part)
        return found

    def features_of(self, model: Pretrained, size: tuple[int, int]) -> tuple[Features, Features | None]:
        """Under a model that was trained elsewhere, which sees the whole image at this size."""
        cached = CachedFeatures(model, model.preprocessing_for(self.resolved.settings.data, size), self.device)
        return self._gathered(
            f"Evaluating {model.name}",
            lambda crops, advance: cached.of(crops.source, crops.numbers, self.workers, advance),
        )

    def training_score(self, bank: Features) -> tuple[float, float]:
        groups = torch.from_numpy(self.resolved.inputs.train.groups()[bank.numbers])
        return self.world.on_first(lambda: leave_one_out(bank.values.to(self.device), bank.labels, groups))

    def knn(self, bank: Features, queries: Features) -> dict[str, float]:
        """The accuracy for each number of neighbours."""
        clean = torch.from_numpy(self.counted(queries.numbers))
        hits = self.world.on_first(
            lambda: knn_hits(bank.values, bank.labels, queries.values[clean].to(self.device), queries.labels[clean])
        )
        return {str(k): hits[k] / max(int(clean.sum()), 1) for k in NEIGHBOURS}

    def counted(self, held_out: np.ndarray | list[int]) -> np.ndarray:
        """Whether each of these images counts in a score, as it has no twin in training."""
        assert self.resolved.inputs.val
        return ~self.resolved.inputs.val.twinned()[held_out]

    def predictions(
        self,
        role: Role,
        name: str,
        architecture: Architecture | None,
        size: tuple[int, int],
        bank: Features,
        queries: Features | None,
        probes: bool = True,
    ) -> Predictions:
        """Only the models that a user might choose between get the probes beyond kNN."""
        assert queries
        wanted, began = PROBES if probes and role not in ("untrained", "pixels", "trained") else (), time.perf_counter()
        with self.terminal.waiting("Fitting the probes"):
            groups = self.resolved.inputs.train.groups()[bank.numbers]
            classes = self.world.on_first(
                lambda: predict(bank, groups, queries, len(self.classes), wanted, self.device)
            )
        self.probe_seconds = time.perf_counter() - began if wanted else self.probe_seconds
        cost = cost_of(architecture, size, self.resolved.settings.data.channels) if architecture else Cost(0.0, 0)
        return Predictions(
            role=role, name=name, size=size, **cost._asdict(), images=queries.numbers.tolist(), classes=classes
        )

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
