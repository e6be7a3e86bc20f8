"""Putting the pages together: a run's, a fitted run's, and that of `tutee eval`."""

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from tutee.config.tables import flatten
from tutee.data.thumbnails import class_colours, data_uri
from tutee.model_io.model_card import public_name
from tutee.nets.backbones.architecture import AS_INIT
from tutee.runs.fitted import Fit
from tutee.runs.folder import RunFolder
from tutee.runs.loggers import read_metrics
from tutee.runs.summary import Summary
from tutee.runs.verdict import verdict
from tutee.system import messages
from tutee.system.errors import InputError, printable
from tutee.system.outputs import OutputFile
from tutee.tasks.panels import Grid, ReportPanel
from tutee.tasks.probe_table import size_text

logger = logging.getLogger(__name__)

_MAX_LISTED = 50
_MAX_COLOURED_LABELS = 10


class _Figure(NamedTuple):
    name: str
    value: str
    remark: str


def report_output(file: Path, command: str, overwrite: bool) -> OutputFile:
    if file.suffix.lower() != ".html" or file.is_dir():
        raise InputError(f"--report must name a .html file, and {file} does not")
    return OutputFile(file, command, overwrite, "--report")


def unreadable_notes(reasons: Mapping[str, str]) -> list[str]:
    notes = [f"Unreadable: {path}: {reason}" for path, reason in itertools.islice(reasons.items(), _MAX_LISTED)]
    if len(reasons) > len(notes):
        notes.append(f"{len(reasons) - len(notes):,} more are unreadable.")
    return notes


def write_page(file: Path, template: str, **values: Any) -> None:
    """Names come from the user's files, so everything is escaped, and the page's policy allows no script or request."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = environment.get_template(template).render(**values)
    file.write_bytes(page.encode("utf-8", "backslashreplace"))


def write_fit_report(file: Path, run: Path, fit: Fit, examples: Sequence[ReportPanel]) -> None:
    scores = fit.scores.panels(fit.classes) if fit.scores else []
    if rows := fit.comparison_rows():
        explanation = (
            "All were fitted on the same labels. A lead is the difference in their scores, with its 95% interval."
        )
        scores.insert(0, ReportPanel("comparison", "Side by side", explanation, [Grid(rows)]))
    write_page(
        file,
        "fit.html",
        name=_folder_name(run),
        model=public_name(fit.model),
        size=size_text(fit.size),
        fit=fit,
        panels=[*scores, *examples],
        notices=[*fit.notices, *unreadable_notes(fit.skip_reasons)],
    )


def write_eval_report(
    file: Path, verdicts: Mapping[str, str], panels: Sequence[ReportPanel], notices: Sequence[str]
) -> None:
    write_page(file, "eval.html", name="Evaluation", verdicts=verdicts, panels=panels, notices=notices)


def write_report(run: RunFolder, overwrite: bool = False) -> None:
    """Write a training run's report from what its folder holds."""
    if not run.started:
        raise InputError(f"{run.path} is not a tutee run")
    with run.report_output(overwrite).claimed() as output, output.writing() as draft:
        _write_report(run, draft)


def _write_report(run: RunFolder, file: Path) -> None:
    from tutee.runs.report.curves import curves  # matplotlib is slow to import, and only one rank needs it.

    with messages.recorded() as damage:
        summary = run.read_summary()
        if summary is None:
            raise InputError(f"{run.summary} is missing or damaged; {run.remedy}")
        settings = run.read_settings()
        gallery = run.read_gallery()
        assessment = run.read_assessment(summary)
        rows = _read_rows(run, summary.steps, settings["monitor"]["log_every"])
    if settings["backbone"].get("name") == AS_INIT:
        settings["backbone"]["name"] = summary.backbone

    write_page(
        file,
        "page.html",
        name=_folder_name(run.path),
        summary=summary,
        duration=timedelta(seconds=round(summary.train_seconds)),
        verdict=verdict(summary, assessment),
        caption=assessment.caption,
        figures=_figures(summary),
        panels=[panel for table in summary.tables for panel in table.panels()],
        warnings=[*_warnings(summary), *damage.texts],
        curves=list(curves(rows, summary, assessment.panels)),
        gallery=gallery,
        colours=_label_colours(gallery),
        views=_views(run),
        settings={section: flatten(values) for section, values in settings.items() if isinstance(values, dict)},
    )


def _folder_name(folder: Path) -> str:
    return os.path.basename(os.path.abspath(folder))


def _read_rows(run: RunFolder, steps: int, log_every: int) -> list[dict[str, Any]]:
    rows = read_metrics(run.metrics)
    lost = set(range(log_every, steps + 1, log_every)) - {row["step"] for row in rows}
    if lost:
        logger.warning(f"{run.metrics} is missing or damaged, so the curves lack {len(lost):,} of their points.")
    return rows


def _label_colours(gallery: Mapping[str, Any]) -> dict[str, str]:
    labels = sorted({image["label"] for image in gallery.get("images", ())} - {None})
    if not 1 < len(labels) <= _MAX_COLOURED_LABELS:
        return {}
    return dict(zip(labels, class_colours(len(labels)), strict=True))


def _figures(summary: Summary) -> list[_Figure]:
    figures = []
    before = "starting weights" if summary.init else "untrained"
    if summary.knn and summary.start_knn is not None:
        figures += [
            _Figure("kNN accuracy", f"{summary.knn['20']:.1%}", _interval_remark(summary)),
            _Figure(before.capitalize(), f"{summary.start_knn:.1%}", f"raw pixels {summary.baselines['pixels']:.1%}"),
        ]
    now = summary.health
    start = summary.health_at_start
    if now and start:
        figures += [
            _Figure("Effective rank", f"{now['effective_rank']:.0f}", f"{before} {start['effective_rank']:.0f}"),
            _Figure("Feature spread", f"{now['feature_spread']:.2g}", f"{before} {start['feature_spread']:.2g}"),
        ]
    return figures


def _interval_remark(summary: Summary) -> str:
    for table in summary.tables[:1]:
        low, high = table.interval()
        return f"95% interval {low:.1%} to {high:.1%}"
    return f"on {summary.knn_images:,} held-out images"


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
