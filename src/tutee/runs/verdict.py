"""Whether a run worked, in one sentence that claims no more than its summary shows."""

import math
from collections.abc import Sequence

import numpy as np

from tutee.config.presets import PUBLIC_MODEL
from tutee.evaluation.scores import ACCURACY, Difference, HeldOut, Statistics, compare
from tutee.methods.assessment import Verdict
from tutee.model_io.model_card import public_name
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Summary
from tutee.tasks.probe_table import ProbeTable, Standing, lead_text, size_text

_RIVALS = ("start", "teacher", "baseline")
"""The roles of the models that the user already had."""
# A model that loses is still worth having if it loses by no more than this, at no more than this share of the cost.
_CLOSE = 0.05
_MUCH_CHEAPER = 0.1
_NO_DOWNLOAD = f"No download was compared, and one may be better: `tutee eval RUN {PUBLIC_MODEL}` tells."
_HOW_FEW = "About 200 labelled images, half of them held out with --val, would show a change of ten points."


def verdict(summary: Summary, assessment: Assessment) -> Verdict:
    start_kept = _start_kept(summary)
    if summary.collapse:
        return Verdict("bad", f"{summary.collapse} {start_kept.sentence}" if start_kept else summary.collapse)
    if summary.status == "failed":
        return Verdict("bad", f"The run failed at step {summary.steps:,} of {summary.planned_steps:,}.")
    if start_kept:
        return start_kept
    if assessment.verdict:
        return _beside_the_methods_own(assessment.verdict, summary)

    measured = by_tables(summary.tables) or _by_accuracies_alone(summary)
    if summary.symptom and not (measured and measured.tone == "good"):  # Too brief to call, but not to be hidden.
        return Verdict("unsure", f"It may have collapsed, {summary.symptom}")
    if measured:
        return measured
    if summary.status != "finished":
        return Verdict("unsure", "There is no accuracy to judge this run by yet.")
    return Verdict("unsure", _unmeasured(summary))


def by_tables(tables: Sequence[ProbeTable]) -> Verdict | None:
    """The first table judges the run. The others may only take a good verdict back."""
    if not tables:
        return None
    first, *others = tables
    found = _against_rivals(first) if _rivals(first) else _from_scratch(first)
    found = Verdict(found.tone, found.sentence + first.sample_sentence())
    for table in others:
        found = _also_by(table, found)
    return found


def _rivals(table: ProbeTable) -> list[Standing]:
    return _with_role(table, *_RIVALS)


def _with_role(table: ProbeTable, *roles: str) -> list[Standing]:
    return [standing for standing in table.standings()[1:] if standing.contender.role in roles]


def _lead(standing: Standing) -> Difference:
    assert standing.lead
    return standing.lead


def _beaten(standings: Sequence[Standing]) -> bool:
    """Return whether the run is ahead of each of them at 95% confidence."""
    return all(_lead(standing).low > 0 for standing in standings)


def _named(standing: Standing) -> str:
    return f"{public_name(standing.contender.name)} at {size_text(standing.contender.size)}{standing.contender.reading}"


def _figures(table: ProbeTable, rival: Standing) -> str:
    lead = lead_text(_lead(rival)).replace(" (", " points (95% interval ")
    own = table.standings()[0]
    return f"{table.measure} is {own.score:.1%}, against {rival.score:.1%} for {_named(rival)}: {lead}"


def _against_rivals(table: ProbeTable) -> Verdict:
    """Judge the run against the best model that the user already had."""
    rivals = _rivals(table)
    best = max(rivals, key=lambda rival: rival.score)
    figures = _figures(table, best)
    if _beaten(rivals):
        return _having_won(table, figures)

    cost_share = table.standings()[0].contender.gflop / max(best.contender.gflop, 1e-12)
    cost = f"1/{1 / cost_share:.0f} of the cost" if 0 < cost_share <= 0.5 else ""
    if points := _points_behind_at_low_cost(table):
        return Verdict("good", f"It is within {points} {'point' if points == 1 else 'points'} at {cost}: {figures}.")
    remark = f" This model runs at {cost}." if cost else ""
    if _lead(best).high < 0:
        return Verdict("bad", f"{public_name(best.contender.name)} is better: {figures}.{remark}")
    return Verdict("unsure", f"No clear gain on {table.val_images:,} held-out {table.counted}: {figures}.{remark}")


def _having_won(table: ProbeTable, figures: str) -> Verdict:
    for rival in _rivals(table):
        if lost := [probe for probe, lead in rival.other_leads.items() if lead.mean < 0]:
            return Verdict("unsure", f"Mixed: {figures}, but {_named(rival)} does better by {' and '.join(lost)}.")
    if not _beaten(_with_role(table, "pixels")):
        return Verdict("unsure", f"The features improved, but do not clearly beat raw pixels: {figures}.")
    return Verdict("good", f"It worked: {figures}.")


def _points_behind_at_low_cost(table: ProbeTable) -> int | None:
    """Return how far a far cheaper model is behind, by every probe and to every rival, if that is close."""
    rivals = _rivals(table)
    own_gflop = table.standings()[0].contender.gflop
    unbeaten = [rival for rival in rivals if not _beaten([rival])]
    has_learned = _beaten(_with_role(table, "untrained", "pixels"))
    is_cheaper = all(own_gflop <= _MUCH_CHEAPER * rival.contender.gflop for rival in unbeaten)
    leads = [lead for rival in rivals for lead in (_lead(rival), *rival.other_leads.values())]
    behind = -min(lead.mean for lead in leads)
    at_worst = -min(lead.low for lead in leads)
    if has_learned and is_cheaper and behind <= _CLOSE and at_worst <= 2 * _CLOSE:
        return max(1, math.ceil(round(100 * behind, 1)))
    return None


