"""The published ImageNet settings, by name. Whatever a recipe leaves out is the method's published value too."""

from collections.abc import Callable
from typing import Any

from tutee.errors import unknown

Table = dict[str, Any]

_IMAGENET = {"channels": 3, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_COLOUR = {"jitter": 0.8, "grey": 0.2, "blur": (1.0, 0.1, 0.5), "blur_sigma": (0.1, 2.0), "solarise": (0.0, 0.2, 0.0)}
_FULL_SIZE = {"size": (224, 224), "eval_crop": 0.875}


def dino_vit_small() -> Table:
    return {
        "method": {
            "name": "dino",
            "hidden_dim": 2048,
            "bottleneck_dim": 256,
            "out_dim": 65536,
            "head_batch_norm": False,
            "freeze_last_layer_epochs": 1.0,
        },
        "backbone": {"name": "vit_small_patch16_224", "drop_path": 0.1},
        "teacher": {"momentum": 0.996, "final_momentum": 1.0},
        "data": _IMAGENET,
        "views": _FULL_SIZE | _COLOUR | {"area": (0.4, 1.0), "local_crops": 8, "local_size": (96, 96)},
        "train": {"epochs": 100, "batch_size": 512},
        "optimizer": {
            "name": "adamw",
            "lr": 5e-4,
            "final_lr": 1e-6,
            "warmup": 10 / 100,
            "weight_decay": 0.04,
            "final_weight_decay": 0.4,
            "clip": 3.0,
        },
    }


def byol_resnet50() -> Table:
    return {
        "method": {"name": "byol", "hidden_dim": 4096, "out_dim": 256},
        "backbone": {"name": "resnet50", "drop_path": 0.0},
        "teacher": {"momentum": 0.996, "final_momentum": 1.0},
        "data": _IMAGENET,
        "views": _FULL_SIZE | _COLOUR | {"area": (0.08, 1.0)},
        "train": {"epochs": 1000, "batch_size": 4096},
        "optimizer": {"name": "lars", "lr": 0.2, "warmup": 10 / 1000, "weight_decay": 1.5e-6},
    }


RECIPES: dict[str, Callable[[], Table]] = {
    "dino-vit-small": dino_vit_small,
    "byol-resnet50": byol_resnet50,
}


def recipe(name: str) -> Table:
    if name not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    return RECIPES[name]()
