"""Defaults sized from the number of images, their size and the length of the run; never from the hardware.

They meet the published settings at ImageNet's scale. They are chosen in three rounds, because each needs the last
one's answer: the backbone, then the size and length of the run, then the method's recipe.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tutee.config.request import Table, merge

SMALL_SIDE = 64  # Images up to this size get a small backbone.
_PUBLISHED_STEPS = 100_000  # Runs of this length get the published values.


@dataclass(frozen=True)
class Scale:
    """What a recipe is sized from."""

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
    mask: str | None
    """The kind of mask that the user chose, if any."""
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


def default_backbone(method: str, images: int, size: tuple[int, int]) -> str:
    if method in ("mae", "hpm"):
        return "vit_mini" if is_small(size) else "vit_small_patch16_224" if images < 500_000 else "vit_base_patch16_224"
    if method == "inpaint":
        return "vit_mini" if min(size) < 32 else "mit_b0" if images < 100_000 or is_small(size) else "mit_b3"
    if is_small(size):
        return "resnet_mini"
    if images < 100_000:
        return "resnet18"
    return "resnet50" if method == "byol" else "vit_small_patch16_224"


def default_batch_size(images: int, size: tuple[int, int]) -> int:
    """A power of two that leaves at least four steps in an epoch."""
    largest = 128 if is_small(size) else 64 if images < 500_000 else 256
    return min(images, largest, max(4, 2 ** int(math.log2(max(images // 4, 1)))))


def default_epochs(images: int, batch_size: int, size: tuple[int, int]) -> int:
    """14 epochs of small images and 100 of large ones, and more where that would be under 2,000 steps."""
    return min(1000, max(14 if is_small(size) else 100, math.ceil(2000 / (images // batch_size))))


def fixed_moments(method: str, channels: int) -> Table:
    """Inpainting takes its pixels as they are, so that a hole is exactly zero."""
    return {"mean": (0.0,) * channels, "std": (1.0,) * channels} if method == "inpaint" else {}


def _optimizer(scale: Scale, adamw: Table, preferred: str = "adamw") -> Table:
    name = scale.optimizer or preferred
    others = {
        "lars": {"lr": scale.between(2.0, 0.2), "weight_decay": 1.5e-6},
        "sgd": {"lr": scale.between(0.1, 0.03), "weight_decay": 1e-4},
    }
    return {"name": name} | others.get(name, adamw)


def _views(scale: Scale) -> Table:
    """A tiny crop, blur or solarisation leaves too little of a small image."""
    if scale.small:
        return {"area": (0.3, 1.0), "blur": 0.0, "solarise": 0.0, "eval_crop": 1.0}
    shrink = min(1.0, min(scale.size) / 224)
    return {"blur_sigma": (0.1, round(2.0 * shrink, 2))}


def _generic(scale: Scale) -> Table:
    return {
        "teacher": {"momentum": scale.momentum(0.996)},
        "views": _views(scale),
        "optimizer": _optimizer(scale, {"lr": scale.adamw_lr(6e-3, 5e-4), "weight_decay": 0.05}),
    }


def _dino(scale: Scale) -> Table:
    local_size = round_size((scale.size[0] * 96 / 224, scale.size[1] * 96 / 224), scale.multiple)
    adamw = {
        "lr": scale.adamw_lr(3e-3, 5e-4),
        "final_lr": 1e-6,
        "weight_decay": 0.04,
        "final_weight_decay": scale.between(0.04, 0.4),
    }
    return {
        "method": {
            "hidden_dim": 512 if scale.small else 2048,
            "bottleneck_dim": 128 if scale.small else 256,
            "out_dim": 65536 if scale.imagenet else min(16384, max(1024, 2 ** int(math.log2(scale.images / 16)))),
            # Without it the head's outputs start out alike, and a short run never recovers.
            "head_batch_norm": scale.batch_norm and not scale.imagenet,
            "freeze_last_layer_epochs": round(min(1.0, scale.epochs / 100), 4),
        },
        "backbone": {"drop_path": 0.1 if scale.family not in ("resnet", "other") and not scale.small else 0.0},
        "views": {
            "area": (0.4, 1.0),
            "local_size": local_size,
            "local_crops": 0 if scale.small or scale.one_size else 8 if scale.images >= 100_000 else 4,
        },
        "optimizer": _optimizer(scale, adamw) | {"clip": 3.0},
    }


def _byol(scale: Scale) -> Table:
    wide = scale.imagenet and scale.width != 512  # ResNet-18 has narrow heads as published.
    return {
        "method": {"hidden_dim": 4096 if wide else 512, "out_dim": 256 if wide else 128},
        "optimizer": _optimizer(
            scale,
            {"lr": scale.adamw_lr(6e-3, 5e-4), "weight_decay": 0.05},
            "lars" if scale.imagenet and scale.family == "resnet" else "adamw",
        ),
    }


def _moco(scale: Scale) -> Table:
    published_resnet = scale.imagenet and scale.family == "resnet"
    # A small convolutional network learns sooner at a higher rate and a lower temperature.
    short_lr, temperature = (1.5e-2, scale.between(0.1, 0.2)) if scale.small and scale.batch_norm else (6e-3, 0.2)
    optimizer = _optimizer(
        scale, {"lr": scale.adamw_lr(short_lr, 1.5e-4), "weight_decay": 0.1}, "lars" if published_resnet else "adamw"
    )
    return {
        "method": {
            "hidden_dim": 4096 if scale.imagenet else 512,
            "out_dim": 256 if scale.imagenet else 128,
            "temperature": 1.0 if published_resnet else temperature,
        },
        "teacher": {"momentum": scale.momentum(0.99)},
        "optimizer": optimizer
        | ({"lr": scale.between(2.0, 0.6), "weight_decay": 1e-6} if optimizer["name"] == "lars" else {}),
    }


_GEOMETRY_ONLY = {"jitter": 0.0, "grey": 0.0, "blur": 0.0, "solarise": 0.0}


def _reconstruction(scale: Scale) -> Table:
    adamw = {"lr": scale.adamw_lr(1.6e-2, 1.5e-4), "betas": (0.9, 0.95), "weight_decay": 0.05}
    return {
        "views": _GEOMETRY_ONLY | {"area": (0.6 if scale.small else 0.2, 1.0)},
        "optimizer": _optimizer(scale, adamw) | {"warmup": 0.05},
    }


def _masked(scale: Scale) -> Table:
    width, depth = (512, 8) if scale.imagenet else (64, 2) if scale.small else (256, 4)
    decoder = {"decoder_dim": width, "decoder_depth": depth, "decoder_heads": width // 32}
    ramp = {"ramp": "linear", "ramp_epochs": round(min(100.0, scale.epochs), 4)}
    return _reconstruction(scale) | {
        "method": decoder | {"target": "teacher" if scale.frozen_teacher else "pixels"},
        "teacher": ramp
        | {"momentum": scale.momentum(0.999), "final_momentum": round(1 - (1 - scale.momentum(0.999)) / 10, 6)},
    }


def _inpaint(scale: Scale) -> Table:
    patch = (
        scale.multiple
        if scale.family == "vit" or scale.small
        else (math.gcd(16, scale.size[0]), math.gcd(16, scale.size[1]))
    )
    options = {"mask_patch": patch, "mask_factor": 0.25 if scale.mask == "row" else 1.0}
    return _reconstruction(scale) | {
        "method": options | {"decoder_dim": 768 if scale.width >= 512 else 128 if scale.small else 256}
    }


def _distill(scale: Scale) -> Table:
    return {
        "method": {"hidden_dim": 512 if scale.small else 1024},
        "views": _GEOMETRY_ONLY | {"area": (0.5 if scale.small else 0.2, 1.0)},
        "optimizer": _optimizer(scale, {"lr": scale.adamw_lr(1.2e-2, 1e-3), "weight_decay": 0.05}),
    }


_SIZED: dict[str, Callable[[Scale], Table]] = {
    "dino": _dino,
    "byol": _byol,
    "moco": _moco,
    "mae": _masked,
    "hpm": _masked,
    "inpaint": _inpaint,
    "distill": _distill,
}


def sized_recipe(method: str, scale: Scale) -> dict[str, Any]:
    """The defaults of `method` at this scale. A user's own method gets the common part."""
    common = _generic(scale)
    if method not in _SIZED:
        return common
    own = _SIZED[method](scale)
    common["optimizer"] = own.pop("optimizer", common["optimizer"])
    return merge(common, own)
