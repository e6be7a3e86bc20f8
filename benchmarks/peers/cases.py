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
    needs: tuple[str, ...] = ()


def _views(title, folder, path, target=None):
    return Case(title, f"lightly views {folder}", f"tutee views {folder} {path}", "ms", "ms", target, ("photos",))


def _step(title, baseline, recipe, target):
    return Case(title, f"{baseline} step {recipe}", f"tutee step {recipe}", "seconds", "s", target)


def _memory(recipe, target):
    return Case("its peak memory", f"lightly step {recipe}", f"tutee step {recipe}", "mb", "MB", target)


def _command(title, name, target, data):
    return Case(title, f"released command {name}", f"tutee command {name}", "seconds", "s", target, ("released", data))


def _rate(title, baseline, work, target, data):
    return Case(title, baseline, f"tutee {work}", "images_per_s", "images/s", target, (data,))


def _anomalies(name):
    sides = f"anomalib anomalies {name}", f"tutee anomalies {name}"
    return Case(f"anomalies, {name}", *sides, "seconds", "s", 2, (name, "anomalib"))


def _host(title, theirs, ours, key, target=None):
    return Case(title, f"lightly launches {theirs}", f"tutee launches {ours}", key, key, target)


def _race(title, method, target):
    return Case(title, f"lightly race {method}", f"tutee race {method}", "knn", "", target, ("cifar10",))


CASES = {
    "moco-command": _command("pretrain, 400 steps of MoCo", "moco", 1.15, "cifar10"),
    "adapt-command": _command("adapt, 200 steps on the flowers", "adapt", 1.8, "flowers"),
    "embed-command": _command("embed, photographs with resnet50", "embed", None, "photos"),
    "dry-run": _command("pretrain --dry-run", "dry-run", None, "cifar10"),
    "check": _command("check", "check", None, "cifar10"),
    "embed": _rate("embed, EuroSAT with DINOv2", "timm embed", "embed", 1.5, "eurosat"),
    "embed-onnx": _rate("the same", "onnx embed_onnx", "embed", None, "eurosat"),
    "embed-int8": _rate("the same in int8", "timm embed", "embed int8", 2.5, "eurosat"),
    "adapt": _rate("adapt", "lightly adapt", "adapt", None, "eurosat"),
    "adapt-auto": _rate("the same in its default precision", "lightly adapt", "adapt auto", 2.5, "eurosat"),
    "bottles": _anomalies("bottles"),
    "tiles": _anomalies("tiles"),
    "launches": _host("launches in a DINO step, compiled", "eager", "compiled", "launches", 3),
    "launches-eager": _host("the same on the simulated device", "simulated", "simulated", "launches"),
    "host": _host("host time for it, compiled", "eager", "compiled", "ms", 2),
    "host-eager": _host("the same, eager", "eager", "eager", "ms"),
    "views": _views("DINO's ten views, host CPU", "photos", "host", 7),
    "views-device": _views("colour left to the device", "photos", "device", 10),
    "views-large": _views("12-megapixel JPEGs", "large", "host", 12),
    "views-floats": _views("as normalised floats", "photos", "floats"),
    "views-shrunk": _views("12 megapixels, data.shrink=448", "large", "shrunk"),
    "dino": _step("DINO ViT-S/16 step", "lightly", "dino-vit-small", 1.4),
    "dino-memory": _memory("dino-vit-small", 0.6),
    "dinov2": _step("DINOv2 ViT-S/14 step", "lightly", "dinov2-short", 1.2),
    "dinov2-memory": _memory("dinov2-short", 0.75),
    "hpm": _step("HPM ViT-B/16 step", "plain", "hpm-vit-base", 1.25),
    "mae": _step("MAE ViT-B/16 step", "lightly", "mae-vit-base", 1.2),
    "inpaint": _step("MiT-B3 inpainting step", "plain", "inpaint-mit-b3", 1.7),
    "dino-run": _rate("whole DINO ViT-S/16 run", "lightly dino_run made", "dino_run made", 2, "made"),
    "byol": _rate("whole BYOL run", "lightly run byol", "run byol", 2.5, "cifar10"),
    "knn": _race("kNN after MoCo from scratch", "moco", None),
    "knn-simclr": _race("kNN after SimCLR from scratch", "simclr", 0.65),
}

# Without oneDNN's products, which gain on AMD's processors only: what is left carries over to others.
WITHOUT_ONEDNN = {
    f"{name}-mkl": case._replace(
        title=f"{case.title}, without oneDNN", ours=case.ours.replace("tutee", "mkl"), target=None
    )
    for name, case in CASES.items()
    if " step " in case.ours
}

SMALLER = {"dinov2-short": {"backbone.name": "vit_small_patch14_dinov2", "views.local_size": 98}}
"""What a case changes in its recipe."""

RELEASED, EMBEDDER, RUN_EPOCHS = "bf9eab6", "facebook/dinov2-small", 4

HELD_OUT = {"tiles": 0.2}
"""The share that is held out of a set without a split of its own."""

ADAPTING = {"image_size": 112, "batch_size": 64, "settings": {"backbone.trained_blocks": 2, "optimizer.head_steps": 0}}
"""What `tutee adapt` chooses for photographs on a CPU, without the quicker first steps that train the head alone."""
ADAPT_STEPS = 2, 10
"""Those that are not timed, and those that are."""


def dino_steps(device):
    """The steps that start the workers and are not timed, and those that are. They must outlast the loaders' queues."""
    return (1, 2) if device == "cpu" else (10, 100)


def batch_size(recipe, device):
    return (4 if "inpaint" in recipe else 8) * (1 if device == "cpu" else 16)
