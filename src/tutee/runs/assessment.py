"""assessment.json: what a run's method says about it. It is stored because a user's own method is code, which
`tutee report` and `tutee export` do not have."""

from typing import Any, Self

from pydantic import BaseModel

from tutee.config.settings import Settings
from tutee.methods.assessment import Panel, Verdict
from tutee.methods.base import Method
from tutee.runs.summary import Summary


class Assessment(BaseModel):
    """The file's content."""

    format: int = 1
    panels: list[Panel] = []
    caption: str = ""
    verdict: Verdict | None = None

    @classmethod
    def by(cls, method: type[Method[Any]], settings: Settings, summary: Summary) -> Self:
        findings = summary.findings
        return cls(
            panels=list(method.panels(settings, findings)), caption=method.caption, verdict=method.verdict(findings)
        )
