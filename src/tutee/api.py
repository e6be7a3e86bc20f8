"""The verbs of the command line, for Python."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tutee.alignment import run as alignment
from tutee.config.request import build_request
from tutee.data import check as checks
from tutee.data.locate import open_split
from tutee.data.memory import FromDataset
from tutee.data.source import is_dataset
from tutee.downstream import embed as embedding
from tutee.downstream import evaluate as evaluation
from tutee.downstream import export as exporting
from tutee.engine import pretrain as engine
from tutee.engine.setup import Job
from tutee.engine.world import cores
from tutee.errors import InputError
from tutee.methods.base import Method
from tutee.outputs.loggers import Callback
from tutee.outputs.terminal import Terminal

PathLike = str | os.PathLike[str]


def _job(data: Any, options: Mapping[str, Any]) -> Job:
    """Datasets and a user's own method travel beside the request, which holds only what a file can."""
    named, own = dict(options, data=data), options.get("method")
    handed = {
        key: FromDataset(named.pop(key), labelled=options.get("val") is not None, name=key)
        for key in ("data", "val")
        if is_dataset(named.get(key))
    }
    if own is None or isinstance(own, str):
        own = None
    elif isinstance(own, type) and issubclass(own, Method) and hasattr(own, "name"):
        named["method"] = own.name
    else:
        raise InputError("method must be a name, or a subclass of tutee.Method that has a `name`")
    return Job(build_request(**named), own, handed.get("data"), handed.get("val"))


def pretrain(
    data: Any = None,
    out: PathLike | None = None,
    *,
    dry_run: bool = False,
    quiet: bool = False,
    callback: Callable[[dict[str, float]], Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a backbone on `data` in the folder `out`, or resume the run that is there.

    Args:
        data: A path, a list of paths, or a torch Dataset.
        out: The run's folder.
        dry_run: Print the plan, write nothing, and return the resolved settings.
        quiet: Print nothing.
        callback: Called with each row of metrics.jsonl.
        settings: Any settings, as {"section.key": value}.
        **options: The command line's options, such as `method`, `batch_size`, `recipe`, `config` or `fast=False`.

    Returns:
        The content of summary.json.
    """
    job = _job(data, options | {"settings": settings})
    if callback and not callable(callback):
        raise InputError("callback must be a function that takes a row of metrics")
    if not out and not dry_run:
        raise InputError("give the run's folder with --out")
    return engine.pretrain(
        job, Path(out).expanduser() if out else None, quiet, dry_run, [Callback(callback)] if callback else []
    )


def align(
    data: Any = None,
    *,
    steps: int | None = None,
    record: PathLike | None = None,
    against: PathLike | None = None,
    only: str | Sequence[str] = (),
    tolerances: Mapping[str, float] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Check that a set-up computes the same training as one plain fp64 process on the CPU.

    Args:
        data: As for `pretrain`; seeded random images if None.
        steps: How many steps to compare; 3 if None.
        record: Only save the set-up's tensors, in this new folder.
        against: Take such a record as the reference.
        only: Compare the tensors whose names contain these shell patterns.
        tolerances: Replacements for the precision's own, by name.
        **options: As for `pretrain`.

    Returns:
        "aligned", "first_divergence" (a tensor's name, or None) and "rows".
    """
    folders = (Path(folder) if folder else None for folder in (record, against))
    patterns = [only] if isinstance(only, str) else only
    job = _job(data, options)
    if options.get("batch_size") is None and "train.batch_size" not in (options.get("settings") or {}):
        job.request.get("train", {}).pop("batch_size", None)  # A recipe's would take the reference hours.
    return alignment.align(job, steps, next(folders), next(folders), patterns, tolerances)


def check(
    data: Any,
    *,
    val: Any = None,
    workers: int | None = None,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Read every image of `data` (and `val`), and report counts, sizes, values and problems."""
    job = _job(data, {"val": val, "workers": workers, "settings": settings})
    given = job.request.get("data", {})
    split = open_split(given, job.train, job.val)
    with Terminal(quiet, stderr=True).counting("Reading", len(split.train) + len(split.val or ())) as advance:
        return checks.check(split, given, min(16, cores()) if workers is None else workers, advance)


def evaluate(
    model: PathLike,
    train: Any = None,
    val: Any = None,
    *,
    probe: str | Sequence[str] = ("knn", "linear", "few-label"),
    baselines: bool = True,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    layer_decay: float | None = None,
    seed: int | None = None,
    device: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Measure how well a model's features classify held-out images.

    Args:
        model: A run, a timm name, a Hugging Face id or a model folder.
        train: Labelled images, as for `pretrain`; a run's own if None.
        val: Held-out labelled images.
        probe: Any of "knn", "linear", "few-label" and "finetune". kNN is always measured.
        baselines: Also measure the untrained backbone, and the weights that a run started from.
        epochs, lr, batch_size, layer_decay: For fine-tuning.
        settings: How to read the images: "data.bands", "data.range", "data.tile" or "data.max_pixels".

    Returns:
        "knn" as in summary.json, and "results"[model or baseline][probe] with "top1", "top5" and "per_class".
    """
    options = {"val": val, "seed": seed, "device": device, "workers": workers, "settings": settings}
    tuning = {"epochs": epochs, "lr": lr, "batch_size": batch_size, "layer_decay": layer_decay}
    return evaluation.evaluate(
        os.fspath(model),
        _job(train, options),
        [probe] if isinstance(probe, str) else probe,
        baselines,
        {name: value for name, value in tuning.items() if value is not None},
        Terminal(quiet, stderr=True),
    )


def embed(
    model: PathLike,
    data: Any,
    out: PathLike,
    *,
    device: str | None = None,
    workers: int | None = None,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write each image's path and feature to `out`: a .npz, .parquet or .csv file.

    Returns:
        "out", "images", "width", and the unreadable images as "skipped_files" and "skip_reasons".
    """
    job = _job(data, {"device": device, "workers": workers, "settings": settings})
    return embedding.embed(os.fspath(model), job, Path(out).expanduser(), Terminal(quiet, stderr=True))


def export(model: PathLike, out: PathLike, *, format: str | None = None) -> dict[str, Any]:
    """Write a model for "timm", "hf" (transformers) or "onnx", and check it by loading it back there.

    The format is "timm" if None, unless `out` ends in .onnx.

    Returns:
        "out", "format", "error" (relative, of the features loaded back) and "usage" (code that loads it).
    """
    return exporting.export(os.fspath(model), format, Path(out).expanduser())
