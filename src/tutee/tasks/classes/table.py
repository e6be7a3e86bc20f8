"""Backbones compared by how well their frozen features classify."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from tutee.evaluation.confusion import MAX_CONFUSED_CLASSES, ClassCounts, confusion
from tutee.evaluation.intervals import wilson
from tutee.evaluation.scores import ACCURACY, Compared, Difference, HeldOut, Statistics, compare
from tutee.tasks.panels import Grid, Matrix, ReportPanel, percent
from tutee.tasks.probe_table import Contender, Measurement, ProbeTable, Standing, lead_text, size_text

ProbeName = Literal["knn", "linear", "five_labels"]
_HEADINGS: dict[ProbeName, str] = {"knn": "kNN", "linear": "linear", "five_labels": "5 labels"}
_IN_A_SENTENCE = {"linear": "the linear probe", "five_labels": "five labels a class"}
_CLASSES_IN_REPORT = 100


class Predictions(Measurement):
    """What a model's probes said of each held-out image."""

    classes: dict[ProbeName, list[list[int]]] = Field(default_factory=dict)
    """For each probe and each of its draws of labels, the class given to each image."""
    knn_by_k: dict[str, float] = Field(default_factory=dict)
    """The accuracy for each number of neighbours."""

    def said(self, probe: ProbeName) -> Statistics:
        """Return the (images, draws) classes."""
        return Statistics(np.array(self.images, np.int64), np.array(self.classes[probe]).T)

    def hits(self, probe: ProbeName, labels: np.ndarray) -> Statistics:
        images, predicted = self.said(probe)
        return Statistics(images, (predicted == labels[images, None]).astype(float))


class Entry(Contender):
    """One row of a comparison."""

    scores: dict[ProbeName, float]
    lead: dict[ProbeName, Difference]
    """The first row's lead over this one; empty in the first row."""
    balanced: float
    """The mean of `per_class`."""
    per_class: dict[str, float]
    """kNN accuracy on each class that has held-out images."""
    confusion: list[list[int]] | None
    """kNN's counts, by true and then by predicted class; None for very many classes."""
    with_twins: float | None = None
    """kNN accuracy with the twins of training images counted too, if there are any."""


class Comparison(ProbeTable):
    """By kNN, and for the models that a user might choose between by two further probes."""

    key = "comparison"
    measure = "kNN accuracy"
    counted = "images"

    classes: list[str]
    entries: list[Entry]
    independent: float | None = None
    """How many independent images the held-out groups are worth."""

    @classmethod
    def of(
        cls, models: Sequence[Predictions], labels: np.ndarray, held_out: HeldOut, classes: list[str], train_images: int
    ) -> "Comparison":
        """Compare the models. `labels` covers every held-out image."""
        by_knn = compare([model.hits("knn", labels) for model in models], ACCURACY, held_out)
        first = by_knn[0].score
        entries = [_entry(model, row, labels, classes) for model, row in zip(models, by_knn, strict=True)]
        for probe in ("linear", "five_labels"):
            places = [place for place, model in enumerate(models) if probe in model.classes]
            if not places:
                continue
            hits = [models[place].hits(probe, labels).of_images(first.images) for place in places]
            for place, row in zip(places, compare(hits, ACCURACY, held_out), strict=True):
                entries[place].scores[probe] = row.score.value
                if row.lead and places[0] == 0:
                    entries[place].lead[probe] = row.lead
        return cls(
            train_images=train_images,
            val_images=len(first.images),
            twinned=first.with_twins.twinned if first.with_twins else 0,
            classes=classes,
            entries=entries,
            independent=first.independent,
        )

    def standings(self) -> list[Standing]:
        standings = []
        for entry in self.entries:
            other_leads = {_IN_A_SENTENCE[probe]: lead for probe, lead in entry.lead.items() if probe != "knn"}
            standings.append(Standing(entry, entry.scores["knn"], entry.lead.get("knn"), other_leads))
        return standings

    def interval(self) -> tuple[float, float]:
        return wilson(self.entries[0].scores["knn"], self.independent or self.val_images)

    def caption(self) -> str:
        return (
            f"{self.val_images:,} held-out images, by probes on {self.train_images:,} training images."
            f"{self.twins_sentence(self.entries[0].with_twins)} "
            "The lead is the first row's in kNN, in points, with its 95% interval."
        )

    def rows(self) -> list[list[str]]:
        probes = [probe for probe in _HEADINGS if any(probe in entry.scores for entry in self.entries)]
        rows = [["", "input", *(_HEADINGS[probe] for probe in probes), "balanced", "lead", "GFLOP", "weights"]]
        for entry in self.entries:
            scores = [percent(entry.scores.get(probe)) for probe in probes]
            lead = lead_text(entry.lead.get("knn"))
            rows.append(
                [entry.title, size_text(entry.size), *scores, percent(entry.balanced), lead, *entry.cost_cells()]
            )
        return rows

    def panels(self) -> list[ReportPanel]:
        explanation = f"{self.caption()} Balanced accuracy is kNN's mean over the classes, and GFLOP is for one image."
        panels = [ReportPanel("comparison", "Side by side", explanation, [Grid(self.rows())])]

        models = [entry for entry in self.entries if entry.role not in ("untrained", "pixels", "trained")]
        titles = [f"{model.title}, {size_text(model.size)}" for model in models]
        weakest = sorted(models[0].per_class, key=models[0].per_class.__getitem__)[:_CLASSES_IN_REPORT]
        rows = [[name, *(percent(model.per_class[name]) for model in models)] for name in weakest]
        panels.append(
            ReportPanel("classes", "By class", "kNN accuracy, weakest first.", [Grid([["", *titles], *rows])])
        )

        matrices = [
            Matrix(self.classes, model.confusion, title=title)
            for model, title in zip(models, titles, strict=True)
            if model.confusion
        ]
        if matrices:
            explanation = (
                "Each row is a true class, and each column counts the images that kNN gave to the class of that number."
            )
            panels.append(ReportPanel("confusion", "Confusion", explanation, matrices))
        return panels


def _entry(model: Predictions, row: Compared, labels: np.ndarray, classes: list[str]) -> Entry:
    truth = labels[row.score.images]
    predicted = model.said("knn").of_images(row.score.images).values[:, 0]
    counts = ClassCounts.of_answers(truth, predicted, len(classes))
    matrix = None
    if len(classes) <= MAX_CONFUSED_CLASSES:
        matrix = confusion(truth, predicted, len(classes)).tolist()
    return Entry(
        **model.identity(),
        scores={"knn": row.score.value},
        lead={"knn": row.lead} if row.lead else {},
        balanced=counts.balanced_accuracy,
        per_class={name: own.recall for name, own in counts.by_class(classes).items() if own.recall is not None},
        confusion=matrix,
        with_twins=row.score.with_twins and row.score.with_twins.score,
    )
