"""Judging a run by its labels, with kNN on the pooled feature."""

import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from tutee.data.preprocess import Preprocessing
from tutee.evaluation.knn import USUAL_K, leave_one_out
from tutee.evaluation.probes import Probes
from tutee.evaluation.scores import ACCURACY, HeldOut, Statistics, score
from tutee.features.components import Moments
from tutee.features.crops import CropSet, FeatureTable
from tutee.features.extractor import Extractor, raw_pixels
from tutee.features.network import POOLED
from tutee.features.placement import Placement
from tutee.system import keyed, terminal
from tutee.system.errors import InputError
from tutee.tasks.classes.labels import Labelled, match_classes
from tutee.tasks.classes.table import Comparison, Predictions
from tutee.tasks.judge import Affordable, Candidate, Judge, JudgeJob, PassCosts, Ranks
from tutee.tasks.probe_table import Contender, Measurement

_BUDGET_SHARE = 0.2
_SHARE_FOR_ALL = 0.4  # It takes up to this much if it can then use every labelled image.
_QUERIES_SHARE = 0.4  # Of that time, at first. The queries also get what the bank leaves.
_MIN_BANK = 200
_MIN_BANK_PER_CLASS = 5
_MIN_QUERIES = 100
_KNN_IMAGES_PER_SECOND = 10_000
_LEVELS = {"start": "init", "untrained": "untrained", "pixels": "pixels"}

Extraction = Callable[[CropSet, terminal.Advance], FeatureTable]


