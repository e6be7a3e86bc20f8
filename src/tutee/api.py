"""The verbs of the command line, for Python. Each imports its command late, so only training loads the trainer."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from tutee.commands.options import SharedOptions
from tutee.data.workers import without_opencv_threads
from tutee.model_io.given_networks import architecture_name, forgetting_weights, model_name
from tutee.runs.loggers import Callback
from tutee.system import terminal
from tutee.system.arguments import OneOrMore, PathLike, checking_arguments
from tutee.system.devices import restoring_torch

if TYPE_CHECKING:
    from tutee.training.request import TrainingRequest

Paths = OneOrMore[PathLike] | None
Model = PathLike | nn.Module
Network = str | nn.Module


@contextlib.contextmanager
def _as_a_guest() -> Iterator[None]:
    """Around every verb. The threads and flags that it sets belong to the caller's process, and are put back."""
    with restoring_torch(), without_opencv_threads(), forgetting_weights():
        yield


def _name(model: Model) -> str:
    return os.fspath(model_name(model))


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike | nn.Module) else list(given)


def _optional_path(path: PathLike | None) -> Path | None:
    return Path(path).expanduser() if path else None


@checking_arguments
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
        **options: The command line's options, such as `method`, `val=0.2`, `labels`, `overwrite` or `fast=False`.

    Returns:
        The content of summary.json.
    """
    return _train(
        time.time(),
        data,
        out,
        adapting=False,
        dry_run=dry_run,
        quiet=quiet,
        callback=callback,
        settings=settings,
        **options,
    )


@checking_arguments
def adapt(
    data: Any = None,
    out: PathLike | None = None,
    *,
    dry_run: bool = False,
    quiet: bool = False,
    callback: Callable[[dict[str, float]], Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Continue a trained model on `data`: by default facebook/dinov2-small, for ten minutes.

    It takes the arguments of `pretrain`, such as `init` and `time="30m"`, and chooses the input size, the batch, the
    augmentation and the blocks that train from the data and the measured speed.
    """
    return _train(
        time.time(),
        data,
        out,
        adapting=True,
        dry_run=dry_run,
        quiet=quiet,
        callback=callback,
        settings=settings,
        **options,
    )


