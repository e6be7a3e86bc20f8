"""Whether a run worked, in one sentence that claims no more than its summary shows."""

import math

from tutee.config.presets import PUBLIC_MODEL
from tutee.evaluation.accuracy import wilson
from tutee.evaluation.comparison import Comparison, Contender
from tutee.evaluation.iou import MaskComparison
from tutee.methods.assessment import Verdict
from tutee.model_io.model_card import public_name
from tutee.runs.assessment import Assessment
from tutee.runs.comparison_table import size_text
from tutee.runs.summary import Summary

_ALTERNATIVES = ("start", "teacher", "baseline")
# A model that loses is still worth having if it loses by no more than this, at no more than this share of the cost.
_CLOSE, _MUCH_CHEAPER = 0.05, 0.1
_PROBE_NAMES = {"knn": "kNN", "linear": "the linear probe", "five_labels": "five labels a class"}
_NO_DOWNLOAD = f"No download was compared, and one may be better: `tutee eval RUN {PUBLIC_MODEL}` tells."
_HOW_FEW = "About 200 labelled images, half of them held out with --val, would show a change of ten points."


def _lead(ours: float, theirs: float, images: int) -> int:
    """1 or -1 where two accuracies differ at 95% confidence, by Newcombe's interval, and 0 otherwise."""
    low, high = sorted((ours, theirs))
    margin = math.hypot(high - wilson(high, images)[0], wilson(low, images)[1] - low)
    return (ours - theirs > margin) - (theirs - ours > margin)


def _against_its_start(summary: Summary) -> Verdict:
    """For a run that has no other model to be compared with, or that the first release stored."""
    knn, start, pixels = summary.knn["20"], summary.start_knn or 0.0, summary.baselines["pixels"]
    images, before = summary.knn_images, "the starting weights" if summary.init else "the untrained backbone"
    figures = f"kNN accuracy is {knn:.1%}, against {start:.1%} for {before} and {pixels:.1%} for raw pixels."
    leads = {"untrained": _lead(knn, start, images), "pixels": _lead(knn, pixels, images)}
    for entry in summary.comparison.entries[1:] if summary.comparison else ():
        leads[entry.role] = (entry.lead["knn"].low > 0) - (entry.lead["knn"].high < 0)
    if not summary.init:
        figures += f" {_NO_DOWNLOAD}"
    if leads["untrained"] < 0:
        return Verdict("bad", f"The features got worse: {figures}")
    if leads["untrained"] == 0:
        return Verdict("unsure", f"No clear gain on {images:,} held-out images: {figures}")
    if leads["pixels"] <= 0:
        return Verdict("unsure", f"The features improved, but do not clearly beat raw pixels: {figures}")
    return Verdict("good", f"It worked{'' if summary.init else ', from scratch'}: {figures}")


def _named(entry: Contender) -> str:
    return f"{public_name(entry.name)} at {size_text(entry.size)}"


def against_alternatives(comparison: Comparison) -> Verdict | None:
    """Against the best model that the user already had; None if there is none."""
    own, *others = comparison.entries
    if not (rivals := [entry for entry in others if entry.role in _ALTERNATIVES]):
        return None
    best = max(rivals, key=lambda entry: entry.scores["knn"])
    lead, ratio = best.lead["knn"], own.gflop / max(best.gflop, 1e-12)
    figures = (
        f"kNN accuracy is {own.scores['knn']:.1%}, against {best.scores['knn']:.1%} for {_named(best)}: "
        f"{100 * lead.mean:+.1f} points (95% interval {100 * lead.low:+.1f} to {100 * lead.high:+.1f})"
    )
    if all(rival.lead["knn"].low > 0 for rival in rivals):
        for rival in rivals:
            if lost := [_PROBE_NAMES[probe] for probe, found in rival.lead.items() if found.mean < 0]:
                return Verdict("unsure", f"Mixed: {figures}, but {_named(rival)} does better by {' and '.join(lost)}.")
        if any(entry.lead["knn"].low <= 0 for entry in others if entry.role == "pixels"):
            return Verdict("unsure", f"The features improved, but do not clearly beat raw pixels: {figures}.")
        return Verdict("good", f"It worked: {figures}.")
    unbeaten = [rival for rival in rivals if rival.lead["knn"].low <= 0]
    learnt = all(entry.lead["knn"].low > 0 for entry in others if entry.role in ("untrained", "pixels"))
    cheaper = all(own.gflop <= _MUCH_CHEAPER * rival.gflop for rival in unbeaten)
    cost = f"1/{1 / ratio:.0f} of the cost" if 0 < ratio <= 0.5 else ""
    gaps = [found for rival in rivals for found in rival.lead.values()]  # By every probe, and to every rival.
    behind = -min(found.mean for found in gaps)
    if learnt and cheaper and behind <= _CLOSE and min(found.low for found in gaps) >= -2 * _CLOSE:
        points = max(1, math.ceil(round(100 * behind, 1)))
        return Verdict("good", f"It is within {points} point{'s' if points > 1 else ''} at {cost}: {figures}.")
    remark = f" This model runs at {cost}." if cost else ""
    if lead.high < 0:
        return Verdict("bad", f"{public_name(best.name)} is better: {figures}.{remark}")
    return Verdict("unsure", f"No clear gain on {comparison.val_images:,} held-out images: {figures}.{remark}")


