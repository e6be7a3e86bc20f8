"""The plan that a run prints at its start, and the result that it prints at its end."""

from collections import Counter
from typing import Any

from tutee.errors import some
from tutee.methods.base import Method
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Summary
from tutee.runs.verdict import verdict


def _size(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"


def recipe_lines(method: Method[Any]) -> dict[str, str]:
    settings, timeline = method.settings, method.timeline
    optimizer, teacher = settings.optimizer, settings.teacher
    options = ", ".join(f"{name} {getattr(method.options, name)}" for name in method.shown_options)
    views = Counter(group.size(settings.views) for group in method.views() for _ in group.roles)
    decay = f"{optimizer.weight_decay:g}"
    if optimizer.final_weight_decay not in (None, optimizer.weight_decay):
        decay += f" to {optimizer.final_weight_decay:g}"
    lines = {
        "Method": settings.method["name"] + (f" ({options})" if options else ""),
        "Views": " and ".join(f"{count} of {_size(size)}" for size, count in views.items()),
        "Length": f"{timeline.steps:,} steps of {settings.train.batch_size} images "
        f"({timeline.epochs:.4g} epochs), seed {settings.train.seed}",
        "Optimiser": f"{optimizer.name}, peak rate {settings.peak_lr:.3g} ({optimizer.lr:g} per 256 images), "
        f"{optimizer.warmup:.0%} warm-up, decay {decay}",
    }
    teachers = [f"EMA {teacher.momentum:g} to {teacher.final_momentum:g}"] if method.has_ema_teacher else []
    if teacher.model:
        teachers.append(f"frozen {teacher.model}")
    return lines | ({"Teacher": " and ".join(teachers)} if teachers else {})


def result_lines(summary: Summary, assessment: Assessment) -> list[str]:
    lines = [(judged := verdict(summary, assessment)).sentence]
    if (knn := summary.knn) and "kNN" not in judged.sentence:
        lines.append(f"kNN accuracy is {knn['20']:.1%}, from {summary.baselines['untrained']:.1%} at the start.")
    if scores := summary.validation:
        listed = ", ".join(f"{name} {value:.4g}" for name, value in scores.items() if value is not None)
        lines.append(f"{'Held-out' if summary.held_out else 'Training'} images: {listed}.")
    if skipped := summary.skipped_files:
        lines.append(f"Unreadable images skipped: {len(skipped)} ({some(skipped)}); summary.json lists them.")
    if summary.skipped_steps:
        lines.append(f"Steps skipped because something was not finite: {summary.skipped_steps}.")
    return lines