@_as_a_guest()
def _train(
    began: float,
    data: Any,
    out: PathLike | None,
    /,
    *,
    dry_run: bool,
    quiet: bool = False,
    callback: Callable[[dict[str, float]], Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`began` is when the command started, which for the command line is before it imported torch."""
    from tutee.commands.pretrain import pretrain
    from tutee.training.request import Display

    request = replace(
        _training_request(data, options),
        out=_optional_path(out),
        dry_run=dry_run,
        display=Display(quiet=quiet),
        loggers=[Callback(callback)] if callback else [],
        began=began,
    )
    result = pretrain(request)
    if dry_run or result.summary is None:
        return result.settings.table()
    return result.summary.stored()


def _training_request(data: Any, options: Mapping[str, Any]) -> "TrainingRequest":
    from tutee.training.request import TrainingRequest

    request = TrainingRequest.of(data, **options)
    _join_slurm_tasks(request.given.runtime.devices)
    return request


def _join_slurm_tasks(devices: int | None) -> None:
    """Under srun, the tasks become the ranks of one job, unless each is to use one device."""
    from tutee.parallel.cluster import adopt_slurm_tasks

    if devices != 1:
        adopt_slurm_tasks()


@checking_arguments
@_as_a_guest()
def align(
    data: Any = None,
    *,
    steps: int | None = None,
    record: PathLike | None = None,
    against: PathLike | None = None,
    only: OneOrMore[str] = (),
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
    from tutee.commands.align.run import AlignOptions, Recorded, align

    request = _training_request(data, options)
    names_a_batch = options.get("batch_size") is not None or "train.batch_size" in (options.get("settings") or {})
    if not names_a_batch:  # That of a recipe or a file would take the reference hours.
        request = replace(request, given=request.given.without("train", "batch_size"))
    result = align(
        request,
        AlignOptions(
            steps=steps,
            record=Path(record) if record else None,
            against=Path(against) if against else None,
            only=[only] if isinstance(only, str) else only,
            tolerances=tolerances or {},
        ),
    )
    if result is None:
        return {}
    if isinstance(result, Recorded):
        return {"record": str(result.folder)}
    return {"aligned": result.first_divergence is None, "first_divergence": result.first_divergence, **asdict(result)}


def _bench(data: Any, *, steps: int | None, trace: Path | None, **options: Any) -> dict[str, Any]:
    """Return what `tutee bench --json` prints. It is empty on all ranks but the first."""
    from tutee.commands.bench import bench

    benchmark = bench(_training_request(data, options), steps, trace)
    if benchmark is None:
        return {}
    result = {**asdict(benchmark.speeds), "setup": benchmark.setup}
    if benchmark.trace:
        result["trace"] = os.fspath(benchmark.trace)
    return result | {"limit": benchmark.limit, "advice": benchmark.advice}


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
    frame_rate: float | None = None,
    model: Model | None = None,
    backbone: Network | None = None,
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
    from tutee.commands.check import CheckOptions, check

    shared = SharedOptions.parse(
        data,
        val=val,
        layout=layout,
        labels=labels,
        masks=masks,
        exclude=exclude,
        frame_rate=frame_rate,
        backbone=backbone,
        image_size=image_size,
        device=device,
        workers=workers,
        overwrite=overwrite,
        settings=settings,
    )
    options = CheckOptions(
        model=None if model is None else _name(model),
        report=_optional_path(report),
        table=_optional_path(table),
        shared=shared,
    )
    with terminal.showing(quiet, stderr=True):
        return check(options).as_dict()


@checking_arguments
def fit(
    model: Model,
    data: Any,
    out: PathLike,
    *,
    task: str | None = None,
    finetune: bool = False,
    unlabelled: int | None = None,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Fit a head on `model` and the targets of `data`, and keep it in the folder `out`.

    Args:
        task: "classification", "multi-label", "regression", "segmentation", "detection" or "anomaly"; by default
            whichever the data has targets for.
        finetune: Train the backbone too.
        unlabelled: The most images without a label that a classifier learns from; by default some thousands.
        **options: `val`, `layout`, `labels`, `masks`, `ignore`, `exclude`, `image_size`, `seed`, `device`,
            `precision` and `workers`. With `finetune`, also those of `pretrain`, such as `time`, `lr` and `devices`.

    Returns:
        The content of fit.json, with the held-out "scores", and the "verdict".
    """
    options |= {"task": task, "finetune": finetune, "unlabelled": unlabelled, "quiet": quiet, "settings": settings}
    return _fit(time.time(), model, data, out, **options)


@_as_a_guest()
def _fit(
    began: float,
    model: Model,
    data: Any,
    out: PathLike,
    /,
    *,
    task: str | None,
    finetune: bool,
    unlabelled: int | None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    from tutee.commands.fit import FitOptions, fit

    shared = SharedOptions.parse(data, labelled=True, **options)
    if finetune:
        _join_slurm_tasks(shared.runtime.devices)
    with terminal.showing(quiet, stderr=True):
        result = fit(FitOptions(_name(model), Path(out).expanduser(), task, finetune, unlabelled, shared, began))
    return result.as_dict() if result else {}


@checking_arguments
@_as_a_guest()
def predict(
    run: PathLike,
    data: Any,
    out: PathLike,
    *,
    threshold: float | None = None,
    maps: PathLike | None = None,
    backbone: Network | None = None,
    layout: str | None = None,
    labels: Paths = None,
    masks: Paths = None,
    exclude: Paths = None,
    frame_rate: float | None = None,
    ignore: OneOrMore[int | str] | None = None,
    device: str | None = None,
    devices: int | None = None,
    precision: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write a fitted run's answers to `out`: a .csv or .parquet file, a folder of masks, or COCO's .json.

    Args:
        threshold: Replaces the run's own, for anomalies, boxes and several labels.
        maps: A folder for a heat map of each image, for anomalies.
        backbone: The network of your own that the run was fitted on.

    Returns:
        "out", "task", "images", and the unreadable images as "skipped_files" and "skip_reasons". Where the images have
        targets, also "scores", "with_twins" and "verdict", as `evaluate` gives them.
    """
    from tutee.commands.predict import PredictOptions, predict

    shared = SharedOptions.parse(
        data,
        layout=layout,
        labels=labels,
        masks=masks,
        exclude=exclude,
        frame_rate=frame_rate,
        ignore=ignore,
        backbone=backbone,
        device=device,
        devices=devices,
        precision=precision,
        workers=workers,
        overwrite=overwrite,
        settings=settings,
    )
    with terminal.showing(quiet, stderr=True):
        options = PredictOptions(_name(run), Path(out).expanduser(), shared, threshold, _optional_path(maps))
        return predict(options).as_dict()


@checking_arguments
@_as_a_guest()
def evaluate(
    model: OneOrMore[Model],
    train: Any = None,
    val: Any = None,
    *,
    layout: str | None = None,
    labels: Paths = None,
    masks: Paths = None,
    exclude: Paths = None,
    frame_rate: float | None = None,
    ignore: OneOrMore[int | str] | None = None,
    probe: OneOrMore[str] | None = None,
    baselines: bool = True,
    backbone: Network | None = None,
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
        layout, labels, masks, exclude, frame_rate: As for `pretrain`.
        ignore: The values in masks that mark unlabelled pixels.
        probe: Any of "knn", "linear", "few-label" and "finetune", which all include kNN; or the name of another
            task. If None, those that suit the data; but fitted runs without `train` are then scored as they are.
        baselines: Beside a single model, also measure the untrained backbone and the weights that a run started from.
        backbone: The timm architecture of a checkpoint file whose shapes do not settle it, or the network of
            your own that a run was trained with.
        image_size: The input size, in place of each model's own.
        report: An HTML file for the table, the scores by class and the confusion matrices.
        epochs, lr, batch_size, layer_decay: For fine-tuning.
        settings: How to read the images: "data.bands", "data.range", "data.tile" or "data.max_pixels".

    Returns:
        "knn" and "comparison" as in summary.json, and `results[model][probe]` with "top1", "top5" and "per_class".
        The first model is "model" there, and the others go by their names. The segmentation probe gives "miou".
        For a fitted run that is scored as it is: "scores", "with_twins" and "verdict", as `fit` returns them.
    """
    from tutee.commands.evaluate import FINE_TUNING_PROBE, EvalOptions, evaluate

    shared = SharedOptions.parse(
        train,
        val=val,
        layout=layout,
        labels=labels,
        masks=masks,
        exclude=exclude,
        frame_rate=frame_rate,
        ignore=ignore,
        backbone=backbone,
        image_size=image_size,
        seed=seed,
        device=device,
        devices=devices,
        precision=precision,
        workers=workers,
        overwrite=overwrite,
        settings=settings,
    )
    probes = [probe] if isinstance(probe, str) else probe
    tuning = {"epochs": epochs, "lr": lr, "batch_size": batch_size, "layer_decay": layer_decay}
    options = EvalOptions(
        models=list(map(_name, _listed(model))),
        probes=probes or (),
        baselines=baselines,
        report=_optional_path(report),
        shared=shared,
        tuning={name: value for name, value in tuning.items() if value is not None},
    )
    if FINE_TUNING_PROBE in options.probes:
        from tutee.commands.fine_tuner import FineTuner

        options = replace(options, fine_tuner=FineTuner)
    with terminal.showing(quiet, stderr=True):
        return evaluate(options).as_dict()


@checking_arguments
@_as_a_guest()
def embed(
    model: Model,
    data: Any,
    out: PathLike | None = None,
    *,
    patches: bool = False,
    layout: str | None = None,
    labels: Paths = None,
    masks: Paths = None,
    exclude: Paths = None,
    frame_rate: float | None = None,
    backbone: Network | None = None,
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
    from tutee.commands.embed import EmbedOptions, embed

    shared = SharedOptions.parse(
        data,
        layout=layout,
        labels=labels,
        masks=masks,
        exclude=exclude,
        frame_rate=frame_rate,
        backbone=backbone,
        image_size=image_size,
        device=device,
        devices=devices,
        precision=precision,
        workers=workers,
        overwrite=overwrite,
        settings=settings,
    )
    with terminal.showing(quiet, stderr=True):
        return embed(EmbedOptions(_name(model), _optional_path(out), patches, shared)).as_dict()


@checking_arguments
@_as_a_guest()
def search(
    model: Model,
    data: Any,
    like: OneOrMore[PathLike],
    out: PathLike | None = None,
    *,
    top: int = 20,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Find the `top` images of `data` that are most like any of the examples. Features are kept for the next search.

    Args:
        like: Image files, folders, or frames such as "clip.mp4#1500ms".
        out: A .csv or .parquet table, or a .html page of thumbnails.
        **options: Those of `embed`, such as `exclude`, `image_size` and `device`.

    Returns:
        "paths" and their cosine "similarities", with the nearest first. "images" were searched, and "embedded" of
        them had no stored features. The unreadable ones are "skipped_files" and "skip_reasons".
    """
    from tutee.commands.search import SearchOptions, search

    asked = SearchOptions(
        model=_name(model),
        like=list(map(os.fspath, _listed(like))),
        top=top,
        out=_optional_path(out),
        shared=SharedOptions.parse(data, **options),
    )
    with terminal.showing(quiet, stderr=True):
        return search(asked).as_dict()


@checking_arguments
@_as_a_guest()
def export(
    model: Model,
    out: PathLike,
    *,
    format: str | None = None,
    precision: str | None = None,
    data: Paths = None,
    backbone: Network | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a model for "timm", "hf" (transformers) or "onnx", and check it by loading it back there.

    Args:
        format: "timm" if None, unless `out` ends in .onnx.
        precision: "int8" gives an ONNX file with integer layers.
        data: The images that calibrate those; the run's own if None.

    Returns:
        "out", "format", "error" (relative, of the features loaded back), "usage" (code that loads it), and for int8
        the "agreement" with fp32.
    """
    from tutee.commands.export import ExportOptions, export

    options = ExportOptions(
        model=_name(model),
        out=Path(out).expanduser(),
        format=format,
        backbone=architecture_name(backbone),
        overwrite=overwrite,
        precision=precision,
        data=list(map(os.fspath, _listed(data or ()))),
    )
    return export(options).model_dump()
