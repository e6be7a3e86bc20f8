"""The verbs of the command line, for Python. Each imports its command late, so only training loads the trainer."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tutee.arguments import checking_arguments
from tutee.commands.placement import running_backbones
from tutee.data.workers import without_opencv_threads
from tutee.request import Request
from tutee.runs.terminal import Terminal
from tutee.system.devices import restoring_torch
from tutee.system.files import check_holds_weights

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike] | None


@contextlib.contextmanager
def _as_a_guest() -> Iterator[None]:
    """Around every verb. The threads and flags that it sets belong to the caller's process, and are put back."""
    with restoring_torch(), without_opencv_threads():
        yield


def _join_slurm_tasks(request: Request) -> None:
    from tutee.parallel.cluster import adopt_slurm_tasks

    if request.asked("runtime.devices") != 1:
        adopt_slurm_tasks()


@checking_arguments
@_as_a_guest()
def check(
    data: Any,
    *,
    val: Any = None,
    layout: str | None = None,
    labels: Paths = None,
    masks: Paths = None,
    exclude: Paths = None,
    model: PathLike | None = None,
    report: PathLike | None = None,
    table: PathLike | None = None,
    image_size: int | str | tuple[int, int] | None = None,
    device: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Read every image of `data` (and `val`), and report counts, sizes, values and problems.

    With a `model` or a `report`, "suspects" also lists near-duplicates, leaks, outliers, likely wrong labels and images
    to label next. The report is an HTML file of their pictures, with a CSV of each list beside it. A list that
    was not checked is None, and "not_checked" says why. `table` is a CSV file for the catalogue, which is valid `data`.
    """
    from tutee.commands import check as command

    reading: dict[str, Any] = {"layout": layout, "val": val, "labels": labels, "masks": masks, "exclude": exclude}
    request = Request.of(
        data, image_size=image_size, device=device, workers=workers, settings=settings, overwrite=overwrite, **reading
    )
    page, file = (Path(path).expanduser() if path else None for path in (report, table))
    with running_backbones(request):
        return command.check(request, os.fspath(model) if model else None, page, file, Terminal(quiet, stderr=True))


@checking_arguments
def fit(
    model: PathLike,
    data: Any,
    out: PathLike,
    *,
    task: str | None = None,
    finetune: bool = False,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Fit a classifier or a segmenter on `model` and labelled `data`, and keep it in the folder `out`.

    Args:
        task: "classification" or "segmentation"; by default whichever the data has labels for.
        finetune: Train the backbone too.
        **options: `val`, `layout`, `labels`, `masks`, `ignore`, `exclude`, `image_size`, `seed`, `device`,
            `precision` and `workers`. With `finetune`, also those of `pretrain`, such as `time`, `lr` and `devices`.

    Returns:
        The content of fit.json, with the held-out "scores", and the "verdict".
    """
    return _fit(time.time(), model, data, out, task, finetune, quiet, options | {"settings": settings})


@_as_a_guest()
def _fit(
    began: float,
    model: PathLike,
    data: Any,
    out: PathLike,
    task: str | None,
    finetune: bool,
    quiet: bool,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    from tutee.commands.fit import run as command

    request = replace(Request.of(data, labelled=True, **options), began=began)
    if finetune:
        _join_slurm_tasks(request)
    with running_backbones(request, training=finetune):
        return command.fit(
            os.fspath(model), request, Path(out).expanduser(), task, finetune, Terminal(quiet, stderr=True)
        )


@checking_arguments
@_as_a_guest()
def predict(
    run: PathLike,
    data: Any,
    out: PathLike,
    *,
    layout: str | None = None,
    labels: Paths = None,
    masks: Paths = None,
    exclude: Paths = None,
    ignore: int | str | Sequence[int | str] | None = None,
    device: str | None = None,
    devices: int | None = None,
    precision: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write a fitted run's answers to `out`: a .csv or .parquet file of classes, or a folder of masks.

    Returns:
        "out", "task", "images", and the unreadable images as "skipped_files" and "skip_reasons". Where the images have
        labels or masks, also "scores", "with_twins" and "verdict", as `evaluate` gives them.
    """
    from tutee.commands import predict as command

    reading: dict[str, Any] = {"layout": layout, "labels": labels, "masks": masks, "exclude": exclude}
    reading |= {"device": device, "devices": devices, "precision": precision, "workers": workers}
    request = Request.of(data, ignore=ignore, settings=settings, overwrite=overwrite, **reading)
    with running_backbones(request):
        return command.predict(os.fspath(run), request, Path(out).expanduser(), Terminal(quiet, stderr=True))


@checking_arguments
@_as_a_guest()
def evaluate(
    model: PathLike | Sequence[PathLike],
    train: Any = None,
    val: Any = None,
    *,
    layout: str | None = None,
    labels: Paths = None,
    masks: Paths = None,
    exclude: Paths = None,
    ignore: int | str | Sequence[int | str] | None = None,
    probe: str | Sequence[str] | None = None,
    baselines: bool = True,
    backbone: str | None = None,
    image_size: int | str | tuple[int, int] | None = None,
    report: PathLike | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    layer_decay: float | None = None,
    seed: int | None = None,
    device: str | None = None,
    devices: int | None = None,
    precision: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Measure how well a model's features classify or segment held-out images.

    Args:
        model: A run, a timm name, a Hugging Face id or a model folder; or a list of them, to compare with the first.
        train: Labelled images, as for `pretrain`; a run's own if None.
        val: Held-out labelled images, or the share of `train` to hold out.
        layout, labels, masks, exclude: As for `pretrain`.
        ignore: The values in masks that mark unlabelled pixels.
        probe: Any of "knn", "linear", "few-label" and "finetune", which all include kNN; and "segmentation". If None,
            the first three; but fitted runs without `train` are then scored as they are, on `val`.
        baselines: Beside a single model, also measure the untrained backbone and the weights that a run started from.
        backbone: The timm architecture of a checkpoint file whose shapes do not settle it.
        image_size: The input size, in place of each model's own.
        report: An HTML file for the table, the scores by class and the confusion matrices.
        epochs, lr, batch_size, layer_decay: For fine-tuning.
        settings: How to read the images: "data.bands", "data.range", "data.tile" or "data.max_pixels".

    Returns:
        "knn" and "comparison" as in summary.json, and "results"[model][probe] with "top1", "top5" and "per_class".
        The first model is "model" there, and the others go by their names. The segmentation probe gives "miou".
        For a fitted run that is scored as it is: "scores", "with_twins" and "verdict", as `fit` returns them.
    """
    from tutee.commands import evaluate as command

    tuning = {"epochs": epochs, "lr": lr, "batch_size": batch_size, "layer_decay": layer_decay}
    reading: dict[str, Any] = {
        "layout": layout,
        "val": val,
        "backbone": backbone,
        "labels": labels,
        "masks": masks,
        "exclude": exclude,
    }
    reading["ignore"], probes, tuner = ignore, [probe] if isinstance(probe, str) else probe, None
    if probes and "finetune" in probes:
        from tutee.commands.fit.finetune import finetune_probe

        tuner = finetune_probe
    reading |= {"device": device, "devices": devices, "precision": precision, "workers": workers}
    request = Request.of(train, image_size=image_size, seed=seed, settings=settings, overwrite=overwrite, **reading)
    with running_backbones(request):
        return command.evaluate(
            [os.fspath(model)] if isinstance(model, str | os.PathLike) else [os.fspath(name) for name in model],
            request,
            probes,
            baselines,
            {name: value for name, value in tuning.items() if value is not None},
            tuner,
            Path(report).expanduser() if report else None,
            Terminal(quiet, stderr=True),
        )


@checking_arguments
@_as_a_guest()
def embed(
    model: PathLike,
    data: Any,
    out: PathLike | None = None,
    *,
    patches: bool = False,
    layout: str | None = None,
    labels: Paths = None,
    masks: Paths = None,
    exclude: Paths = None,
    backbone: str | None = None,
    image_size: int | str | tuple[int, int] | None = None,
    device: str | None = None,
    devices: int | None = None,
    precision: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write each image's path and feature to `out`: a .npz, .parquet or .csv file. `patches` adds its grid of them.

    Returns:
        "out", "images", "width", and the unreadable images as "skipped_files" and "skip_reasons". Without `out`, also
        the array "embeddings", its rows' "paths", and perhaps the array "patches".
    """
    from tutee.commands import embed as command

    reading: dict[str, Any] = {
        "layout": layout,
        "backbone": backbone,
        "labels": labels,
        "masks": masks,
        "exclude": exclude,
    }
    reading |= {"device": device, "devices": devices, "precision": precision, "workers": workers}
    request = Request.of(data, image_size=image_size, settings=settings, overwrite=overwrite, **reading)
    file = Path(out).expanduser() if out else None
    with running_backbones(request):
        return command.embed(os.fspath(model), request, file, patches, Terminal(quiet, stderr=True))


@checking_arguments
@_as_a_guest()
def export(
    model: PathLike, out: PathLike, *, format: str | None = None, backbone: str | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Write a model for "timm", "hf" (transformers) or "onnx", and check it by loading it back there.

    The format is "timm" if None, unless `out` ends in .onnx.

    Returns:
        "out", "format", "error" (relative, of the features loaded back) and "usage" (code that loads it).
    """
    from tutee.commands import export as command

    check_holds_weights(Path(out))
    return command.export(os.fspath(model), format, Path(out).expanduser(), backbone, overwrite)
