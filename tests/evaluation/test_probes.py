import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import top_k_accuracy_score
from torch import nn

from tests.support import CPU
from tutee.config.tuning import Tuning
from tutee.evaluation.probes import Probes
from tutee.evaluation.ranking import Ranking
from tutee.evaluation.solver import logistic_regression, place_in_class


def clusters(count, classes=8, seed=0):
    centres = torch.randn(classes, 20, generator=torch.Generator().manual_seed(9))
    labels = torch.arange(count) % classes
    return 5 + centres[labels] + 2 * torch.randn(count, 20, generator=torch.Generator().manual_seed(seed)), labels


def test_the_few_label_classifier_is_scikit_learns():
    (features, labels), (queries, _) = clusters(40), clusters(50, seed=1)
    features, queries = features - 5, queries - 5
    expected = LogisticRegression(tol=1e-8, max_iter=1000).fit(features.double(), labels).predict_proba(queries)
    np.testing.assert_allclose(logistic_regression(features, labels, 8)(queries).softmax(1), expected, atol=1e-2)


def test_the_linear_probe_is_as_good_as_scikit_learn():
    (features, labels), (queries, truth) = clusters(2000), clusters(2000, seed=1)
    expected = LogisticRegression(max_iter=1000).fit(features, labels).score(queries, truth)
    ranking, _ = Probes(features, labels, np.arange(len(labels)), queries, 8, 0, CPU).linear()
    assert ranking.hits(truth).double().mean() > expected - 0.01


def test_each_draw_has_exactly_that_many_labels_of_each_class():
    labels = torch.tensor([2, 0, 1] * 9 + [3, 3])
    draws = [place_in_class(labels, 0, draw) < 5 for draw in range(2)]
    assert [labels[draw].bincount().tolist() for draw in draws] == [[5, 5, 5, 2]] * 2
    assert not torch.equal(*draws)


def test_fine_tuning_gives_the_classifier_its_rate_and_each_block_less():
    optimizer = Tuning(lr=1e-3, batch_size=16, layer_decay=0.5).settings(100)["optimizer"]
    last_block = optimizer["lr"] * 16 / 256
    assert (last_block * optimizer["head_lr_factor"], last_block) == pytest.approx((5e-4, 2.5e-4))


def test_hits_equal_scikit_learns():
    scores, truth = clusters(200)
    scores = scores[:, :8] + nn.functional.one_hot(truth) * 2
    ranking = Ranking.of(scores.split(37))
    for k, hits in ((1, ranking.hits(truth)), (5, ranking.top_five_hits(truth))):
        assert hits.double().mean() == pytest.approx(top_k_accuracy_score(truth, scores, k=k))


def test_a_class_without_votes_is_not_in_the_top_five():
    assert Ranking.of([torch.eye(8)[[7, 7]]]).top_five_hits(torch.tensor([0, 7])).tolist() == [False, True]
