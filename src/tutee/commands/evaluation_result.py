"""The result of `tutee eval`, whether it scored fitted models or probed backbones."""

from typing import Any

from pydantic import Field, SkipValidation

from tutee.commands.results import Result
from tutee.system.files import json_values
from tutee.tasks.panels import ReportPanel

FIRST = "model"
"""The key of the first model in `results`."""


def result_key(place: int, name: str) -> str:
    """Return a model's key in `results`: its name, unless it is the first."""
    if place == 0:
        return FIRST
    return f"./{name}" if name == FIRST else name


class EvalResult(Result):
    """Each model's figures, and the tables that compare them."""

    model: str
    results: dict[str, dict[str, Any]]
    headline: dict[str, Any] = Field(exclude=True)
    """The tables and the first model's main figures, which stand at the top of the dictionary."""
    report: str | None = None
    verdicts: dict[str, str] = Field(default={}, exclude=True)
    """For the report: a sentence for each fitted model."""
    panels: SkipValidation[list[ReportPanel]] = Field(exclude=True)

    def as_dict(self) -> dict[str, Any]:
        return json_values(self.headline) | super().as_dict()
