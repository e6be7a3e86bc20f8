"""Fine-tuning a whole backbone under a new classifier, with learning rates that decay towards its input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from timm.optim import param_groups_layer_decay
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from tutee import keyed
from tutee.config.settings import Views
from tutee.data.augment.draws import ViewGroup
from tutee.data.augment.views import Batch, ViewMaker
from tutee.data.loader import in_workers
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.errors import InputError, TrainingError

_WEIGHT_DECAY, _WARM_UP, _SMOOTHING = 0.05, 0.1, 0.1


@dataclass(frozen=True)
class Tuning:
    """The options of fine-tuning."""

    epochs: int = 10
    lr: float = 1e-3
    """Peak rate of the classifier, for a batch of 64."""
    batch_size: int = 64
    layer_decay: float = 0.75

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch_size", 2)):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise InputError(f"--{name.replace('_', '-')} must be a whole number from {least}, not {value}")
        if not 0 < self.lr < math.inf:
            raise InputError(f"--lr must be above 0, not {self.lr}")
        if not 0 < self.layer_decay <= 1:
            raise InputError(f"--layer-decay must be above 0 and at most 1, not {self.layer_decay}")

    def steps(self, images: int) -> int:
        return self.epochs * max(1, images // self.batch_size)


class LabelledBatches(Dataset[tuple[Batch, Tensor]]):
    """Each step's labelled images, cropped and flipped."""

    def __init__(
        self,
        source: Source,
        numbers: np.ndarray,
        labels: Tensor,
        preprocessing: Preprocessing,
        flips: dict[str, Any],
        batch_size: int,
        seed: int,
    ) -> None:
        plain: Any = {"jitter": 0.0, "grey": 0.0, "blur": 0.0, "solarise": 0.0}
        views = Views(size=preprocessing.size, area=(0.4, 1.0), **plain, **flips)
        groups = [ViewGroup("image", ("first",))]
        self.maker = ViewMaker(source, groups, views, preprocessing.pixel_format, seed, "device")
        self.numbers, self.labels, self.preprocessing, self.seed = numbers, labels, preprocessing, seed
        self.batch_size = min(batch_size, len(numbers))
        self._order = (-1, np.empty(0, np.intp))

    def __getitem__(self, step: int) -> tuple[Batch, Tensor]:
        epoch, batch = divmod(step, len(self.numbers) // self.batch_size)
        if self._order[0] != epoch:
            self._order = epoch, keyed.permutation(len(self.numbers), self.seed, "tuning", epoch)
        rows = self._order[1][batch * self.batch_size : (batch + 1) * self.batch_size]
        return self.maker.make(self.numbers[rows], epoch), self.labels[rows]


def parameter_groups(backbone: Any, head: nn.Linear, layer_decay: float) -> list[dict[str, Any]]:
    """Each has an `lr_scale`: 1 at the top, and `layer_decay` times that of the layer above elsewhere."""
    exempt = backbone.no_weight_decay() if hasattr(backbone, "no_weight_decay") else ()
    layers = param_groups_layer_decay(backbone, _WEIGHT_DECAY, no_weight_decay_list=exempt, layer_decay=layer_decay)
    return [
        *(group | {"lr_scale": group["lr_scale"] * layer_decay} for group in layers),
        {"params": [head.weight], "lr_scale": 1.0, "weight_decay": _WEIGHT_DECAY},
        {"params": [head.bias], "lr_scale": 1.0, "weight_decay": 0.0},
    ]


@torch.enable_grad()
def finetune(
    backbone: nn.Module,
    head: nn.Linear,
    batches: LabelledBatches,
    tuning: Tuning,
    workers: int,
    advance: Callable[[int], None],
) -> nn.Module:
    """Train both in place, and return them as one classifier. The last step's weights are taken, not the best."""
    device, steps = head.weight.device, tuning.steps(len(batches.numbers))
    model = nn.Sequential(backbone, head).train()
    optimizer = torch.optim.AdamW(parameter_groups(backbone, head, tuning.layer_decay), fused=device.type != "mps")
    peak, warm_up = tuning.lr * math.sqrt(batches.batch_size / 64), math.ceil(_WARM_UP * steps)
    half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    for step, (batch, labels) in enumerate(in_workers(batches, range(steps), workers)):
        if batch.unreadable:  # Its replacement would stand under the wrong label.
            raise TrainingError(f"{next(iter(batch.unreadable))} became unreadable while fine-tuning")
        after = (step - warm_up) / max(steps - warm_up, 1)
        rate = peak * ((step + 1) / warm_up if step < warm_up else (1 + math.cos(math.pi * after)) / 2)
        for group in optimizer.param_groups:
            group["lr"] = rate * group["lr_scale"]
        images = batches.preprocessing.inputs(batch.pixels["image"][:, 0], head.weight)
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            loss = F.cross_entropy(model(images), labels.to(device), label_smoothing=_SMOOTHING)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        advance(1)
    if not loss.isfinite():
        raise TrainingError("fine-tuning diverged; try a lower --lr")
    return model.eval()