class LabelJudge(Judge):
    """The ranks share the images. The first of them fits the probes."""

    table_type = Comparison
    measurement_type = Predictions
    curve = "knn"
    evidence = "labels"
    counted_as = "images"
    is_cheap = True

    def __init__(self, job: JudgeJob, labelled: Labelled) -> None:
        super().__init__(job)
        self.has_held_out = len(labelled.queries) > 0
        self._labelled = labelled
        self._preprocessing = Preprocessing.of(job.settings)
        self._sets: list[CropSet] = []
        """The bank, and then the queries if there are any."""
        self._shares: list[CropSet] = []
        self._pass_seconds = 0.0
        self._probe_seconds = 0.0

    @classmethod
    def for_run(cls, job: JudgeJob) -> Self | None:
        labelled = match_classes(job.train, job.val)
        if labelled and (len(labelled.queries) or job.selects):
            return cls(job, labelled)
        return None

    def afford(self, costs: PassCosts, budget: float) -> Affordable:
        seconds = _BUDGET_SHARE * budget
        if self.expected_seconds(costs) <= _SHARE_FOR_ALL * budget:
            seconds = _SHARE_FOR_ALL * budget
        all_queries = len(self._labelled.queries)
        queries = min(all_queries, max(_MIN_QUERIES, int(_QUERIES_SHARE * seconds / costs.held_out_image)))

        least = max(_MIN_BANK, _MIN_BANK_PER_CLASS * len(self._labelled.classes))
        most = min(len(self._labelled.bank), costs.trained_images, self.job.settings.monitor.bank)
        bank = min(most, max(least, int((seconds - queries * costs.held_out_image) / costs.train_image)))
        queries = min(all_queries, max(queries, int((seconds - bank * costs.train_image) / costs.held_out_image)))

        monitor = {"bank": bank}
        if queries < all_queries:
            monitor["queries"] = queries
        return Affordable(monitor, bank * costs.train_image + queries * costs.held_out_image)

    def expected_seconds(self, costs: PassCosts) -> float:
        monitor = self.job.settings.monitor
        bank = len(self._labelled.bank[: monitor.bank])
        queries = len(self._labelled.queries[: monitor.queries])
        return bank * costs.train_image + queries * costs.held_out_image

    def prepare(self) -> None:
        job = self.job
        bank = CropSet(
            job.train, self._labelled.bank[: job.settings.monitor.bank], self._preprocessing, job.workers, True
        )
        self._sets = [bank]
        self.train_images = len(bank)
        self.train_checksum = self.checksum = _checksum(bank, 0)
        if not (job.val and self.has_held_out):
            return
        # Where only some are scored, those that count in the score come first.
        shuffled = self._labelled.queries[keyed.permutation(len(self._labelled.queries), "queries")]
        untwinned_first = shuffled[np.argsort(job.val.twinned()[shuffled], kind="stable")]
        numbers = np.sort(untwinned_first[: job.settings.monitor.queries])
        self._sets.append(CropSet(job.val, numbers, self._preprocessing, job.workers, keep=True))
        self.checksum = _checksum(self._sets[1], self.train_checksum)

    def training_sample(self) -> CropSet:
        return self._sets[0]

    def measure(
        self, ranks: Ranks, candidate: Candidate, held_out: bool = True, all_probes: bool = False
    ) -> Predictions:
        role, name, backbone, trunk, cached, all_depths = candidate
        # What is kept of the trunk must serve both readings.
        spec = backbone.all_depths if trunk or all_depths else POOLED
        placement = Placement((ranks.device,), self.job.workers)
        extractor = Extractor(backbone, placement, spec, cached=cached, finite=cached)
        columns = slice(None) if all_depths else slice(-backbone.width, None)

        def extract(images: CropSet, advance: terminal.Advance) -> FeatureTable:
            numbers, values = extractor.table(images.seen_as(backbone.preprocessing), advance, trunk)
            return FeatureTable(numbers, values[..., columns].contiguous())

        began = time.perf_counter() - (trunk.seconds if trunk else 0)
        tables = self._gathered(ranks, f"Evaluating {name}" if cached else "Evaluating", extract, held_out)
        if held_out and not cached:  # The trunk's outputs are kept, so the last pass does not pay for them.
            self._pass_seconds = time.perf_counter() - (trunk.seconds if trunk else 0) - began

        contender = Contender.of(role, name, backbone)
        if all_depths:  # The depths differ in scale, which would decide what is near.
            contender.depths += len(spec.depths or ())
            moments = Moments.of(tables[0].values)
            tables = [table._replace(values=moments.standardise(table.values)) for table in tables]
        return self._probed(ranks, contender, tables, all_probes)

    def baselines_without_model(self, ranks: Ranks) -> list[Measurement]:
        pixels = Contender(role="pixels", name="raw pixels", size=self._preprocessing.size, gflop=0, parameters=0)
        return [self._probed(ranks, pixels, self._gathered(ranks, "Evaluating", raw_pixels, True), all_probes=False)]

    def compare(self, models: Sequence[Predictions]) -> Comparison:
        labelled = self._labelled
        table = Comparison.of(models, labelled.val_labels, self._held_out(), labelled.classes, self.train_images)
        available = (len(labelled.bank), len(labelled.queries))
        if available != tuple(map(len, self._sets)):
            table.sampled_from = available
        return table

    def levels(self, baselines: Sequence[Predictions]) -> dict[str, float]:
        return {
            _LEVELS[model.role]: self._accuracy(model.hits("knn", self._labelled.val_labels))
            for model in baselines
            if model.images and model.role in _LEVELS and (model.size, model.depths) == (self._preprocessing.size, 1)
        }

    def summary_fields(self, kept: Predictions) -> dict[str, Any]:
        found = score(kept.hits("knn", self._labelled.val_labels), ACCURACY, self._held_out())
        return {"knn": kept.knn_by_k or {str(USUAL_K): found.value}, "knn_images": len(found.images)}

    def _held_out(self) -> HeldOut:
        assert self.job.val
        return HeldOut(self.job.val.groups(), self.job.val.twinned())

    def _accuracy(self, hits: Statistics) -> float:
        return score(hits, ACCURACY, self._held_out()).value

    def _gathered(self, ranks: Ranks, activity: str, extract: Extraction, held_out: bool) -> list[FeatureTable]:
        """Return the features of the bank and perhaps of the queries, in an order that the ranks do not change."""
        if not self._shares:
            self._shares = [images.share(ranks.rank, ranks.size) for images in self._sets]
        shares = self._shares if held_out else self._shares[:1]
        with terminal.counting(activity, sum(map(len, shares))) as advance:
            own = [extract(images, advance) for images in shares]

        tables = []
        for images, table, part in zip(shares, own, ("training", "validation"), strict=False):
            self.job.unreadable.update(images.unreadable)
            pieces = [piece for piece in ranks.gather(table) if len(piece.numbers)]
            if not pieces:
                raise InputError(f"no labelled {part} image can be read")
            numbers = np.concatenate([piece.numbers for piece in pieces])
            order = np.argsort(keyed.key("bank", numbers), kind="stable")
            tables.append(FeatureTable(numbers[order], torch.cat([piece.values for piece in pieces])[order]))
        self.train_images = len(tables[0].numbers)
        return tables

    def _probed(self, ranks: Ranks, model: Contender, tables: list[FeatureTable], all_probes: bool) -> Predictions:
        began = time.perf_counter()
        with terminal.waiting("Fitting the probes"):
            predictions = ranks.on_first(lambda: self._predict(model, tables, all_probes, ranks.device))
        if all_probes:
            self._probe_seconds = time.perf_counter() - began
        knn_seconds = sum(map(len, self._sets)) / _KNN_IMAGES_PER_SECOND
        self.final_seconds = self._pass_seconds + self._probe_seconds + knn_seconds
        return predictions

    def _predict(
        self, model: Contender, tables: list[FeatureTable], all_probes: bool, device: torch.device
    ) -> Predictions:
        bank = tables[0]
        labels = torch.from_numpy(self._labelled.train_labels[bank.numbers])
        groups = self.job.train.groups()[bank.numbers]
        predictions = Predictions(**model.identity())
        if model.role == "start" or (model.role == "model" and self.job.selects):
            predictions.training = leave_one_out(bank.values.to(device), labels, torch.from_numpy(groups))
        if len(tables) == 1:
            return predictions

        queries = tables[1]
        truth = self._labelled.val_labels[queries.numbers, None]
        probes = Probes(bank.values, labels, groups, queries.values, len(self._labelled.classes), 0, device)
        by_k = probes.knn()
        predictions.images = queries.numbers.tolist()
        predictions.classes["knn"] = [by_k[USUAL_K].first.tolist()]
        for k, ranking in by_k.items():
            hits = (ranking.first.numpy()[:, None] == truth).astype(float)
            predictions.knn_by_k[str(k)] = self._accuracy(Statistics(queries.numbers, hits))
        if all_probes:
            predictions.classes["linear"] = [probes.linear().ranking.first.tolist()]
            predictions.classes["five_labels"] = [draw.first.tolist() for draw in probes.few_label(5)]
        return predictions


def _checksum(images: CropSet, start: int) -> int:
    """Return a checksum of which images the set holds, and of their labels."""
    source = images.source
    content = source.labels(source.classes).tobytes() + ascii(source.classes).encode() + images.numbers.tobytes()
    return zlib.crc32(content, source.index.checksum(start))
