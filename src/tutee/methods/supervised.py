"""Fine-tuning, with the head and the loss of any task. `tutee fit --finetune` fills in the options from the data."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from tutee import tasks
from tutee.config.defaults import Scale
from tutee.config.settings import Section
from tutee.config.tables import Table, validate
from tutee.data.augment.draws import ViewGroup
from tutee.data.augment.views import TRUTH, Supervision
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.methods.base import Loss, Method, Sum
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.stage import Context, Flow
from tutee.system.errors import InputError
from tutee.tasks.objective import STREAM, Objective


class SupervisedOptions(Section):
    """The task, and the fields of its objective."""

    task: str
    objective: dict[str, Any]

    @staticmethod
    def table_for(objective: Objective) -> Table:
        """Return the `method` settings that train this objective."""
        fields = objective.model_dump(mode="json", exclude_none=True)
        return {"name": Supervised.name, "task": objective.task, "objective": fields}

    @functools.cached_property
    def typed_objective(self) -> Objective:
        kind = tasks.named(self.task).objective
        if kind is None:
            raise InputError(f"{self.task} has no loss to fine-tune with")
        return validate(kind, self.objective, "method.objective")


class Supervised(Method[SupervisedOptions]):
    """One view of each image goes through the whole backbone and a new head."""

    name = "supervised"
    Options = SupervisedOptions
    keeps_heads = True
    trains_pooled = False  # A dense head leaves that feature alone, so its spread says nothing of a collapse.

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        base_rate = 3e-4 if scale.batch_norm else 5e-5
        head_factor = 10.0 if scale.batch_norm else 40.0
        rate = base_rate * math.sqrt(scale.batch_size / 32) * 256 / scale.batch_size
        optimizer = scale.optimizer_settings({"lr": float(f"{rate:.3g}"), "weight_decay": 0.05})
        return {
            "backbone": {"trained_blocks": "all"},
            "views": {"area": (0.5, 1.0), "grey": 0.0, "blur": 0.0, "solarise": 0.0},
            "optimizer": optimizer | {"head_lr_factor": head_factor, "layer_decay": 0.9},
            "monitor": {"select": False, "health_images": 0, "mask_images": 0, "report": False},
        }

    def supervision(self, images: Source, pixel_format: PixelFormat) -> Supervision:
        return self.options.typed_objective.supervision(images, pixel_format)

    def views(self) -> Sequence[ViewGroup]:
        return [ViewGroup(STREAM, ("first",))]

    def build(self, backbone: Adaptor) -> None:
        self.student = self.options.typed_objective.network(backbone, self.settings.data.channels)

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        losses = self.options.typed_objective.losses(output[STREAM], output[TRUTH])
        terms = {name: Sum(total, losses.divisor) for name, total in losses.terms.items()}
        metrics = {name: Sum(total, losses.divisor) for name, total in losses.metrics.items()}
        return Loss(terms, metrics)