def _start_kept(summary: Summary) -> Verdict | None:
    if not (summary.init and (selection := summary.selection) and selection.step == 0):
        return None
    sentence = (
        f"Training did not improve on the start, so {public_name(summary.init)} is exported unchanged, at "
        f"{size_text(selection.size)}: on {selection.evidence} its {selection.measure} is "
        f"{selection.start:.1%}, "
        f"against {selection.trained:.1%} for the best trained weights."
    )
    entries = summary.comparison.entries if summary.comparison else []
    if better := [entry for entry in entries if entry.role in _ALTERNATIVES and entry.lead["knn"].high < 0]:
        sentence += f" On the held-out images {_named(max(better, key=lambda entry: entry.scores['knn']))} is better."
    return Verdict("bad" if selection.trained < selection.start else "unsure", sentence)


def _by_masks(comparison: MaskComparison, by_labels: Verdict | None) -> Verdict:
    """Where labels have judged the run too, the masks may only take a good verdict back."""
    own, *others = comparison.entries
    rivals = [entry for entry in others if entry.role in _ALTERNATIVES] or others
    best = max(rivals, key=lambda entry: entry.miou)
    lead = best.lead
    assert lead
    figures = (
        f"mIoU is {own.miou:.1%}, against {best.miou:.1%} for {_named(best)}: "
        f"{100 * lead.mean:+.1f} points (95% interval {100 * lead.low:+.1f} to {100 * lead.high:+.1f})."
    )
    if by_labels and by_labels.tone == "good" and lead.mean < 0:
        return Verdict("unsure", f"Mixed: {by_labels.sentence.partition(': ')[2]} But on the masks, {figures}")
    if by_labels:
        return Verdict("bad" if lead.high < 0 else by_labels.tone, f"{by_labels.sentence} On the masks, {figures}")
    scratch = best.role == "untrained"
    figures += f" {_NO_DOWNLOAD}" if scratch else ""
    if all(rival.lead and rival.lead.low > 0 for rival in rivals):
        return Verdict("good", f"It worked{', from scratch' if scratch else ''}: {figures}")
    if lead.high < 0:
        loss = "The features got worse" if scratch else f"{public_name(best.name)} is better"
        return Verdict("bad", f"{loss}: {figures}")
    return Verdict("unsure", f"No clear gain on {comparison.val_images:,} held-out masks: {figures}")


def _measured(summary: Summary) -> Verdict | None:
    compared = against_alternatives(summary.comparison) if summary.comparison else None
    by_labels = compared or (_against_its_start(summary) if summary.knn and summary.start_knn is not None else None)
    return _by_masks(summary.segmentation, by_labels) if summary.segmentation else by_labels


def _unmeasured(summary: Summary) -> str:
    if summary.init and (selection := summary.selection):
        return (
            f"On {selection.evidence}, the {selection.measure} went from {selection.start:.1%} to "
            f"{selection.trained:.1%}. Those also chose the weights, so the gain is unknown until some are held "
            "out with --val."
        )
    if summary.init:
        return f"The gain over {public_name(summary.init)} is unknown, and continuing harms some data. {_HOW_FEW}"
    return f"It takes labelled images to say how good the features are. {_NO_DOWNLOAD}"


def verdict(summary: Summary, assessment: Assessment) -> Verdict:
    kept = _start_kept(summary)
    if summary.collapse:
        return Verdict("bad", summary.collapse + (f" {kept.sentence}" if kept else ""))
    if summary.status == "failed":
        return Verdict("bad", f"The run failed at step {summary.steps:,} of {summary.planned_steps:,}.")
    if kept:
        return kept
    if own := assessment.verdict:  # It judges the method's own task, which says nothing of the alternatives.
        compared = against_alternatives(summary.comparison) if summary.comparison else None
        compared = _by_masks(summary.segmentation, compared) if summary.segmentation else compared
        if compared and compared.tone != "good":
            return Verdict("unsure" if own.tone == "good" else own.tone, f"{own.sentence} {compared.sentence}")
        return own if compared or summary.init else Verdict(own.tone, f"{own.sentence} {_NO_DOWNLOAD}")
    measured = _measured(summary)
    if summary.symptom and not (measured and measured.tone == "good"):  # Too brief to call, but not to be hidden.
        return Verdict("unsure", f"It may have collapsed, {summary.symptom}")
    if measured:
        return measured
    if summary.status != "finished":
        return Verdict("unsure", "There is no accuracy to judge this run by yet.")
    alive = f"No collapse was seen (effective rank {summary.health['effective_rank']:.0f}). " if summary.health else ""
    return Verdict("unsure", alive + _unmeasured(summary))
