"""Whether a run worked, in one sentence that claims no more than its summary shows."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tutee.evaluation.accuracy import wilson
from tutee.evaluation.health import feature_symptom


class Verdict(NamedTuple):
    tone: Literal["good", "unsure", "bad"]
    sentence: str


def _lead(ours: float, theirs: float, images: int) -> int:
    """1 or -1 where two accuracies differ at 95% confidence, by Newcombe's interval, and 0 otherwise."""
    low, high = sorted((ours, theirs))
    margin = math.hypot(high - wilson(high, images)[0], wilson(low, images)[1] - low)
    return (ours - theirs > margin) - (theirs - ours > margin)


def _by_knn(summary: Mapping[str, Any]) -> Verdict:
    knn, start, pixels = summary["knn"]["20"], summary["baselines"]["untrained"], summary["baselines"]["pixels"]
    images, before = summary["knn_images"], "the starting weights" if summary["init"] else "the untrained backbone"
    figures = f"kNN accuracy is {knn:.1%}, against {start:.1%} for {before} and {pixels:.1%} for raw pixels"
    if _lead(knn, start, images) < 0:
        return Verdict("bad", f"The features got worse: {figures}.")
    if _lead(knn, start, images) == 0:
        return Verdict("unsure", f"No clear gain on {images:,} held-out images: {figures}.")
    if _lead(knn, pixels, images) <= 0:
        return Verdict("unsure", f"The features improved, but do not clearly beat raw pixels: {figures}.")
    return Verdict("good", f"It worked: {figures}.")


def _by_reconstruction(summary: Mapping[str, Any]) -> Verdict | None:
    scores, images = summary["validation"], "held-out" if summary["held_out"] else "training"
    if (ours := scores.get("hole_pixels_psnr")) and (theirs := scores.get("neighbour_fill_psnr")):
        better, figures = ours > theirs, f"holes reach {ours:.2f} dB, against {theirs:.2f} dB for averaging neighbours"
    elif (ours := scores.get("reconstruction_loss")) and (theirs := scores.get("mean_prediction_loss")):
        better, figures = ours < 0.98 * theirs, f"the loss is {ours:.3f}, against {theirs:.3f} for predicting the mean"
    else:
        return None
    faded = (
        summary["health"]
        and summary["health_at_start"]
        and feature_symptom(summary["health"], summary["health_at_start"])
    )
    advice = (
        "its pooled feature barely varies, so use it only after fine-tuning"
        if faded
        else "judge its features with `tutee eval --probe finetune`"
    )
    outcome = "learnt to reconstruct" if better else "does not reconstruct better than its baseline yet"
    return Verdict(
        "good" if better and not faded else "unsure", f"It {outcome}: on {images} images {figures}; {advice}."
    )


def verdict(summary: Mapping[str, Any]) -> Verdict:
    if summary["collapse"]:
        return Verdict("bad", summary["collapse"])
    if summary["status"] == "failed":
        return Verdict("bad", f"The run failed at step {summary['steps']:,} of {summary['planned_steps']:,}.")
    if found := _by_reconstruction(summary):  # kNN says little about masked methods.
        return found
    measured = _by_knn(summary) if summary["knn"] else None
    if summary["symptom"] and not (measured and measured.tone == "good"):  # Too brief to call, but not to be hidden.
        return Verdict("unsure", f"It may have collapsed, {summary['symptom']}")
    if measured:
        return measured
    if summary["status"] != "finished":
        return Verdict("unsure", "There is no accuracy to judge this run by yet.")
    alive = (
        f"No collapse was seen (effective rank {summary['health']['effective_rank']:.0f}), but it"
        if summary["health"]
        else "It"
    )
    return Verdict("unsure", f"{alive} takes labelled images, given to `tutee eval`, to say how good the features are.")
