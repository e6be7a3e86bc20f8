"""Backbones compared by how well a linear head on their frozen features segments."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from tutee.evaluation.confusion import MEAN_IOU
from tutee.evaluation.scores import Difference, HeldOut, Statistics, compare
from tutee.tasks.panels import Grid, ReportPanel, percent
from tutee.tasks.probe_table import Contender, Measurement, ProbeTable, Standing, lead_text, size_text

_CLASSES_IN_REPORT = 100


class MaskOverlaps(Measurement):
    """How a model's masks overlap those of each held-out image."""

    overlaps: list[list[list[int]]] = Field(default_factory=list)
    """For each image, each class's intersection and then each class's union."""

    def statistics(self) -> Statistics:
        return Statistics(np.array(self.images, np.int64), np.array(self.overlaps, float))


class MaskEntry(Contender):
    """One row of a comparison."""

    miou: float
    interval: tuple[float, float]
    lead: Difference | None
    """The first row's lead over this one."""
    per_class: dict[str, float]
    with_twins: float | None = None
    """With the twins of training images counted too, if there are any."""


class MaskComparison(ProbeTable):
    """By the mIoU of the segmentation probe."""

    key = "segmentation"
    measure = "mIoU"
    counted = "masks"
    reads_pooled = False

    entries: list[MaskEntry]

    @classmethod
    def of(
        cls, models: Sequence[MaskOverlaps], held_out: HeldOut, classes: Sequence[str], train_images: int
    ) -> "MaskComparison":
        statistics = [model.statistics() for model in models]
        rows = compare(statistics, MEAN_IOU, held_out)
        entries = []
        for model, own, (found, lead) in zip(models, statistics, rows, strict=True):
            intersections, unions = own.of_images(found.images).values.sum(0)
            entry = MaskEntry(
                **model.identity(),
                miou=found.value,
                interval=found.interval,
                lead=lead,
                per_class={
                    classes[place]: intersections[place] / unions[place] for place in np.flatnonzero(unions).tolist()
                },
                with_twins=found.with_twins and found.with_twins.score,
            )
            entries.append(entry)
        first = rows[0].score
        twinned = first.with_twins.twinned if first.with_twins else 0
        return cls(train_images=train_images, val_images=len(first.images), twinned=twinned, entries=entries)

    def standings(self) -> list[Standing]:
        return [Standing(entry, entry.miou, entry.lead, {}) for entry in self.entries]

    def interval(self) -> tuple[float, float]:
        return self.entries[0].interval

    def caption(self) -> str:
        return (
            f"{self.val_images:,} held-out masks, by a linear probe on {self.train_images:,} training masks."
            f"{self.twins_sentence(self.entries[0].with_twins)} "
            "The lead is the first row's, in points. Intervals are at 95%."
        )

    def rows(self) -> list[list[str]]:
        rows = [["", "input", "mIoU", "interval", "lead", "GFLOP", "weights"]]
        for entry in self.entries:
            interval = " to ".join(map(percent, entry.interval))
            figures = [percent(entry.miou), interval, lead_text(entry.lead)]
            rows.append([entry.title, size_text(entry.size), *figures, *entry.cost_cells()])
        return rows

    def class_rows(self, at_most: int) -> list[list[str]]:
        """Return each model's IoU on the first one's weakest classes, with the headings first."""
        first = self.entries[0].per_class
        weakest = sorted(first, key=first.__getitem__)[:at_most]
        rows = [[name, *(percent(entry.per_class.get(name)) for entry in self.entries)] for name in weakest]
        return [["class", *(entry.title for entry in self.entries)], *rows]

    def panels(self) -> list[ReportPanel]:
        by_class = Grid(self.class_rows(_CLASSES_IN_REPORT))
        return [
            ReportPanel("segmentation", "Segmentation", self.caption(), [Grid(self.rows())]),
            ReportPanel("segmentation-classes", "IoU by class", "Weakest first.", [by_class]),
        ]
