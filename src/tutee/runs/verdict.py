"""Whether a run worked, in one sentence that claims no more than its summary shows."""

import math

from tutee.evaluation.accuracy import wilson
from tutee.methods.assessment import Verdict
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Summary


def _lead(ours: float, theirs: float, images: int) -> int:
    """1 or -1 where two accuracies differ at 95% confidence, by Newcombe's interval, and 0 otherwise."""
    low, high = sorted((ours, theirs))
    margin = math.hypot(high - wilson(high, images)[0], wilson(low, images)[1] - low)
    return (ours - theirs > margin) - (theirs - ours > margin)


def _by_knn(summary: Summary) -> Verdict:
    knn, start, pixels = summary.knn["20"], summary.baselines["untrained"], summary.baselines["pixels"]
    images, before = summary.knn_images, "the starting weights" if summary.init else "the untrained backbone"
    figures = f"kNN accuracy is {knn:.1%}, against {start:.1%} for {before} and {pixels:.1%} for raw pixels"
    if _lead(knn, start, images) < 0:
        return Verdict("bad", f"The features got worse: {figures}.")
    if _lead(knn, start, images) == 0:
        return Verdict("unsure", f"No clear gain on {images:,} held-out images: {figures}.")
    if _lead(knn, pixels, images) <= 0:
        return Verdict("unsure", f"The features improved, but do not clearly beat raw pixels: {figures}.")
    return Verdict("good", f"It worked: {figures}.")


def verdict(summary: Summary, assessment: Assessment) -> Verdict:
    if summary.collapse:
        return Verdict("bad", summary.collapse)
    if summary.status == "failed":
        return Verdict("bad", f"The run failed at step {summary.steps:,} of {summary.planned_steps:,}.")
    if assessment.verdict:
        return assessment.verdict
    measured = _by_knn(summary) if summary.knn else None
    if summary.symptom and not (measured and measured.tone == "good"):  # Too brief to call, but not to be hidden.
        return Verdict("unsure", f"It may have collapsed, {summary.symptom}")
    if measured:
        return measured
    if summary.status != "finished":
        return Verdict("unsure", "There is no accuracy to judge this run by yet.")
    alive = (
        f"No collapse was seen (effective rank {summary.health['effective_rank']:.0f}), but it"
        if summary.health
        else "It"
    )
    return Verdict("unsure", f"{alive} takes labelled images, given to `tutee eval`, to say how good the features are.")
