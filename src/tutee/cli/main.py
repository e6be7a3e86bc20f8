"""The commands. Each imports what it needs when it runs, so that `--help` and usage errors answer at once."""

import io
import os
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from tutee.cli import display
from tutee.cli.collector import spare_the_libraries
from tutee.cli.options import (
    HeldOut,
    Ignored,
    Overwrite,
    with_data_options,
    with_fitting_options,
    with_training_options,
)
from tutee.system.errors import InputError, Stopped, TrainingError, first_line, is_exhaustion, printable
from tutee.system.streams import Unfailing

# The exit statuses.
_FAILED = 1
_BAD_INPUT = 2

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)

Data = Annotated[
    list[str] | None,
    typer.Argument(
        help="Folders, tar or zip archives, Parquet files, or a CSV or text list.", metavar="DATA", show_default=False
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Model = Annotated[
    str,
    typer.Argument(
        help="A run, a timm name, a Hugging Face id, a model folder, a checkpoint file or package.module:function.",
        metavar="MODEL",
        show_default=False,
    ),
]
RunOut = Annotated[Path | None, typer.Option(help="The run's folder. The same command again resumes.", metavar="RUN")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, estimate its time and memory, and stop.")]
ImageSize = Annotated[
    str | None, typer.Option(help="224, or height x width. Default: the model's own.", metavar="SIZE")
]
Architecture = Annotated[
    str | None,
    typer.Option(
        help="A checkpoint file's architecture, or your own network as package.module:function.", metavar="NAME"
    ),
]
Device = Annotated[str | None, typer.Option(help="auto (default), cpu, cuda, cuda:N or mps.", metavar="NAME")]
Devices = Annotated[int | None, typer.Option(help="How many of this machine's GPUs share the images.", metavar="N")]
Precision = Annotated[str | None, typer.Option(help="fp32 (default), auto, tf32, bf16, fp16 or int8.", metavar="NAME")]


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Turn a folder of unlabelled images into a trained vision backbone, with evidence that it is good."""
    if version:
        print(f"tutee {metadata.version('tutee')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The run's folder.", metavar="RUN")] = Path("runs/demo"),
    seed: int = 0,
    overwrite: Overwrite = False,
) -> None:
    """Train on bundled photographs: offline, in a minute or two."""
    from tutee.commands.demo.run import demo

    demo(out, seed, overwrite)


def _train(data: list[str] | None, out: Path | None, dry_run: bool, options: dict[str, Any], adapting: bool) -> None:
    began = time.time()  # A time budget includes the import of torch.
    is_first_rank = os.environ.get("RANK", "0") == "0"
    if is_first_rank and sys.stdout and "torch" not in sys.modules:
        Unfailing(sys.stdout).write("Loading PyTorch...\n")
    from tutee import api

    api._train(began, data or None, out, adapting=adapting, dry_run=dry_run, **options)


@app.command()
@with_training_options
def adapt(data: Data = None, *, out: RunOut = None, dry_run: DryRun = False, options: dict[str, Any]) -> None:
    """Continue a public model on your images: facebook/dinov2-small for ten minutes, unless told otherwise."""
    _train(data, out, dry_run, options, adapting=True)


@app.command()
@with_training_options
def pretrain(data: Data = None, *, out: RunOut = None, dry_run: DryRun = False, options: dict[str, Any]) -> None:
    """Train a backbone on your images, from scratch unless given --init or --teacher."""
    _train(data, out, dry_run, options, adapting=False)


@app.command()
@with_data_options
def check(
    data: Data = None,
    val: HeldOut = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            help="Also find near-duplicates, leaks, outliers and wrong labels with this model.",
            metavar="MODEL",
        ),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(help="Show those as pictures, with a CSV of each list beside it.", metavar="FILE.html"),
    ] = None,
    table: Annotated[
        Path | None,
        typer.Option(
            help="Write each image's part, group and targets. Correct it, and give it as DATA.", metavar="FILE.csv"
        ),
    ] = None,
    backbone: Architecture = None,
    image_size: ImageSize = None,
    device: Device = None,
    json: Json = False,
    *,
    options: dict[str, Any],
) -> None:
    """Read every image, and report counts, sizes and values, and unreadable, blank and duplicate images."""
    from tutee import api

    result = api.check(
        data or None,
        val=val or None,
        model=model,
        backbone=backbone,
        report=report,
        table=table,
        image_size=image_size,
        device=device,
        **options,
    )
    _show(result, json, display.contents)


@app.command()
@with_fitting_options
def fit(
    model: Model,
    data: Data = None,
    *,
    out: Annotated[Path, typer.Option(help="The folder for the model and its report.", metavar="RUN")],
    task: Annotated[
        str | None,
        typer.Option(
            help="classification, multi-label, regression, segmentation, detection or anomaly. Default: by the data.",
            metavar="NAME",
        ),
    ] = None,
    finetune: Annotated[bool, typer.Option("--finetune", help="Train the backbone too, not only a head.")] = False,
    unlabelled: Annotated[
        int | None, typer.Option(help="Most unlabelled images to learn from. Default: some thousands.", metavar="N")
    ] = None,
    json: Json = False,
    options: dict[str, Any],
) -> None:
    """Learn classes, several labels, numbers, masks, boxes or anomalies, on any model."""
    began = time.time()
    from tutee import api

    result = api._fit(began, model, data or None, out, task=task, finetune=finetune, unlabelled=unlabelled, **options)
    _show(result, json, display.fitted)


@app.command()
@with_data_options
def predict(
    folder: Annotated[str, typer.Argument(help="What `tutee fit` made.", metavar="RUN", show_default=False)],
    data: Data = None,
    *,
    out: Annotated[
        Path,
        typer.Option(
            help="A .csv or .parquet file; for masks, a folder; for COCO results, a .json file.", metavar="PATH"
        ),
    ],
    threshold: Annotated[
        float | None, typer.Option(help="For anomalies, boxes and several labels. Default: the run's own.", metavar="X")
    ] = None,
    maps: Annotated[Path | None, typer.Option(help="Also write anomalies' heat maps here.", metavar="FOLDER")] = None,
    ignore: Ignored = None,
    backbone: Architecture = None,
    device: Device = None,
    devices: Devices = None,
    precision: Precision = None,
    json: Json = False,
    options: dict[str, Any],
) -> None:
    """Write a fitted run's answer for each image."""
    from tutee import api

    result = api.predict(
        folder,
        data or None,
        out,
        threshold=threshold,
        maps=maps,
        backbone=backbone,
        ignore=ignore or None,
        device=device,
        devices=devices,
        precision=precision,
        **options,
    )
    _show(result, json, display.predicted)


def _tuning(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Fine-tuning", show_default=False)


@app.command("eval")
@with_data_options
def evaluate(
    models: Annotated[
        list[str],
        typer.Argument(
            help="Runs, timm names, Hugging Face ids or model folders. The others are compared with the first.",
            metavar="MODEL...",
            show_default=False,
        ),
    ],
    train: Annotated[
        list[str] | None, typer.Option(help="Labelled images. Default: the run's own.", metavar="DATA")
    ] = None,
    val: HeldOut = None,
    ignore: Ignored = None,
    probe: Annotated[
        list[str] | None,
        typer.Option(
            help="knn, linear, few-label, finetune, or another task's name; may be repeated. Default: by the data.",
            metavar="NAME",
        ),
    ] = None,
    baselines: Annotated[bool, typer.Option(help="Also measure the untrained backbone and the --init weights.")] = True,
    backbone: Architecture = None,
    image_size: ImageSize = None,
    report: Annotated[
        Path | None,
        typer.Option(help="Also write the table, each class's score and the confusion here.", metavar="FILE.html"),
    ] = None,
    epochs: Annotated[int | None, _tuning("Default: 10.")] = None,
    lr: Annotated[float | None, _tuning("Peak rate of the classifier, for a batch of 64. Default: 0.001.")] = None,
    batch_size: Annotated[int | None, _tuning("Default: 64.")] = None,
    layer_decay: Annotated[float | None, _tuning("Each layer's rate against the next one's. Default: 0.75.")] = None,
    seed: Annotated[int | None, typer.Option(help="Of the probes' draws. Default: 0.")] = None,
    device: Device = None,
    devices: Devices = None,
    precision: Precision = None,
    json: Json = False,
    *,
    options: dict[str, Any],
) -> None:
    """Score a fitted model on labelled images, or probe the features of one model or several."""
    from tutee import api

    result = api.evaluate(
        models,
        train or None,
        val or None,
        ignore=ignore or None,
        probe=probe or None,
        baselines=baselines,
        backbone=backbone,
        image_size=image_size,
        report=report,
        epochs=epochs,
        lr=lr,
        batch_size=batch_size,
        layer_decay=layer_decay,
        seed=seed,
        device=device,
        devices=devices,
        precision=precision,
        **options,
    )
    _show(result, json, display.evaluation)


@app.command()
@with_data_options
def embed(
    model: Model,
    data: Data = None,
    *,
    out: Annotated[Path, typer.Option(help="A .npz, .parquet or .csv file.", metavar="FILE")],
    patches: Annotated[
        bool, typer.Option("--patches", help="Also write each patch's feature, to a .npz file.")
    ] = False,
    backbone: Architecture = None,
    image_size: ImageSize = None,
    device: Device = None,
    devices: Devices = None,
    precision: Precision = None,
    json: Json = False,
    options: dict[str, Any],
) -> None:
    """Write each image's path and feature vector to a file."""
    from tutee import api

    result = api.embed(
        model,
        data or None,
        out,
        patches=patches,
        backbone=backbone,
        image_size=image_size,
        device=device,
        devices=devices,
        precision=precision,
        **options,
    )
    _show(result, json, display.embedding)


@app.command()
@with_data_options
def search(
    model: Model,
    data: Data = None,
    *,
    like: Annotated[list[str], typer.Option(help="An example, or a folder of them; may be repeated.", metavar="IMAGE")],
    top: Annotated[int, typer.Option(help="How many images to find.", metavar="N")] = 20,
    out: Annotated[Path | None, typer.Option(help="A .csv, .parquet or .html file.", metavar="FILE")] = None,
    backbone: Architecture = None,
    image_size: ImageSize = None,
    device: Device = None,
    devices: Devices = None,
    precision: Precision = None,
    json: Json = False,
    options: dict[str, Any],
) -> None:
    """Find the images that are most like some examples."""
    from tutee import api

    result = api.search(
        model,
        data or None,
        like,
        out,
        top=top,
        backbone=backbone,
        image_size=image_size,
        device=device,
        devices=devices,
        precision=precision,
        **options,
    )
    _show(result, json, display.nearest)


@app.command()
def export(
    model: Model,
    out: Annotated[Path, typer.Option(help="A folder; for onnx, also a .onnx file.", metavar="PATH")],
    kind: Annotated[str | None, typer.Option("--format", help="timm (default), hf or onnx.", metavar="NAME")] = None,
    precision: Annotated[str | None, typer.Option(help="fp32 (default), or int8 for onnx.", metavar="NAME")] = None,
    data: Annotated[
        list[str] | None, typer.Option("--data", help="Images that calibrate int8. Default: the run's.", metavar="DATA")
    ] = None,
    backbone: Architecture = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write a model for timm, transformers or ONNX, and check it by loading it back."""
    from tutee import api

    result = api.export(model, out, format=kind, precision=precision, data=data, backbone=backbone, overwrite=overwrite)
    _show(result, json, display.exported)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="The run's folder.", metavar="RUN", show_default=False)],
    overwrite: Overwrite = False,
) -> None:
    """Refresh a run's report.html, also while it trains."""
    from tutee.runs.fitted import FittedRun
    from tutee.runs.folder import RunFolder
    from tutee.runs.report.page import write_report
    from tutee.system import terminal

    run = RunFolder(folder)
    with terminal.showing(), terminal.printing_messages():
        if not FittedRun(folder).read():
            write_report(run, overwrite)
        elif not run.report.is_file():  # A fitted run's is written once, with its pictures.
            raise InputError(f"{run.report} is missing; the same `tutee fit` writes another")
        terminal.say(f"Open {run.report}")


@app.command()
@with_training_options
def align(
    data: Data = None,
    *,
    record: Annotated[
        Path | None, typer.Option(help="Save this set-up's tensors, and compare nothing.", metavar="DIR")
    ] = None,
    against: Annotated[Path | None, typer.Option(help="Take a saved record as the reference.", metavar="DIR")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Compare only names that contain this pattern.", metavar="PATTERN")
    ] = None,
    tolerance: Annotated[
        list[str] | None, typer.Option(help="Such as stage=1e-5; may be repeated.", metavar="KIND=VALUE")
    ] = None,
    names: Annotated[bool, typer.Option("--list", help="Print the names of the tensors.")] = False,
    json: Json = False,
    options: dict[str, Any],
) -> None:
    """Show that a set-up computes the same training as one plain fp64 process. --steps is how many to compare (3)."""
    from tutee import api
    from tutee.config.tables import parse_assignments

    tolerances = parse_assignments(tolerance or ())
    if names and record:
        raise InputError("give --list or --record, not both")
    if names and not against:  # Every step has the same names.
        options["steps"] = 1
    result = api.align(data or None, record=record, against=against, only=only or (), tolerances=tolerances, **options)
    if names:
        _show({"names": [row["name"] for row in result.get("rows", ())]}, json, _print_names)
        return
    _show(result, json, display.alignment)
    if result.get("first_divergence"):
        raise typer.Exit(1)


def _print_names(result: dict[str, Any]) -> None:
    print(*result["names"], sep="\n")


@app.command()
@with_training_options
def bench(
    data: Data = None,
    *,
    trace: Annotated[Path | None, typer.Option(help="Also write a Perfetto trace here.", metavar="FILE.json")] = None,
    json: Json = False,
    options: dict[str, Any],
) -> None:
    """Time the input path, the step, and both, and say which is the limit. --steps is how many to time."""
    from tutee import api

    result = api._bench(data or None, trace=trace, **options)
    _show(result, json, display.timings)


def _show(result: dict[str, Any], json: bool, for_people: Callable[[dict[str, Any]], None]) -> None:
    from tutee.system.files import strict_json

    if not result:  # Only the first rank has one.
        return
    if json:
        print(strict_json(result))
    else:
        for_people(result)


def run(arguments: list[str]) -> int:
    """Run one command line, and return its exit status."""
    try:
        return app(arguments, prog_name="tutee", standalone_mode=False) or 0
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        return _FAILED
    except InputError as error:
        _print_error(str(error))
        return _BAD_INPUT
    except (TrainingError, OSError) as error:
        _print_error(str(error))
        return _FAILED
    except Exception as error:
        if is_exhaustion(error):
            _print_error(f"out of memory; try a smaller size, batch or model ({first_line(error)})")
            return _FAILED
        if hasattr(error, "format_message"):  # typer's usage errors, whose classes it does not export.
            _print_error(error.format_message())
            return _BAD_INPUT
        raise


def _print_error(message: str) -> None:
    rank = f"rank {os.environ['RANK']}: " if "RANK" in os.environ else ""
    one_line = " ".join(message.splitlines())
    print(f"{rank}error: {printable(one_line)}", file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console's encoding may lack the letters of a file's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    spare_the_libraries()
    sys.exit(run(sys.argv[1:]))
