"""Scoring the answers of a bank."""

import heapq
from typing import ClassVar, NamedTuple

import numpy as np
from PIL import Image
from pydantic import BaseModel

from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.data.thumbnails import data_uri, masks_over, viewable
from tutee.evaluation.defect_maps import PixelCounts
from tutee.evaluation.intervals import Scorer
from tutee.evaluation.orders import Order
from tutee.evaluation.scores import HeldOut, Metric
from tutee.system import keyed
from tutee.system.errors import InputError
from tutee.tasks.anomalies.inspecting import Inspected, heat_map
from tutee.tasks.anomalies.truth import DEFECTIVE, GOOD, defect_pixels, states
from tutee.tasks.charts import score_chart
from tutee.tasks.panels import Card, Grid, ReportPanel, Strips, percent
from tutee.tasks.tally import Answer, Scores, Tally

_EXAMPLES = 4
_EXAMPLE_SIDE = 360
_HEAT_OPACITY = 0.6


def _auroc(statistics: np.ndarray) -> Scorer:
    """Each image's statistics are its score, and whether it has a defect."""
    return Order(statistics[:, 0], statistics[:, 1]).auroc


AUROC = Metric("AUROC", _auroc, ranks=True)


class Flagged(BaseModel):
    """How many of some images are above the threshold."""

    count: int
    flagged: int


class AnomalyScores(Scores):
    """Its score is the images' AUROC."""

    constant_answer: ClassVar[str] = "Guessing"

    threshold: float
    good: Flagged
    defective: Flagged
    per_class: dict[str, Flagged]
    pixel_auroc: float | None
    """This and `pro` are None unless a defect has a mask."""
    pro: float | None

    def remark(self) -> str:
        pixels = (
            "" if self.pro is None else f", and {self.pixel_auroc:.1%} for their pixels, with a PRO of {self.pro:.1%}"
        )
        return (
            f"{pixels}. The threshold flags {self.defective.flagged:,} of the {self.defective.count:,} with a defect, "
            f"and {self.good.flagged:,} of the {self.good.count:,} good ones"
        )

    def summary_rows(self) -> list[list[str]]:
        rows = [[name, f"{own.count:,}", percent(own.flagged / own.count)] for name, own in self.per_class.items()]
        return [["By label", "images", "flagged"], *rows] if rows else []

    def panels(self, classes: list[str]) -> list[ReportPanel]:
        explanation = f"An image is flagged if its score is above {self.threshold:.4g}."
        return [ReportPanel("classes", "By label", explanation, [Grid(self.summary_rows())])] if self.per_class else []


class _Example(NamedTuple):
    rank: float
    """The examples of highest rank are kept."""
    answer: Answer


