"""Evaluation during a run. It works on a copy of the weights, so it cannot change the training."""

import functools
import itertools
import logging
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tutee.data.preprocess import Preprocessing
from tutee.evaluation import health
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet
from tutee.features.extractor import Extractor
from tutee.features.network import POOLED, FeatureSpec
from tutee.features.placement import Placement
from tutee.features.trunk import TrunkOutputs
from tutee.methods.base import Method
from tutee.nets.backbones.families import adaptor_for
from tutee.nets.layers.norms import follows_the_batch
from tutee.nets.stage import Stage
from tutee.parallel.world import World
from tutee.system import keyed
from tutee.system.errors import InputError
from tutee.tasks.judge import Candidate, Judge
from tutee.tasks.probe_table import Role
from tutee.training.judges import judges_for
from tutee.training.resolve import ResolvedRun
from tutee.training.validation import Validator

logger = logging.getLogger(__name__)

OWN_NAME = "this run"


class Evaluator:
    """Holds the judges, the sample of images that is watched, and one timm model for the run's weights.

    Give it `method` before a plan places it, since a method that validates is copied here.
    """

    def __init__(self, resolved: ResolvedRun, method: Method[Any], workers: int) -> None:
        self.resolved = resolved
        self.workers = workers
        self.world = World(torch.device("cpu"))
        self.preprocessing = Preprocessing.of(resolved.settings)
        self.unreadable: dict[str, str] = {}
        self.judges = self._prepared_judges()
        self.validator = Validator.of(method, resolved.online_teacher)
        self.trunk = TrunkOutputs({stage.name for stage in itertools.takewhile(_is_constant, method.student.stages)})

        monitor = resolved.settings.monitor
        self.whole_sample = self._sample(monitor.sample)
        self.sample = self.whole_sample
        """This rank's share of `whole_sample`."""
        self._watched = self._sample(monitor.health_images)
        self._module: nn.Module | None = None

    def spread_over(self, world: World) -> None:
        """Give this rank its share of every set. Shares may be uneven or empty; no image is in two."""
        self.world = world
        self.sample = self.sample.share(world.rank, world.size)
        self.sample.unreadable = self.unreadable
        self._watched = self._watched.share(world.rank, world.size)

    @property
    def identity(self) -> int | None:
        """Changes when the held-out images do, or the number of training images that they are compared with."""
        val = self.resolved.inputs.val
        return val.index.checksum(self.resolved.settings.monitor.bank) if val else None

    @property
    def train_checksum(self) -> int:
        """Of all that the scores by the training targets depend on, other than the weights."""
        return functools.reduce(operator.xor, (judge.train_checksum for judge in self.judges), 0)

    @property
    def checksum(self) -> int:
        """Also covers the held-out images."""
        return functools.reduce(operator.xor, (judge.checksum for judge in self.judges), 0)

    def backbone(self, state: Mapping[str, Tensor]) -> Backbone:
        """Return these weights in the run's architecture, as timm will rebuild it. The next call reuses the model."""
        if self._module is None:
            with torch.random.fork_rng(devices=[]):
                self._module = self.resolved.architecture.create()
        self._module.load_state_dict(state)
        return Backbone.of_module(OWN_NAME, self.resolved.architecture, self._module, self.preprocessing)

    @functools.cached_property
    def width(self) -> int:
        """Of the pooled feature."""
        model = self.resolved.architecture.meta_model
        return adaptor_for(model)(model, self.preprocessing.size).width

    def start_state(self) -> Mapping[str, Tensor]:
        """Return the weights of `backbone.init` in the run's architecture."""
        init = self.resolved.inputs.init
        assert init
        with torch.random.fork_rng(devices=[]):
            module = self.resolved.architecture.create()
        init.load_into(module)
        return module.state_dict()

    def candidate(self, role: Role, state: Mapping[str, Tensor]) -> Candidate:
        """Return weights of the run itself, for the judges."""
        return Candidate(role, OWN_NAME, self.backbone(state), self.trunk)

    def extractor(self, backbone: Backbone, spec: FeatureSpec = POOLED) -> Extractor:
        """Return an extractor that lets through what is not finite, so that the run can report it."""
        return Extractor(backbone, Placement((self.world.device,), self.workers), spec, finite=False)

    def release(self) -> None:
        """Give the device's memory back to the training."""
        if self._module is not None:
            self._module.cpu()

    def health(self, state: Mapping[str, Tensor]) -> dict[str, float]:
        """Return the effective rank and the spread of the watched images' features."""
        own = self.extractor(self.backbone(state)).table(self._watched, trunk=self.trunk)
        self.release()
        shares = [share.values for share in self.world.gather(own) if len(share.numbers)]
        if sum(map(len, shares)) < 2:
            return {}
        return health.measure(torch.cat(shares))

    def _prepared_judges(self) -> list[Judge]:
        judges = []
        for judge in judges_for(self.resolved, self.workers, self.unreadable):
            try:
                judge.prepare()
            except InputError as error:
                logger.info(f"The {judge.evidence} cannot judge this run: {error}.")
            else:
                judges.append(judge)
        val = self.resolved.inputs.val
        if val and not val.twinned().any() and not any(judge.has_held_out for judge in judges):
            logger.info("No kNN monitor: it needs class labels for both the training and the held-out images.")
        return judges

    def _sample(self, count: int) -> CropSet:
        """Return some held-out images that have no twin in training. A run without any looks at training ones."""
        images = self.resolved.inputs.val or self.resolved.inputs.train
        order = keyed.permutation(len(images), "sample")
        if not images.twinned().all():
            order = order[~images.twinned()[order]]
        return CropSet(images, order[:count], self.preprocessing, self.workers, keep=True)


def _is_constant(stage: Stage) -> bool:
    return not any(weight.requires_grad for weight in stage.parameters()) and not follows_the_batch(stage)
