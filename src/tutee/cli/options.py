"""The options that several commands share."""

import copy
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

# The panels of the help.
_DATA = "Reading the data"
_WHAT = "What to train"
_HOW_LONG = "How long"
_WHERE = "Where and how (never changes the recipe)"


def _option(kind: Any, text: str, panel: str, *flags: str, metavar: str | None = None) -> Any:
    """Return the annotation of an option that is None unless it is given."""
    return Annotated[
        kind | None, typer.Option(*flags, help=text, rich_help_panel=panel, metavar=metavar, show_default=False)
    ]


HeldOut = Annotated[
    list[str] | None,
    typer.Option(
        help="Held-out images, or the share to hold out, such as 0.2.", rich_help_panel=_DATA, metavar="DATA|SHARE"
    ),
]
_LAYOUT_OPTIONS = {
    "layout": _option(
        str,
        "class-folders, table, masks, mvtec, voc, yolo, coco, labelme or shards. Default: the one that fits.",
        _DATA,
        metavar="NAME",
    ),
    "labels": _option(
        list[str], "A table of labels; or names, top-folders, deepest-folders or none.", _DATA, metavar="FILE|WORD"
    ),
    "masks": _option(list[str], "A folder of masks; or 'none' to take no file for a mask.", _DATA, metavar="FOLDER"),
    "exclude": _option(
        list[str], "A pattern of paths to leave out, or a CSV of them; may be repeated.", _DATA, metavar="GLOB"
    ),
    "frame_rate": _option(float, "Frames to take of each second of a video. Default: 2.", _DATA, metavar="N"),
}
Ignored = Annotated[
    list[str] | None,
    typer.Option(
        help="A value or colour in masks that means unlabelled; may be repeated.", rich_help_panel=_DATA, metavar="N"
    ),
]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace an edited or foreign output, or a run that cannot resume."),
]
_TRAINING_OPTIONS = {
    "overwrite": Overwrite,
    "val": HeldOut,
    **_LAYOUT_OPTIONS,
    "ignore": Ignored,
    "method": _option(
        str,
        "dino (pretrain's default), simclr (adapt's), dinov2, lejepa, byol, moco, mae, hpm, inpaint or distill.",
        _WHAT,
        metavar="NAME",
    ),
    "backbone": _option(
        str,
        "A timm architecture, torchvision/NAME or package.module:function. Default: by the data.",
        _WHAT,
        metavar="NAME",
    ),
    "init": _option(
        str, "Weights to start from: a run, timm name, Hugging Face id, folder or file.", _WHAT, metavar="MODEL"
    ),
    "teacher": _option(
        list[str],
        "A frozen teacher for distill, mae or hpm, named like --init; distill takes several.",
        _WHAT,
        metavar="MODEL",
    ),
    "baseline": _option(list[str], "A model for the verdict to compare with; may be repeated.", _WHAT, metavar="MODEL"),
    "image_size": _option(str, "224, or height x width: 192x256.", _WHAT, metavar="SIZE"),
    "batch_size": _option(int, "Images in one optimiser step, over all devices.", _WHAT),
    "lr": _option(float, "Peak learning rate per 256 images.", _WHAT),
    "seed": _option(int, "Default: 0.", _WHAT),
    "recipe": _option(str, "Published ImageNet settings, such as dino-vit-small.", _WHAT, metavar="NAME"),
    "config": _option(Path, "Settings from a file, such as a run's config.toml.", _WHAT, metavar="FILE.toml"),
    "settings": _option(list[str], "Any setting; may be repeated.", _WHAT, "--set", metavar="SECTION.KEY=VALUE"),
    "time": _option(str, "For the whole command but downloads, such as 10m or 2h.", _HOW_LONG, metavar="TIME"),
    "epochs": _option(int, "Passes over the data. Default: sized to the data.", _HOW_LONG),
    "steps": _option(int, "Optimiser steps, instead of epochs.", _HOW_LONG),
    "checkpoint_every": _option(str, "Steps, or a time such as 10m (the default).", _HOW_LONG, metavar="INTERVAL"),
    "eval_every": _option(str, "Steps, or a time. Default: at the end.", _HOW_LONG, metavar="INTERVAL"),
    "stop_on_collapse": _option(bool, "Stop if the features collapse.", _HOW_LONG, "--stop-on-collapse"),
    "wandb": _option(str, "Also log to this Weights & Biases project.", _WHERE, metavar="PROJECT"),
    "micro_batch_size": _option(int, "Images in one forward pass, over all data-parallel devices.", _WHERE),
    "devices": _option(int, "Ranks to start on this machine.", _WHERE),
    "plan": _option(str, "ddp (default), fsdp or pipeline.", _WHERE, metavar="NAME"),
    "stages": _option(int, "Ranks in one pipeline. Default: all.", _WHERE),
    "schedule": _option(str, "tspipe, 1f1b or gpipe.", _WHERE, metavar="NAME"),
    "workers": _option(int, "Loading processes for each device.", _WHERE),
    "device": _option(str, "auto (default), cpu, cuda, cuda:N or mps.", _WHERE, metavar="NAME"),
    "precision": _option(
        str, "auto (a new run's default on CUDA), fp32, tf32, bf16, fp16 or fp64.", _WHERE, metavar="NAME"
    ),
    "compile": _option(bool, "Compile the networks.", _WHERE, "--compile/--no-compile"),
    "fast": _option(bool, "--no-fast runs the plain twin of every fast path.", _WHERE, "--fast/--no-fast"),
}