class AnomalyTally(Tally):
    """Keeps each image's score, the counts of the pixels, and a few examples."""

    def __init__(
        self, images: Source, held_out: HeldOut, good: str | None, threshold: float, pixel_format: PixelFormat
    ) -> None:
        super().__init__(AUROC, images, held_out)
        self._states = states(images, good, pixel_format)
        self._has_mask = images.has_mask()
        self._threshold = threshold
        self._pixel_format = pixel_format
        self._pixels = PixelCounts()
        self._typical: list[_Example] = []
        self._worst: list[_Example] = []

    def statistics(self, answer: Answer) -> np.ndarray:
        if self._has_mask.any() and not self.held_out.twinned[answer.number]:
            defects = self._defects(answer)
            if defects is not None:
                self._pixels.add(answer.output.pixels(), defects)
        return np.array([answer.output.score, self._states[answer.number] == DEFECTIVE], float)

    def _defects(self, answer: Answer) -> np.ndarray | None:
        """Return None for a defective image without a mask."""
        size = answer.output.size
        if not self._has_mask[answer.number]:
            return np.zeros(size, bool) if self._states[answer.number] == GOOD else None
        defects = defect_pixels(self.images, answer.number, self._pixel_format)
        if defects.shape != size:
            raise InputError(
                f"{self.images.path(answer.number)} is {size[0]}x{size[1]} and its mask is "
                f"{defects.shape[0]}x{defects.shape[1]}; correct it, or leave the image out with --exclude"
            )
        return defects

    def constant_score(self, numbers: np.ndarray) -> float:
        return 0.5

    def remark_without_score(self, reason: str) -> str:
        numbers, statistics = self.counted()
        scores, is_defective = statistics[~self.held_out.twinned[numbers]].T
        if not len(scores):
            return reason
        kind = "have a defect" if is_defective.all() else "are good"
        return f"all {len(scores):,} scored images {kind}, and {int((scores > self._threshold).sum()):,} are flagged"

    def detailed(self, scores: Scores, numbers: np.ndarray) -> AnomalyScores:
        is_flagged = self.counted().of_images(numbers).values[:, 0] > self._threshold
        labels = self.images.index.column("label").take(numbers)

        def among(chosen: np.ndarray) -> Flagged:
            return Flagged(count=int(chosen.sum()), flagged=int(is_flagged[chosen].sum()))

        return AnomalyScores(
            **dict(scores),
            threshold=self._threshold,
            good=among(self._states[numbers] == GOOD),
            defective=among(self._states[numbers] == DEFECTIVE),
            per_class={name: among(labels.places([name]) == 0) for name in sorted(labels.names)},
            pixel_auroc=self._pixels.auroc() if self._pixels.has_both else None,
            pro=self._pixels.region_overlap() if self._pixels.has_both else None,
        )

    def keep_example(self, answer: Answer) -> None:
        is_defective = self._states[answer.number] == DEFECTIVE
        wrong_by = (answer.output.score - self._threshold) * (-1 if is_defective else 1)
        random = float(keyed.key("shown", np.array([answer.number]))[0]) if is_defective else 0
        for examples, rank in ((self._typical, random), (self._worst, wrong_by)):
            if rank > 0:
                examples[:] = heapq.nlargest(_EXAMPLES, [*examples, _Example(rank, answer)], key=lambda kept: kept.rank)

    def examples(self, held_out: bool) -> list[ReportPanel]:
        if not (held_out and self._numbers):
            return []
        scores, is_defective = self.counted().values.T
        chart = Card([score_chart(scores[is_defective == 0], scores[is_defective == 1], self._threshold)], "chart", "")
        panels = [ReportPanel("scores", "Scores", "Of the held-out images.", [Strips([chart], {})])]
        explanation = "Each held-out image, its heat map, and its own mask if it has one."
        for anchor, title, examples in (
            ("defects", "Defects", self._typical),
            ("mistakes", "The worst mistakes", self._worst),
        ):
            if examples:
                cards = [self._card(example.answer) for example in examples]
                panels.append(ReportPanel(anchor, title, explanation, [Strips(cards, {})]))
        return panels

    def _card(self, answer: Answer) -> Card:
        state = "defective" if self._states[answer.number] == DEFECTIVE else "good"
        caption = f"{state}, with a score of {answer.output.score:.3g}"
        card = heat_card(self.images, answer.number, answer.output, self._threshold, self._pixel_format, caption)
        if not self._has_mask[answer.number]:
            return card
        image = viewable(self.images, answer.number, self._pixel_format, _EXAMPLE_SIDE)
        _, with_mask = masks_over(image, [np.where(self._defects(answer), 3, -1)], 4)  # type: ignore[arg-type]
        return card._replace(pictures=[*card.pictures, with_mask])


def heat_card(
    images: Source, number: int, inspected: Inspected, threshold: float, pixel_format: PixelFormat, caption: str
) -> Card:
    """Return an image beside its heat map."""
    image = viewable(images, number, pixel_format, _EXAMPLE_SIDE)
    heat = heat_map(inspected.pixels(), threshold).convert("RGB").resize(image.size)
    pictures = [data_uri(picture, _EXAMPLE_SIDE) for picture in (image, Image.blend(image, heat, _HEAT_OPACITY))]
    return Card(pictures, images.path(number), f"{images.path(number)}: {caption}")
