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


def _moco(backbone: str, temperature: float, optimizer: Table) -> Table:
    return byol_resnet50() | {
        "method": {"name": "moco", "hidden_dim": 4096, "out_dim": 256, "temperature": temperature},
        "backbone": {"name": backbone, "drop_path": 0.0},
        "teacher": {"momentum": 0.99, "final_momentum": 1.0},
        "train": {"epochs": 300, "batch_size": 4096},
        "optimizer": optimizer,
    }


def moco_vit_small() -> Table:
    return _moco("vit_small_patch16_224", 0.2, {"name": "adamw", "lr": 1.5e-4, "warmup": 40 / 300, "weight_decay": 0.1})


def moco_resnet50() -> Table:
    return _moco("resnet50", 1.0, {"name": "lars", "lr": 0.6, "warmup": 10 / 300, "weight_decay": 1e-6})


def mae_vit_base() -> Table:
    return {
        "method": {"name": "mae", "decoder_dim": 512, "decoder_depth": 8, "decoder_heads": 16},
        "backbone": {"name": "vit_base_patch16_224"},
        "teacher": {"momentum": 0.999, "final_momentum": 0.9999, "ramp": "linear", "ramp_epochs": 100.0},
        "data": _IMAGENET,
        "views": _FULL_SIZE | {"area": (0.2, 1.0)},
        "train": {"epochs": 800, "batch_size": 4096},
        "optimizer": {"name": "adamw", "lr": 1.5e-4, "betas": (0.9, 0.95), "warmup": 40 / 800, "weight_decay": 0.05},
    }


def hpm_vit_base() -> Table:
    mae = mae_vit_base()
    return mae | {"method": mae["method"] | {"name": "hpm"}}


def inpaint_mit_b3() -> Table:
    """The published code fixes no optimiser, so it takes MAE's."""
    mae = mae_vit_base()
    return {
        "method": {"name": "inpaint", "mask_patch": (16, 16), "decoder_dim": 768},
        "backbone": {"name": "mit_b3"},
        **{section: mae[section] for section in ("views", "train", "optimizer")},
    }


RECIPES: dict[str, Callable[[], Table]] = {
    build.__name__.replace("_", "-"): build
    for build in (
        dino_vit_small,
        byol_resnet50,
        moco_vit_small,
        moco_resnet50,
        mae_vit_base,
        hpm_vit_base,
        inpaint_mit_b3,
    )
}


def recipe(name: str) -> Table:
    if name not in RECIPES:
        raise unknown("recipe", name, RECIPES)
    return RECIPES[name]()