_FITTING_OPTIONS = {
    "overwrite": Overwrite,
    "val": HeldOut,
    **_LAYOUT_OPTIONS,
    "ignore": Ignored,
    "backbone": _option(
        str, "A checkpoint file's architecture, or your own network as package.module:function.", _WHAT, metavar="NAME"
    ),
    "image_size": _option(
        str, "The network's input: 224, or height x width. Default: sized to the data.", _WHAT, metavar="SIZE"
    ),
    **{name: _TRAINING_OPTIONS[name] for name in ("seed", "settings", "device", "precision", "workers")},
}
# The options of training that `fit` takes with --finetune.
_FINE_TUNING = (
    "time",
    "epochs",
    "steps",
    "batch_size",
    "lr",
    "checkpoint_every",
    "micro_batch_size",
    "devices",
    "plan",
    "stages",
    "schedule",
    "compile",
)
_DATA_OPTIONS = {
    **_LAYOUT_OPTIONS,
    "workers": _option(int, "Reading processes.", _DATA),
    "settings": _option(list[str], "A data setting; may be repeated.", _DATA, "--set", metavar="data.KEY=VALUE"),
    "overwrite": Overwrite,
}

Command = Callable[..., None]


def with_training_options(command: Command) -> Command:
    """Give a command the options that describe a training set-up."""
    return _with_options(_TRAINING_OPTIONS, command)


def with_fitting_options(command: Command) -> Command:
    """Give a command the options of a head on a frozen backbone, and then those of fine-tuning."""
    fine_tuning = {name: _in_panel(_TRAINING_OPTIONS[name], "With --finetune") for name in _FINE_TUNING}
    return _with_options(_FITTING_OPTIONS | fine_tuning, command)


def with_data_options(command: Command) -> Command:
    """Give a command the options for reading images."""
    return _with_options(_DATA_OPTIONS, command)


def _in_panel(annotation: Any, panel: str) -> Any:
    """Return the same option under another heading of the help."""
    kind, option = get_args(annotation)
    moved = copy.copy(option)
    moved.rich_help_panel = panel
    return Annotated[kind, moved]


def _with_options(shared: dict[str, Any], command: Command) -> Command:
    """Give `command` the `shared` options, which it receives together as its `options` argument."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        from tutee.config.tables import parse_assignments

        options = {}
        for name in shared:
            value = arguments.pop(name)
            options[name] = None if value == [] else value  # An empty list means that the option was not given.
        options["settings"] = parse_assignments(options["settings"] or ())
        command(options=options, **arguments)

    # typer reads a command's options from its signature.
    own = inspect.signature(command).parameters
    parameters = [parameter for name, parameter in own.items() if name != "options"]
    for name, annotation in shared.items():
        default = False if annotation is Overwrite else None
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
