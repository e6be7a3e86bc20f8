"""assessment.json: what a run's method says about the run.

It is stored because a user's own method is code, which `tutee report` and `tutee export` do not have.
"""

from typing import Any, Self

from pydantic import BaseModel

from tutee.config.settings import Settings
from tutee.methods.assessment import Panel, Verdict
from tutee.methods.base import Method
from tutee.runs.summary import Summary


class Assessment(BaseModel):
    """The method's own panels for the report, their caption, and its verdict."""

    panels: list[Panel] = []
    caption: str = ""
    verdict: Verdict | None = None

    @classmethod
    def by(cls, method: type[Method[Any]], settings: Settings, summary: Summary) -> Self:
        """Ask `method` about a run that has these settings and this summary."""
        findings = summary.findings
        panels = list(method.panels(settings, findings))
        return cls(panels=panels, caption=method.caption, verdict=method.verdict(findings))
