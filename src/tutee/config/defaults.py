"""Defaults sized from the number of images, their size and the length of the run; never from the hardware.

They meet the published settings at ImageNet's scale. They are chosen in three rounds, because each needs the last
one's answer: the backbone, then the size and length of the run, then the recipe. This module has the part that all
methods share, and each method adds its own.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tutee.config.tables import Table, merge

SMALL_SIDE = 64  # Images up to this size get a small backbone.
_LEAST_USEFUL_STEPS = 3000
_USEFUL_EPOCHS = 100  # More passes over the same few images do not justify changing more of a trained network.
_IMAGENET_SCALE = 500_000  # From this many images on, a data set counts as large.
_PUBLISHED_STEPS = 100_000  # Runs of this length get the published values.


@dataclass(frozen=True)
class Scale:
    """The data, the backbone and the length of a run, which a method sizes its defaults from."""

    images: int
    size: tuple[int, int]
    batch_size: int
    steps: int
    family: str
    batch_norm: bool
    """Whether the backbone has BatchNorm, which bears higher learning rates."""
    width: int
    multiple: tuple[int, int]
    """A view's sides must be multiples of these."""
    one_size: bool
    """Whether the backbone takes only the size that it was built for."""
    pretrained: bool
    options: Mapping[str, Any]
    """The method's options that the user gave."""
    optimizer: str | None
    """The optimiser that the user chose, if any."""
    frozen_teacher: bool
    blocks: int = 1
    """The backbone's blocks, with its stem."""
    stored_targets: bool = False
    """Whether running the teachers on every view would take most of a short run."""
    teacher_size: tuple[int, int] | None = None
    """The input size at which a time budget can afford to store their targets."""

    @property
    def small(self) -> bool:
        return is_small(self.size)

    @property
    def epochs(self) -> float:
        return self.steps / (self.images // self.batch_size)

    @property
    def trained_blocks(self) -> int | Literal["all"]:
        if not self.pretrained:
            return "all"
        seen = min(self.steps * self.batch_size, _USEFUL_EPOCHS * self.images)
        return trained_blocks(self.blocks, seen)

    @property
    def imagenet(self) -> bool:
        return self.images >= _IMAGENET_SCALE and not self.small

    @property
    def imagenet_resnet(self) -> bool:
        """Whether this is the setting in which BYOL, MoCo and SimCLR were published with LARS."""
        return self.imagenet and self.family == "resnet"

    def between(self, short: float, published: float) -> float:
        """Move geometrically from the value for 3,000 steps or fewer to the published one."""
        position = math.log(max(self.steps, 3000) / 3000) / math.log(_PUBLISHED_STEPS / 3000)
        return _three_digits(short * (published / short) ** min(position, 1))

    def momentum(self, published: float) -> float:
        """Return the momentum of an EMA that remembers a fiftieth of the run, or the published one if smaller."""
        return round(min(published, max(0.9, 1 - 50 / self.steps)), 5)

    def adamw_lr(self, short: float, published: float) -> float:
        """Return the rate for 256 images. Short runs need far more than long ones, and trained weights far less."""
        if not self.batch_norm:
            short /= 4
        short *= math.sqrt(128 / self.batch_size)
        if not self.small:
            short /= 2
        rate = self.between(short, published)
        if self.pretrained:
            rate /= 10
        return _three_digits(rate)

    def optimizer_settings(self, adamw: Table, preferred: str = "adamw") -> Table:
        """Return the settings of the user's optimiser, or else the preferred one. `adamw` holds those for AdamW."""
        name = self.optimizer or preferred
        others = {
            "lars": {"lr": self.between(2.0, 0.2), "weight_decay": 1.5e-6},
            "sgd": {"lr": self.between(0.1, 0.03), "weight_decay": 1e-4},
        }
        return {"name": name} | others.get(name, adamw)


def _three_digits(value: float) -> float:
    """Round a default, so that it reads well in config.toml."""
    return float(f"{value:.3g}")


def is_small(size: tuple[int, int]) -> bool:
    return size[0] * size[1] <= SMALL_SIDE**2


def round_size(size: tuple[float, float], multiple: tuple[int, int]) -> tuple[int, int]:
    height, width = (max(1, round(side / step)) * step for side, step in zip(size, multiple, strict=True))
    return height, width


def default_size(typical: tuple[int, int]) -> tuple[int, int]:
    """Return a square of the typical image's shorter side, up to 224."""
    side = min(*typical, 224)
    multiple = 4 if side <= SMALL_SIDE else 16
    side = max(16, side // multiple * multiple)
    return side, side


def trained_blocks(blocks: int, images_seen: float) -> int | Literal["all"]:
    """Return how many of a trained network's last blocks to train. In a short run, more cost time and overfit."""
    if images_seen >= 5_000_000:
        return "all"
    if images_seen >= 1_000_000:
        share = 2 / 3
    elif images_seen >= 100_000:
        share = 1 / 3
    else:
        share = 1 / 6
    return max(1, round(blocks * share))


def useful_steps(steps_per_epoch: int) -> int:
    """Return the length beyond which a trained network gains nothing more from these images."""
    return max(_LEAST_USEFUL_STEPS, _USEFUL_EPOCHS * steps_per_epoch)


def default_batch_size(images: int, size: tuple[int, int]) -> int:
    """Return a power of two that leaves at least four steps in an epoch."""
    if is_small(size):
        largest = 128
    elif images < _IMAGENET_SCALE:
        largest = 64
    else:
        largest = 256
    quarter = max(images // 4, 1)
    power_of_two = 2 ** int(math.log2(quarter))
    return min(images, largest, max(4, power_of_two))


def default_epochs(images: int, batch_size: int, size: tuple[int, int]) -> int:
    """Return 14 epochs for small images and 100 for large ones, and more where that would be under 2,000 steps."""
    usual = 14 if is_small(size) else 100
    for_enough_steps = math.ceil(2000 / (images // batch_size))
    return min(1000, max(usual, for_enough_steps))


def _views(scale: Scale) -> Table:
    """A tiny crop, blur or solarisation leaves too little of a small image."""
    whole = {"eval_crop": 1.0, "fit": "squash"}
    if scale.small:
        return whole | {"area": (0.3, 1.0), "blur": 0.0, "solarise": 0.0}
    shrink = min(1.0, min(scale.size) / 224)
    return whole | {"blur_sigma": (0.1, round(2.0 * shrink, 2))}


def _continuing(scale: Scale) -> Table:
    """Trained weights are easily harmed: by a random head's gradients, by large steps, and by augmented statistics."""
    return {
        "backbone": {"trained_blocks": scale.trained_blocks, "freeze_statistics": scale.batch_norm},
        "monitor": {"select": True},
        "optimizer": {"head_steps": min(500, scale.steps // 20), "head_lr_factor": 10.0, "layer_decay": 0.85},
    }


def sized_recipe(own: Table, scale: Scale) -> Table:
    """Lay a method's `own` defaults over the common ones. Optimisers do not mix, so its own replaces the common."""
    common = {"teacher": {"momentum": scale.momentum(0.996)}, "views": _views(scale)}
    optimizer = scale.optimizer_settings({"lr": scale.adamw_lr(6e-3, 5e-4), "weight_decay": 0.05})
    if scale.pretrained:
        common = merge(common, _continuing(scale))
    return merge(common, {"optimizer": optimizer} | own)
