"""What the results of the verbs have in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, SerializeAsAny, computed_field

from tutee.evaluation.scores import WithTwins
from tutee.system.files import json_values
from tutee.tasks.tally import Scores


class Result(BaseModel):
    """The result of a verb that reads images. The Python API and --json give it as a dictionary."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    skip_reasons: dict[str, str] = {}
    """Why each image that was skipped could not be read, by its path."""
    notices: list[str] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def skipped_files(self) -> list[str]:
        return sorted(self.skip_reasons)

    def as_dict(self) -> dict[str, Any]:
        return json_values(self.model_dump())


class ScoredResult(Result):
    """With a fitted model's scores, where its images had targets."""

    task: str
    scores: SerializeAsAny[Scores] | None
    with_twins: WithTwins | None
    verdict: str | None
