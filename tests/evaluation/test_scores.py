"""The one score and the one comparison, against SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy.stats import binomtest, bootstrap, ttest_rel
from sklearn.metrics import jaccard_score

import tutee
from tutee.evaluation.confusion import MEAN_IOU, confusion, overlaps
from tutee.evaluation.intervals import wilson
from tutee.evaluation.scores import ACCURACY, UNBOUNDED, HeldOut, Metric, Statistics, compare, of_mean, score


def held_out(groups, twinned=()):
    return HeldOut(np.asarray(groups), np.isin(np.arange(len(groups)), twinned))


def statistics(values):
    values = np.asarray(values, float)
    return Statistics(np.arange(len(values)), values[:, None] if values.ndim == 1 else values)


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (7, 7), (3, 10), (1060, 2000)])
def test_the_interval_is_wilsons(hits, count):
    assert wilson(hits / count, count) == pytest.approx(binomtest(hits, count).proportion_ci(method="wilson"), abs=1e-6)


def test_a_group_counts_as_one_image():
    hits = np.arange(10) < 7
    found = score(statistics(hits.repeat(6)), ACCURACY, held_out(np.arange(10).repeat(6)))
    assert found.interval == pytest.approx(binomtest(7, 10).proportion_ci(method="wilson"), abs=1e-6)


def test_draws_that_disagree_widen_the_interval():
    images = np.arange(1000)
    steady = np.stack([images < 750] * 4, axis=1)
    varied = np.stack([images < 500, images < 1000] * 2, axis=1)
    steady, varied = (score(statistics(hits), ACCURACY, held_out(images)) for hits in (steady, varied))
    assert steady.value == varied.value == 0.75
    assert np.ptp(varied.interval) > 5 * np.ptp(steady.interval)


def test_the_lead_has_the_paired_interval_and_tiles_count_once():
    ours, theirs = np.random.default_rng(0).random((2, 800)) < [[0.8], [0.7]]
    lead = compare([statistics(ours), statistics(theirs)], ACCURACY, held_out(np.arange(800)))[1].lead
    assert (lead.low, lead.high) == pytest.approx(ttest_rel(1.0 * ours, 1.0 * theirs).confidence_interval(), abs=3e-4)
    tiles = [statistics(hits.repeat(9)) for hits in (ours, theirs)]
    assert dict(compare(tiles, ACCURACY, held_out(np.arange(800).repeat(9)))[1].lead) == pytest.approx(dict(lead))


def test_three_images_prove_nothing():
    assert compare([statistics([1, 1, 1]), statistics([0, 0, 0])], ACCURACY, held_out(range(3)))[1].lead.low < 0


def test_twins_are_left_out_of_the_score_and_of_the_lead():
    first, second = compare([statistics([1, 1, 0, 1]), statistics([0, 0, 0, 1])], ACCURACY, held_out(range(4), [0, 1]))
    assert (first.score.value, first.score.with_twins.score, second.lead.mean) == (0.5, 0.75, 0)
    with pytest.raises(tutee.InputError, match="twin"):
        score(statistics([1, 1]), ACCURACY, held_out(range(2), [0, 1]))


def test_models_are_paired_by_image_whatever_their_order():
    hits = np.array([1.0, 0, 0, 1, 0])[:, None]
    shuffled = Statistics(np.array([3, 1, 0]), hits[[3, 1, 0]])
    first, second = compare([statistics(hits), shuffled], ACCURACY, held_out(range(5)))
    assert (first.score.value, second.lead.mean) == pytest.approx((2 / 3, 0))


def test_any_other_metric_has_scipys_bootstrap_interval():
    errors = np.random.default_rng(0).exponential(size=200)
    metric = Metric("The error", of_mean(lambda mean: float(mean[0])), False, UNBOUNDED)
    expected = bootstrap([errors], np.mean, method="percentile", rng=0).confidence_interval
    assert score(statistics(errors), metric, held_out(range(200))).interval == pytest.approx(expected, abs=0.02)
    assert score(statistics(errors), metric, held_out([0] * 200)).interval == UNBOUNDED


def test_miou_is_scikit_learns_and_its_interval_counts_groups():
    random = np.random.default_rng(0)
    truth = random.integers(-1, 3, (40, 50))
    said = random.integers(0, 3, (40, 50))
    said[:20] = truth[:20].clip(0)
    found = statistics([overlaps(confusion(*pair, 4)) for pair in zip(truth, said, strict=True)])
    alone = compare([found, found], MEAN_IOU, held_out(np.arange(40)))
    grouped = compare([found, found], MEAN_IOU, held_out(np.arange(40) // 10))
    assert alone[0].score.value == pytest.approx(jaccard_score(truth[truth >= 0], said[truth >= 0], average="macro"))
    assert np.ptp(grouped[0].score.interval) > 2 * np.ptp(alone[0].score.interval) > 0
    assert alone[1].lead.low == alone[1].lead.high == 0
