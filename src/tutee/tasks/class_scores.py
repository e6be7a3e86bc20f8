"""The scores of any task whose answers are classes, whether of images or of pixels."""

from typing import ClassVar

from tutee.evaluation.calibration import Calibration
from tutee.evaluation.confusion import ClassScore
from tutee.tasks.panels import CalibrationBars, Grid, Matrix, ReportPanel, percent
from tutee.tasks.tally import Scores

_CLASSES_IN_REPORT = 100
_CLASSES_IN_TERMINAL = 12


class ClassScores(Scores):
    """With each class's score, the confusion and the calibration."""

    constant_answer: ClassVar[str] = "Always answering the commonest class"
    counted: ClassVar[str] = "images"

    accuracy: float
    balanced_accuracy: float
    miou: float | None = None
    """Only a segmenter has one."""
    per_class: dict[str, ClassScore]
    confusion: list[list[int]] | None
    """By true and then by predicted class; None for very many classes."""
    calibration: Calibration

    def panels(self, classes: list[str]) -> list[ReportPanel]:
        explanation = (
            "Weakest first. Recall is the share of a class that was found, and precision the share of its answers "
            "that was right."
        )
        panels = [ReportPanel("classes", "By class", explanation, [Grid(self._class_rows())])]
        if self.confusion:
            panels.append(self._confusion_panel(classes, self.confusion))
        explanation = (
            "Answers by their confidence (grey), and how often they were right (blue). "
            f"The mean gap is {100 * self.calibration.error:.1f} points."
        )
        bars = CalibrationBars(self.calibration.bins, self.counted)
        return [*panels, ReportPanel("calibration", "Calibration", explanation, [bars])]

    def weakest_rows(self, heading: str, values: dict[str, float]) -> list[list[str]]:
        """Return the table for the terminal of the classes whose `values` are lowest."""
        weakest = sorted(values, key=lambda name: (values[name], name))
        title = "Weakest classes" if len(weakest) > _CLASSES_IN_TERMINAL else "By class"
        rows = [[name, percent(values[name]), f"{self.per_class[name].count:,}"] for name in weakest]
        return [[title, heading, self.counted], *rows[:_CLASSES_IN_TERMINAL]]

    def _class_rows(self) -> list[list[str]]:
        rows = [["", self.counted, "recall", "precision", "IoU"]]
        for name, own in sorted(self.per_class.items(), key=lambda item: item[1].iou)[:_CLASSES_IN_REPORT]:
            rows.append([name, f"{own.count:,}", percent(own.recall), percent(own.precision), percent(own.iou)])
        if self.miou is None:
            return [row[:-1] for row in rows]
        return rows

    def _confusion_panel(self, classes: list[str], counts: list[list[int]]) -> ReportPanel:
        as_shares = self.miou is not None  # Counts of pixels are too long for a cell.
        cell = "percentage" if as_shares else "number"
        explanation = (
            f"Each row is a true class, and each column has the {cell} of its {self.counted} that went to the class "
            "of that number."
        )
        return ReportPanel("confusion", "Confusion", explanation, [Matrix(classes, counts, as_shares)])