def _from_scratch(table: ProbeTable) -> Verdict:
    """Judge a run that has no other model to be compared with."""
    (untrained,) = _with_role(table, "untrained")
    pixels = _with_role(table, "pixels")
    figures = (
        f"{table.measure} is {table.standings()[0].score:.1%}, against {untrained.score:.1%} for the untrained backbone"
    )
    for standing in pixels:
        figures += f" and {standing.score:.1%} for raw pixels"
    held_out = f"{table.val_images:,} held-out {table.counted}"
    return _against_its_start(_lead(untrained), _beaten(pixels), f"{figures}. {_NO_DOWNLOAD}", held_out, scratch=True)


def _against_its_start(lead: Difference, beats_pixels: bool, figures: str, held_out: str, scratch: bool) -> Verdict:
    if lead.high < 0:
        return Verdict("bad", f"The features got worse: {figures}")
    if lead.low <= 0:
        return Verdict("unsure", f"No clear gain on {held_out}: {figures}")
    if not beats_pixels:
        return Verdict("unsure", f"The features improved, but do not clearly beat raw pixels: {figures}")
    return Verdict("good", f"It worked, from scratch: {figures}" if scratch else f"It worked: {figures}")


def _by_accuracies_alone(summary: Summary) -> Verdict | None:
    """Judge a run whose summary has accuracies but no table, as the first release stored it."""
    if not summary.knn or summary.start_knn is None:
        return None
    own = summary.knn["20"]
    pixels = summary.baselines["pixels"]
    before = "the starting weights" if summary.init else "the untrained backbone"
    figures = (
        f"kNN accuracy is {own:.1%}, against {summary.start_knn:.1%} for {before} and {pixels:.1%} for raw pixels."
    )
    if not summary.init:
        figures += f" {_NO_DOWNLOAD}"

    # Which images each model got right is unknown, so their hits are taken to be unrelated.
    images = np.arange(summary.knn_images)
    random = np.random.default_rng(0)
    models = [
        Statistics(images, random.permutation(images < round(accuracy * len(images)))[:, None].astype(float))
        for accuracy in (own, summary.start_knn, pixels)
    ]
    _, over_start, over_pixels = compare(models, ACCURACY, HeldOut(images, np.zeros(len(images), bool)))
    assert over_start.lead and over_pixels.lead
    held_out = f"{len(images):,} held-out images"
    return _against_its_start(over_start.lead, over_pixels.lead.low > 0, figures, held_out, scratch=not summary.init)


def _also_by(table: ProbeTable, so_far: Verdict) -> Verdict:
    best = max(_rivals(table) or table.standings()[1:], key=lambda rival: rival.score)
    figures = f"the {table.counted}, {_figures(table, best)}.{table.sample_sentence()}"
    if so_far.tone == "good" and _lead(best).mean < 0:
        return Verdict("unsure", f"Mixed: {so_far.sentence.partition(': ')[2]} But on {figures}")
    return Verdict("bad" if _lead(best).high < 0 else so_far.tone, f"{so_far.sentence} On {figures}")


def _beside_the_methods_own(own: Verdict, summary: Summary) -> Verdict:
    """A method's own verdict judges its own task, which says nothing of the models that the user already had."""
    # Such a method does not train the pooled feature, so that is not held against an untrained network's.
    compared = by_tables([table for table in summary.tables if _rivals(table) or not table.reads_pooled])
    if compared and compared.tone != "good":
        return Verdict("unsure" if own.tone == "good" else own.tone, f"{own.sentence} {compared.sentence}")
    if compared or summary.init:
        return own
    return Verdict(own.tone, f"{own.sentence} {_NO_DOWNLOAD}")


def _start_kept(summary: Summary) -> Verdict | None:
    selection = summary.selection
    if not summary.init or summary.kept_step or not (selection or summary.guarded):
        return None
    if selection is None or selection.trained > selection.start:
        return Verdict(
            "unsure",
            f"Training would have parted images that {public_name(summary.init)} keeps together, so that is exported "
            "unchanged. It probably knows such images well already.",
        )
    sentence = (
        f"Training did not improve on the start, so {public_name(summary.init)} is exported unchanged, at "
        f"{size_text(selection.size)}: on {selection.evidence} its {selection.measure} is {selection.start:.1%}, "
        f"against {selection.trained:.1%} for the best trained weights."
    )
    for table in summary.tables[:1]:
        if better := [rival for rival in _rivals(table) if _lead(rival).high < 0]:
            best = max(better, key=lambda rival: rival.score)
            sentence += f" On the held-out {table.counted} {_named(best)} is better."
    return Verdict("bad" if selection.trained < selection.start else "unsure", sentence)


def _unmeasured(summary: Summary) -> str:
    alive = ""
    if summary.health:
        alive = f"No collapse was seen (effective rank {summary.health['effective_rank']:.0f}). "
    selection = summary.selection
    if summary.init and selection:
        return (
            f"{alive}On {selection.evidence}, the {selection.measure} went from {selection.start:.1%} to "
            f"{selection.trained:.1%}. Those also chose the weights, so the gain is unknown until labelled "
            "ones are held out with --val."
        )
    if summary.init and summary.guarded:
        return (
            f"{alive}It keeps together {summary.guarded.surviving:.0%} of the pairs of images that "
            f"{public_name(summary.init)} finds most alike. The gain is unknown without labels. {_HOW_FEW}"
        )
    if summary.init:
        return (
            f"{alive}The gain over {public_name(summary.init)} is unknown, and continuing harms some data. {_HOW_FEW}"
        )
    return f"{alive}It takes labelled images to say how good the features are. {_NO_DOWNLOAD}"
