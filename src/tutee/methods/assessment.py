"""The terms in which a method describes its own run, for the report and the verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Panel:
    """One chart of the report."""

    title: str
    meaning: str
    series: Mapping[str, str]
    """The metrics to draw, and their labels."""
    baselines: Mapping[str, float | None] = field(default_factory=dict)
    """Level lines to compare them with, by label."""
    percent: bool = False


@dataclass(frozen=True)
class Verdict:
    """Whether a run worked."""

    tone: Literal["good", "unsure", "bad"]
    sentence: str


@dataclass(frozen=True)
class Findings:
    """What the last evaluation found, for a method to judge."""

    scores: Mapping[str, float | None]
    """From `Method.scores`; None where one was not finite."""
    held_out: bool
    """Whether they come from held-out images, rather than training ones."""
    faded: bool
    """Whether the backbone's pooled feature barely varies any more."""
