"""Defaults sized from the number of images, their size and the length of the run; never from the hardware.

They meet the published settings at ImageNet's scale. They are chosen in three rounds, because each needs the last
one's answer: the backbone, then the size and length of the run, then the recipe. This module has the part that all
methods share, and each method adds its own.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tutee.config.tables import Table, merge

SMALL_SIDE = 64  # Images up to this size get a small backbone.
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

    @property
    def small(self) -> bool:
        return is_small(self.size)

    @property
    def epochs(self) -> float:
        return self.steps / (self.images // self.batch_size)

    @property
    def imagenet(self) -> bool:
        return self.images >= 500_000 and not self.small

    def between(self, short: float, published: float) -> float:
        """Move geometrically from the value for 3,000 steps or fewer to the published one."""
        position = math.log(max(self.steps, 3000) / 3000) / math.log(_PUBLISHED_STEPS / 3000)
        return float(f"{short * (published / short) ** min(position, 1):.3g}")

    def momentum(self, published: float) -> float:
        """An EMA whose memory is a fiftieth of the run, or the published one if that is shorter."""
        return round(min(published, max(0.9, 1 - 50 / self.steps)), 5)

    def adamw_lr(self, short: float, published: float) -> float:
        """The rate per 256 images. Short runs need far more than long ones, and trained weights far less."""
        if not self.batch_norm:
            short /= 4
        short *= math.sqrt(128 / self.batch_size) / (1 if self.small else 2)
        return float(f"{self.between(short, published) / (10 if self.pretrained else 1):.3g}")

    def optimizer_settings(self, adamw: Table, preferred: str = "adamw") -> Table:
        """The user's optimiser, or else the preferred one. `adamw` holds the settings that suit AdamW."""
        name = self.optimizer or preferred
        others = {
            "lars": {"lr": self.between(2.0, 0.2), "weight_decay": 1.5e-6},
            "sgd": {"lr": self.between(0.1, 0.03), "weight_decay": 1e-4},
        }
        return {"name": name} | others.get(name, adamw)


def is_small(size: tuple[int, int]) -> bool:
    return size[0] * size[1] <= SMALL_SIDE**2


def round_size(size: tuple[float, float], multiple: tuple[int, int]) -> tuple[int, int]:
    height, width = (max(1, round(side / step)) * step for side, step in zip(size, multiple, strict=True))
    return height, width


def default_size(typical: tuple[int, int]) -> tuple[int, int]:
    """A square of the typical image's shorter side, up to 224."""
    side = min(*typical, 224)
    side = max(16, side // 4 * 4) if side <= SMALL_SIDE else side // 16 * 16
    return side, side


def default_batch_size(images: int, size: tuple[int, int]) -> int:
    """A power of two that leaves at least four steps in an epoch."""
    largest = 128 if is_small(size) else 64 if images < 500_000 else 256
    return min(images, largest, max(4, 2 ** int(math.log2(max(images // 4, 1)))))


def default_epochs(images: int, batch_size: int, size: tuple[int, int]) -> int:
    """14 epochs of small images and 100 of large ones, and more where that would be under 2,000 steps."""
    return min(1000, max(14 if is_small(size) else 100, math.ceil(2000 / (images // batch_size))))


def _views(scale: Scale) -> Table:
    """A tiny crop, blur or solarisation leaves too little of a small image."""
    if scale.small:
        return {"area": (0.3, 1.0), "blur": 0.0, "solarise": 0.0, "eval_crop": 1.0}
    shrink = min(1.0, min(scale.size) / 224)
    return {"blur_sigma": (0.1, round(2.0 * shrink, 2))}


def sized_recipe(own: Table, scale: Scale) -> Table:
    """A method's own defaults over the common ones. Optimisers do not mix, so its choice replaces the common one."""
    common = {"teacher": {"momentum": scale.momentum(0.996)}, "views": _views(scale)}
    optimizer = scale.optimizer_settings({"lr": scale.adamw_lr(6e-3, 5e-4), "weight_decay": 0.05})
    return merge(common, {"optimizer": optimizer} | own)
