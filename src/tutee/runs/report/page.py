"""Putting the page together."""

import itertools
import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from tutee.config.tables import flatten
from tutee.evaluation.accuracy import wilson
from tutee.nets.backbones.architecture import AS_INIT
from tutee.runs import comparison_table
from tutee.runs.folder import RunFolder
from tutee.runs.loggers import read_metrics
from tutee.runs.report.gallery import data_uri
from tutee.runs.summary import Summary
from tutee.runs.verdict import verdict
from tutee.system.errors import InputError, printable
from tutee.system.outputs import OutputFile

_MOST_LISTED = 50
_COLOURS = (
    "#1f77b4",
    "#ff7f0e",
    "#2ca02c",
    "#d62728",
    "#9467bd",
    "#8c564b",
    "#e377c2",
    "#4d4d4d",
    "#bcbd22",
    "#17becf",
)


def _figures(summary: Summary) -> list[tuple[str, str, str]]:
    """Name, value and remark."""
    figures, before = [], "starting weights" if summary.init else "untrained"
    if (knn := summary.knn) and summary.start_knn is not None:
        low, high = wilson(knn["20"], (summary.comparison and summary.comparison.independent) or summary.knn_images)
        figures += [
            ("kNN accuracy", f"{knn['20']:.1%}", f"95% interval {low:.1%} to {high:.1%}"),
            (
                before.capitalize(),
                f"{summary.start_knn:.1%}",
                f"raw pixels {summary.baselines['pixels']:.1%}",
            ),
        ]
    if (now := summary.health) and (start := summary.health_at_start):
        figures += [
            ("Effective rank", f"{now['effective_rank']:.0f}", f"{before} {start['effective_rank']:.0f}"),
            ("Feature spread", f"{now['feature_spread']:.2g}", f"{before} {start['feature_spread']:.2g}"),
        ]
    return figures


def _warnings(summary: Summary) -> list[str]:
    skipped = unreadable_notes(summary.skip_reasons)
    if summary.skipped_steps:
        skipped.append(f"Steps skipped because something was not finite: {summary.skipped_steps}.")
    return [*summary.warnings, *skipped, *summary.notices]


def _views(run: RunFolder) -> str | None:
    try:
        with Image.open(run.pictures / "views.png") as image:
            return data_uri(image.convert("RGB"), 1400)
    except OSError:
        return None


def unreadable_notes(reasons: Mapping[str, str]) -> list[str]:
    notes = [f"Unreadable: {path}: {reason}" for path, reason in itertools.islice(reasons.items(), _MOST_LISTED)]
    return [*notes, f"{more:,} more are unreadable."] if (more := len(reasons) - len(notes)) else notes


def report_output(file: Path, command: str, overwrite: bool) -> OutputFile:
    if file.suffix.lower() != ".html" or file.is_dir():
        raise InputError(f"--report must name a .html file, and {file} does not")
    return OutputFile(file, command, overwrite, "--report")


def write_page(file: Path, template: str, **values: Any) -> None:
    """Names come from the user's files, so everything is escaped, and the page's policy allows no script or request."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = environment.get_template(template).render(table=comparison_table, **values)
    file.write_bytes(page.encode("utf-8", "backslashreplace"))


def write_report(run: RunFolder, overwrite: bool = False) -> None:
    if not run.started:
        raise InputError(f"{run.path} is not a tutee run")
    with run.report_output(overwrite).claimed() as output, output.writing() as draft:
        _write_report(run, draft)


def _write_report(run: RunFolder, file: Path) -> None:
    from tutee.runs.report.curves import curves  # matplotlib is slow to import, and only one rank needs it.

    if not (summary := run.read_summary()):
        raise InputError(f"{run.summary} is missing or damaged; {run.remedy}")
    settings, gallery, assessment = run.read_settings(), run.read_gallery(), run.read_assessment(summary)
    if summary and settings["backbone"].get("name") == AS_INIT:
        settings["backbone"]["name"] = summary.backbone
    rows, every = read_metrics(run.metrics), settings["monitor"]["log_every"]
    if lost := len(set(range(every, summary.steps + 1, every)) - {row["step"] for row in rows}):
        run.notices.append(f"{run.metrics} is missing or damaged, so the curves lack {lost:,} of their points.")
    labels = sorted({image["label"] for image in gallery.get("images", ()) if image["label"] is not None})
    write_page(
        file,
        "page.html",
        segmentation=summary.segmentation,
        comparison=summary.comparison,
        name=os.path.basename(os.path.abspath(run.path)),
        summary=summary,
        duration=timedelta(seconds=round(summary.train_seconds)),
        verdict=verdict(summary, assessment),
        caption=assessment.caption,
        figures=_figures(summary),
        warnings=[*_warnings(summary), *run.notices],
        curves=list(curves(rows, summary, assessment.panels)),
        gallery=gallery,
        colours=dict(zip(labels, _COLOURS, strict=False)) if 1 < len(labels) <= len(_COLOURS) else {},
        views=_views(run),
        settings={section: flatten(values) for section, values in settings.items() if isinstance(values, dict)},
    )
