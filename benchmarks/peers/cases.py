"""What is compared with what, and the target of each comparison."""

from typing import NamedTuple


class Case(NamedTuple):
    title: str
    baseline: str
    """A measurement: "side work argument"."""
    ours: str
    key: str
    unit: str
    target: float | None = None
    """The least ratio; for memory the largest, and for kNN the least accuracy."""
    needs: str | None = None


def _views(title, folder, path, target=None):
    return Case(title, f"lightly views {folder}", f"tutee views {folder} {path}", "ms", "ms", target, "photos")


def _step(title, baseline, recipe, target):
    return Case(title, f"{baseline} step {recipe}", f"tutee step {recipe}", "seconds", "s", target)


CASES = {
    "views": _views("DINO's ten views, host CPU", "photos", "host", 6),
    "views-device": _views("colour left to the device", "photos", "device", 10),
    "views-large": _views("12-megapixel JPEGs", "large", "host", 12),
    "views-floats": _views("as normalised floats", "photos", "floats"),
    "views-shrunk": _views("12 megapixels, data.shrink=448", "large", "shrunk"),
    "dino": _step("DINO ViT-S/16 step", "lightly", "dino-vit-small", 1.2),
    "dino-memory": Case(
        "its peak memory", "lightly step dino-vit-small", "tutee step dino-vit-small", "mb", "MB", 0.75
    ),
    "dinov2": _step("DINOv2 ViT-S/14 step", "lightly", "dinov2-short", 1.2),
    "dinov2-memory": Case("its peak memory", "lightly step dinov2-short", "tutee step dinov2-short", "mb", "MB", 0.75),
    "hpm": _step("HPM ViT-B/16 step", "plain", "hpm-vit-base", 1.2),
    "mae": _step("MAE ViT-B/16 step", "lightly", "mae-vit-base", 1.1),
    "inpaint": _step("MiT-B3 inpainting step", "plain", "inpaint-mit-b3", 1.7),
    "dino-run": Case(
        "whole DINO ViT-S/16 run", "lightly dino_run made", "tutee dino_run made", "images_per_s", "images/s", 2, "made"
    ),
    "byol": Case("whole BYOL run", "lightly run byol", "tutee run byol", "images_per_s", "images/s", 1.5, "cifar10"),
    "knn": Case("kNN after ten minutes", "lightly race moco", "tutee race moco", "knn", "", 0.57, "cifar10"),
}

# Without oneDNN's products, which gain on AMD's processors only: what is left carries over to others.
WITHOUT_ONEDNN = {
    f"{name}-mkl": case._replace(
        title=f"{case.title}, without oneDNN", ours=case.ours.replace("tutee", "mkl"), target=None
    )
    for name, case in CASES.items()
    if case.key in ("seconds", "mb")
}

SMALLER = {"dinov2-short": {"backbone.name": "vit_small_patch14_dinov2", "views.local_size": 98}}
"""What a case changes in its recipe."""

RUN_EPOCHS, RACE_SECONDS = 4, 600


def dino_steps(device):
    """The steps that start the workers and are not timed, and those that are. They must outlast the loaders' queues."""
    return (1, 2) if device == "cpu" else (10, 100)


def batch_size(recipe, device):
    return (4 if "inpaint" in recipe else 8) * (1 if device == "cpu" else 16)
