"""The plan that a run prints at its start, and the result that it prints at its end."""

import shlex
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

from tutee.config.presets import PUBLIC_MODEL
from tutee.config.settings import Settings
from tutee.config.timeline import Length
from tutee.methods.base import Method
from tutee.runs import comparison_table
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Summary
from tutee.runs.verdict import verdict
from tutee.system.errors import some


def _size(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"


def _continuing(settings: Settings) -> dict[str, str]:
    backbone, optimizer = settings.backbone, settings.optimizer
    parts = ["all blocks" if backbone.trained_blocks == "all" else f"the last {backbone.trained_blocks} blocks"]
    if optimizer.head_steps:
        parts.append(f"after {optimizer.head_steps:,} steps of the heads alone")
    if optimizer.layer_decay != 1:
        parts.append(f"each block at {optimizer.layer_decay:g} of the next one's rate")
    if backbone.freeze_statistics:
        parts.append("BatchNorm's statistics frozen")
    return {"Trains": ", ".join(parts)} if backbone.init or parts != ["all blocks"] else {}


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
    return ", ".join(
        [f"{views.area[0]:.0%} to {views.area[1]:.0%} of the image", *(n for n, on in changes.items() if on)]
    )


def recipe_lines(method: Method[Any], budget: float | None = None) -> dict[str, str]:
    settings, timeline = method.settings, method.timeline
    optimizer, teacher = settings.optimizer, settings.teacher
    options = ", ".join(f"{name} {getattr(method.options, name)}" for name in method.shown_options)
    views = Counter(group.size(settings.views) for group in method.views() for _ in group.roles)
    decay = f"{optimizer.weight_decay:g}"
    if optimizer.final_weight_decay not in (None, optimizer.weight_decay):
        decay += f" to {optimizer.final_weight_decay:g}"
    steps = Length.of(settings, timeline).end or timeline.steps
    timed = f"{timedelta(seconds=round(budget))} in all: about " if budget else ""
    share = f", on {settings.train.images:,} of the images" if settings.train.images else ""
    lines = {
        "Method": settings.method["name"] + (f" ({options})" if options else ""),
        "Views": " and ".join(f"{count} of {_size(size)}" for size, count in views.items())
        + f"; {_augmentation(settings)}",
        **_continuing(settings),
        "Length": f"{timed}{steps:,} steps of {settings.train.batch_size} images "
        f"({steps / timeline.steps_per_epoch:.4g} epochs{share}), seed {settings.train.seed}",
        "Optimiser": f"{optimizer.name}, peak rate {settings.peak_lr:.3g} ({optimizer.lr:g} per 256 images), "
        f"{optimizer.warmup:.0%} warm-up, decay {decay}",
    }
    teachers = [f"EMA {teacher.momentum:g} to {teacher.final_momentum:g}"] if method.has_ema_teacher else []
    if stored := method.stored_targets(method.options):
        teachers.append(
            f"targets stored from {' and '.join(teacher.models)}" + (f" at {_size(stored.size)}" if stored.size else "")
        )
    elif teacher.model:
        teachers.append(f"frozen {teacher.model}")
    return lines | ({"Teacher": " and ".join(teachers)} if teachers else {})


def result_lines(summary: Summary, assessment: Assessment, folder: Path) -> list[str]:
    sentence = verdict(summary, assessment).sentence
    lines = [sentence.replace(f"eval RUN {PUBLIC_MODEL}", f"eval {shlex.quote(str(folder))} {PUBLIC_MODEL}")]
    if summary.knn and summary.start_knn is not None and "kNN" not in sentence:
        lines.append(f"kNN accuracy is {summary.knn['20']:.1%}, from {summary.start_knn:.1%} at the start.")
    if (selection := summary.selection) and 0 < selection.step < summary.steps:
        lines.append(f"The weights of step {selection.step:,} did best on {selection.evidence}, and are the ones kept.")
    if summary.comparison:
        lines += ["", *comparison_table.lines(summary.comparison), ""]
    if summary.segmentation:
        lines += [*(() if summary.comparison else ("",)), *comparison_table.mask_lines(summary.segmentation), ""]
    if scores := summary.validation:
        listed = ", ".join(f"{name} {value:.4g}" for name, value in scores.items() if value is not None)
        lines.append(f"{'Held-out' if summary.held_out else 'Training'} images: {listed}.")
    if skipped := summary.skipped_files:
        lines.append(f"Unreadable images skipped: {len(skipped)} ({some(skipped)}); summary.json lists them.")
    if summary.skipped_steps:
        lines.append(f"Steps skipped because something was not finite: {summary.skipped_steps}.")
    return lines
