"""The options of `tutee eval --probe finetune`, and the settings of a run that they stand for."""

import math
from dataclasses import dataclass

from tutee.config.tables import Table
from tutee.system.errors import InputError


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

    def settings(self, images: int) -> Table:
        batch = min(self.batch_size, images)
        last_block = self.lr * math.sqrt(batch / 64) * self.layer_decay
        rates = {"lr": last_block * 256 / batch, "head_lr_factor": 1 / self.layer_decay, "head_steps": 0}
        return {
            "train": {"epochs": self.epochs, "batch_size": batch},
            "optimizer": rates | {"layer_decay": self.layer_decay},
            "backbone": {"freeze_statistics": False},
            "views": {"area": (0.4, 1.0), "jitter": 0.0},
        }
