"""Backbones compared by the score of a task's own head."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field

from tutee.evaluation.scores import Difference, HeldOut, Metric, Statistics, compare
from tutee.tasks.panels import Grid, ReportPanel, percent
from tutee.tasks.probe_table import Contender, Measurement, ProbeTable, Standing, lead_text, size_text


class HeadMeasurement(Measurement):
    """What the head made of each held-out image."""

    rows: list[Any] = Field(default_factory=list)

    def statistics(self) -> Statistics:
        return Statistics.of_rows(self.images, [np.array(row, float) for row in self.rows])


class HeadEntry(Contender):
    """One row of a comparison."""

    score: float
    interval: tuple[float, float]
    lead: Difference | None
    """The first row's lead over this one."""
    with_twins: float | None = None
    """With the twins of training images counted too, if there are any."""


class HeadComparison(ProbeTable):
    """Each task has a subclass, which gives the names."""

    counted = "images"
    reads_pooled = False

    entries: list[HeadEntry]

    @classmethod
    def of(cls, models: Sequence[HeadMeasurement], metric: Metric, held_out: HeldOut, train_images: int) -> Self:
        rows = compare([model.statistics() for model in models], metric, held_out)
        entries = [
            HeadEntry(
                **model.identity(),
                score=found.value,
                interval=found.interval,
                lead=lead,
                with_twins=found.with_twins and found.with_twins.score,
            )
            for model, (found, lead) in zip(models, rows, strict=True)
        ]
        first = rows[0].score
        twinned = first.with_twins.twinned if first.with_twins else 0
        return cls(train_images=train_images, val_images=len(first.images), twinned=twinned, entries=entries)

    def standings(self) -> list[Standing]:
        return [Standing(entry, entry.score, entry.lead, {}) for entry in self.entries]

    def interval(self) -> tuple[float, float]:
        return self.entries[0].interval

    def caption(self) -> str:
        return (
            f"{self.val_images:,} held-out images, by a quick {self.key} head on {self.train_images:,} training images."
            f"{self.twins_sentence(self.entries[0].with_twins)} "
            "The lead is the first row's, in points. Intervals are at 95%."
        )

    def rows(self) -> list[list[str]]:
        rows = [["", "input", self.measure, "interval", "lead", "GFLOP", "weights"]]
        for entry in self.entries:
            figures = [percent(entry.score), " to ".join(map(percent, entry.interval)), lead_text(entry.lead)]
            rows.append([entry.title, size_text(entry.size), *figures, *entry.cost_cells()])
        return rows

    def panels(self) -> list[ReportPanel]:
        return [ReportPanel(self.key, self.key.capitalize(), self.caption(), [Grid(self.rows())])]
