"""The recipe that a run prints at its start, and the result that it prints at its end."""

import shlex
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

from tutee.config.presets import PUBLIC_MODEL
from tutee.config.settings import Settings
from tutee.config.timeline import Length, Timeline
from tutee.methods.base import Method
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Summary
from tutee.runs.verdict import verdict
from tutee.system.errors import some


def size_text(size: tuple[int, int]) -> str:
    height, width = size
    return f"{height}x{width}"


def recipe_lines(method: Method[Any], budget: float | None = None) -> dict[str, str]:
    """Return the lines that describe what a run trains, by their headings. `budget` is its time, in seconds."""
    settings = method.settings
    lines = {
        "Method": _method(method),
        "Views": f"{_views(method)}; {_augmentation(settings)}",
        "Trains": _trained_parts(settings),
        "Length": _length(settings, method.timeline, budget),
        "Optimiser": _optimiser(settings),
        "Teacher": _teachers(method),
    }
    return {heading: line for heading, line in lines.items() if line}


def _method(method: Method[Any]) -> str:
    name = method.settings.method["name"]
    options = ", ".join(f"{option} {getattr(method.options, option)}" for option in method.shown_options)
    return f"{name} ({options})" if options else name


def _views(method: Method[Any]) -> str:
    counts = Counter(group.size(method.settings.views) for group in method.views() for _ in group.roles)
    return " and ".join(f"{count} of {size_text(size)}" for size, count in counts.items())


def _augmentation(settings: Settings) -> str:
    views = settings.views
    changes = {
        "flips": views.flip,
        "vertical flips": views.vertical_flip,
        "quarter turns": views.quarter_turns,
        f"colour changes up to {max(views.brightness, views.contrast):g}": views.jitter,
        "greying": views.grey,
        "blur": any(views.blur),
    }
    used = [change for change, chance in changes.items() if chance]
    smallest, largest = views.area
    return ", ".join([f"{smallest:.0%} to {largest:.0%} of the image", *used])


def _trained_parts(settings: Settings) -> str:
    """The line is empty for a run from scratch that simply trains everything."""
    backbone = settings.backbone
    optimizer = settings.optimizer
    details = []
    if optimizer.head_steps:
        details.append(f"after {optimizer.head_steps:,} steps of the heads alone")
    if optimizer.layer_decay != 1:
        details.append(f"each block at {optimizer.layer_decay:g} of the next one's rate")
    if backbone.freeze_statistics:
        details.append("BatchNorm's statistics frozen")

    if backbone.trained_blocks != "all":
        return ", ".join([f"the last {backbone.trained_blocks} blocks", *details])
    if backbone.init or details:
        return ", ".join(["all blocks", *details])
    return ""


def _length(settings: Settings, timeline: Timeline, budget: float | None) -> str:
    train = settings.train
    steps = Length.of(settings, timeline).end or timeline.steps
    epochs = f"{steps / timeline.steps_per_epoch:.4g} epochs"
    if train.images:
        epochs += f", on {train.images:,} of the images"
    line = f"{steps:,} steps of {train.batch_size} images ({epochs}), seed {train.seed}"
    if budget:
        return f"{timedelta(seconds=round(budget))} in all: about {line}"
    return line


def _optimiser(settings: Settings) -> str:
    optimizer = settings.optimizer
    decay = f"{optimizer.weight_decay:g}"
    if optimizer.final_weight_decay not in (None, optimizer.weight_decay):
        decay += f" to {optimizer.final_weight_decay:g}"
    return (
        f"{optimizer.name}, peak rate {settings.peak_lr:.3g} ({optimizer.lr:g} per 256 images), "
        f"{optimizer.warmup:.0%} warm-up, decay {decay}"
    )


def _teachers(method: Method[Any]) -> str:
    teacher = method.settings.teacher
    parts = []
    if method.has_ema_teacher:
        parts.append(f"EMA {teacher.momentum:g} to {teacher.final_momentum:g}")
    stored = method.stored_targets(method.options)
    if stored:
        at_size = f" at {size_text(stored.size)}" if stored.size else ""
        parts.append(f"targets stored from {' and '.join(teacher.models)}{at_size}")
    elif teacher.model:
        parts.append(f"frozen {teacher.model}")
    return " and ".join(parts)


def result_lines(summary: Summary, assessment: Assessment, folder: Path) -> list[str]:
    """Return the verdict on the run in `folder`, its tables of scores, and what it had to skip."""
    sentence = verdict(summary, assessment).sentence
    lines = [sentence.replace(f"eval RUN {PUBLIC_MODEL}", f"eval {shlex.quote(str(folder))} {PUBLIC_MODEL}")]
    if summary.knn and summary.start_knn is not None and "kNN" not in sentence:
        lines.append(f"kNN accuracy is {summary.knn['20']:.1%}, from {summary.start_knn:.1%} at the start.")
    selection = summary.selection
    if selection and 0 < selection.step < summary.steps:
        lines.append(f"The weights of step {selection.step:,} did best on {selection.evidence}, and are the ones kept.")
    if summary.guarded and 0 < summary.guarded.share < 1:
        lines.append(f"It keeps {summary.guarded.share:.0%} of the weights' change, since more would part neighbours.")
    if summary.to_label:
        table = folder / summary.to_label
        lines.append(f"{table} lists the images whose labels would tell most. Fill it in, and give it to --labels.")
    return [*lines, *_tables(summary), *_own_scores(summary), *_skipped(summary)]


def _tables(summary: Summary) -> list[str]:
    """Each table stands between empty lines."""
    lines = []
    for table in summary.tables:
        lines += [*table.lines(), ""]
    return ["", *lines] if lines else []


def _own_scores(summary: Summary) -> list[str]:
    if not summary.validation:
        return []
    images = "Held-out" if summary.held_out else "Training"
    scores = ", ".join(f"{name} {value:.4g}" for name, value in summary.validation.items() if value is not None)
    return [f"{images} images: {scores}."]


def _skipped(summary: Summary) -> list[str]:
    lines = []
    files = summary.skipped_files
    if files:
        lines.append(f"Unreadable images skipped: {len(files)} ({some(files)}); summary.json lists them.")
    if summary.skipped_steps:
        lines.append(f"Steps skipped because something was not finite: {summary.skipped_steps}.")
    return lines
