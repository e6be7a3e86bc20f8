import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, top_k_accuracy_score
from torch import nn

from tests.support import CPU
from tutee.config.tuning import Tuning
from tutee.evaluation import probes
from tutee.evaluation.accuracy import Ranking, accuracy, wilson


def clusters(count, classes=8, seed=0):
    centres = torch.randn(classes, 20, generator=torch.Generator().manual_seed(9))
    labels = torch.arange(count) % classes
    return 5 + centres[labels] + 2 * torch.randn(count, 20, generator=torch.Generator().manual_seed(seed)), labels


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (7, 7), (3, 10), (1060, 2000)])
def test_the_interval_is_wilsons(hits, count):
    assert wilson(hits / count, count) == pytest.approx(binomtest(hits, count).proportion_ci(method="wilson"), abs=1e-6)


def test_accuracies_equal_scikit_learns():
    scores, truth = clusters(200)
    scores = scores[:, :8] + nn.functional.one_hot(truth) * 2
    found = accuracy([Ranking.of(scores.split(37))], truth, list("abcdefgh"), np.arange(len(truth)))
    for k in (1, 5):
        assert found[f"top{k}"] == pytest.approx(top_k_accuracy_score(truth, scores, k=k))
    recalls = recall_score(truth, scores.argmax(1), average=None)
    assert [entry["top1"] for entry in found["per_class"].values()] == pytest.approx(recalls)


def test_a_class_without_votes_is_not_in_the_top_five():
    assert (
        accuracy([Ranking.of([torch.eye(8)[[7, 7]]])], torch.tensor([0, 7]), list("abcdefgh"), np.arange(2))["top5"]
        == 0.5
    )


def test_draws_that_disagree_widen_the_interval():
    right, truth = torch.eye(2).repeat(500, 1), torch.arange(1000) % 2
    half, most = right.clone(), right.clone()
    half[:500], most[:250] = right[:500].flip(1), right[:250].flip(1)
    right, half, most = (Ranking.of([scores]) for scores in (right, half, most))
    steady, varied = (
        accuracy(draws, truth, ["a", "b"], np.arange(len(truth))) for draws in ([most] * 4, [half, right] * 2)
    )
    assert steady["top1"] == varied["top1"] == 0.75
    assert np.diff(varied["top1_interval"]) > 5 * np.diff(steady["top1_interval"])


def test_the_few_label_classifier_is_scikit_learns():
    (features, labels), (queries, _) = clusters(40), clusters(50, seed=1)
    features, queries = features - 5, queries - 5
    expected = LogisticRegression(tol=1e-8, max_iter=1000).fit(features.double(), labels).predict_proba(queries)
    np.testing.assert_allclose(
        probes.logistic_regression(features, labels, 8, CPU)(queries).softmax(1), expected, atol=1e-2
    )


def test_the_linear_probe_is_as_good_as_scikit_learn():
    (features, labels), (queries, truth) = clusters(2000), clusters(2000, seed=1)
    expected = LogisticRegression(max_iter=1000).fit(features, labels).score(queries, truth)
    classify, _ = probes.linear_probe(features, labels, np.arange(len(labels)), 8, 0, CPU)
    assert (classify(queries).argmax(1) == truth).double().mean() == pytest.approx(expected, abs=0.01)


def test_each_draw_has_exactly_that_many_labels_of_each_class():
    labels = torch.tensor([2, 0, 1] * 9 + [3, 3])
    draws = [probes.place_in_class(labels, 0, draw) < 5 for draw in range(2)]
    assert [labels[draw].bincount().tolist() for draw in draws] == [[5, 5, 5, 2]] * 2
    assert not torch.equal(*draws)


def test_fine_tuning_gives_the_classifier_its_rate_and_each_block_less():
    optimizer = Tuning(lr=1e-3, batch_size=16, layer_decay=0.5).settings(100)["optimizer"]
    last_block = optimizer["lr"] * 16 / 256
    assert (last_block * optimizer["head_lr_factor"], last_block) == pytest.approx((5e-4, 2.5e-4))
